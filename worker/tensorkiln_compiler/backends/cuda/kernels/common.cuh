// Vectors, conversions and arithmetic that the kernels and their generated epilogues share.

#define UNROLL _Pragma("unroll")

template <int VALUE>
struct Number { INLINE constexpr operator int() const { return VALUE; } };

// Calls `visit` with each number below COUNT. The compiler gives up on UNROLL where a loop grows large.
template <int COUNT, typename Visit>
INLINE void unrolled(Visit visit) {
  if constexpr (COUNT > 0) unrolled<COUNT - 1>(visit), visit(Number<COUNT - 1>{});
}

INLINE float widen(half_t value) { return half_to_float(value.bits); }
INLINE float widen(bfloat_t value) { return __uint_as_float(static_cast<unsigned>(value.bits) << 16); }
INLINE float widen(e4m3_t value) { return e4m3_to_float(value.bits); }
template <typename Value>
INLINE Value widen(Value value) { return value; }

// The value after rounding to a narrower float.
template <typename Narrow>
INLINE float rounded(float value) {
  return widen(Narrow{static_cast<decltype(Narrow::bits)>(pack_pair(Narrow{}, value, 0.0f))});
}

// Adjacent elements that move in as few accesses as their size allows.
template <typename Value, int COUNT>
struct alignas(sizeof(Value) * COUNT < 16 ? sizeof(Value) * COUNT : 16) Pack {
  Value at[COUNT];
};

// A tensor's start, so that the compiler may join adjacent reads.
template <typename Value>
INLINE Value* aligned(Value* tensor) { return static_cast<Value*>(__builtin_assume_aligned(tensor, 16)); }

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

template <int COUNT, typename Narrow>
INLINE void store_rounded(Narrow* target, const float (&values)[COUNT]) {
  if constexpr (COUNT == 1) {
    target->bits = pack_pair(Narrow{}, values[0], 0.0f);
  } else if constexpr (sizeof(Narrow) == 1) {
    unsigned short pairs[COUNT / 2];
    UNROLL for (int i = 0; i < COUNT / 2; ++i) pairs[i] = pack_pair(Narrow{}, values[2 * i], values[2 * i + 1]);
    store_pack(reinterpret_cast<unsigned short*>(target), pairs);
  } else {
    unsigned pairs[COUNT / 2];
    UNROLL for (int i = 0; i < COUNT / 2; ++i) pairs[i] = pack_pair(Narrow{}, values[2 * i], values[2 * i + 1]);
    store_pack(reinterpret_cast<unsigned*>(target), pairs);
  }
}

template <int COUNT>
INLINE void store_rounded(float* target, const float (&values)[COUNT]) { store_pack(target, values); }

template <typename Left, typename Right>
INLINE auto floor_div(Left a, Right b) { return a / b - (a % b != 0 && (a < 0) != (b < 0)); }
template <typename Left, typename Right>
INLINE auto floor_mod(Left a, Right b) { return a - floor_div(a, b) * b; }
template <typename Left, typename Right>
INLINE constexpr auto smaller(Left a, Right b) { return a < b ? a : b; }
template <typename Left, typename Right>
INLINE constexpr auto larger(Left a, Right b) { return a > b ? a : b; }
INLINE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// Conversions of numbers below 2^22 in size, by an addition. A card's own run at an eighth of that rate.
constexpr float ROUNDER = 12582912.0f;
INLINE int nearest_small(float value) { return __float_as_uint(value + ROUNDER) - __float_as_uint(ROUNDER); }
INLINE float float_of_small(int value) { return __uint_as_float(__float_as_uint(ROUNDER) + value) - ROUNDER; }

// One of four bytes that are in a register together.
template <typename Step>
struct Byte {
  unsigned word;
  int place;
  INLINE operator Step() const { return word >> 8 * place; }
};

template <typename Step>
INLINE float float_of_small(Byte<Step> byte) {
  constexpr unsigned SIGN = Step(-1) < 0 ? 128 : 0;
  return __uint_as_float(__byte_perm(__float_as_uint(ROUNDER), byte.word ^ SIGN * 0x01010101, 0x3214 + byte.place)) - (ROUNDER + SIGN);
}

template <typename Step, int WORDS>
INLINE Byte<Step> byte_of(const Pack<unsigned, WORDS>& pack, int place) { return {pack.at[place / 4], place % 4}; }

// Rounds to whole steps within the type's limits.
template <int COUNT, typename Step>
INLINE void store_steps(Step* target, const float (&values)[COUNT]) {
  unsigned words[COUNT / 4];
  UNROLL for (int i = 0; i < COUNT; i += 4)
    words[i / 4] = pack_steps(Step{}, values[i], values[i + 1], pack_steps(Step{}, values[i + 2], values[i + 3], 0));
  store_pack(reinterpret_cast<unsigned*>(target), words);
}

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
INLINE float sigmoid(float x) { return quick_reciprocal(1.0f + exp(-x)); }
INLINE float tanh(float x) { return 1.0f - 2.0f * quick_reciprocal(1.0f + quick_exp2(x * (2.0f * LOG2_E))); }
// The polynomial is a fit of log2(1 - erf), whose worst error in erf is 6e-7.
INLINE float erf(float x) {
  const float t = fabsf(x);
  const float power = t * (-1.62788901f + t * (-0.91850935f + t * (-0.148665669f + t * (0.0295900788f - t * 0.00294416858f))));
  return copysignf(1.0f - quick_exp2(power), x);
}
}
