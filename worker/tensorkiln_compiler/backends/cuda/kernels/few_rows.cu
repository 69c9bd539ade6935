// A product of 1 to 16 rows with constant weights, at the speed at which memory gives those.
//
// A block has TILES tiles of columns, and the SLICES warps of a tile take the steps of K in turn. The
// weights are the tensor cores' left operand. Each warp copies its own to shared memory, RING steps
// ahead: loads into registers share so few counters that a wait for the oldest is one for the newest.
// The first are on their way while the kernel before still runs. Up to HELD rows are copied to shared
// memory too, and normalized there if NORMED. More are read where they are, as `left`.
//
//   dense.cuh, packed.cuh  `Weights`: how a step is loaded and multiplied
//   rows.cuh               `hold_rows`
//   caches.cuh             the EPILOGUE where some columns go to a cache

constexpr int COLUMNS = TILES * WIDTH, PARTS_PITCH = COLUMNS + 4;
constexpr int RESULTS = GATED ? COLUMNS / 2 : COLUMNS;
constexpr int TURNS = ceil_div(Weights::STEPS, SLICES);
// Steps that are multiplied together, so that their instructions can overlap.
constexpr int AT_ONCE = RING % 2 == 0 && RING >= 6 ? 2 : 1;

static_assert(SLICES * TILES * 32 == THREADS && VECTOR == 1, "the warps form a full grid");

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) few_rows(PARAMETERS) {
  const Arguments args{ARGUMENTS};
  Weights::Step* ring = reinterpret_cast<Weights::Step*>(shared_memory(16));
  // The warps' sums take the ring's place at the end.
  float *parts = reinterpret_cast<float*>(ring), *scratch = parts + BUFFER_BYTES / 4;
  Left* held = reinterpret_cast<Left*>(scratch + THREADS);
  const int lane = threadIdx.x % 32, slice = threadIdx.x / 32 % SLICES, tile = threadIdx.x / 32 / SLICES;
  const int rows = args.rows();
  const Weights weights(args, blockIdx.x * TILES + tile);
  UNROLL for (int turn = 0; turn < RING; ++turn) weights.load(ring[turn], slice, turn * SLICES), commit_copies();
  Affine affine(args);
  wait_for_inputs();

  // A thread finishes one column of the block, in every few rows.
  const int own = threadIdx.x % RESULTS, own_tile = own / (RESULTS / TILES), own_place = own % (RESULTS / TILES);
  const int own_number = blockIdx.x * TILES + own_tile;
  const int column = GATED ? own_number * (WIDTH / 2) + own_place : column_of(own_number, own_place);
  int row = column < RESULT_N ? threadIdx.x / RESULTS : rows;
  EPILOGUE epilogue;
  if (row < rows) epilogue.load(args, row, column);

  const bool holds = rows <= HELD;
  if (holds) hold_rows(args, affine, held, scratch);

  auto multiply = [&](auto halves, auto is_usual, const Left* first_row, int pitch) {
    constexpr int HALVES = halves;
    // The usual call goes round the ring unrolled, where every address is a constant away from the last round's.
    constexpr int UNROLLED = is_usual ? RING : 1;
    const int own_k = slice * Weights::DEPTH + lane % 4 * smaller(Weights::DEPTH / 4, 8);
    const Left* left[HALVES];
    UNROLL for (int half = 0; half < HALVES; ++half) left[half] = first_row + smaller(half * 8 + lane / 4, rows - 1) * pitch + own_k;
    float sums[HALVES][larger(WIDTH / 4, 4)] = {};
    _Pragma("unroll 1") for (int turn = 0; turn < TURNS; turn += RING) {
      _Pragma("unroll (UNROLLED)") for (int place = 0; place < RING; place += AT_ONCE) {
        if (TURNS % RING && place >= TURNS % RING && turn + RING > TURNS) break;
        wait_for_copies<RING - AT_ONCE>();
        if (Weights::SHARED) __syncwarp();
        UNROLL for (int at = place; at < place + AT_ONCE; ++at)
          UNROLL for (int half = 0; half < HALVES; ++half)
            if (const int step = (turn + at) * SLICES + slice; Weights::STEPS % (AT_ONCE * SLICES) == 0 || step < Weights::STEPS)
              weights.multiply(sums[half], ring[at], left[half] + at * SLICES * Weights::DEPTH, step);
        if (Weights::SHARED) __syncwarp();
        UNROLL for (int at = place; at < place + AT_ONCE; ++at) {
          if (TURNS > RING) weights.load(ring[at], turn * SLICES + slice, (at + RING) * SLICES);
          commit_copies();
        }
      }
      UNROLL for (auto& row : left) row += RING * SLICES * Weights::DEPTH;
    }
    __syncthreads();
    UNROLL for (int half = 0; half < HALVES; ++half)
      UNROLL for (int i = 0; i < WIDTH / 4; ++i)
        parts[(slice * 16 + half * 8 + lane % 4 * 2 + i % 2) * PARTS_PITCH + tile * WIDTH + Weights::place(i / 2)] = sums[half][i];
  };
  const Left* first_row = holds ? held : args.left();
  if (MOST_ROWS > 8 && rows > 8) multiply(Number<2>{}, Number<false>{}, first_row, holds ? HELD_PITCH : K);
  else if (holds) multiply(Number<1>{}, Number<true>{}, held, HELD_PITCH);
  else multiply(Number<1>{}, Number<false>{}, args.left(), K);
  __syncthreads();

  while (row < rows) {
    float totals[SIDES] = {};
    UNROLL for (int side = 0; side < SIDES; ++side)
      UNROLL for (int part = 0; part < SLICES; ++part)
        totals[side] += parts[(part * 16 + row) * PARTS_PITCH + own_tile * WIDTH + (own_place ^ side * (WIDTH / 2))];
    epilogue.store(args, row, column, totals);
    if ((row += THREADS / RESULTS) < rows) epilogue.load(args, row, column);
  }
}
