// The epilogue of one vector of the result, for a kernel that shares no operands between vectors.
struct Epilogue {
  Arguments::ByColumn by_column;
  Arguments::ByRow by_row;

  INLINE void load(const Arguments& args, Index row, int column) {
    args.load_by_column(by_column, column);
    args.load_by_row(by_row, row, column);
  }

  INLINE void store(const Arguments& args, Index row, int column, const Sum* anchor) const {
    args.store(by_column, by_row, row, column, anchor);
  }
};
