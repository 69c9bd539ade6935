// The running `combine` of each row, which LANES threads take a tile at a time. A warp has a run of
// the tile, and goes through it in ROUNDS of a vector for each thread.
//
// A long row has several `parts`. A launch with TOTALS gives each part's total, and the one after it
// starts each part from those before. ONE_TILE is the length, if that is known and no more than a tile.

constexpr int WIDTH = smaller(LANES, 32), ROUNDS = EACH / VECTOR, TILE = LANES * EACH;
static_assert(THREADS % LANES == 0 && (LANES <= 32 || LANES == THREADS) && EACH % VECTOR == 0);

// Gives what comes before this thread's value among WIDTH threads, and leaves their total in `value`.
INLINE Element scan_lanes(Element& value) {
  const int lane = threadIdx.x % 32;
  UNROLL for (int distance = 1; distance < WIDTH; distance *= 2) {
    const Element earlier = __shfl_sync(~0u, value, larger(lane - distance, 0));
    if (lane % WIDTH >= distance) value = combine(earlier, value);
  }
  const Element before = __shfl_sync(~0u, value, larger(lane - 1, 0));
  value = __shfl_sync(~0u, value, lane | WIDTH - 1);
  return lane % WIDTH ? before : NEUTRAL;
}

extern "C" __global__ void __launch_bounds__(THREADS)
scan(const Element* source, Element* result, Element* totals, long long rows, long long length, int parts) {
  Element* scratch = reinterpret_cast<Element*>(shared_memory(16));
  if (ONE_TILE) length = ONE_TILE, parts = 1;
  const int part = blockIdx.x % parts, lane = threadIdx.x % LANES, warp = lane / 32;
  const long long row = (long long)(blockIdx.x / parts) * (THREADS / LANES) + threadIdx.x / LANES;
  const long long share = unsigned((length + TILE - 1) / TILE + parts - 1) / unsigned(parts) * (long long)TILE;
  const long long end = smaller(length, (part + 1) * share);
  auto place = [&](int round) { return ((warp * ROUNDS + round) * WIDTH + lane % WIDTH) * VECTOR; };
  auto across = [&](Element value) { return across_lanes<LANES>(value, scratch, [](Element a, Element b) { return combine(a, b); }); };
  wait_for_inputs();

  Element carried = NEUTRAL;
  if (!TOTALS) for (int earlier = lane; earlier < part; earlier += LANES) carried = combine(carried, totals[row * parts + earlier]);
  for (long long start = part * share; start < end; start += TILE) {
    const int count = row < rows ? smaller(end - start, TILE) : 0;
    Element values[ROUNDS][VECTOR];
    UNROLL for (int round = 0; round < ROUNDS; ++round) {
      Pack<Element, VECTOR> pack;
      UNROLL for (Element& value : pack.at) value = NEUTRAL;
      if (place(round) < count) pack = load_pack<VECTOR>(source + row * length + start + place(round));
      UNROLL for (int i = 0; i < VECTOR; ++i) values[round][i] = pack.at[i];
    }
    Element before[ROUNDS], total = NEUTRAL;
    UNROLL for (int round = 0; round < ROUNDS; ++round) {
      UNROLL for (int i = 1; i < VECTOR; ++i) values[round][i] = combine(values[round][i - 1], values[round][i]);
      Element own = values[round][VECTOR - 1];
      if (!TOTALS) before[round] = combine(total, scan_lanes(own));
      total = combine(total, own);
    }
    if (!TOTALS && part && start == part * share) carried = across(carried);
    Element first = carried;
    if constexpr (!TOTALS && LANES > 32) {
      __syncthreads();
      if (lane % 32 == 0) scratch[warp] = total;
      __syncthreads();
      total = lane % 32 < LANES / 32 ? scratch[lane % 32] : NEUTRAL;
      first = combine(carried, __shfl_sync(~0u, scan_lanes(total), warp));
    }
    carried = combine(carried, total);
    UNROLL for (int round = 0; round < ROUNDS && !TOTALS; ++round) {
      const Element earlier = combine(first, before[round]);
      UNROLL for (Element& value : values[round]) value = combine(earlier, value);
      if (place(round) < count) store_pack(result + row * length + start + place(round), values[round]);
    }
  }
  if (TOTALS) carried = across(carried);
  if (TOTALS && threadIdx.x == 0) totals[blockIdx.x] = carried;
}
