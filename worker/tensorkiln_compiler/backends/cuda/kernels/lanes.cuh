// Combines a value from each of LANES threads, which lie STRIDE apart, and gives all of them the result.
// Every thread of the block must call it, and each call needs its own `scratch`: STRIDE values for a warp.
template <int LANES, int STRIDE = 1, typename Value, typename Combine>
INLINE Value across_lanes(Value value, Value* scratch, Combine combine) {
  static_assert(32 % STRIDE == 0 && (LANES & (LANES - 1)) == 0, "the lanes are bits of a thread's number");
  constexpr int SPAN = LANES * STRIDE, WARPS = SPAN / 32;
  UNROLL for (int distance = smaller(SPAN, 32) / 2; distance >= STRIDE; distance /= 2)
    value = combine(value, __shfl_xor_sync(~0u, value, distance));
  if constexpr (WARPS > 1) {
    if (threadIdx.x % 32 < STRIDE) scratch[threadIdx.x / 32 * STRIDE + threadIdx.x % 32] = value;
    __syncthreads();
    const Value* own = scratch + threadIdx.x / SPAN * WARPS * STRIDE + threadIdx.x % STRIDE;
    value = own[0];
    UNROLL for (int warp = 1; warp < WARPS; ++warp) value = combine(value, own[warp * STRIDE]);
  }
  return value;
}
