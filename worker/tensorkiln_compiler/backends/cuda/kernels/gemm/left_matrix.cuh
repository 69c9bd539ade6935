// Where the rows of `left` lie when it is a row-major [batches, M, K] matrix.

// The same element of K in every row.
struct LeftColumn {
  Source<const Left*> source;
  Index offset;

  INLINE LeftColumn(const Arguments& args, unsigned k) : source(args.sources().of(k)), offset(k - source.first) {}
};

struct LeftRow {
  Index offset;
  int exists;

  INLINE void locate(const Arguments& args, const Tile& tile, unsigned row, bool exists) {
    this->exists = exists;
    offset = (tile.batch * args.rows() + Index(row)) * (SOURCES > 1 ? 1 : K);
  }

  INLINE bool has(const Arguments&, const LeftColumn&) const { return exists; }
};
