// Takes a warpgroup's accumulators, through the fused elementwise operators, to the result.
//
// Of every run of SPAN columns, a lane finishes a quarter, in each of its ROWS rows. A run of bytes has
// 64, since L2 takes as long over a store of one sector as over one of two. The operands of the next runs
// are in flight meanwhile. If STAGED, a warp puts its results in shared memory, from where TMA stores
// them while the next tile is multiplied. Rows that do not start on 16 bytes the warp stores itself, with
// adjacent lanes at adjacent places.

constexpr int WIDTH = GATED ? TILE_N / 2 : TILE_N;
constexpr bool STORES_BY_LANES = STAGED && !STORES_BY_TMA;
constexpr int STAGED_BYTES = STAGED ? 2 * TEAM_ROWS * WIDTH * sizeof(Result) : 0;

static_assert(SPAN / 4 % VECTOR == 0 && N % VECTOR == 0, "a lane's columns are whole vectors");
static_assert(SPAN == 32 || (PERMUTED && SIDES == 1 && TILE_N % SPAN == 0), "only the tensor map orders wider runs");
static_assert(SIDES == 1 || (DISTANCE % 32 == 0 && TILE_N % (2 * DISTANCE) == 0), "partners are in the same lane");

struct RegisterEpilogue {
  static constexpr int RUNS = WIDTH / SPAN, OWN = SPAN / 4, ROWS = 2 * FRAGMENTS, VECTORS = OWN / VECTOR;
  static constexpr int SPARE_BYTES = 4 * (192 - FRAGMENTS * TILE_N / 2);
  // A lone 16-bit operand takes a whole register.
  static constexpr int ROOM = VECTOR == 1 ? 2 : 1;
  static constexpr int ROW_BYTES = ROOM * sizeof(Arguments::ByRow[ROWS][VECTORS]);
  static constexpr int COLUMN_BYTES = ROOM * sizeof(Arguments::ByColumn[VECTORS]);
  // What differs by row comes from further away, so it has the first claim to registers.
  static constexpr int ROWS_AHEAD = larger(smaller((SPARE_BYTES - COLUMN_BYTES) / ROW_BYTES, RUNS), 1);
  static constexpr int COLUMNS_AHEAD = larger(smaller((SPARE_BYTES - ROWS_AHEAD * ROW_BYTES) / COLUMN_BYTES, RUNS), 1);
  const Arguments& args;
  const Tile tile;
  const int first_row, first_column;
  Index rows[ROWS];
  Arguments::ByColumn by_column[COLUMNS_AHEAD][VECTORS];
  Arguments::ByRow by_row[ROWS_AHEAD][ROWS][VECTORS];

  INLINE RegisterEpilogue(const Arguments& args, const Tile& tile, int team_row)
      : args(args), tile(tile), first_row(team_row + threadIdx.x / 32 % 4 * 16), first_column(tile.column / (TILE_N / WIDTH)) {}

  INLINE int column_of(int run, int vector) const { return first_column + run * SPAN + threadIdx.x % 4 * OWN + vector * VECTOR; }
  INLINE static bool exists(int column) { return RESULT_N % WIDTH == 0 || column < RESULT_N; }

  // Once the run before this one is finished. Where there is no result, what is read is not used.
  INLINE void fetch(int run) {
    UNROLL for (int vector = 0; vector < VECTORS; ++vector) {
      auto column = [&](int of) { return exists(column_of(of, vector)) ? column_of(of, vector) : 0; };
      if (const int next = run + COLUMNS_AHEAD - 1; next >= 0 && next < RUNS)
        args.load_by_column(by_column[next % COLUMNS_AHEAD][vector], column(next));
      if (const int next = run + ROWS_AHEAD - 1; next >= 0 && next < RUNS)
        UNROLL for (int i = 0; i < ROWS; ++i) args.load_by_row(by_row[next % ROWS_AHEAD][i][vector], larger(rows[i], Index(0)), column(next));
    }
  }

