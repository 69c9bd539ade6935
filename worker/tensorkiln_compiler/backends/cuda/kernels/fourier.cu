// A fast Fourier transform of ROWS rows in each block, by Stockham's steps in shared memory.
//
// If HALVED, a real row of LENGTH is transformed as POINTS complex numbers, its even elements the real
// parts. The terms for its even and odd elements are then taken apart, and put together as the whole's.

constexpr int POINTS = HALVED ? LENGTH / 2 : LENGTH;

struct alignas(8) Complex { float real, imag; };

INLINE Complex times(Complex a, Complex b, Complex plus = {}) {
  return {plus.real + a.real * b.real - a.imag * b.imag, plus.imag + a.real * b.imag + a.imag * b.real};
}

// Makes transforms of DONE * RADIX points of those of DONE. Gives where the last step has left them.
template <int DONE, int RADIX, int... LATER>
INLINE const Complex* transform(Complex* from, Complex* to, const Complex* roots) {
  constexpr unsigned ACROSS = POINTS / RADIX;
  Complex turns[RADIX];
  UNROLL for (int j = 1; j < RADIX; ++j) turns[j] = roots[j * (LENGTH / RADIX)];
  __syncthreads();
  for (unsigned item = threadIdx.x; item < ROWS * ACROSS; item += THREADS) {
    const unsigned start = item / ACROSS * POINTS, place = item % ACROSS, k = place % DONE;
    Complex points[RADIX];
    UNROLL for (int j = 0; j < RADIX; ++j) {
      points[j] = from[start + place + j * ACROSS];
      if (DONE > 1 && j) points[j] = times(points[j], roots[j * k * (LENGTH / DONE / RADIX)]);
    }
    UNROLL for (int term = 0; term < RADIX; ++term) {
      Complex sum = points[0];
      UNROLL for (int j = 1; j < RADIX; ++j) {
        const int turn = j * term % RADIX;
        if (turn == 0) sum = {sum.real + points[j].real, sum.imag + points[j].imag};
        else if (2 * turn == RADIX) sum = {sum.real - points[j].real, sum.imag - points[j].imag};
        else sum = times(points[j], turns[turn], sum);
      }
      to[start + (place - k) * RADIX + k + term * DONE] = sum;
    }
  }
  if constexpr (sizeof...(LATER) > 0) return transform<DONE * RADIX, LATER...>(to, from, roots);
  else return to;
}

extern "C" __global__ void __launch_bounds__(THREADS)
fourier(const Complex* roots, const float* real, const float* imag, float* result, long long rows) {
  Complex* points = reinterpret_cast<Complex*>(shared_memory(16));
  const long long first = (long long)blockIdx.x * ROWS;
  const unsigned count = smaller(rows - first, ROWS);
  wait_for_inputs();
  UNROLL for (int start = 0; start < ROWS * POINTS; start += THREADS)
    if (const unsigned i = start + threadIdx.x; i < count * POINTS) {
      const long long at = first * POINTS + i;
      points[i] = HALVED ? reinterpret_cast<const Complex*>(real)[at] : Complex{real[at], IS_REAL ? 0.0f : imag[at]};
    }
  const Complex* terms = transform<1, RADICES>(points, points + ROWS * POINTS, roots);
  __syncthreads();
  for (unsigned i = threadIdx.x; i < count * BINS; i += THREADS) {
    const unsigned k = i % BINS;
    Complex term = terms[i / BINS * POINTS + k % POINTS];
    if constexpr (HALVED) {
      const Complex mirror = terms[i / BINS * POINTS + (LENGTH - k) % POINTS];
      const Complex even = {0.5f * (term.real + mirror.real), 0.5f * (term.imag - mirror.imag)};
      term = times({0.5f * (term.imag + mirror.imag), 0.5f * (mirror.real - term.real)}, roots[k], even);
    }
    // A negative zero would decide the sign of a phase.
    result[first * BINS + i] = term.real + 0.0f, result[(rows + first) * BINS + i] = term.imag + 0.0f;
  }
}
