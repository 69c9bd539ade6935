// What row_norm.cu computes, for rows that are too long for registers, or of symbolic length.
//
// The PARTS blocks of a cluster share a row. They read it for its centre, its scale and its results.

// Combines a value from each thread of the cluster. Each call needs its own `scratch`.
template <typename Combine>
INLINE float across_row(float value, float* scratch, Combine combine) {
  UNROLL for (int distance = 16; distance; distance /= 2) value = combine(value, __shfl_xor_sync(~0u, value, distance));
  if (threadIdx.x % 32 == 0) scratch[threadIdx.x / 32] = value;
  __syncthreads();
  value = scratch[0];
  UNROLL for (int warp = 1; warp < THREADS / 32; ++warp) value = combine(value, scratch[warp]);
  if constexpr (PARTS > 1) {
    if (threadIdx.x == 0) scratch[32] = value;
    sync_cluster();
    value = *in_block(scratch + 32, 0);
    UNROLL for (int part = 1; part < PARTS; ++part) value = combine(value, *in_block(scratch + 32, part));
  }
  return value;
}

extern "C" __global__ void __launch_bounds__(THREADS) long_rows(PARAMETERS) {
  const Arguments args{ARGUMENTS};
  float* scratch = reinterpret_cast<float*>(shared_memory(16));
  const Index row = blockIdx.x / PARTS;
  const unsigned length = args.columns(), first = (blockIdx.x % PARTS * THREADS + threadIdx.x) * VECTOR;
  auto add = [](float a, float b) { return a + b; };
  auto each_vector = [&](auto visit) {
    _Pragma("unroll 4") for (unsigned column = first; column < length; column += PARTS * THREADS * VECTOR) {
      const auto pack = load_pack<VECTOR>(args.source() + row * Index(length) + column);
      float values[VECTOR];
      UNROLL for (int i = 0; i < VECTOR; ++i) values[i] = widen(pack.at[i]);
      visit(values, column);
    }
  };
  auto reduce = [&](float start, int turn, auto combine, auto term) {
    each_vector([&](float (&values)[VECTOR], int) {
      float own = term(values[0]);
      UNROLL for (int i = 1; i < VECTOR; ++i) own = combine(own, term(values[i]));
      start = combine(start, own);
    });
    return across_row(start, scratch + 33 * turn, combine);
  };
  wait_for_inputs();

  float centre = 0.0f;
  // The peak may drop a NaN, which reaches every result through the total.
  if (SOFTMAX) centre = reduce(-INFINITY, 0, [](float a, float b) { return fmaxf(a, b); }, [](float x) { return x; });
  else if (CENTRED) centre = reduce(0.0f, 0, add, [](float x) { return x; }) / length;
  if (SAFE && centre == -INFINITY) centre = 0.0f;
  auto centred = [&](float x) { return SOFTMAX ? math::exp(x - centre) : x - centre; };
  const float total = reduce(0.0f, 1, add, [&](float x) { return SOFTMAX ? centred(x) : centred(x) * centred(x); });
  const float scale = !SOFTMAX ? rsqrtf(total / length + EPSILON) : SAFE && total == 0.0f ? 0.0f : 1.0f / total;
  each_vector([&](float (&values)[VECTOR], int column) {
    Epilogue epilogue;
    epilogue.load(args, row, column);
    UNROLL for (float& value : values) value = LOGARITHM ? value - centre - logf(total) : centred(value) * scale;
    epilogue.store(args, row, column, values);
  });
  // No block may end while another still reads its sums.
  if constexpr (PARTS > 1) meet_cluster();
}
