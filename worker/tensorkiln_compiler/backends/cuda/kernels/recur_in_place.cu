// All steps of an RNN, GRU or LSTM in one launch, where its hidden weights fit in a cluster.
//
// A cluster of PARTS blocks has ROWS sequences, and each block UNITS of the hidden units, with all their
// gates. A warp has one tile of those columns and one of SLICES parts of the depth. Its weights stay in
// registers, and beyond the first HELD pieces of 16 bytes in shared memory. After each step every block
// writes its units into the others' shared memory. A 16-bit model multiplies on tensor cores.

constexpr bool TENSOR_CORES = sizeof(Element) == 2;
constexpr int GATES = WIDTH / SIZE, TILE = TENSOR_CORES ? 16 : 32, TILES = THREADS / 32 / SLICES;
// A warp's piece has this much of the depth. Tensor cores take two at a time.
constexpr int STEP = TENSOR_CORES ? 16 : 4, DEPTH = SLICES * PIECES * STEP, PITCH = DEPTH + 32;

static_assert(TILES * TILE >= GATES * UNITS && PARTS * UNITS >= SIZE && DEPTH >= SIZE, "the warps cover the weights");
static_assert(ROWS * UNITS <= THREADS && ROWS <= 8 && (!TENSOR_CORES || PIECES % 2 == 0), "a thread finishes one unit");

