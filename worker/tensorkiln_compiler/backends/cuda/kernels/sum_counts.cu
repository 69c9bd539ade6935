// Replaces each part's counts of a byte's values by those of the parts before it, and puts the row's
// totals after them. A block has eight values, and a thread a run of the parts for one of them.

extern "C" __global__ void __launch_bounds__(THREADS) sum_counts(unsigned* counts, int parts) {
  constexpr int RUNS = THREADS / 8;
  unsigned* sums = reinterpret_cast<unsigned*>(shared_memory(16));
  const int run = threadIdx.x / 8, length = ceil_div(parts, RUNS);
  const int first = smaller(run * length, parts), end = smaller(first + length, parts);
  counts += int64_t(blockIdx.x / 32) * (parts + 1) * 256 + blockIdx.x % 32 * 8 + threadIdx.x % 8;
  wait_for_inputs();

  unsigned total = 0;
  _Pragma("unroll 8") for (int part = first; part < end; ++part) total += counts[part * 256];
  sums[threadIdx.x] = total;
  __syncthreads();
  total = 0;
  for (int earlier = 0; earlier < run; ++earlier) total += sums[earlier * 8 + threadIdx.x % 8];
  for (int part = first; part < end; ++part) {
    const unsigned count = counts[part * 256];
    counts[part * 256] = total, total += count;
  }
  if (run == RUNS - 1) counts[parts * 256] = total;
}
