// A product of [rows, K] by [N, K], in which LANES threads share each result.

constexpr int CHUNK = 16 / sizeof(Element), WARPS = LANES / 32;

static_assert(K % CHUNK == 0 && LANES % 32 == 0 && VECTOR == 1, "whole warps read whole chunks");

extern "C" __global__ void __launch_bounds__(THREADS) dots(PARAMETERS) {
  const Arguments args{ARGUMENTS};
  float* parts = reinterpret_cast<float*>(shared_memory(16));
  const Index id = Index(blockIdx.x) * (THREADS / LANES) + int(threadIdx.x / LANES), rows = args.rows();
  // Neighbours share the longer operand's row.
  const Index row = N <= 2 ? id / N : id % rows;
  const int column = N <= 2 ? id % N : id / rows, lane = threadIdx.x % LANES;
  const bool exists = id < rows * N;
  wait_for_inputs();

  Epilogue epilogue;
  if (exists && lane == 0) epilogue.load(args, row, column);
  float total = 0.0f;
  if (exists) {
    _Pragma("unroll 4") for (int k = lane * CHUNK; k < K; k += LANES * CHUNK) {
      const auto a = load_pack<CHUNK>(args.left() + row * K + k), b = load_pack<CHUNK>(args.right() + Index(column) * K + k);
      UNROLL for (int i = 0; i < CHUNK; ++i) total += widen(a.at[i]) * widen(b.at[i]);
    }
  }
  UNROLL for (int distance = 16; distance; distance /= 2) total += __shfl_xor_sync(~0u, total, distance);
  if constexpr (WARPS > 1) {
    if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = total;
    __syncthreads();
    if (lane == 0) UNROLL for (int warp = 1; warp < WARPS; ++warp) total += parts[threadIdx.x / 32 + warp];
  }
  if (exists && lane == 0) epilogue.store(args, row, column, &total);
}
