// result[M, N] = left[M, K] * right[N, K], and convolution as the same product, with each row of
// `left` gathered from the pixels under one window of an NHWC image.
//
// A block computes a TILE_M x TILE_N tile. K passes through STAGES buffers of shared memory, 128
// bytes of each row at a time; within a row, the 16-byte chunks are permuted by the row's low three
// bits, the layout that ldmatrix reads without conflicts and that TMA and wgmma call SWIZZLE_128B.
// MATH picks plain FMAs, mma.sync or wgmma. With TMA one extra warp feeds the others.
// Unless TRANSPOSED, `right` is [K, N] and is staged as it lies, which only plain FMAs can read.
//
// SPLIT blocks of a cluster can share a tile, each taking a part of K, and with FMAs so can SLICES
// groups of a block's threads, each taking some chunks of every stage. The sums go through shared
// memory, where the parts are added up and each thread takes whole vectors to the epilogue.

constexpr int CHUNK = 16 / sizeof(Element);
constexpr int TILE_K = 8 * CHUNK;
constexpr int K_TILES = ceil_div(K, TILE_K);
constexpr int N_TILES = ceil_div(N, TILE_N);
constexpr int LEFT_BYTES = TILE_M * 128, STAGE_BYTES = LEFT_BYTES + TILE_N * 128;
constexpr int SUMS = TILE_M * TILE_N * SLICES / THREADS;
constexpr int PITCH = TILE_N + 8;

INLINE int swizzled(int row, int chunk) { return row * 128 + (chunk ^ (row & 7)) * 16; }

// Where a sum waits for the epilogue. The two halves of each run of eight columns lie apart, so that
// neither the writes nor the 16-byte reads meet in a bank.
INLINE int slot(int row, int column) {
  return row * PITCH + column / 8 * 4 + column % 4 + (column & 4 ? TILE_N / 2 + 4 : 0);
}

// The part of the product that a block computes.
struct Tile {
  int rank, group, row, column, first_k, k_tiles;
  Index batch;

  INLINE Tile(const Arguments& args) {
    unsigned id = blockIdx.x;
    rank = id % SPLIT, id /= SPLIT;
    column = id % N_TILES * TILE_N, id /= N_TILES;
    group = id % GROUPS, id /= GROUPS;
    const unsigned m_tiles = larger(ceil_div(args.rows(), TILE_M), 1);
    row = (BATCHED ? id % m_tiles : id) * TILE_M;
    batch = BATCHED ? id / m_tiles : 0;
    first_k = rank * K_TILES / SPLIT;
    k_tiles = K_TILES % SPLIT ? (rank + 1) * K_TILES / SPLIT - first_k : K_TILES / SPLIT;
  }

  INLINE int rows(const Arguments& args) const {
    return BATCHED && batch >= args.batches() ? 0 : args.rows();
  }

  INLINE const Element* right(const Arguments& args) const {
    return args.right() + (batch + group) * N * Index(K) + column * Index(TRANSPOSED ? K : 1);
  }
};

// Copies with cp.async. Each thread has one chunk of every STEP-th row.
struct Loader {
  static constexpr int STEP = THREADS / 8;
  static constexpr int LEFT_ROWS = ceil_div(TILE_M, STEP), RIGHT_ROWS = ceil_div(TILE_N, STEP);
  const Arguments& args;
  const Tile& tile;
  const int chunk = threadIdx.x % 8, first_row = threadIdx.x / 8;
  Index offset[LEFT_ROWS];
  int top[LEFT_ROWS], left[LEFT_ROWS];

