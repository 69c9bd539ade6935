// Keeps the first finding of a table in the host's memory, so that no call need wait for its checks.
// runtime/device/driver.h has the latch's layout. One warp runs this.

extern "C" __global__ void tensorkiln_latch(const long long* table, long long size, long long messages,
                                            volatile long long* latch) {
  constexpr int ROW = 3;
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  bool found = false;
  for (long long first = threadIdx.x * ROW; first < size; first += 8 * 32 * ROW) {
    long long marks = 0;
    for (int i = 0; i < 8; ++i) marks |= table[first + i * 32 * ROW < size ? first + i * 32 * ROW : first];
    found |= marks != 0;
  }
  if (!__any_sync(~0u, found) || threadIdx.x || latch[0]) return;
  const long long* first = nullptr;
  for (const long long* row = table; row < table + size; row += ROW)
    if (row[0] && (!first || row[0] < first[0])) first = row;
  for (int i = 0; i < ROW; ++i) latch[1 + i] = first[i];
  __threadfence_system();
  latch[0] = messages;
}
