// The tiles of a persistent product, and which block takes each.
//
// A stage is TILE_M rows of `left` and then TILE_N columns of `right`, each with LINE bytes of K.

constexpr int TILE_K = LINE / sizeof(Left);
constexpr int LEFT_BYTES = TILE_M * LINE, RIGHT_BYTES = TILE_N * LINE, STAGE_BYTES = LEFT_BYTES + RIGHT_BYTES;
constexpr int N_TILES = ceil_div(N, TILE_N);
// A warpgroup's rows, which it multiplies 64 at a time.
constexpr int TEAM_ROWS = TURNS ? TILE_M : TILE_M / 2, FRAGMENTS = TEAM_ROWS / 64;

static_assert(sizeof(Left) == sizeof(Right) && sizeof(Left) <= 2, "both operands have 8 or 16 bits");
static_assert(TEAM_ROWS % 64 == 0 && TILE_N % 32 == 0 && TILE_N <= 256, "a warpgroup has whole products of 64 rows");
static_assert(FRAGMENTS * TILE_N / 2 <= 192, "the accumulators fit in a thread's registers");
static_assert(LINE == 128 || (LINE == 64 && TRANSPOSED), "a line is as wide as a swizzle");
static_assert(STAGES >= 2, "a stage is released only after the next one is full");
static_assert(CLUSTER == 1 || !BATCHED, "the blocks of a cluster have the same `right`");

// The products of 32 bytes that a stage takes. Beyond a shorter run, `left` has only zeros.
constexpr int steps_for(int run) { return smaller(ceil_div(run * sizeof(Left), 32), LINE / 32); }

// `row` counts tiles, and may be beyond the last in a cluster. `column` counts columns.
struct Tile {
  unsigned row;
  int group, column;
};

// They come in bands of rows, and down each band's columns. So those in hand at one time are a
// squarish patch of the result, whose operands stay in L2.
struct Tiles {
  static constexpr unsigned BAND = larger(2048 / (TILE_M * CLUSTER), 1), ACROSS = N_TILES * GROUPS;
  int rank;
  unsigned down, count, first, step;

  INLINE Tiles(const Arguments& args, int row_tiles) {
    rank = blockIdx.x % CLUSTER;
    down = ceil_div(row_tiles, CLUSTER), count = down * ACROSS;
    // On a smaller card than the target, the blocks that would have to wait have nothing to do.
    step = larger(smaller(int(gridDim.x), multiprocessor_count()) / CLUSTER, 1);
    first = blockIdx.x / CLUSTER < step ? blockIdx.x / CLUSTER : count;
  }

  INLINE Tile operator[](unsigned number) const {
    const unsigned top = number / (BAND * ACROSS) * BAND, within = number % (BAND * ACROSS);
    const unsigned height = smaller(BAND, down - top), column = within / height;
    return {(top + within % height) * CLUSTER + rank, int(column / N_TILES), int(column % N_TILES * TILE_N)};
  }
};
