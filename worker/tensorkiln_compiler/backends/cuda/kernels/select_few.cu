// The first few items of each row, as a router of experts wants them. A warp keeps a row in registers,
// and in each round takes out the least item that is left.

extern "C" __global__ void __launch_bounds__(THREADS) select_few(const Element* source, int64_t* out, int64_t rows, int wanted) {
  const int lane = threadIdx.x % 32;
  const int64_t row = int64_t(blockIdx.x) * (THREADS / 32) + threadIdx.x / 32;
  wait_for_inputs();

  Item own[ceil_div(LENGTH, 32)];
  UNROLL for (int i = 0; i < ceil_div(LENGTH, 32); ++i) {
    const int place = i * 32 + lane;
    own[i] = row < rows && place < LENGTH ? Item::of(source[row * LENGTH + place], place) : Item::last();
  }
  for (int rank = 0; rank < wanted; ++rank) {
    Item least = Item::last();
    UNROLL for (const Item item : own) least = smaller(least, item);
    UNROLL for (int distance = 16; distance; distance /= 2)
      least = smaller(least, Item{__shfl_xor_sync(~0u, least.place, distance), __shfl_xor_sync(~0u, least.key, distance)});
    UNROLL for (Item& item : own) item = item.place == least.place ? Item::last() : item;
    if (lane == 0 && row < rows) out[row * wanted + rank] = least.place;
  }
}
