// The mainloop of mma.sync, from sm_80: for types of 8 and 16 bits, and for fp32 as TF32.
//
// The warps stand two abreast, or all abreast in a tile of 16 rows. A stage is four steps of 32 bytes
// of K. In each, a warp reads its operands with ldmatrix, 16 rows of `left` or two fragments' columns
// of `right` at a time, and multiplies every pair.

struct Accumulator : Fragments<TILE_M == 16 ? THREADS / 32 : 2> {
  static_assert(COLUMNS % 2 == 0, "ldmatrix reads the columns of two fragments at once");

  // Tensor cores cut fp32 short to TF32, which would shrink every layer's result a little. This
  // factor makes up for the mean loss, and is too small to move a number that TF32 holds exactly.
  // Adding half a step to the bits would turn a NaN into zero, and a test for that doubles the cost.
  static constexpr float MEAN_LOSS = 0.5f * LOG2_E / 2048;

  INLINE static void load(unsigned (&fragment)[4], const char* row) {
    load_matrices(fragment, row);
    if (sizeof(Left) == 4)
      UNROLL for (unsigned& bits : fragment) bits = __float_as_uint(__uint_as_float(bits) * (1.0f + MEAN_LOSS));
  }

  INLINE void multiply(const char* stage) {
    UNROLL for (int step = 0; step < 4; ++step) {
      unsigned a[ROWS][4], b[COLUMNS / 2][4];
      UNROLL for (int i = 0; i < ROWS; ++i)
        load(a[i], stage + swizzled(first_row + i * 16 + lane % 16, step * 2 + lane / 16));
      UNROLL for (int j = 0; j < COLUMNS / 2; ++j)
        load(b[j], stage + LEFT_BYTES +
                       swizzled(first_column + j * 16 + lane / 16 * 8 + lane % 8, step * 2 + lane / 8 % 2));
      UNROLL for (int i = 0; i < ROWS; ++i)
        UNROLL for (int j = 0; j < COLUMNS; ++j)
          mma(Left{}, Right{}, sums + (i * COLUMNS + j) * 4, a[i], b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
    }
  }
};

INLINE void mainloop(const Arguments& args, const Tile& tile, char* stages, Accumulator& accumulator,
                     TileEpilogue& epilogue) {
  constexpr int AHEAD = STAGES - 1;
  const Loader loader(args, tile);
  loader.start<AHEAD>(stages);
  if (FETCH_EARLY) epilogue.start(0);
  _Pragma("unroll 1") for (unsigned k = 0; k < tile.k_tiles; ++k) {
    wait_for_copies<AHEAD - 1>();
    __syncthreads();
    if (k + AHEAD < tile.k_tiles) loader.load(stages + (k + AHEAD) % STAGES * STAGE_BYTES, k + AHEAD);
    commit_copies();
    accumulator.multiply(stages + k % STAGES * STAGE_BYTES);
  }
}
