// Sorts rows of a few elements. A thread counts the items of its row that come before its own.

extern "C" __global__ void __launch_bounds__(THREADS) rank_short(const Element* source, int64_t* out, int64_t rows, int wanted) {
  constexpr int ROWS = THREADS / LENGTH;
  Item* items = reinterpret_cast<Item*>(shared_memory(16));
  const int place = threadIdx.x % LENGTH;
  const int64_t row = int64_t(blockIdx.x) * ROWS + threadIdx.x / LENGTH;
  const bool exists = threadIdx.x < ROWS * LENGTH && row < rows;
  wait_for_inputs();

  const Item own = exists ? Item::of(source[row * LENGTH + place], place) : Item::last();
  items[threadIdx.x] = own;
  __syncthreads();
  if (!exists) return;
  int rank = 0;
  UNROLL for (int other = 0; other < LENGTH; ++other) rank += items[threadIdx.x - place + other] < own;
  if (rank < wanted) out[row * wanted + rank] = place;
}
