// The rows of `left` in shared memory, and the columns of a tile.

// The product's column at a place of a tile. With pairs, a tile's second half has the first's partners.
INLINE int column_of(int tile, int place) {
  if (SIDES == 1) return tile * WIDTH + place;
  const int pair = tile * (WIDTH / 2) + place % (WIDTH / 2);
  return pair / DISTANCE * 2 * DISTANCE + pair % DISTANCE + place / (WIDTH / 2) * DISTANCE;
}

constexpr int CHUNK = 16 / sizeof(Left), ITEMS = ceil_div(K / CHUNK, THREADS);

static_assert(K % 8 == 0 && HELD_PITCH >= K && HELD_PITCH % CHUNK == 0, "a row is whole 16-byte chunks");

// A thread keeps to the same chunks of every row.
template <typename Visit>
INLINE void each_chunk(Visit visit) {
  UNROLL for (int item = 0; item < ITEMS; ++item)
    if (const int k = (item * THREADS + threadIdx.x) * CHUNK; k < K) visit(item, k);
}

// The norm's scale and shift for those chunks.
struct Affine {
  Pack<float, CHUNK> scale[NORMED ? ITEMS : 1], shift[CENTRED ? ITEMS : 1];

  INLINE Affine(const Arguments& args) {
#if NORMED
    each_chunk([&](int item, int k) {
      scale[item] = load_pack<CHUNK>(args.scale() + k);
      if constexpr (CENTRED) shift[item] = load_pack<CHUNK>(args.shift() + k);
    });
#endif
  }
};

INLINE void hold_rows(const Arguments& args, const Affine& affine, Left* held, float* scratch) {
  constexpr int WARPS = THREADS / 32;
  const int rows = args.rows();
  for (int row = 0; row < rows; ++row)
    each_chunk([&](int, int k) { copy_async(held + row * HELD_PITCH + k, args.source() + row * K + k, true); });
  commit_copies();
  wait_for_copies<0>();
  if constexpr (NORMED) {
    float *sums = scratch, *squares = scratch + 16 * WARPS;
    auto mean = [&](const float* of, int row) {
      float total = 0.0f;
      UNROLL for (int warp = 0; warp < WARPS; ++warp) total += of[row * WARPS + warp];
      return total * (1.0f / K);
    };
    auto add_up = [&](float* to, bool is_square) {
      for (int row = 0; row < rows; ++row) {
        const float centre = CENTRED && is_square ? mean(sums, row) : 0.0f;
        float total = 0.0f;
        each_chunk([&](int, int k) {
          const auto chunk = load_pack<CHUNK>(held + row * HELD_PITCH + k);
          UNROLL for (Left value : chunk.at) total += (widen(value) - centre) * (is_square ? widen(value) - centre : 1.0f);
        });
        UNROLL for (int distance = 16; distance; distance /= 2) total += __shfl_xor_sync(~0u, total, distance);
        if (threadIdx.x % 32 == 0) to[row * WARPS + threadIdx.x / 32] = total;
      }
      __syncthreads();
    };
    if (CENTRED) add_up(sums, false);
    add_up(squares, true);
    for (int row = 0; row < rows; ++row) {
      const float centre = CENTRED ? mean(sums, row) : 0.0f, factor = rsqrtf(mean(squares, row) + EPSILON);
      each_chunk([&](int item, int k) {
        const auto chunk = load_pack<CHUNK>(held + row * HELD_PITCH + k);
        float values[CHUNK];
        UNROLL for (int i = 0; i < CHUNK; ++i) {
          values[i] = (widen(chunk.at[i]) - centre) * factor * affine.scale[item].at[i];
          if constexpr (CENTRED) values[i] += affine.shift[item].at[i];
        }
        store_rounded(held + row * HELD_PITCH + k, values);
      });
    }
  }
  __syncthreads();
}
