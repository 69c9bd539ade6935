// Where the rows of `left` lie when it is a row-major [batches, M, K] matrix.

// The same element of K in every row.
struct LeftColumn {
  Index offset;

  INLINE LeftColumn(const Arguments&, unsigned k) : offset(k) {}
};

struct LeftRow {
  Index offset;
  int exists;

  INLINE void locate(const Arguments& args, const Tile& tile, unsigned row, bool exists) {
    this->exists = exists;
    offset = (tile.batch * args.rows() + Index(row)) * K;
  }

  INLINE bool has(const Arguments&, const LeftColumn&) const { return exists; }
};
