// The spans of a mask's rows, as operators/spans.py defines them. A warp takes a row, VECTOR keys a lane.

extern "C" __global__ void __launch_bounds__(THREADS) mask_spans(const Element* mask, int* spans, long long rows, int keys) {
  const long long row = (long long)blockIdx.x * (THREADS / 32) + threadIdx.x / 32;
  wait_for_inputs();
  if (row >= rows) return;
  int first = keys, end = 0, kept = 0;
  _Pragma("unroll 4") for (int key = threadIdx.x % 32 * VECTOR; key < keys; key += 32 * VECTOR) {
    const auto entries = load_pack<VECTOR>(mask + row * keys + key);
    UNROLL for (int i = 0; i < VECTOR; ++i) {
      const auto entry = widen(entries.at[i]);
      const bool keeps = sizeof(Element) == 1 ? bool(entry) != INVERTED : entry == 0;
      if (sizeof(Element) == 1 ? keeps : !(entry <= HIDDEN)) first = smaller(first, key + i), end = key + i + 1;
      kept += keeps;
    }
  }
  UNROLL for (int distance = 16; distance; distance /= 2) {
    first = smaller(first, __shfl_xor_sync(~0u, first, distance));
    end = larger(end, __shfl_xor_sync(~0u, end, distance));
    kept += __shfl_xor_sync(~0u, kept, distance);
  }
  const int sees = first < end, plain = sees && kept == end - first;
  if (threadIdx.x % 32 == 0) store_pack(spans + row * 4, {sees ? first : 0, sees ? end : keys, plain, plain});
}
