// result[M, N] = left[M, K] * right[N, K], and convolution as the same product, with each row of
// `left` gathered from the pixels under one window of a channels-last image.
//
// A block computes one tile: its mainloop runs over K and adds into accumulators in registers, and
// its epilogue takes those to the result. SPLIT blocks of a cluster can share a tile, each taking a
// part of K. gemm.py puts these files of gemm/ before this one, as the settings ask:
//
//   tile.cuh                         the tile, and its layout in shared memory
//   epilogue.cuh                     TileEpilogue
//   left_matrix.cuh, left_image.cuh  where the rows of `left` lie, for load_async.cuh
//   load_async.cuh, load_tma.cuh     how a stage is filled
//   fragments.cuh, warpgroups.cuh    how tensor cores hold the accumulators
//   mainloop_*.cuh                   one mainloop each

extern "C" __global__ void __launch_bounds__(THREADS + PRODUCER_THREADS, RESIDENT) gemm(PARAMETERS) {
  const Arguments args{ARGUMENTS};
  const Tile tile(args);
  char* stages = shared_memory(1024);
  Accumulator accumulator;
  TileEpilogue epilogue{args, tile};
  mainloop(args, tile, stages, accumulator, epilogue AND_TENSOR_MAPS);
  const bool computes = !PRODUCER_THREADS || threadIdx.x < THREADS;
  Sum* staged = reinterpret_cast<Sum*>(stages);
  __syncthreads();
  if (computes) accumulator.spill(staged);
  if constexpr (SPLIT > 1) sync_cluster(); else __syncthreads();
  if (computes && !FETCH_EARLY) epilogue.start(0);
  if (computes) epilogue.write(staged);
  // No block may end while another still reads its shared memory.
  if constexpr (SPLIT > 1) __syncwarp(), meet_cluster();
}