struct Shared {
  Pack<unsigned, 4> weights[larger(PIECES - HELD, 1)][THREADS];
  Element hidden[2][ROWS][PITCH];
  float parts[SLICES][ROWS][TILES * TILE + 4];
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
recur_in_place(const float* projected, const float* weights, const float* bias, const float* peepholes,
               const float* first_hidden, const float* first_memory, const int64_t* lengths, float* outputs,
               float* last_hidden, float* last_memory, int batch, int steps) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory(16));
  const int lane = threadIdx.x % 32, tile = threadIdx.x / 32 % TILES, slice = threadIdx.x / 32 / TILES;
  const int first_unit = blockIdx.x % PARTS * UNITS, first_row = blockIdx.x / PARTS * ROWS;
  auto weight = [&](int column, int k) {
    const int unit = first_unit + column % UNITS;
    return column < GATES * UNITS && unit < SIZE && k < SIZE ? weights[k * WIDTH + column / UNITS * SIZE + unit] : 0.0f;
  };
  wait_for_inputs();

  Pack<unsigned, 4> held[HELD];
  UNROLL for (int piece = 0; piece < PIECES; ++piece) {
    Pack<unsigned, 4> words;
    UNROLL for (int i = 0; i < 4; ++i) {
      // For tensor cores, a lane has eight adjacent elements of the depth in each two pieces.
      const int k = slice * PIECES * STEP + (TENSOR_CORES ? piece / 2 * 32 + lane % 4 * 8 + piece % 2 * 4 + i / 2 * 2 : piece * 4 + i);
      const int column = tile * TILE + (TENSOR_CORES ? lane / 4 + i % 2 * 8 : lane);
      words.at[i] = TENSOR_CORES ? pack_pair(Narrow{}, weight(column, k), weight(column, k + 1)) : __float_as_uint(weight(column, k));
    }
    (piece < HELD ? held[smaller(piece, HELD - 1)] : shared.weights[larger(piece - HELD, 0)][threadIdx.x]) = words;
  }
  auto piece_of = [&](int piece) { return piece < HELD ? held[smaller(piece, HELD - 1)] : shared.weights[larger(piece - HELD, 0)][threadIdx.x]; };
  for (int i = threadIdx.x; i < 2 * ROWS * PITCH; i += THREADS) {
    const int row = first_row + i / PITCH % ROWS, k = i % PITCH;
    store_rounded(&shared.hidden[0][0][0] + i, {row < batch && k < SIZE ? first_hidden[int64_t(row) * SIZE + k] : 0.0f});
  }

  const int own_row = threadIdx.x / UNITS, row = first_row + own_row, unit = first_unit + threadIdx.x % UNITS;
  const bool finishes = own_row < ROWS && row < batch && unit < SIZE;
  const int length = finishes ? larger(smaller(lengths[row], int64_t(steps)), int64_t(0)) : 0;
  auto at = [&](int step) { return int64_t(REVERSE && step < length ? length - 1 - step : step) * batch + row; };
  float hidden = 0.0f, memory = 0.0f, biases[GATES], peephole[3];
  if (finishes) {
    hidden = first_hidden[int64_t(row) * SIZE + unit], memory = first_memory[int64_t(row) * SIZE + unit];
    UNROLL for (int gate = 0; gate < GATES; ++gate) biases[gate] = bias[gate * SIZE + unit];
    UNROLL for (int gate = 0; gate < 3; ++gate) peephole[gate] = peepholes[gate * SIZE + unit];
  }
  auto meet = [] {
    if constexpr (PARTS > 1) __syncwarp(), sync_cluster(); else __syncthreads();
  };
  float input[GATES];
  auto fetch = [&](int step) {
    if (step < length) UNROLL for (int gate = 0; gate < GATES; ++gate) input[gate] = projected[at(step) * WIDTH + gate * SIZE + unit];
  };
  meet();

  _Pragma("unroll 1") for (int step = 0; step < steps; ++step) {
    fetch(step);
    if (step + 4 < length) UNROLL for (int gate = 0; gate < GATES; ++gate) prefetch_line(projected + at(step + 4) * WIDTH + gate * SIZE + unit);
    const auto& vectors = shared.hidden[step % 2];
    if constexpr (TENSOR_CORES) {
      float sums[2][4] = {};
      UNROLL for (int piece = 0; piece < PIECES; piece += 2) {
        const auto x = load_pack<4>(reinterpret_cast<const unsigned*>(&vectors[lane / 4 % ROWS][(slice * PIECES + piece) * 16 + lane % 4 * 8]));
        UNROLL for (int i = 0; i < 2; ++i) mma(Narrow{}, Narrow{}, sums[i], piece_of(piece + i).at, x.at[2 * i], x.at[2 * i + 1]);
      }
      UNROLL for (int i = 0; i < 4; ++i)
        if (lane % 4 * 2 + i % 2 < ROWS) shared.parts[slice][lane % 4 * 2 + i % 2][tile * 16 + lane / 4 + i / 2 * 8] = sums[0][i] + sums[1][i];
    } else {
      float sums[ROWS][2] = {};
      UNROLL for (int piece = 0; piece < PIECES; ++piece) {
        const auto words = piece_of(piece);
        UNROLL for (int r = 0; r < ROWS; ++r) {
          const auto x = load_pack<4>(&vectors[r][(slice * PIECES + piece) * 4]);
          UNROLL for (int i = 0; i < 4; ++i) sums[r][i % 2] += widen(x.at[i]) * __uint_as_float(words.at[i]);
        }
      }
      UNROLL for (int r = 0; r < ROWS; ++r) shared.parts[slice][r][tile * 32 + lane] = sums[r][0] + sums[r][1];
    }
    __syncthreads();
    if (step < length) {
      float product[GATES];
      UNROLL for (int gate = 0; gate < GATES; ++gate) {
        product[gate] = biases[gate];
        UNROLL for (int part = 0; part < SLICES; ++part) product[gate] += shared.parts[part][own_row][gate * UNITS + threadIdx.x % UNITS];
      }
      hidden = finish(input, product, peephole, hidden, memory);
      Element* next = &shared.hidden[1 - step % 2][own_row][unit];
      UNROLL for (int rank = 0; rank < PARTS; ++rank) {
        if constexpr (PARTS > 1) store_rounded(in_block(next, rank), {hidden}); else store_rounded(next, {hidden});
      }
    }
    meet();
    // After the barrier, which would otherwise wait for it.
    if (finishes) outputs[at(step) * SIZE + unit] = step < length ? hidden : 0.0f;
  }
  if (finishes) last_hidden[int64_t(row) * SIZE + unit] = hidden, last_memory[int64_t(row) * SIZE + unit] = memory;
}
