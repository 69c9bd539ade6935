// Sorts each TILE elements of a row, or ROWS whole rows, in shared memory.
//
// A row of one tile gives its places to `out`. A longer one gives each tile's first items to `work`.
// Shared memory has room for HELD items, which are fewer than a tile's only if few are wanted.

constexpr int EACH = TILE / THREADS;

INLINE int power_of_two_from(int count) {
  int power = 1;
  while (power < count) power *= 2;
  return power;
}

// Bitonic. Sorts each `span` of the `count` items, and ends with the threads in step.
INLINE void sort(Item* items, int count, int span) {
  __syncthreads();
  for (int size = 2; size <= span; size *= 2) {
    for (int gap = size / 2; gap; gap /= 2) {
      for (int pair = threadIdx.x; pair < count / 2; pair += THREADS) {
        const int low = 2 * pair - (pair & (gap - 1)), high = low ^ (2 * gap == size ? size - 1 : gap);
        const Item a = items[low], b = items[high];
        if (b < a) items[low] = b, items[high] = a;
      }
      __syncthreads();
    }
  }
}

// Keeps the tile's items that may be among its first `wanted`, and gives their padded number. So many
// threads each have an item that is no greater than the bound, and only they have any.
INLINE int keep_candidates(Item* items, const Item (&own)[EACH], int wanted) {
  unsigned* kept = reinterpret_cast<unsigned*>(items + HELD);
  Item least = Item::last();
  UNROLL for (const Item item : own) least = smaller(least, item);
  items[threadIdx.x] = least, *kept = 0;
  sort(items, THREADS, THREADS);
  const Item bound = items[wanted - 1];
  __syncthreads();
  UNROLL for (const Item item : own)
    if (!(bound < item) && item.exists()) items[atomicAdd(kept, 1u)] = item;
  __syncthreads();
  const int padded = power_of_two_from(*kept);
  for (int i = *kept + threadIdx.x; i < padded; i += THREADS) items[i] = Item::last();
  return padded;
}

extern "C" __global__ void __launch_bounds__(THREADS)
sort_tiles(const Element* source, int64_t* out, Item* work, int64_t rows, int length, int wanted) {
  Item* items = reinterpret_cast<Item*>(shared_memory(16));
  const unsigned tiles = (unsigned(length) + TILE - 1) / TILE;
  const int64_t row = int64_t(blockIdx.x / tiles) * ROWS;
  const int first = blockIdx.x % tiles * TILE, count = smaller(length - first, TILE), kept = smaller(count, wanted);
  int span = ROWS > 1 ? SPAN : power_of_two_from(count);
  wait_for_inputs();

  Item own[EACH];
  UNROLL for (int i = 0; i < EACH; ++i) {
    const int slot = i * THREADS + threadIdx.x, below = ROWS > 1 ? slot / SPAN : 0, place = slot - below * SPAN;
    own[i] = Item::last();
    if (below >= ROWS || row + below >= rows || place >= count) continue;
    own[i] = Item::of(source[(row + below) * length + first + place], first + place);
  }
  if (ROWS == 1 && span > 2 * THREADS && kept <= THREADS / 2) {
    span = keep_candidates(items, own, kept);
  } else {
    UNROLL for (int i = 0; i < HELD / THREADS; ++i) items[i * THREADS + threadIdx.x] = own[i];
  }
  sort(items, ROWS * span, span);

  for (int i = threadIdx.x; i < smaller(rows - row, ROWS) * kept; i += THREADS) {
    const int below = ROWS > 1 ? i / kept : 0, place = i - below * kept;
    if (tiles == 1) out[(row + below) * wanted + place] = items[below * span + place].place;
    else work[row * 2 * length + first + place] = items[place];
  }
}
