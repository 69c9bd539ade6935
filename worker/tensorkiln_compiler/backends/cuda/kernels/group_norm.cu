// The second half of a group norm. Each block merges the parts' moments, and then finishes one part.

constexpr int RUN = N / GROUPS;

extern "C" __global__ void __launch_bounds__(THREADS) group_norm(PARAMETERS) {
  const Arguments args{ARGUMENTS};
  float* found = reinterpret_cast<float*>(shared_memory(16));
  const int column = threadIdx.x % (N / VECTOR) * VECTOR, down = threadIdx.x / (N / VECTOR);
  const int pixels = args.pixels(), share = ceil_div(pixels, PARTS), image = blockIdx.x / PARTS;
  auto count_of = [&](int part) { return larger(smaller(share, pixels - part * share), 0); };
  const int steps = down < DOWN ? (count_of(blockIdx.x % PARTS) + DOWN - 1 - down) / DOWN : 0;
  const Index first = Index(image) * pixels + int(blockIdx.x % PARTS) * share + down;
  const auto source = args.sources().of(column);
  wait_for_inputs();

  // Backwards, since the end of a part is what L2 still has.
  constexpr int AT_ONCE = sizeof(Arguments::ByRow) > 1 ? BATCH / 2 : BATCH;
  Pack<Element, VECTOR> loaded[AT_ONCE];
  Arguments::ByRow by_row[AT_ONCE];
  auto fetch = [&](int i, int step) {
    if (step < 0) return;
    loaded[i] = load_pack<VECTOR>(source.handle + (first + step * DOWN) * source.width + (column - source.first));
    args.load_by_row(by_row[i], first + step * DOWN, column);
  };
  UNROLL for (int i = 0; i < AT_ONCE; ++i) fetch(i, steps - 1 - i);
  Arguments::ByColumn by_column;
  args.load_by_column(by_column, column);
  merge_moments<PARTS>(
      float(pixels) * RUN,
      [&](int group, int part) {
        const auto pair = load_pack<2>(args.moments() + ((image * PARTS + part) * GROUPS + group) * 2);
        return Moments{float(count_of(part)) * RUN, pair.at[0], pair.at[1]};
      },
      [&](int group, const Moments& all) {
        found[2 * group] = all.mean, found[2 * group + 1] = rsqrtf(max_nan(all.squares, 0.0f) / all.count + EPSILON);
      });
  __syncthreads();

  float mean[VECTOR], scale[VECTOR];
  UNROLL for (int j = 0; j < VECTOR; ++j) mean[j] = found[(column + j) / RUN * 2], scale[j] = found[(column + j) / RUN * 2 + 1];
  for (int step = steps - 1; step >= 0; step -= AT_ONCE)
    UNROLL for (int i = 0; i < AT_ONCE; ++i) {
      if (step < i) break;
      float values[VECTOR];
      UNROLL for (int j = 0; j < VECTOR; ++j) values[j] = (widen(loaded[i].at[j]) - mean[j]) * scale[j];
      args.store(by_column, by_row[i], first + (step - i) * DOWN, column, values);
      fetch(i, step - i - AT_ONCE);
    }
}
