// What row_norm.cu computes, for rows that are too long for registers, or of symbolic length.
//
// A block reads its row for the centre, for the total, and for the results. If PARTS blocks share a row,
// a launch that MEASURES leaves each part's centre and total, and in the next one every block merges them.

extern "C" __global__ void __launch_bounds__(THREADS) long_rows(PARAMETERS) {
  const Arguments args{ARGUMENTS};
  float* scratch = reinterpret_cast<float*>(shared_memory(16));
  const Index row = blockIdx.x / PARTS;
  const unsigned length = args.columns(), share = (length + 32 * VECTOR * PARTS - 1) / (32 * VECTOR * PARTS) * 32 * VECTOR;
  auto start_of = [&](unsigned part) { return smaller(part * share, length); };
  const unsigned first = start_of(blockIdx.x % PARTS), end = start_of(blockIdx.x % PARTS + 1);
  auto add = [](float a, float b) { return a + b; };
  // The peak may drop a NaN, which reaches every result through the total.
  auto join_centres = [](float a, float b) { return SOFTMAX ? fmaxf(a, b) : a + b; };
  auto each_vector = [&](auto visit) {
    _Pragma("unroll 4") for (unsigned column = first + threadIdx.x * VECTOR; column < end; column += THREADS * VECTOR) {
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
    return across_lanes<THREADS>(start, scratch + 32 * turn, combine);
  };
  wait_for_inputs();

  float centre = SOFTMAX ? -INFINITY : 0.0f, total = 0.0f;
#if PARTS == 1 || MEASURES
  if (SOFTMAX || CENTRED) centre = reduce(centre, 0, join_centres, [](float x) { return x; });
  if (!SOFTMAX) centre /= larger(end - first, 1u);
  const float origin = SOFTMAX && centre == -INFINITY ? 0.0f : centre;
  total = reduce(total, 1, add, [&](float x) { return SOFTMAX ? math::exp(x - origin) : (x - origin) * (x - origin); });
#else
  auto each_part = [&](auto visit) {
    for (int part = threadIdx.x; part < PARTS; part += THREADS) {
      const auto found = load_pack<2>(args.measures() + (row * PARTS + part) * 2);
      visit(found.at[0], found.at[1], float(start_of(part + 1) - start_of(part)));
    }
  };
  each_part([&](float own, float, float count) { centre = join_centres(centre, SOFTMAX ? own : own * (count / length)); });
  centre = across_lanes<THREADS>(centre, scratch, join_centres);
  each_part([&](float own, float sum, float count) {
    if (SOFTMAX) total += own == -INFINITY ? sum : sum * math::exp(own - centre);
    else total += sum + count * (own - centre) * (own - centre);
  });
  total = across_lanes<THREADS>(total, scratch + 32, add);
#endif

#if MEASURES
  if (threadIdx.x == 0) store_pack<2, float>(args.measures() + blockIdx.x * 2, {centre, total});
#else
  if (SAFE && centre == -INFINITY) centre = 0.0f;
  const float scale = !SOFTMAX ? rsqrtf(total / length + EPSILON) : SAFE && total == 0.0f ? 0.0f : 1.0f / total;
  each_vector([&](float (&values)[VECTOR], int column) {
    Epilogue epilogue;
    epilogue.load(args, row, column);
    UNROLL for (float& value : values)
      value = LOGARITHM ? value - centre - logf(total) : (SOFTMAX ? math::exp(value - centre) : value - centre) * scale;
    epilogue.store(args, row, column, values);
  });
#endif
}
