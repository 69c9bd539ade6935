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
