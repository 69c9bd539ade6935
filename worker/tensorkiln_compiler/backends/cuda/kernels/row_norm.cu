// Layer norm, RMS norm, softmax or its LOGARITHM of each row, which is read once and kept in registers.
//
// LANES threads share a row, each with every LANES-th vector of it. A block has THREADS / LANES rows.

constexpr int ITEMS = ceil_div(N / VECTOR, LANES);

extern "C" __global__ void __launch_bounds__(THREADS) row_norm(PARAMETERS) {
  const Arguments args{ARGUMENTS};
  float* scratch = reinterpret_cast<float*>(shared_memory(16));
  const Index row = Index(blockIdx.x) * (THREADS / LANES) + int(threadIdx.x / LANES);
  auto column = [](int item) { return int(item * LANES + threadIdx.x % LANES) * VECTOR; };
  auto exists = [&](int item) { return row < args.rows() && (N % (LANES * VECTOR) == 0 || column(item) < N); };
  auto add = [](float a, float b) { return a + b; };
  wait_for_inputs();

  float values[ITEMS][VECTOR];
  Epilogue epilogue[ITEMS];
  UNROLL for (int item = 0; item < ITEMS; ++item) {
    if (!exists(item)) continue;
    const auto pack = load_pack<VECTOR>(args.source() + row * N + column(item));
    epilogue[item].load(args, row, column(item));
    UNROLL for (int i = 0; i < VECTOR; ++i) values[item][i] = widen(pack.at[i]);
  }
  auto each = [&](auto visit) {
    UNROLL for (int item = 0; item < ITEMS; ++item)
      if (exists(item)) UNROLL for (float& value : values[item]) visit(value);
  };

  float centre = SOFTMAX ? -INFINITY : 0.0f, total = 0.0f, scale;
  if (SOFTMAX) {
    // The peak may drop a NaN, which reaches every result through the total.
    each([&](float value) { centre = fmaxf(centre, value); });
    centre = across_lanes<LANES>(centre, scratch, [](float a, float b) { return fmaxf(a, b); });
    if (SAFE && centre == -INFINITY) centre = 0.0f;
    each([&](float& value) {
      const float weight = math::exp(value -= centre);
      total += weight, value = LOGARITHM ? value : weight;
    });
    total = across_lanes<LANES>(total, scratch + 32, add);
    scale = LOGARITHM ? logf(total) : SAFE && total == 0.0f ? 0.0f : 1.0f / total;
  } else {
    if (CENTRED) {
      each([&](float value) { centre += value; });
      centre = math::divide(across_lanes<LANES>(centre, scratch, add), N);
    }
    each([&](float& value) { value -= centre, total += value * value; });
    scale = rsqrtf(across_lanes<LANES>(total, scratch + 32, add) * (1.0f / N) + EPSILON);
  }
  each([&](float& value) { value = LOGARITHM ? value - scale : value * scale; });
  UNROLL for (int item = 0; item < ITEMS; ++item)
    if (exists(item)) epilogue[item].store(args, row, column(item), values[item]);
}
