// Fills stages with cp.async, by the same threads that multiply. Before sm_80 the copies are plain.
//
// Eight adjacent threads copy the eight chunks of a row, and each thread keeps to its chunk in every
// STEP-th row. What lies beyond an operand's edge arrives as zeros. Unless TRANSPOSED, `right` is
// [K, N], and is staged as it lies: TILE_K rows of TILE_N elements, with no swizzle.

constexpr int PRODUCER_THREADS = 0;

static_assert(STAGES >= 2, "one stage is filled while another is multiplied");
static_assert(TRANSPOSED || (N % CHUNK == 0 && TILE_N % CHUNK == 0), "a row of N is whole 16-byte chunks");

struct Loader {
  static constexpr int STEP = THREADS / 8;
  static constexpr int LEFT_ROWS = ceil_div(TILE_M, STEP), RIGHT_ROWS = ceil_div(TILE_N, STEP);
  const Arguments& args;
  const Tile& tile;
  const int chunk = threadIdx.x % 8, first_row = threadIdx.x / 8;
  LeftRow left[LEFT_ROWS];

  INLINE Loader(const Arguments& args, const Tile& tile) : args(args), tile(tile) {
    UNROLL for (int i = 0; i < LEFT_ROWS; ++i) {
      const unsigned row = tile.row + first_row + i * STEP;
      left[i].locate(args, tile, row, row < tile.rows(args));
    }
  }

  INLINE void load_left(char* stage, int k_tile) const {
    const unsigned k = (tile.first_k + k_tile) * TILE_K + chunk * CHUNK;
    const LeftColumn column(args, k);
    // Sources differ in width, so a row's offset then counts rows and not elements.
    const int scale = SOURCES > 1 ? column.source.width : 1;
    UNROLL for (int i = 0; i < LEFT_ROWS; ++i) {
      const int row = first_row + i * STEP;
      bool valid = left[i].has(args, column);
      valid = valid && (K % TILE_K == 0 || k < K);
      if (TILE_M % STEP == 0 || row < TILE_M)
        copy_async<OVERLAPPING>(stage + swizzled(row, chunk),
                                column.source.handle + (valid ? left[i].offset * scale + column.offset : 0), valid);
    }
  }

  INLINE void load_right_rows(char* stage, int k_tile) const {
    constexpr int ACROSS = TILE_N / CHUNK;
    UNROLL for (int first = 0; first < TILE_K * ACROSS; first += THREADS) {
      const int i = first + threadIdx.x, column = i % ACROSS * CHUNK;
      const int k = (tile.first_k + k_tile) * TILE_K + i / ACROSS;
      const bool valid = (N % TILE_N == 0 || tile.column + column < N) && (K % TILE_K == 0 || k < K) &&
                         (!BATCHED || tile.rows(args) > 0);
      if (TILE_K * ACROSS % THREADS == 0 || i < TILE_K * ACROSS)
        copy_async(stage + LEFT_BYTES + i * 16, valid ? tile.right(args) + Index(k) * N + column : args.right(), valid);
    }
  }

  INLINE void load_right(char* stage, int k_tile) const {
    if constexpr (!TRANSPOSED) return load_right_rows(stage, k_tile);
    const int k = (tile.first_k + k_tile) * TILE_K + chunk * CHUNK;
    UNROLL for (int i = 0; i < RIGHT_ROWS; ++i) {
      const int row = first_row + i * STEP;
      const bool valid = (N % TILE_N == 0 || tile.column + row < N) && (K % TILE_K == 0 || k < K) &&
                         (!BATCHED || tile.rows(args) > 0);
      if (TILE_N % STEP == 0 || row < TILE_N)
        copy_async(stage + LEFT_BYTES + swizzled(row, chunk),
                   valid ? tile.right(args) + Index(row) * K + k : args.right(), valid);
    }
  }

  // Starts the first AHEAD stages. Weights need not wait for the kernel before. Here and in a mainloop,
  // each step commits one group of copies, empty past the end of K, so that waits can count groups.
  template <int AHEAD>
  INLINE void start(char* stages) const {
    if (!CONSTANT_RIGHT) wait_for_inputs();
    UNROLL for (int k = 0; k < AHEAD; ++k)
      if (k < tile.k_tiles) load_right(stages + k * STAGE_BYTES, k);
    prefetch_weights(args, tile, AHEAD);
    if (CONSTANT_RIGHT) wait_for_inputs();
    UNROLL for (int k = 0; k < AHEAD; ++k) {
      if (k < tile.k_tiles) load_left(stages + k * STAGE_BYTES, k);
      commit_copies();
    }
  }

  INLINE void load(char* stage, int k_tile) const {
    load_left(stage, k_tile);
    load_right(stage, k_tile);
  }
};