  INLINE Loader(const Arguments& args, const Tile& tile) : args(args), tile(tile) {
    UNROLL for (int i = 0; i < LEFT_ROWS; ++i) {
      const unsigned row = tile.row + first_row + i * STEP;
      const bool exists = row < tile.rows(args);
#if CONVOLUTION
      const unsigned width = args.out_width(), height = args.out_height();
      top[i] = int(row / width % height) * STRIDE_Y - PAD_TOP;
      left[i] = int(row % width) * STRIDE_X - PAD_LEFT;
      const Index image = row / width / height;
      const Index pixel = (image * args.height() + top[i]) * args.width() + left[i];
      offset[i] = (pixel * GROUPS + tile.group) * CHANNELS;
      if (!exists) top[i] = -(1 << 30);
#else
      top[i] = exists;
      offset[i] = (tile.batch * args.rows() + Index(row)) * K;
#endif
    }
  }

  INLINE void load_left(char* stage, int k_tile) const {
    const unsigned k = (tile.first_k + k_tile) * TILE_K + chunk * CHUNK;
#if CONVOLUTION
    const int y = k / CHANNELS / WINDOW_X * DILATION_Y, x = k / CHANNELS % WINDOW_X * DILATION_X;
    const Index step = (Index(y) * args.width() + x) * (GROUPS * CHANNELS) + int(k % CHANNELS);
#else
    const Index step = k;
#endif
    UNROLL for (int i = 0; i < LEFT_ROWS; ++i) {
      const int row = first_row + i * STEP;
#if CONVOLUTION
      bool valid = unsigned(top[i] + y) < args.height() && unsigned(left[i] + x) < args.width();
#else
      bool valid = top[i];
#endif
      valid = valid && (K % TILE_K == 0 || k < K);
      if (TILE_M % STEP == 0 || row < TILE_M)
        copy_async<OVERLAPPING>(stage + swizzled(row, chunk), args.left() + (valid ? offset[i] + step : 0), valid);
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
};

struct Math {
  float sums[SUMS];

  INLINE Math() {
    UNROLL for (int i = 0; i < SUMS; ++i) sums[i] = 0.0f;
  }

#if MATH == MATH_FMA
  // A thread has every SIDE_M-th row, and every SIDE_N-th run of columns.
  static constexpr int SIDE_N = TILE_N < 64 || SLICES > 1 ? 8 : 16, SIDE_M = THREADS / SLICES / SIDE_N;
  static constexpr int ROWS = TILE_M / SIDE_M, COLUMNS = TILE_N / SIDE_N, RUN = TRANSPOSED ? 1 : CHUNK;
  const int slice = SLICES > 1 ? threadIdx.x / (THREADS / SLICES) : 0;
  const int first_row = threadIdx.x / SIDE_N % SIDE_M, first_run = threadIdx.x % SIDE_N;

  INLINE int column(int j) const { return (first_run + j / RUN * SIDE_N) * RUN + j % RUN; }

  INLINE static Pack<Element, CHUNK> read(const char* shared) {
    return load_pack<CHUNK>(reinterpret_cast<const Element*>(shared));
  }

  INLINE void multiply(const char* stage) {
    const char* right = stage + LEFT_BYTES;
    _Pragma("unroll 2") for (int step = 0; step < 8 / SLICES; ++step) {
      const int chunk = step * SLICES + slice;
      Pack<Element, CHUNK> a[ROWS];
      UNROLL for (int i = 0; i < ROWS; ++i) a[i] = read(stage + swizzled(first_row + i * SIDE_M, chunk));
      // One read has a chunk of K for one column, or one K for a run of columns.
      UNROLL for (int n = 0; n < COLUMNS; ++n) {
        const int k = n / (COLUMNS / RUN), j = n % (COLUMNS / RUN) * RUN;
        const auto b = read(right + (TRANSPOSED ? swizzled(column(j), chunk)
                                                : ((chunk * CHUNK + k) * TILE_N + column(j)) * sizeof(Element)));
        UNROLL for (int e = 0; e < CHUNK; ++e)
          UNROLL for (int i = 0; i < ROWS; ++i)
            sums[i * COLUMNS + j + e % RUN] += widen(a[i].at[TRANSPOSED ? e : k]) * widen(b.at[e]);
      }
    }
  }

  INLINE void spill(float* staged) const {
    UNROLL for (int i = 0; i < ROWS; ++i)
      UNROLL for (int j = 0; j < COLUMNS; j += RUN) {
        float run[RUN];
        UNROLL for (int e = 0; e < RUN; ++e) run[e] = sums[i * COLUMNS + j + e];
        store_pack(staged + slot(slice * TILE_M + first_row + i * SIDE_M, column(j)), run);
      }
  }
#else
  // A warp has ROWS x COLUMNS fragments of 16 x 8.
  static constexpr int WARPS_N = MATH == MATH_WGMMA ? 1 : TILE_M == 16 ? THREADS / 32 : 2;
  static constexpr int WARPS_M = THREADS / 32 / WARPS_N;
  static constexpr int ROWS = TILE_M / WARPS_M / 16, COLUMNS = TILE_N / WARPS_N / 8;
  const int lane = threadIdx.x % 32;
  const int first_row = threadIdx.x / 32 / WARPS_N * ROWS * 16;
  const int first_column = threadIdx.x / 32 % WARPS_N * COLUMNS * 8;

#if MATH == MATH_WGMMA
  INLINE void multiply(const char* stage) {
    const int warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0);
    start_wgmma(sums, stage + warpgroup * 64 * 128, stage + LEFT_BYTES);
  }
#else
  // Tensor cores cut fp32 short to TF32, which would shrink every layer's result a little. This
  // factor makes up for the mean loss, and is too small to move a number that TF32 holds exactly.
  // Adding half a step to the bits would turn a NaN into zero, and a test for that doubles the cost.
  static constexpr float MEAN_LOSS = 0.5f * LOG2_E / 2048;

  INLINE static void load(unsigned (&fragment)[4], const char* row) {
    load_matrices(fragment, row);
    if (sizeof(Element) == 4)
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
          mma(Element{}, sums + (i * COLUMNS + j) * 4, a[i], b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
    }
  }
#endif

  INLINE void spill(float* staged) const {
    float* corner = staged + slot(first_row + lane / 4, first_column + lane % 4 * 2);
    UNROLL for (int i = 0; i < 2 * ROWS; ++i)
      UNROLL for (int j = 0; j < COLUMNS; ++j) {
        const int first = (i / 2 * COLUMNS + j) * 4 + i % 2 * 2;
        const float pair[2] = {sums[first], sums[first + 1]};
        store_pack(corner + i * 8 * PITCH + j * 4, pair);
      }
  }
#endif

  template <int PENDING>
  INLINE void wait() {
#if MATH == MATH_WGMMA
    wait_for_wgmma<PENDING>(sums);
#endif
  }
};

// Takes this block's share of the tile's rows through the epilogue. A thread keeps to one vector of
// columns, and has the operands of BATCH rows in flight at a time.
struct Writer {
  static constexpr int ACROSS = smaller(TILE_N / VECTOR, THREADS), DOWN = THREADS / ACROSS;
  static constexpr int PASSES = ceil_div(TILE_N / VECTOR, ACROSS), SHARE = ceil_div(TILE_M, SPLIT);
  static constexpr int STEPS = ceil_div(SHARE, DOWN), BATCH = smaller(STEPS, EPILOGUE_BATCH);
  const Arguments& args;
  const Tile& tile;
  int column, first_row, end_row;
  Arguments::ByColumn by_column;
  Arguments::ByRow by_row[BATCH];

