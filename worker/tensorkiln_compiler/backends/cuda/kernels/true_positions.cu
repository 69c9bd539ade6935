// The positions of the flags that are set, in order. Each warp has a run of the flags.
// A launch that COUNTS comes first. It leaves each warp's count in `counts`, and then each block's.

constexpr int WARPS = THREADS / 32;

extern "C" __global__ void __launch_bounds__(THREADS)
true_positions(const uint8_t* flags, Position* positions, int64_t* total, Position* counts, long long length, int blocks) {
  const int lane = threadIdx.x % 32, block = blockIdx.x, warp = block * WARPS + threadIdx.x / 32;
  const long long share = unsigned((length + TILE - 1) / TILE + blocks - 1) / unsigned(blocks) * (long long)(TILE / WARPS);
  const long long end = smaller(length, (warp + 1) * share);
  Position* block_counts = counts + blocks * WARPS;
  auto add = [](Position a, Position b) { return a + b; };
  wait_for_inputs();

  Position place = 0;
  if (!COUNTS) {
    for (int earlier = lane; earlier < block; earlier += 32) place += block_counts[earlier];
    if (block * WARPS + lane < warp) place += counts[block * WARPS + lane];
    place = across_lanes<32>(place, counts, add);
  }
  for (long long start = warp * share + lane; start - lane < end; start += TILE / WARPS) {
    bool is_set[TILE / THREADS];
    UNROLL for (int i = 0; i < TILE / THREADS; ++i) is_set[i] = start + 32 * i < end && flags[start + 32 * i];
    UNROLL for (int i = 0; i < TILE / THREADS; ++i) {
      const unsigned votes = __ballot_sync(~0u, is_set[i]);
      if (!COUNTS && is_set[i]) positions[place + __popc(votes & (1u << lane) - 1)] = Position(start + 32 * i);
      place += __popc(votes);
    }
  }
  if (COUNTS) {
    if (lane == 0) counts[warp] = place;
    place = across_lanes<THREADS>(lane ? Position(0) : place, reinterpret_cast<Position*>(shared_memory(16)), add);
    if (threadIdx.x == 0) block_counts[block] = place;
  } else if (warp == blocks * WARPS - 1 && lane == 0) {
    *total = place;
  }
}
