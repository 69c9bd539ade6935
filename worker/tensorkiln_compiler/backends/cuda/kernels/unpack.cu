// Writes packed weights out as an [N, K] matrix. operators/packed.py describes their layout.
//
// A thread has eight weights of one column. A warp has four such runs of each of eight columns, so
// that it both reads and writes whole sectors.

static_assert(K % 8 == 0 && BLOCK % 8 == 0 && (BITS == 4 || BITS == 8), "eight weights are whole words with one scale");

extern "C" __global__ void __launch_bounds__(THREADS)
unpack(const unsigned* words, const Scale* scales, const Zero* zeros, Element* result) {
  constexpr int DEEP = ceil_div(K, THREADS);
  const int column = blockIdx.x / DEEP * 8 + threadIdx.x % 32 / 4;
  const int k = blockIdx.x % DEEP * THREADS + threadIdx.x / 32 * 32 + threadIdx.x % 4 * 8;
  wait_for_inputs();
  if (column >= N || k >= K) return;
  const long long panel = column / 64, shared = (panel * BLOCKS + k / BLOCK) * 64 + column % 64;
  const float scale = widen(scales[shared]), zero = HAS_ZEROS ? float(widen(zeros[shared])) : 1 << BITS - 1;
  float weights[8];
  UNROLL for (int i = 0; i < 8; ++i) {
    const unsigned word = words[(panel * WORDS + k * BITS / 32 + i * BITS / 32) * 64 + column % 64];
    weights[i] = (float(word >> i * BITS % 32 & (1 << BITS) - 1) - zero) * scale;
  }
  store_rounded(result + (long long)column * K + k, weights);
}
