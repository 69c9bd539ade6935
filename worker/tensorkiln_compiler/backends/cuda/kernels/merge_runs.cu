// Merges each WAYS sorted runs of a row. A thread finds its item's rank in all of them by bisection.
//
// A run stands for `run` elements, of which only the first `wanted` items are there. They lie in
// half number `side` of the row's `work`, and go to the other half, or at the end to `out` as places.

extern "C" __global__ void __launch_bounds__(THREADS)
merge_runs(int64_t* out, Item* work, int64_t length, int64_t wanted, int64_t run, int side) {
  const unsigned kept = smaller(run, wanted), slots = unsigned(length + run - 1) / unsigned(run) * kept;
  const unsigned blocks = (slots + THREADS - 1) / THREADS, slot = blockIdx.x % blocks * THREADS + threadIdx.x;
  const int64_t row = blockIdx.x / blocks, place = slot / kept * run + slot % kept;
  wait_for_inputs();
  if (slot >= slots || place >= length) return;

  const int64_t start = slot / kept / WAYS * WAYS * run;
  const Item* from = work + (row * 2 + side) * length;
  const Item item = from[place];
  unsigned below[WAYS] = {}, rank = 0, step = 1;
  while (step <= kept / 2) step *= 2;
  for (; step; step /= 2) {
    UNROLL for (int way = 0; way < WAYS; ++way) {
      const unsigned tried = below[way] + step;
      const int64_t last = start + way * run + tried - 1;
      if (tried <= kept && last < length && from[last] < item) below[way] = tried;
    }
  }
  UNROLL for (const unsigned count : below) rank += count;
  if (rank >= wanted) return;
  if (run * WAYS >= length) out[row * wanted + rank] = item.place;
  else work[(row * 2 + 1 - side) * length + start + rank] = item;
}
