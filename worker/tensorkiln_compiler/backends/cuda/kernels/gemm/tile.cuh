// The part of the product that a block computes, and how it lies in shared memory.
//
// A block computes a TILE_M x TILE_N tile of the result. K passes through STAGES buffers, 128 bytes
// of each row at a time: a stage is TILE_M rows of `left`, then TILE_N rows of `right`. Within a row,
// the 16-byte chunks are permuted by the row's low three bits. ldmatrix reads that layout without
// bank conflicts, and TMA and wgmma call it SWIZZLE_128B.
//
// After the mainloop the same memory holds the accumulators, as SLICES tiles of 32 bits.

constexpr int CHUNK = 16 / sizeof(Left);
constexpr int TILE_K = 8 * CHUNK;
constexpr int K_TILES = ceil_div(K, TILE_K);
constexpr int N_TILES = ceil_div(N, TILE_N);
constexpr int LEFT_BYTES = TILE_M * 128, STAGE_BYTES = LEFT_BYTES + TILE_N * 128;
constexpr int ACCUMULATORS = TILE_M * TILE_N * SLICES / THREADS;  // Of one thread.
constexpr int PITCH = TILE_N + 8;

static_assert(sizeof(Left) == sizeof(Right) && sizeof(Left) <= 4, "both operands have 8, 16 or 32 bits");
static_assert(K % CHUNK == 0, "a row of K is whole 16-byte chunks");
static_assert(TILE_M % 8 == 0 && TILE_N % 8 == 0, "a tile is whole groups of the swizzle's eight rows");
static_assert(THREADS % 32 == 0, "a block is whole warps");
static_assert(TILE_M * TILE_N * SLICES % THREADS == 0, "the threads share the tile evenly");
static_assert(1 <= SPLIT && SPLIT <= 8, "a cluster has at most eight blocks");
static_assert(!BATCHED || GROUPS == 1, "a product has batches or groups, not both");
static_assert(smaller(STAGES, ceil_div(K_TILES, SPLIT)) * STAGE_BYTES <= BUFFER_BYTES,
              "shared memory holds every stage that is filled");
static_assert(SLICES * TILE_M * PITCH * sizeof(Sum) <= BUFFER_BYTES, "shared memory holds the accumulators");

INLINE int swizzled(int row, int chunk) { return row * 128 + (chunk ^ (row & 7)) * 16; }

// Where an accumulator waits for the epilogue. The two halves of each run of eight columns lie apart,
// so that neither the writes nor the 16-byte reads meet in a bank.
INLINE int slot(int row, int column) {
  return row * PITCH + column / 8 * 4 + column % 4 + (column & 4 ? TILE_N / 2 + 4 : 0);
}

// Blocks count through the parts of K first, then the columns, groups, rows and batches.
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

  INLINE const Right* right(const Arguments& args) const {
    return args.right() + (batch + group) * N * Index(K) + column * Index(TRANSPOSED ? K : 1);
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
