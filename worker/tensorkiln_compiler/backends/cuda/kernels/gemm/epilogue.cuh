// Takes a tile from the accumulators, through the fused elementwise operators, to the result.
//
// Every mainloop spills its accumulators to shared memory, so one epilogue serves all their layouts.
// Each of a cluster's SPLIT blocks finishes its share of the tile's rows, adding up the parts of K
// from every block and slice. A thread keeps to one VECTOR of columns, and has the operands of BATCH
// rows in flight at a time.

static_assert(VECTOR == 1 || VECTOR == 2 || VECTOR == 4 || VECTOR == 8, "a vector lies within a run of eight columns");
static_assert(N % VECTOR == 0, "a row of the result is whole vectors");
static_assert(SIDES == 1 || TILE_N % (2 * DISTANCE) == 0, "partners are in the same tile");
static_assert(EPILOGUE_BATCH >= 1, "the epilogue takes at least one row at a time");

// A small tile has the registers to fetch its epilogue's operands behind the product.
constexpr bool FETCH_EARLY = ACCUMULATORS <= 32;

struct TileEpilogue {
  static constexpr int WIDTH = GATED ? TILE_N / 2 : TILE_N;
  static constexpr int ACROSS = smaller(WIDTH / VECTOR, THREADS), DOWN = THREADS / ACROSS;
  static constexpr int PASSES = ceil_div(WIDTH / VECTOR, ACROSS), SHARE = ceil_div(TILE_M, SPLIT);
  static constexpr int STEPS = ceil_div(SHARE, DOWN), BATCH = smaller(STEPS, EPILOGUE_BATCH);
  const Arguments& args;
  const Tile& tile;
  int column, first_row, end_row;
  Arguments::ByColumn by_column;
  Arguments::ByRow by_row[BATCH];

  INLINE Index result_row(int row) const {
    if constexpr (UPSAMPLED) return args.upsampled_row(tile.row + row, tile.group);
    return tile.batch * args.rows() + tile.row + row;
  }

  INLINE int column_in_group() const { return tile.column / (TILE_N / WIDTH) + column; }
  INLINE int result_column() const { return (UPSAMPLED ? 0 : tile.group * N) + column_in_group(); }

  INLINE void start(int pass) {
    column = (pass * ACROSS + threadIdx.x % ACROSS) * VECTOR;
    first_row = tile.rank * SHARE + threadIdx.x / ACROSS;
    const bool works = threadIdx.x < ACROSS * DOWN && column < WIDTH && column_in_group() < RESULT_N;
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
  INLINE void write(const Sum* staged) {
    constexpr int PIECE = smaller(VECTOR, 4);
    _Pragma("unroll 1") for (int done = 0; done < PASSES * ceil_div(STEPS, BATCH); ++done) {
      const int step = done % ceil_div(STEPS, BATCH) * BATCH;
      if (step) fetch(step);
      else if (PASSES > 1 && done) start(done / ceil_div(STEPS, BATCH));
      UNROLL for (int i = 0; i < BATCH; ++i) {
        const int row = first_row + (step + i) * DOWN;
        if (row >= end_row) break;
        Sum sums[SIDES * VECTOR];
        UNROLL for (int part = 0; part < SPLIT * SLICES; ++part)
          UNROLL for (int j = 0; j < SIDES * VECTOR; j += PIECE) {
            const Sum* source = staged + slot(part % SLICES * TILE_M + row, product_column(column, j / VECTOR) + j % VECTOR);
            if constexpr (SPLIT > 1) source = in_block(source, part / SLICES);
            const auto piece = load_pack<PIECE>(source);
            UNROLL for (int k = 0; k < PIECE; ++k) sums[j + k] = part ? sums[j + k] + piece.at[k] : piece.at[k];
          }
        args.store(by_column, by_row[i], result_row(row), result_column(), sums);
      }
    }
  }
};
