// Vectors, conversions and arithmetic that the kernels and their generated epilogues share.

#define UNROLL _Pragma("unroll")

INLINE float widen(half_t value) { return half_to_float(value.bits); }
INLINE float widen(bfloat_t value) { return __uint_as_float(static_cast<unsigned>(value.bits) << 16); }
template <typename Value>
INLINE Value widen(Value value) { return value; }

// The value after rounding to a 16-bit type.
template <typename Half>
INLINE float rounded(float value) {
  return widen(Half{static_cast<unsigned short>(pack_pair(Half{}, value, 0.0f))});
}

// Adjacent elements that move in as few accesses as their size allows.
template <typename Value, int COUNT>
struct alignas(sizeof(Value) * COUNT < 16 ? sizeof(Value) * COUNT : 16) Pack {
  Value at[COUNT];
};

template <int COUNT, typename Value>
INLINE Pack<Value, COUNT> load_pack(const Value* source) {
  return *reinterpret_cast<const Pack<Value, COUNT>*>(source);
}

template <int COUNT, typename Value>
INLINE void store_pack(Value* target, const Value (&values)[COUNT]) {
  Pack<Value, COUNT> pack;
  UNROLL for (int i = 0; i < COUNT; ++i) pack.at[i] = values[i];
  *reinterpret_cast<Pack<Value, COUNT>*>(target) = pack;
}

template <int COUNT, typename Half>
INLINE void store_rounded(Half* target, const float (&values)[COUNT]) {
  if constexpr (COUNT == 1) {
    target->bits = pack_pair(Half{}, values[0], 0.0f);
  } else {
    unsigned pairs[COUNT / 2];
    UNROLL for (int i = 0; i < COUNT / 2; ++i)
      pairs[i] = pack_pair(Half{}, values[2 * i], values[2 * i + 1]);
    store_pack(reinterpret_cast<unsigned*>(target), pairs);
  }
}

template <typename Left, typename Right>
INLINE auto floor_div(Left a, Right b) { return a / b - (a % b != 0 && (a < 0) != (b < 0)); }
template <typename Left, typename Right>
INLINE auto floor_mod(Left a, Right b) { return a - floor_div(a, b) * b; }
template <typename Left, typename Right>
INLINE constexpr auto smaller(Left a, Right b) { return a < b ? a : b; }
template <typename Left, typename Right>
INLINE constexpr auto larger(Left a, Right b) { return a > b ? a : b; }
INLINE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

constexpr float LOG2_E = 1.4426950408889634f;

namespace exact {
INLINE float divide(float a, float b) { return a / b; }
INLINE float exp(float x) { return expf(x); }
INLINE float erf(float x) { return erff(x); }
INLINE float tanh(float x) { return tanhf(x); }
INLINE float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }
}

// For results that are stored in 16 bits: within about 1e-6 of the exact ones, in far fewer steps.
namespace quick {
INLINE float divide(float a, float b) { return __fdividef(a, b); }
INLINE float exp(float x) { return quick_exp2(x * LOG2_E); }
INLINE float sigmoid(float x) { return divide(1.0f, 1.0f + exp(-x)); }
INLINE float tanh(float x) { return 1.0f - divide(2.0f, 1.0f + exp(2.0f * x)); }
// Abramowitz and Stegun, 7.1.26.
INLINE float erf(float x) {
  const float t = divide(1.0f, 1.0f + 0.3275911f * fabsf(x));
  const float series =
      t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  return copysignf(1.0f - series * exp(-x * x), x);
}
}
