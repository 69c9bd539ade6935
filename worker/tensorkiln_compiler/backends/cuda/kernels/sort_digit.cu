// One pass of a radix sort, by the byte numbered `digit` of each key. A row has `parts` blocks.
//
// A launch with COUNTS gives how often each value of the byte is in each part. The one after it moves
// each item behind all with a lower byte, and behind the earlier ones with the same. The first pass reads
// the elements themselves, the last gives places to `out`, and the others go between the halves of `work`.
// With more than FEW_PARTS, sum_counts.cu runs between the two.

constexpr int WARPS = THREADS / 32, TILE = THREADS * EACH;
static_assert(THREADS == 256, "a thread has one value of the byte");

extern "C" __global__ void __launch_bounds__(THREADS)
sort_digit(const Element* source, int64_t* out, Item* work, unsigned* counts, int length, int wanted, int parts, int digit) {
  auto seen = reinterpret_cast<unsigned(*)[256]>(shared_memory(16));
  const int part = blockIdx.x % parts, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int64_t row = blockIdx.x / parts, share = (((int64_t(length) + TILE - 1) / TILE + parts - 1) / parts) * TILE;
  const int64_t end = smaller(int64_t(length), (part + 1) * share);
  const Item* from = work + (row * 2 + (digit + 1) % 2) * length;
  counts += row * (parts + 1) * 256 + threadIdx.x;
  auto byte_of = [&](const Item& item) { return unsigned(item.key >> 8 * digit) & 255; };
  Item items[EACH];
  auto load = [&](int64_t start) {
    UNROLL for (int i = 0; i < EACH; ++i) {
      const int64_t place = start + (warp * EACH + i) * 32 + lane;
      items[i] = place >= end ? Item::last() : digit ? from[place] : Item::of(source[row * length + place], place);
    }
  };
  auto clear = [&] {
    UNROLL for (int each = 0; each < WARPS; ++each) seen[each][threadIdx.x] = 0;
    __syncthreads();
  };
  clear();
  wait_for_inputs();
  load(part * share);

  if constexpr (COUNTS) {
    for (int64_t start = part * share; start < end; load(start += TILE))
      UNROLL for (const Item& item : items) if (item.exists()) atomicAdd(&seen[warp][byte_of(item)], 1u);
    __syncthreads();
    unsigned count = 0;
    UNROLL for (int each = 0; each < WARPS; ++each) count += seen[each][threadIdx.x];
    counts[part * 256] = count;
    return;
  }

  // Where this block's next item goes whose byte is this thread's.
  unsigned next = 0, total = 0, *lower = seen[WARPS];
  if (parts > FEW_PARTS) next = counts[part * 256], total = counts[parts * 256];
  else _Pragma("unroll 16") for (int each = 0; each < parts; ++each) {
    const unsigned count = counts[each * 256];
    total += count, next += each < part ? count : 0;
  }
  unsigned running = total;
  UNROLL for (int distance = 1; distance < 32; distance *= 2) {
    const unsigned earlier = __shfl_sync(~0u, running, larger(lane - distance, 0));
    if (lane >= distance) running += earlier;
  }
  if (lane == 31) lower[warp] = running;
  __syncthreads();
  next += running - total;
  for (int each = 0; each < warp; ++each) next += lower[each];

  for (int64_t start = part * share; start < end; load(start += TILE)) {
    unsigned ranks[EACH];
    UNROLL for (int i = 0; i < EACH; ++i) {
      // Items that do not exist come last, so they change no other's rank.
      const unsigned byte = byte_of(items[i]);
      unsigned same = ~0u;
      UNROLL for (int bit = 0; bit < 8; ++bit) same &= __ballot_sync(~0u, byte >> bit & 1) ^ (byte >> bit & 1) - 1;
      ranks[i] = seen[warp][byte] + __popc(same & (1u << lane) - 1);
      __syncwarp();
      if (same >> lane == 1) seen[warp][byte] = ranks[i] + 1;
      __syncwarp();
    }
    __syncthreads();
    UNROLL for (int each = 0; each < WARPS; ++each) {
      const unsigned count = seen[each][threadIdx.x];
      seen[each][threadIdx.x] = next, next += count;
    }
    __syncthreads();
    UNROLL for (int i = 0; i < EACH; ++i) {
      const unsigned rank = seen[warp][byte_of(items[i])] + ranks[i];
      if (!items[i].exists()) continue;
      if (digit < sizeof(Key) - 1) work[(row * 2 + digit % 2) * length + rank] = items[i];
      else if (rank < wanted) out[row * wanted + rank] = items[i].place;
    }
    __syncthreads();
    clear();
  }
}
