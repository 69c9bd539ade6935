// The accumulators of wgmma, on sm_90a, which reads both operands straight from shared memory.
//
// A warpgroup of four warps has 64 rows of the tile and all its columns, so a warp has one row of
// fragments. A product runs in the background: its stage is busy until `wait` has seen it end.

static_assert(sizeof(Left) <= 2, "wgmma is used for types of 8 and 16 bits only");
static_assert(TILE_M % 64 == 0 && THREADS == 2 * TILE_M, "a warpgroup has 64 rows of the tile");
static_assert(TILE_N <= 256, "wgmma has at most 256 columns");

struct Accumulator : Fragments<1> {
  INLINE void multiply(const char* stage) {
    const Operand left = Operand::at(stage + warpgroup() * 64 * 128), right = Operand::at(stage + LEFT_BYTES);
    pin(sums);
    begin_wgmma();
    UNROLL for (int step = 0; step < 4; ++step) wgmma<true>(Left{}, Right{}, sums, (left + 32 * step).bits, (right + 32 * step).bits, true);
    commit_wgmma();
  }

  // Until at most PENDING products still run.
  template <int PENDING>
  INLINE void wait() {
    wait_for_wgmma<PENDING>();
    if constexpr (PENDING == 0) pin(sums);
  }
};
