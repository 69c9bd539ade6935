// The mainloop of wgmma with cp.async, for what a tensor map cannot describe: images and batches.
//
// Each warpgroup starts the product of its 64 rows of a stage, and issues the copies of a later stage
// while that runs.

INLINE void mainloop(const Arguments& args, const Tile& tile, char* stages, Accumulator& accumulator,
                     TileEpilogue& epilogue) {
  // With stages to spare, one wgmma stays in flight across the barrier, and its stage stays busy.
  constexpr int BUSY = STAGES > 3, AHEAD = STAGES - 1 - BUSY;
  const Loader loader(args, tile);
  loader.start<AHEAD>(stages);
  if (FETCH_EARLY) epilogue.start(0);
  _Pragma("unroll 1") for (unsigned k = 0; k < tile.k_tiles; ++k) {
    wait_for_copies<AHEAD - 1>();
    fence_async_shared();
    __syncthreads();
    accumulator.multiply(stages + k % STAGES * STAGE_BYTES);
    if (k + AHEAD < tile.k_tiles) loader.load(stages + (k + AHEAD) % STAGES * STAGE_BYTES, k + AHEAD);
    commit_copies();
    accumulator.wait<BUSY>();
  }
  accumulator.wait<0>();
}
