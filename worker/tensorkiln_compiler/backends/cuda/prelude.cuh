// Stands before every CUDA kernel. NVRTC has no standard library, and parsing libcu++ for these
// few names would take longer than compiling most kernels.
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned int uint32_t;
typedef unsigned long uint64_t;
typedef unsigned long uintptr_t;

namespace std {
template <class A, class B> struct is_same { static constexpr bool value = false; };
template <class A> struct is_same<A, A> { static constexpr bool value = true; };
template <class A, class B> constexpr bool is_same_v = is_same<A, B>::value;
}

#define __asm__ asm
#define __volatile__ volatile
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fffffff)

// TVM writes any function of a 16-bit float as "h" and its name, whether or not CUDA has it. Where
// CUDA does, its overload wins over these templates.
#define THROUGH_FLOAT(name) \
  template <class T, class... U> T h##name(T x, U... y) { return T(name##f(float(x), float(y)...)); }
THROUGH_FLOAT(exp) THROUGH_FLOAT(exp2) THROUGH_FLOAT(exp10) THROUGH_FLOAT(log) THROUGH_FLOAT(log2)
THROUGH_FLOAT(log10) THROUGH_FLOAT(sqrt) THROUGH_FLOAT(rsqrt) THROUGH_FLOAT(fmod)
THROUGH_FLOAT(sin) THROUGH_FLOAT(cos)
THROUGH_FLOAT(sinh) THROUGH_FLOAT(cosh) THROUGH_FLOAT(tanh)
THROUGH_FLOAT(floor) THROUGH_FLOAT(ceil) THROUGH_FLOAT(trunc) THROUGH_FLOAT(rint)
THROUGH_FLOAT(nearbyint)
#undef THROUGH_FLOAT

// A minimum and a maximum that are NaN if either operand is. CUDA's own give the other operand.
#if __CUDA_ARCH__ >= 800
#define FLOAT_EXTREME(name, beats) asm(#name ".NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a;
#else
#define FLOAT_EXTREME(name, beats) return a beats b || a != a ? a : b;
#endif
#define WITH_NAN(name, beats)                                                                \
  inline float name##_nan(float a, float b) { FLOAT_EXTREME(name, beats) }                   \
  inline double name##_nan(double a, double b) { return a beats b || a != a ? a : b; }       \
  template <class T> T name##_nan(T a, T b) { return T(name##_nan(float(a), float(b))); }
WITH_NAN(min, <) WITH_NAN(max, >)
#undef WITH_NAN
#undef FLOAT_EXTREME

// Before sm_80 TVM rounds to bfloat16 by adding to the bits, which turns CUDA's usual NaN into -0.
inline float quiet_nan(float x) { return x != x ? __int_as_float(0x7fc00000) : x; }

// TVM reinterprets a value through its address, even a temporary's, which `&` refuses.
template <class T> const T* address_of(const T& value) { return &value; }
