// One step of an RNN, GRU or LSTM, or the part of one that multiplies by GATES of its gates.
//
// A block has UNITS hidden units of ROWS sequences, and its threads share each product's depth. The
// launch before it is `start_recurrence` or a step, so all but the state may be read before the wait.

constexpr int SLICES = THREADS / UNITS, WARPS = THREADS / 32;
// A thread holds its weights for so many vectors of the depth at a time.
constexpr int HELD = smaller(ceil_div(SIZE, SLICES * VECTOR), 16 / VECTOR), STRIDE = HELD * SLICES * VECTOR;

extern "C" __global__ void __launch_bounds__(THREADS)
recur(const float* projected, const float* weights, const float* bias, const float* peepholes,
      const float* first_hidden, const int64_t* lengths, float* outputs, float* last_hidden, float* memories,
      float* products, float* resets, int batch, int steps, int step) {
  constexpr int ACROSS = ceil_div(SIZE, UNITS);
  auto parts = reinterpret_cast<float(*)[GATES][ROWS][UNITS]>(shared_memory(16));
  const int unit = blockIdx.x % ACROSS * UNITS + threadIdx.x % UNITS, slice = threadIdx.x / UNITS;
  const int first_row = blockIdx.x / ACROSS * ROWS;
  // A sequence's place in time at this step, which is negative once it has ended.
  auto time_of = [&](int row) {
    const int length = row < batch ? larger(smaller(lengths[row], int64_t(steps)), int64_t(0)) : 0;
    return step >= length ? -1 : REVERSE ? length - 1 - step : step;
  };
  auto at = [&](int time, int row) { return int64_t(time) * batch + row; };
  auto hidden_before = [&](int time, int row) {
    return step ? outputs + at(time + (REVERSE ? 1 : -1), row) * SIZE : first_hidden + int64_t(row) * SIZE;
  };
  auto depth = [&](int start, int i) { return start + (i * SLICES + slice) * VECTOR; };
  float held[HELD][VECTOR][GATES];
  auto hold = [&](int start) {
    UNROLL for (int i = 0; i < HELD; ++i)
      UNROLL for (int k = 0; k < VECTOR; ++k)
        UNROLL for (int gate = 0; gate < GATES; ++gate)
          held[i][k][gate] = unit < SIZE && depth(start, i) < SIZE
              ? weights[int64_t(depth(start, i) + k) * WIDTH + (FIRST_GATE + gate) * SIZE + unit] : 0.0f;
  };
  hold(0);
  // The sums of a row that has ended are not used, so any row will do for it.
  const float* vectors[ROWS];
  UNROLL for (int r = 0; r < ROWS; ++r) {
    const int row = first_row + r, time = time_of(row);
    vectors[r] = time < 0 ? first_hidden : FIRST_GATE ? resets + int64_t(row) * SIZE : hidden_before(time, row);
  }
  // The first threads each finish one unit of one row.
  const int row = first_row + slice, time = time_of(row);
  const bool finishes = slice < ROWS && row < batch && unit < SIZE;
  float input[WIDTH / SIZE], product[WIDTH / SIZE], peephole[3];
  if (finishes && time >= 0) {
    UNROLL for (int gate = 0; gate < WIDTH / SIZE; ++gate)
      input[gate] = projected[at(time, row) * WIDTH + gate * SIZE + unit], product[gate] = bias[gate * SIZE + unit];
    UNROLL for (int gate = 0; gate < 3; ++gate) peephole[gate] = peepholes[gate * SIZE + unit];
  }
  wait_for_inputs();

  const int64_t own = int64_t(row) * SIZE + unit;
  float hidden = 0.0f, memory = 0.0f, sums[GATES][ROWS] = {};
  if (finishes && time >= 0) hidden = hidden_before(time, row)[unit], memory = memories[own];
  for (int start = 0; start < SIZE; start += STRIDE) {
    if (start) hold(start);
    UNROLL for (int i = 0; i < HELD; ++i) {
      if (SIZE % STRIDE && depth(start, i) >= SIZE) continue;
      UNROLL for (int r = 0; r < ROWS; ++r) {
        const auto values = load_pack<VECTOR>(vectors[r] + depth(start, i));
        UNROLL for (int k = 0; k < VECTOR; ++k)
          UNROLL for (int gate = 0; gate < GATES; ++gate) sums[gate][r] += values.at[k] * held[i][k][gate];
      }
    }
  }
  UNROLL for (int gate = 0; gate < GATES; ++gate) {
    UNROLL for (int r = 0; r < ROWS; ++r) {
      float sum = sums[gate][r];
      UNROLL for (int distance = UNITS; distance < 32; distance *= 2) sum += __shfl_xor_sync(~0u, sum, distance);
      if (threadIdx.x % 32 < UNITS) parts[threadIdx.x / 32][gate][r][threadIdx.x % UNITS] = sum;
    }
  }
  __syncthreads();
  if (!finishes) return;
  if (time < 0) {
    outputs[at(step, row) * SIZE + unit] = 0.0f;
    return;
  }
  UNROLL for (int gate = 0; gate < GATES; ++gate)
    UNROLL for (int warp = 0; warp < WARPS; ++warp)
      product[FIRST_GATE + gate] += parts[warp][gate][slice][threadIdx.x % UNITS];
  float* kept = products + int64_t(row) * WIDTH + unit;
  UNROLL for (int gate = 0; gate < FIRST_GATE; ++gate) product[gate] = kept[gate * SIZE];
  const float result = finish(input, product, peephole, hidden, memory);
  if (FIRST_GATE + GATES < WIDTH / SIZE) {
    UNROLL for (int gate = 0; gate < GATES; ++gate) kept[gate * SIZE] = product[gate];
    resets[own] = result;
  } else {
    outputs[at(time, row) * SIZE + unit] = last_hidden[own] = result, memories[own] = memory;
  }
}
