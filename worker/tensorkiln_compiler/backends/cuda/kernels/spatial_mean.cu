// The mean of each channel over the pixels of an NHWC image.
//
// A block has ACROSS vectors of channels of one image. Its threads take the pixels in turn, then add
// up their sums within each warp and through shared memory.

constexpr int SLICES = ceil_div(N / VECTOR, ACROSS);

extern "C" __global__ void __launch_bounds__(THREADS) spatial_mean(PARAMETERS) {
  const Arguments args{ARGUMENTS};
  float* partial = reinterpret_cast<float*>(shared_memory(16));
  const Index image = blockIdx.x / SLICES;
  const int own = threadIdx.x % ACROSS, channel = (blockIdx.x % SLICES * ACROSS + own) * VECTOR;
  const bool exists = image < args.rows() && channel < N;
  wait_for_inputs();

  float sums[VECTOR] = {};
  const int pixels = exists ? args.pixels() : 0;
  _Pragma("unroll 8") for (int pixel = threadIdx.x / ACROSS; pixel < pixels; pixel += THREADS / ACROSS) {
    const auto pack = load_pack<VECTOR>(args.source() + (image * args.pixels() + pixel) * N + channel);
    UNROLL for (int i = 0; i < VECTOR; ++i) sums[i] += widen(pack.at[i]);
  }
  UNROLL for (int distance = 16; distance >= ACROSS; distance /= 2)
    UNROLL for (float& sum : sums) sum += __shfl_xor_sync(~0u, sum, distance);
  if (threadIdx.x % 32 < ACROSS) store_pack(partial + (threadIdx.x / 32 * ACROSS + own) * VECTOR, sums);
  __syncthreads();
  if (threadIdx.x >= ACROSS || !exists) return;
  Epilogue epilogue;
  epilogue.load(args, image, channel);
  UNROLL for (int warp = 1; warp < THREADS / 32; ++warp) {
    const auto pack = load_pack<VECTOR>(partial + (warp * ACROSS + own) * VECTOR);
    UNROLL for (int i = 0; i < VECTOR; ++i) sums[i] += pack.at[i];
  }
  UNROLL for (float& sum : sums) sum /= pixels;
  epilogue.store(args, image, channel, sums);
}