  INLINE void start() {
    const Rows located(args, tile);
    UNROLL for (int i = 0; i < ROWS; ++i)
      rows[i] = located.result_row(args, tile, first_row + i / 2 * 64 + i % 2 * 8 + threadIdx.x % 32 / 4);
    UNROLL for (int run = 1 - RUNS; run <= 0; ++run) fetch(run);
  }

  INLINE void write(const Sum (&sums)[FRAGMENTS][TILE_N / 2], char* staging, const CUtensorMap* map) {
    const int lane = threadIdx.x % 32;
    // A warp has a box of 16 x SPAN results for each run and fragment.
    Result* staged = reinterpret_cast<Result*>(staging) + threadIdx.x / 32 * RUNS * FRAGMENTS * 16 * SPAN;
    if (STORES_BY_TMA) wait_for_stored_tiles();
    if (STAGED) __syncwarp();
    unrolled<RUNS>([&](auto run) {
      UNROLL for (int i = 0; i < ROWS; ++i) {
        Sum values[SIDES][OWN];
        UNROLL for (int side = 0; side < SIDES; ++side) {
          UNROLL for (int j = 0; j < OWN; ++j)
            values[side][j] = sums[i / 2][product_column(run * SPAN, side) / 2 + j / 2 * 4 + i % 2 * 2 + j % 2];
          if (!PERMUTED) gather_run(values[side]);
        }
        Result* own = staged + (run * ROWS + i) * 8 * SPAN + lane * OWN;
        Pack<Result, OWN> joined = {};
        UNROLL for (int vector = 0; vector < VECTORS; ++vector) {
          const int column = column_of(run, vector);
          Sum anchor[SIDES * VECTOR];
          UNROLL for (int j = 0; j < SIDES * VECTOR; ++j) anchor[j] = values[j / VECTOR][vector * VECTOR + j % VECTOR];
          auto finish = [&](Result* place, Index row, int column) {
            args.finish(place, by_column[run % COLUMNS_AHEAD][vector], by_row[run % ROWS_AHEAD][i][vector], row, column, anchor);
          };
          // A test for each of many narrow vectors would take more registers than there are.
          if constexpr (STORES_BY_LANES) finish(joined.at + vector * VECTOR, larger(rows[i], Index(0)), exists(column) ? column : 0);
          else if (rows[i] >= 0 && exists(column)) finish(STAGED ? own + vector * VECTOR : args.result(rows[i], column), rows[i], column);
        }
        if (STORES_BY_LANES) store_pack(own, joined.at);
      }
      fetch(run + 1);
    });
#if STORES_BY_TMA
    fence_async_shared();
    __syncwarp();
    const Rows located(args, tile);
    if (lane < RUNS * FRAGMENTS)
      store_tile(staged + lane * 16 * SPAN, map,
                 {first_column + lane / FRAGMENTS * SPAN, located.first + first_row + lane % FRAGMENTS * 64, located.batch});
#else
    if constexpr (STORES_BY_LANES) store_rows(staged);
#endif
  }

  INLINE void store_rows(const Result* staged) const {
    const Rows located(args, tile);
    __syncwarp();
    _Pragma("unroll 4") for (int i = 0; i < 16 * FRAGMENTS; ++i) {
      const Index row = located.result_row(args, tile, first_row + i / 16 * 64 + i % 16);
      UNROLL for (int first = 0; first < WIDTH; first += 32 * VECTOR) {
        const int column = first + threadIdx.x % 32 * VECTOR;
        if (row >= 0 && column < WIDTH && exists(first_column + column))
          store_pack(args.result(row, first_column + column),
                     load_pack<VECTOR>(staged + (column / SPAN * 16 * FRAGMENTS + i) * SPAN + column % SPAN).at);
      }
    }
  }
};

// With registers to spare, the first operands are fetched behind the products.
constexpr bool FETCH_EARLY = RegisterEpilogue::ROW_BYTES + RegisterEpilogue::COLUMN_BYTES <= RegisterEpilogue::SPARE_BYTES;
