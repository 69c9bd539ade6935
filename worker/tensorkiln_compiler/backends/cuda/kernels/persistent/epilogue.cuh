// Takes a warpgroup's accumulators, through the fused elementwise operators, to the result.
//
// Of every run of 32 columns, a lane finishes eight adjacent ones, in each of its ROWS rows. The
// operands of the next AHEAD runs are in flight meanwhile. If STAGED, a warp puts its results in
// shared memory, from where TMA stores them while the next tile is multiplied.

constexpr int WIDTH = GATED ? TILE_N / 2 : TILE_N;
constexpr int STAGED_BYTES = STAGED ? 2 * TEAM_ROWS * WIDTH * sizeof(Result) : 0;

static_assert(8 % VECTOR == 0 && N % VECTOR == 0, "a lane's eight columns are whole vectors");
static_assert(SIDES == 1 || (DISTANCE % 32 == 0 && TILE_N % (2 * DISTANCE) == 0), "partners are in the same lane");

struct RegisterEpilogue {
  static constexpr int RUNS = WIDTH / 32, ROWS = 2 * FRAGMENTS, VECTORS = 8 / VECTOR;
  static constexpr int SPARE_BYTES = 4 * (192 - FRAGMENTS * TILE_N / 2);
  struct Operands {
    Arguments::ByColumn by_column[VECTORS];
    Arguments::ByRow by_row[ROWS][VECTORS];
  };
  static constexpr int AHEAD = larger(smaller(SPARE_BYTES / int(sizeof(Operands)), RUNS), 1);
  const Arguments& args;
  const Tile tile;
  const int first_row, first_column;
  Index rows[ROWS];
  Operands operands[AHEAD];

  INLINE RegisterEpilogue(const Arguments& args, const Tile& tile, int team_row)
      : args(args), tile(tile), first_row(team_row + threadIdx.x / 32 % 4 * 16), first_column(tile.column / (TILE_N / WIDTH)) {}

  INLINE int column_of(int run, int vector) const { return first_column + run * 32 + threadIdx.x % 4 * 8 + vector * VECTOR; }
  INLINE static bool exists(int column) { return RESULT_N % WIDTH == 0 || column < RESULT_N; }

  INLINE void fetch(int run) {
    Operands& own = operands[run % AHEAD];
    UNROLL for (int vector = 0; vector < VECTORS; ++vector) {
      // Where there is no result, what is read is not used.
      const int column = exists(column_of(run, vector)) ? column_of(run, vector) : 0;
      args.load_by_column(own.by_column[vector], column);
      UNROLL for (int i = 0; i < ROWS; ++i) args.load_by_row(own.by_row[i][vector], larger(rows[i], Index(0)), column);
    }
  }

  INLINE void start() {
    const Rows located(args, tile);
    UNROLL for (int i = 0; i < ROWS; ++i)
      rows[i] = located.result_row(args, tile, first_row + i / 2 * 64 + i % 2 * 8 + threadIdx.x % 32 / 4);
    UNROLL for (int run = 0; run < AHEAD; ++run) fetch(run);
  }

  INLINE void write(const Sum (&sums)[FRAGMENTS][TILE_N / 2], char* staging, const CUtensorMap* map) {
    const int lane = threadIdx.x % 32;
    // A warp has a box of 16 x 32 results for each run and fragment.
    Result* staged = reinterpret_cast<Result*>(staging) + threadIdx.x / 32 * RUNS * FRAGMENTS * 512;
    if (STAGED) wait_for_stored_tiles(), __syncwarp();
    UNROLL for (int run = 0; run < RUNS; ++run) {
      UNROLL for (int i = 0; i < ROWS; ++i) {
        Sum values[SIDES][8];
        UNROLL for (int side = 0; side < SIDES; ++side) {
          UNROLL for (int j = 0; j < 8; ++j)
            values[side][j] = sums[i / 2][product_column(run * 32, side) / 2 + j / 2 * 4 + i % 2 * 2 + j % 2];
          if (!PERMUTED) gather_run(values[side]);
        }
        UNROLL for (int vector = 0; vector < VECTORS; ++vector) {
          const int column = column_of(run, vector);
          Sum anchor[SIDES * VECTOR];
          UNROLL for (int j = 0; j < SIDES * VECTOR; ++j) anchor[j] = values[j / VECTOR][vector * VECTOR + j % VECTOR];
          Result* place = STAGED ? staged + (run * ROWS + i) * 256 + lane * 8 + vector * VECTOR : args.result(rows[i], column);
          const Operands& own = operands[run % AHEAD];
          if (rows[i] >= 0 && exists(column))
            args.finish(place, own.by_column[vector], own.by_row[i][vector], rows[i], column, anchor);
        }
      }
      if (run + AHEAD < RUNS) fetch(run + AHEAD);
    }
#if STAGED
    fence_async_shared();
    __syncwarp();
    const Rows located(args, tile);
    if (lane < RUNS * FRAGMENTS)
      store_tile(staged + lane * 512, map,
                 {first_column + lane / FRAGMENTS * 32, located.first + first_row + lane % FRAGMENTS * 64, located.batch});
#endif
  }
};

// With registers to spare, the first operands are fetched behind the products.
constexpr bool FETCH_EARLY = sizeof(RegisterEpilogue::Operands) <= RegisterEpilogue::SPARE_BYTES;
