// The mainloop of plain fused multiply-adds: for exact fp32, and for every type before sm_80.
//
// The threads form SLICES grids of SIDE_M x SIDE_N. Each grid covers the whole tile, and takes every
// SLICES-th chunk of a stage. A thread has every SIDE_M-th row and every SIDE_N-th run of columns,
// where a run is one column, or one chunk if `right` is staged as [K, N].

static_assert(SLICES >= 1 && 8 % SLICES == 0, "the slices share a stage's eight chunks evenly");
static_assert(TRANSPOSED || sizeof(Left) == 4, "a run is spilled in one piece, so it has at most four columns");

struct Accumulator {
  static constexpr int SIDE_N = TILE_N < 64 || SLICES > 1 ? 8 : 16, SIDE_M = THREADS / SLICES / SIDE_N;
  static constexpr int ROWS = TILE_M / SIDE_M, COLUMNS = TILE_N / SIDE_N, RUN = TRANSPOSED ? 1 : CHUNK;
  static_assert(SIDE_M * SIDE_N * SLICES == THREADS, "the threads of a slice form a full grid");
  static_assert(SIDE_M % 4 == 0, "a warp has four rows of that grid");
  static_assert(TILE_M % SIDE_M == 0 && TILE_N % (SIDE_N * RUN) == 0, "the grid of threads divides the tile");

  Sum sums[ACCUMULATORS];
  const int slice = SLICES > 1 ? threadIdx.x / (THREADS / SLICES) : 0;
  // With bits 1 and 4 of the lane for the row, both operands' reads are shared by two lanes of each four.
  // Shared memory serves those twice as fast.
  const int first_row = (threadIdx.x / 32 / (SIDE_N / 8) * 4 + (threadIdx.x >> 1 & 1) + (threadIdx.x >> 3 & 2)) % SIDE_M;
  const int first_run = threadIdx.x / 32 % (SIDE_N / 8) * 8 + (threadIdx.x & 1) + (threadIdx.x >> 1 & 6);

  INLINE Accumulator() {
    UNROLL for (int i = 0; i < ACCUMULATORS; ++i) sums[i] = 0;
  }

  INLINE int column(int j) const { return (first_run + j / RUN * SIDE_N) * RUN + j % RUN; }

  template <typename Value>
  INLINE static Pack<Value, CHUNK> read(const char* shared) {
    return load_pack<CHUNK>(reinterpret_cast<const Value*>(shared));
  }

  INLINE void multiply(const char* stage) {
    const char* right = stage + LEFT_BYTES;
    _Pragma("unroll 2") for (int step = 0; step < 8 / SLICES; ++step) {
      const int chunk = step * SLICES + slice;
      Pack<Left, CHUNK> a[ROWS];
      UNROLL for (int i = 0; i < ROWS; ++i) a[i] = read<Left>(stage + swizzled(first_row + i * SIDE_M, chunk));
      // One read has a chunk of K for one column, or one K for a run of columns.
      UNROLL for (int n = 0; n < COLUMNS; ++n) {
        const int k = n / (COLUMNS / RUN), j = n % (COLUMNS / RUN) * RUN;
        const auto b = read<Right>(right + (TRANSPOSED ? swizzled(column(j), chunk)
                                                       : ((chunk * CHUNK + k) * TILE_N + column(j)) * sizeof(Left)));
        UNROLL for (int e = 0; e < CHUNK; ++e)
          UNROLL for (int i = 0; i < ROWS; ++i)
            sums[i * COLUMNS + j + e % RUN] += widen(a[i].at[TRANSPOSED ? e : k]) * widen(b.at[e]);
      }
    }
  }

  INLINE void spill(Sum* staged) const {
    UNROLL for (int i = 0; i < ROWS; ++i)
      UNROLL for (int j = 0; j < COLUMNS; j += RUN) {
        Sum run[RUN];
        UNROLL for (int e = 0; e < RUN; ++e) run[e] = sums[i * COLUMNS + j + e];
        store_pack(staged + slot(slice * TILE_M + first_row + i * SIDE_M, column(j)), run);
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
