// The first half of a group norm: each group's mean and squared deviations in a part of an image.
//
// A thread keeps to VECTOR channels, and sums their distances from its own first pixel, so that no
// large mean cancels. The block then merges its threads' moments, a few lanes for each group.

constexpr int RUN = N / GROUPS;

extern "C" __global__ void __launch_bounds__(THREADS) group_moments(IMAGE_PARAMETERS, float* moments, int pixels) {
  float* means = reinterpret_cast<float*>(shared_memory(16));
  float* squares = means + DOWN * N;
  const int across = threadIdx.x % (N / VECTOR), down = threadIdx.x / (N / VECTOR);
  const int share = ceil_div(pixels, PARTS), first = blockIdx.x % PARTS * share;
  const int count = larger(smaller(share, pixels - first), 0);
  auto count_of = [&](int row) { return (count + DOWN - 1 - row) / DOWN; };
  const auto source = Sources<const Element*>{{IMAGES}}.of(across * VECTOR);
  const Element* own = source.handle + ((long long)(blockIdx.x / PARTS) * pixels + first + down) * source.width +
                       (across * VECTOR - source.first);
  wait_for_inputs();

  if (down < DOWN) {
    const int steps = count_of(down);
    float pivot[VECTOR] = {}, sum[VECTOR] = {}, square[VECTOR] = {};
    for (int step = 0; step < steps; step += BATCH) {
      Pack<Element, VECTOR> loaded[BATCH];
      UNROLL for (int i = 0; i < BATCH; ++i)
        if (step + i < steps) loaded[i] = load_pack<VECTOR>(own + (long long)(step + i) * DOWN * source.width);
      if (step == 0) UNROLL for (int j = 0; j < VECTOR; ++j) pivot[j] = widen(loaded[0].at[j]);
      UNROLL for (int i = 0; i < BATCH; ++i)
        if (step + i < steps) UNROLL for (int j = 0; j < VECTOR; ++j) {
          const float distance = widen(loaded[i].at[j]) - pivot[j];
          sum[j] += distance, square[j] += distance * distance;
        }
    }
    const float each = 1.0f / larger(steps, 1);
    UNROLL for (int j = 0; j < VECTOR; ++j) pivot[j] += sum[j] * each, square[j] -= sum[j] * sum[j] * each;
    store_pack(means + threadIdx.x * VECTOR, pivot), store_pack(squares + threadIdx.x * VECTOR, square);
  }
  __syncthreads();
  merge_moments<DOWN * RUN>(
      count * RUN,
      [&](int group, int i) {
        const int place = i / RUN * N + group * RUN + i % RUN;
        return Moments{float(count_of(i / RUN)), means[place], squares[place]};
      },
      [&](int group, const Moments& all) { store_pack(moments + (blockIdx.x * GROUPS + group) * 2, {all.mean, all.squares}); });
}
