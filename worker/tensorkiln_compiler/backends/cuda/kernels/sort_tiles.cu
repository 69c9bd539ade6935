// Sorts each TILE elements of a row, or ROWS whole rows, in shared memory.
//
// A row of one tile gives its places to `out`. A longer one gives each tile's first items to `work`.
// Shared memory has room for HELD items, which are fewer than a tile's only if few are wanted.

constexpr int EACH = TILE / THREADS;

INLINE int power_of_two_from(int count) {
  int power = 1 << LEVELS;
  while (power < count) power *= 2;
  return power;
}

// Shared memory, in an order in which threads that each take eight items at any stride use all banks.
struct Items {
  Item* memory;
  INLINE Item& operator[](int i) const { return memory[LEVELS > 1 ? i ^ (i >> 3 & 15) : i]; }
};

// Bitonic. Sorts each `span` of the `count` items, and ends with the threads in step. Between two
// barriers a thread takes the items that differ in BITS bits of their places, for as many steps.
template <int BITS>
INLINE void sort(Items items, int count, int span) {
  __syncthreads();
  for (int level = 1; 1 << level <= span; ++level) {
    const int falling = 1 << level & span - 1;
    for (int top = level; top > 0; top -= BITS) {
      const int low = BITS > 1 ? larger(top - BITS, 0) : top - 1;
      for (int group = threadIdx.x; group < count >> BITS; group += THREADS) {
        const int first = group >> low << low + BITS | group & (1 << low) - 1;
        Item own[1 << BITS];
        UNROLL for (int i = 0; i < 1 << BITS; ++i) own[i] = items[first | i << low];
        UNROLL for (int bit = BITS - 1; bit >= 0; --bit) {
          if (low + bit >= top) continue;
          UNROLL for (int i = 0; i < 1 << BITS; ++i) {
            if (i >> bit & 1) continue;
            const Item a = own[i], b = own[i | 1 << bit];
            if ((b < a) != bool((first | i << low) & falling)) own[i] = b, own[i | 1 << bit] = a;
          }
        }
        UNROLL for (int i = 0; i < 1 << BITS; ++i) items[first | i << low] = own[i];
      }
      __syncthreads();
    }
  }
}

// Keeps the tile's items that may be among its first `wanted`, and gives their padded number. So many
// threads each have an item that is no greater than the bound, and only they have any.
INLINE int keep_candidates(Items items, const Item (&own)[EACH], int wanted) {
  unsigned* kept = reinterpret_cast<unsigned*>(items.memory + HELD);
  Item least = Item::last();
  UNROLL for (const Item item : own) least = smaller(least, item);
  items[threadIdx.x] = least, *kept = 0;
  sort<1>(items, THREADS, THREADS);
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
  const Items items{reinterpret_cast<Item*>(shared_memory(16))};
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
  sort<LEVELS>(items, ROWS * span, span);

  for (int i = threadIdx.x; i < smaller(rows - row, ROWS) * kept; i += THREADS) {
    const int below = ROWS > 1 ? i / kept : 0, place = i - below * kept;
    if (tiles == 1) out[(row + below) * wanted + place] = items[below * span + place].place;
    else work[row * 2 * length + first + place] = items[place];
  }
}