  INLINE Index result_row(int row) const { return tile.batch * args.rows() + tile.row + row; }
  INLINE int result_column() const { return tile.group * N + tile.column + column; }

  INLINE void start(int pass) {
    column = (pass * ACROSS + threadIdx.x % ACROSS) * VECTOR;
    first_row = tile.rank * SHARE + threadIdx.x / ACROSS;
    const bool works = threadIdx.x < ACROSS * DOWN && column < TILE_N && tile.column + column < N;
    end_row = works ? smaller(smaller((tile.rank + 1) * SHARE, TILE_M), tile.rows(args) - tile.row) : 0;
    args.load_by_column(by_column, works ? result_column() : 0);
    fetch(0);
  }

  INLINE void fetch(int step) {
    UNROLL for (int i = 0; i < BATCH; ++i) {
      by_row[i] = {};
      if (const int row = first_row + (step + i) * DOWN; row < end_row)
        args.load_by_row(by_row[i], result_row(row), result_column());
    }
  }

  // The first pass must have been started.
  INLINE void write(const float* staged) {
    constexpr int PIECE = smaller(VECTOR, 4);
    _Pragma("unroll 1") for (int done = 0; done < PASSES * ceil_div(STEPS, BATCH); ++done) {
      const int step = done % ceil_div(STEPS, BATCH) * BATCH;
      if (step) fetch(step);
      else if (PASSES > 1 && done) start(done / ceil_div(STEPS, BATCH));
      UNROLL for (int i = 0; i < BATCH; ++i) {
        const int row = first_row + (step + i) * DOWN;
        if (row >= end_row) break;
        float sums[VECTOR];
        UNROLL for (int part = 0; part < SPLIT * SLICES; ++part)
          UNROLL for (int j = 0; j < VECTOR; j += PIECE) {
            const float* source = staged + slot(part % SLICES * TILE_M + row, column + j);
            if constexpr (SPLIT > 1) source = in_block(source, part / SLICES);
            const auto piece = load_pack<PIECE>(source);
            UNROLL for (int k = 0; k < PIECE; ++k) sums[j + k] = part ? sums[j + k] + piece.at[k] : piece.at[k];
          }
        args.store(by_column, by_row[i], result_row(row), result_column(), sums);
      }
    }
  }
};

// While the kernel before still runs, the first row of tiles fetches the weights that shared
// memory has no room for yet.
INLINE void prefetch_weights(const Arguments& args, const Tile& tile, int staged_tiles) {
  if (!CONSTANT_RIGHT || !TRANSPOSED || tile.row) return;
  const int lines = tile.k_tiles - staged_tiles;
  for (int i = threadIdx.x; i < lines * smaller(TILE_N, N - tile.column); i += THREADS)
    prefetch_line(tile.right(args) + Index(i / lines) * K + (tile.first_k + staged_tiles + i % lines) * TILE_K);
}

// A small tile has the registers to fetch its epilogue's operands behind the product.
constexpr bool FETCH_EARLY = SUMS <= 32;

#if TMA
INLINE void feed(const Tile& tile, char* stages, Barrier* full, Barrier* empty,
                 const CUtensorMap* left, const CUtensorMap* right) {
  auto load_left = [&](int stage, int k) {
    copy_tile(stages + stage * STAGE_BYTES, left, (tile.first_k + k) * TILE_K, tile.row, full + stage);
  };
  auto load_right = [&](int stage, int k) {
    arrive_expecting(full + stage, STAGE_BYTES);
    copy_tile(stages + stage * STAGE_BYTES + LEFT_BYTES, right, (tile.first_k + k) * TILE_K, tile.column,
              full + stage);
  };
  const int first = smaller(STAGES, tile.k_tiles);
  prefetch_map(left);
  if (!CONSTANT_RIGHT) wait_for_inputs();
  for (int k = 0; k < first; ++k) load_right(k, k);
  if (CONSTANT_RIGHT) wait_for_inputs();
  for (int k = 0; k < first; ++k) load_left(k, k);
  for (unsigned k = first; k < tile.k_tiles; ++k) {
    wait_for_phase(empty + k % STAGES, (k / STAGES - 1) & 1);
    load_right(k % STAGES, k);
    load_left(k % STAGES, k);
  }
}

INLINE void accumulate(const Arguments& args, const Tile& tile, char* stages, Math& math, Writer& writer,
                       const CUtensorMap* left, const CUtensorMap* right) {
  Barrier* full = reinterpret_cast<Barrier*>(stages + BARRIER_OFFSET);
  Barrier* empty = full + STAGES;
  if (threadIdx.x == THREADS) {
    prefetch_map(right);
    for (int stage = 0; stage < STAGES; ++stage) {
      init_barrier(full + stage, 1);
      init_barrier(empty + stage, THREADS / 32);
    }
    fence_async_shared();
  }
  __syncthreads();
  if (__shfl_sync(~0u, threadIdx.x / 128, 0) == THREADS / 128) {
    if (threadIdx.x == THREADS) feed(tile, stages, full, empty, left, right);
    __syncwarp();
    return;
  }
  prefetch_weights(args, tile, STAGES);
  wait_for_inputs();
  if (FETCH_EARLY) writer.start(0);
  _Pragma("unroll 1") for (unsigned k = 0; k < tile.k_tiles; ++k) {
    wait_for_phase(full + k % STAGES, k / STAGES & 1);
    math.multiply(stages + k % STAGES * STAGE_BYTES);
    math.wait<1>();
    if (k && threadIdx.x % 32 == 0) arrive(empty + (k - 1) % STAGES);
  }
  math.wait<0>();
}
#else
INLINE void accumulate(const Arguments& args, const Tile& tile, char* stages, Math& math, Writer& writer) {
  // With stages to spare, one wgmma stays in flight across the barrier, and its stage stays busy.
  constexpr int BUSY = MATH == MATH_WGMMA && STAGES > 3, AHEAD = STAGES - 1 - BUSY;
  const Loader loader(args, tile);
  if (!CONSTANT_RIGHT) wait_for_inputs();
  UNROLL for (int k = 0; k < AHEAD; ++k)
    if (k < tile.k_tiles) loader.load_right(stages + k * STAGE_BYTES, k);
  prefetch_weights(args, tile, AHEAD);
  if (CONSTANT_RIGHT) wait_for_inputs();
  UNROLL for (int k = 0; k < AHEAD; ++k) {
    if (k < tile.k_tiles) loader.load_left(stages + k * STAGE_BYTES, k);
    commit_copies();
  }
  if (FETCH_EARLY) writer.start(0);
  _Pragma("unroll 1") for (unsigned k = 0; k < tile.k_tiles; ++k) {
    wait_for_copies<AHEAD - 1>();
    if constexpr (MATH == MATH_WGMMA) fence_async_shared();
    __syncthreads();
    if (MATH == MATH_WGMMA) math.multiply(stages + k % STAGES * STAGE_BYTES);
    if (k + AHEAD < tile.k_tiles) {
      char* stage = stages + (k + AHEAD) % STAGES * STAGE_BYTES;
      loader.load_left(stage, k + AHEAD);
      loader.load_right(stage, k + AHEAD);
    }
    commit_copies();
    if (MATH != MATH_WGMMA) math.multiply(stages + k % STAGES * STAGE_BYTES);
    math.wait<BUSY>();
  }
  math.wait<0>();
}
#endif

extern "C" __global__ void __launch_bounds__(THREADS + 32 * TMA, RESIDENT) gemm(PARAMETERS) {
  const Arguments args{ARGUMENTS};
  const Tile tile(args);
  char* stages = shared_memory(1024);
  Math math;
  Writer writer{args, tile};
#if TMA
  accumulate(args, tile, stages, math, writer, &map0, &map1);
#else
  accumulate(args, tile, stages, math, writer);
#endif
  const bool computes = !TMA || threadIdx.x < THREADS;
  float* staged = reinterpret_cast<float*>(stages);
  __syncthreads();
  if (computes) math.spill(staged);
  if constexpr (SPLIT > 1) sync_cluster(); else __syncthreads();
  if (computes && !FETCH_EARLY) writer.start(0);
  if (computes) writer.write(staged);
  // No block may end while another still reads its shared memory.
  if constexpr (SPLIT > 1) __syncwarp(), meet_cluster();
}
