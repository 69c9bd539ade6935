// The mainloop of wgmma with TMA, for one product of two matrices.
//
// The warp after the THREADS consumers is the producer. A consumer warpgroup waits for a stage to be
// full and starts the product of its 64 rows. Once the product before has ended, it marks that one's
// stage empty. So the loop has no barrier for the whole block.

static_assert(STAGES >= 2, "a stage is released only after the next one is full");

INLINE void mainloop(const Arguments& args, const Tile& tile, char* stages, Accumulator& accumulator,
                     TileEpilogue& epilogue, const Sources<const CUtensorMap*>& left, const CUtensorMap* right) {
  Barrier* full = reinterpret_cast<Barrier*>(stages + BUFFER_BYTES);
  Barrier* empty = full + STAGES;
  if (threadIdx.x == THREADS) {
    prefetch_map(right);
    for (int stage = 0; stage < STAGES; ++stage) {
      init_barrier(full + stage, 1);
      init_barrier(empty + stage, THREADS / 32);
    }
    fence_async_shared();
  }
  __syncthreads();
  if (warpgroup() == THREADS / 128) {
    if (threadIdx.x == THREADS) produce(tile, stages, full, empty, left, right);
    __syncwarp();
    return;
  }
  prefetch_weights(args, tile, STAGES);
  wait_for_inputs();
  if (FETCH_EARLY) epilogue.start(0);
  _Pragma("unroll 1") for (unsigned k = 0; k < tile.k_tiles; ++k) {
    wait_for_phase(full + k % STAGES, k / STAGES & 1);
    accumulator.multiply(stages + k % STAGES * STAGE_BYTES);
    accumulator.wait<1>();
    if (k && threadIdx.x % 32 == 0) arrive(empty + (k - 1) % STAGES);
  }
  accumulator.wait<0>();
}
