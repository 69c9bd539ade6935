// Every instruction that the kernels need beyond plain C++. No other file holds PTX, so the tests
// can replace this one with an emulation and run the kernels on a CPU.

#define INLINE __device__ __forceinline__

struct half_t { unsigned short bits; };
struct bfloat_t { unsigned short bits; };

INLINE float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Two values rounded to nearest, the first in the low half.
INLINE unsigned pack_pair(half_t, float low, float high) {
  unsigned pair;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#else
  asm("{.reg .b16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
      : "=r"(pair) : "f"(low), "f"(high));
#endif
  return pair;
}

INLINE unsigned pack_pair(bfloat_t, float low, float high) {
#if __CUDA_ARCH__ >= 800
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  auto round = [](float value) {
    unsigned bits = __float_as_uint(value);
    return value != value ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
#endif
}

INLINE float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// The block's dynamic shared memory from its first multiple of `alignment`.
INLINE char* shared_memory(unsigned alignment) {
  extern __shared__ __align__(16) char dynamic_shared[];
  return dynamic_shared + (-shared_address(dynamic_shared) & (alignment - 1));
}

// From sm_90 a kernel starts while the one before it still runs. It may read only constants, and
// write nothing, until this returns.
INLINE void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

INLINE void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Starts a copy of 16 bytes, or of zeros where not `valid`. `REUSED` keeps them in L1 too.
template <bool REUSED = false>
INLINE void copy_async(void* shared, const void* global, bool valid) {
#if __CUDA_ARCH__ >= 800
  if (REUSED)
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;"
                 ::"r"(shared_address(shared)), "l"(global), "r"(valid ? 16 : 0) : "memory");
  else
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 ::"r"(shared_address(shared)), "l"(global), "r"(valid ? 16 : 0) : "memory");
#else
  *static_cast<int4*>(shared) = valid ? *static_cast<const int4*>(global) : int4{0, 0, 0, 0};
#endif
}

INLINE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int PENDING>
INLINE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

// Tensor cores from sm_80. Lane l names row l % 8 of matrix l / 8, of four 8 x 16-byte matrices.
template <bool TRANSPOSED = false>
INLINE void load_matrices(unsigned (&out)[4], const void* row) {
  if constexpr (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared_address(row)) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared_address(row)) : "memory");
}

// sums[16 x 8] += a[16 x 32 bytes] * b[8 x 32 bytes], for the type of the first argument.
#define DEFINE_MMA(TYPE, SHAPE_AND_TYPES)                                                        \
  INLINE void mma(TYPE, float* sums, const unsigned (&a)[4], unsigned b0, unsigned b1) {         \
    asm("mma.sync.aligned." SHAPE_AND_TYPES                                                      \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                       \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                             \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                         \
  }
DEFINE_MMA(half_t, "m16n8k16.row.col.f32.f16.f16.f32")
DEFINE_MMA(bfloat_t, "m16n8k16.row.col.f32.bf16.bf16.f32")
DEFINE_MMA(float, "m16n8k8.row.col.f32.tf32.tf32.f32")

// Clusters, from sm_90.
INLINE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// The same, without waiting for this thread's stores to land.
INLINE void meet_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// The same shared variable in another block of the cluster.
INLINE const float* in_block(const float* shared, int rank) {
  const float* remote;
  asm("mapa.u64 %0, %1, %2;" : "=l"(remote) : "l"(shared), "r"(rank));
  return remote;
}

// The tensor memory accelerator and its barriers, from sm_90.
using Barrier = unsigned long long;

INLINE void init_barrier(Barrier* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
               ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
}

INLINE void arrive(Barrier* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

INLINE void arrive_expecting(Barrier* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               ::"r"(shared_address(barrier)), "r"(bytes) : "memory");
}

INLINE void wait_for_phase(Barrier* barrier, int parity) {
  asm volatile("{.reg .pred done;\n"
               "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
               "@!done bra again;}" ::"r"(shared_address(barrier)), "r"(parity) : "memory");
}

INLINE void prefetch_map(const CUtensorMap* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

INLINE void copy_tile(void* shared, const CUtensorMap* map, int column, int row, Barrier* barrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3}], [%4];"
               ::"r"(shared_address(shared)), "l"(map), "r"(column), "r"(row),
                 "r"(shared_address(barrier)) : "memory");
}

// Orders this thread's writes to shared memory before reads by wgmma and the accelerator.
INLINE void fence_async_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Warpgroup products, on sm_90a only. The register list depends on the tile, so the rule defines it.
#ifdef WGMMA_INSTRUCTION
// Rows of 128 bytes with the 128-byte swizzle, in groups of eight that lie 1024 bytes apart.
INLINE unsigned long long describe_tile(const void* tile) {
  return (shared_address(tile) & 0x3ffff) >> 4 | 1ull << 16 | 64ull << 32 | 1ull << 62;
}

// Starts sums[64 x N] += a[64 x 128 bytes] * b[N x 128 bytes].
template <int COUNT>
INLINE void start_wgmma(float (&sums)[COUNT], const void* a, const void* b) {
  const unsigned long long left = describe_tile(a), right = describe_tile(b);
  asm volatile("wgmma.fence.sync.aligned;" : WGMMA_SUMS::"memory");
#pragma unroll
  for (int step = 0; step < 4; ++step)
    asm volatile(WGMMA_INSTRUCTION : WGMMA_SUMS : "l"(left + 2 * step), "l"(right + 2 * step));
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int PENDING, int COUNT>
INLINE void wait_for_wgmma(float (&sums)[COUNT]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
  if constexpr (PENDING == 0) asm volatile("" : WGMMA_SUMS::"memory");
}
#endif
