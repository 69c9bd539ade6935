// The running `combine` of each row, in which LANES threads take EACH adjacent elements apiece at a time.
//
// A long row has several `parts`. A launch with TOTALS gives each part's total, and the one after it
// starts each part from those before. No value is combined with a neutral one, since not all have one.

static_assert(THREADS % LANES == 0 && (LANES <= 32 || LANES == THREADS) && EACH % VECTOR == 0);

// The running `combine` across a row's threads. `before` and `total` leave out this thread, and none.
INLINE void scan_lanes(Element value, Element* scratch, Element& before, Element& total) {
  constexpr int WIDTH = smaller(LANES, 32);
  const int lane = threadIdx.x % 32;
  UNROLL for (int distance = 1; distance < WIDTH; distance *= 2) {
    const Element earlier = __shfl_sync(~0u, value, larger(lane - distance, 0));
    if (lane % WIDTH >= distance) value = combine(earlier, value);
  }
  before = __shfl_sync(~0u, value, larger(lane - 1, 0));
  total = __shfl_sync(~0u, value, lane | WIDTH - 1);
  if constexpr (LANES > 32) {
    __syncthreads();
    if (lane == 0) scratch[threadIdx.x / 32] = total;
    __syncthreads();
    total = scratch[0];
    UNROLL for (int warp = 1; warp < LANES / 32; ++warp) {
      if (warp == threadIdx.x / 32) before = lane ? combine(total, before) : total;
      total = combine(total, scratch[warp]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
scan(const Element* source, Element* result, Element* totals, long long rows, long long length, int parts) {
  Element* scratch = reinterpret_cast<Element*>(shared_memory(16));
  const int part = blockIdx.x % parts, lane = threadIdx.x % LANES;
  const long long row = (long long)(blockIdx.x / parts) * (THREADS / LANES) + threadIdx.x / LANES;
  const long long share = ((length + LANES * EACH - 1) / (LANES * EACH) + parts - 1) / parts * (LANES * EACH);
  const long long end = smaller(length, (part + 1) * share);
  wait_for_inputs();

  Element carried = 0, total;
  bool carries = !TOTALS && part > 0;
  if (LANES == THREADS && carries) {
    scan_lanes(totals[row * parts + smaller(lane, part - 1)], scratch, carried, total);
    if (lane == part) scratch[32] = carried;
    __syncthreads();
    carried = scratch[32];
  }
  for (long long start = part * share; start < end; start += LANES * EACH) {
    const long long first = start + lane * EACH;
    Element values[EACH] = {}, before;
    UNROLL for (int i = 0; i < EACH; i += VECTOR)
      if (row < rows && first + i < end) {
        const auto pack = load_pack<VECTOR>(source + row * length + first + i);
        UNROLL for (int j = 0; j < VECTOR; ++j) values[i + j] = pack.at[j];
      }
    UNROLL for (int i = 1; i < EACH; ++i) values[i] = combine(values[i - 1], values[i]);
    scan_lanes(values[EACH - 1], scratch, before, total);
    if (carries) before = lane ? combine(carried, before) : carried;
    UNROLL for (int i = 0; i < EACH && !TOTALS; i += VECTOR) {
      Element finished[VECTOR];
      UNROLL for (int j = 0; j < VECTOR; ++j) finished[j] = carries || lane ? combine(before, values[i + j]) : values[i + j];
      if (row < rows && first + i < end) store_pack(result + row * length + first + i, finished);
    }
    carried = carries ? combine(carried, total) : total, carries = true;
  }
  // The total of a part that is not full is never used.
  if (TOTALS && threadIdx.x == 0) totals[blockIdx.x] = carried;
}
