// The accumulators of tensor cores, which mma.sync and wgmma lay out alike.
//
// The warps form a WARPS_M x WARPS_N grid over the tile, and each has ROWS x COLUMNS fragments of
// 16 x 8. Of a fragment, lane l holds two adjacent columns from l % 4 * 2, in rows l / 4 and l / 4 + 8.

static_assert(TRANSPOSED, "tensor cores read `right` as [N, K]");
static_assert(SLICES == 1, "only plain FMAs share a stage between slices");

template <int WARPS_N>
struct Fragments {
  static constexpr int WARPS_M = THREADS / 32 / WARPS_N;
  static constexpr int ROWS = TILE_M / WARPS_M / 16, COLUMNS = TILE_N / WARPS_N / 8;
  static_assert(WARPS_M * WARPS_N * 32 == THREADS, "the warps form a full grid");
  static_assert(TILE_M % (WARPS_M * 16) == 0 && TILE_N % (WARPS_N * 8) == 0, "a warp has whole fragments of 16 x 8");

  Sum sums[ACCUMULATORS];
  const int lane = threadIdx.x % 32;
  const int first_row = threadIdx.x / 32 / WARPS_N * ROWS * 16;
  const int first_column = threadIdx.x / 32 % WARPS_N * COLUMNS * 8;

  INLINE Fragments() {
    UNROLL for (int i = 0; i < ACCUMULATORS; ++i) sums[i] = 0;
  }

  INLINE void spill(Sum* staged) const {
    Sum* corner = staged + slot(first_row + lane / 4, first_column + lane % 4 * 2);
    UNROLL for (int i = 0; i < 2 * ROWS; ++i)
      UNROLL for (int j = 0; j < COLUMNS; ++j) {
        const int first = (i / 2 * COLUMNS + j) * 4 + i % 2 * 2;
        const Sum pair[2] = {sums[first], sums[first + 1]};
        store_pack(corner + i * 8 * PITCH + j * 4, pair);
      }
  }
};
