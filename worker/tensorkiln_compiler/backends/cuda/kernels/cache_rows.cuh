// Where a row of keys or values goes in its cache. `first` is its first column in the tensor that has it.

template <int WHICH>
struct CacheRow {
  static constexpr int HEADS = LAYOUTS[WHICH].heads, ROOM = LAYOUTS[WHICH].room, DEPTH = LAYOUTS[WHICH].depth;
  static constexpr int FIRST = LAYOUTS[WHICH].first, WIDTH = HEADS * DEPTH;

  // Of a column of the row, counted from FIRST. Negative if the row is not to be written.
  INLINE static long long offset(int text, long long place, int column) {
    return place < 0 || place >= ROOM ? -1 : (((long long)text * HEADS + column / DEPTH) * ROOM + place) * DEPTH + column % DEPTH;
  }
};
