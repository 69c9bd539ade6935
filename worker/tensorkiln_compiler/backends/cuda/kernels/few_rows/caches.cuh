// The epilogue of a product some of whose columns are keys and values, which go to their caches too.

struct CachingEpilogue : Epilogue {
  long long place;

  INLINE void load(const Arguments& args, int row, int column) {
    Epilogue::load(args, row, column);
    place = args.places()[row];
  }

  INLINE void store(const Arguments& args, int row, int column, const Sum* anchor) const {
    Result value;
    args.finish(&value, by_column, by_row, row, column, anchor);
    *args.result(row, column) = value;
    auto write = [&](auto cached, Result* cache) {
      using Row = decltype(cached);
      if (unsigned(column - Row::FIRST) >= Row::WIDTH) return;
      if (const long long offset = Row::offset(row / args.tokens(), place, column - Row::FIRST); offset >= 0) cache[offset] = value;
    };
    write(CacheRow<0>{}, args.keys()), write(CacheRow<1>{}, args.values());
  }
};
