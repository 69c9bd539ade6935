// The accumulators of wgmma, on sm_90a, which reads both operands straight from shared memory.
//
// A warpgroup of four warps has 64 rows of the tile and all its columns, so a warp has one row of
// fragments. A product runs in the background: its stage is busy until `wait` has seen it end.

static_assert(sizeof(Element) == 2, "wgmma is used for 16-bit types only");
static_assert(TILE_M % 64 == 0 && THREADS == 2 * TILE_M, "a warpgroup has 64 rows of the tile");
static_assert(TILE_N <= 256, "wgmma has at most 256 columns");

struct Accumulator : Fragments<1> {
  INLINE void multiply(const char* stage) {
    const int warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0);
    start_wgmma(sums, stage + warpgroup * 64 * 128, stage + LEFT_BYTES);
  }

  // Until at most PENDING products still run.
  template <int PENDING>
  INLINE void wait() { wait_for_wgmma<PENDING>(sums); }
};
