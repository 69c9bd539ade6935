// What the two halves of a group norm share. A block has DOWN rows of threads across the N channels.

// The pixels that a thread has in flight.
constexpr int DOWN = THREADS / (N / VECTOR), BATCH = 8;

static_assert(DOWN >= 1 && N % VECTOR == 0 && THREADS % 32 == 0, "a block spans the channels");

struct Moments { float count, mean, squares; };

// For each group, merges COUNT moments of `total` elements. Every thread of the block must call it.
template <int COUNT, typename Read, typename Write>
INLINE void merge_moments(float total, Read read, Write write) {
  constexpr int SPARE = THREADS / GROUPS;
  constexpr int LANES = SPARE >= 32 ? 32 : SPARE >= 16 ? 16 : SPARE >= 8 ? 8 : SPARE >= 4 ? 4 : SPARE >= 2 ? 2 : 1;
  for (int first = 0; first < GROUPS; first += THREADS / LANES) {
    const int wanted = first + threadIdx.x / LANES, group = smaller(wanted, GROUPS - 1);
    // Distances from one of the means, so that little cancels and a constant group keeps its value.
    const float pivot = read(group, 0).mean;
    float sum = 0.0f, squares = 0.0f;
    _Pragma("unroll 24") for (int turn = 0; turn < ceil_div(COUNT, LANES); ++turn) {
      const int i = turn * LANES + threadIdx.x % LANES;
      const Moments own = read(group, smaller(i, COUNT - 1));
      const float distance = own.count ? own.mean - pivot : 0.0f;
      if (i < COUNT) sum += own.count * distance, squares += own.squares + own.count * distance * distance;
    }
    UNROLL for (int distance = LANES / 2; distance; distance /= 2)
      sum += __shfl_xor_sync(~0u, sum, distance), squares += __shfl_xor_sync(~0u, squares, distance);
    const float shift = sum / larger(total, 1.0f), mean = pivot + shift;
    squares -= sum * shift;
    if (wanted < GROUPS && threadIdx.x % LANES == 0) write(group, Moments{total, mean, squares});
  }
}
