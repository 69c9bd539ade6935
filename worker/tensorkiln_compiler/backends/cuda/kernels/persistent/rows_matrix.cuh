// A tile's rows when `left` is a row-major [batches, M, K] matrix, as its tensor map is.

struct Rows {
  static constexpr int K_TILES = ceil_div(K, TILE_K), BYTES = LEFT_BYTES, STEPS = steps_for(K);
  int batch, first;

  INLINE static int tile_count(const Arguments& args) { return args.batches() * ceil_div(args.rows(), TILE_M); }
  INLINE static int first_k(int k_tile) { return k_tile * TILE_K; }

  INLINE Rows(const Arguments& args, const Tile& tile) {
    const unsigned down = larger(ceil_div(args.rows(), TILE_M), 1);
    batch = BATCHED ? tile.row / down : 0;
    first = (BATCHED ? tile.row % down : tile.row) * TILE_M;
  }

  // Which of `right` they are multiplied by.
  INLINE int matrix(const Tile&) const { return batch; }

  INLINE void copy(char* stage, const Sources<const CUtensorMap*>& maps, int k_tile, Barrier* full) const {
    const auto source = maps.of(k_tile * TILE_K);
    copy_tile(stage, source.handle, {k_tile * TILE_K - source.first, first, batch}, full);
  }

  // Negative if there is none.
  INLINE Index result_row(const Arguments& args, const Tile&, int row) const {
    return first + row < args.rows() ? Index(batch) * args.rows() + first + row : -1;
  }
};
