// Copies new rows into two caches. A thread has VECTOR columns of one head of one row.

template <int WHICH>
INLINE void write(Element* cache, const Element* source, const long long* places, int count, unsigned id) {
  using Row = CacheRow<WHICH>;
  constexpr int ACROSS = Row::WIDTH / VECTOR, COLUMNS = LAYOUTS[WHICH].columns;
  if (id >= BATCHES * count * ACROSS) return;
  const int row = id / ACROSS, column = id % ACROSS * VECTOR;
  const auto values = load_pack<VECTOR>(source + (long long)row * COLUMNS + Row::FIRST + column);
  if (const long long offset = Row::offset(row / count, places[row], column); offset >= 0) store_pack(cache + offset, values.at);
}

extern "C" __global__ void __launch_bounds__(THREADS)
write_caches(Element* first, Element* second, const Element* first_rows, const Element* second_rows,
             const long long* places, int count) {
  const unsigned id = blockIdx.x / 2 * THREADS + threadIdx.x;
  wait_for_inputs();
  if (blockIdx.x % 2) write<1>(second, second_rows, places, count, id);
  else write<0>(first, first_rows, places, count, id);
}
