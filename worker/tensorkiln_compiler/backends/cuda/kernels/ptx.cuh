// Every instruction that the kernels need beyond plain C++. No other file holds PTX, so the tests
// can replace this one with an emulation and run the kernels on a CPU.

#define INLINE __device__ __forceinline__

struct half_t { unsigned short bits; };
struct bfloat_t { unsigned short bits; };
struct e4m3_t { unsigned char bits; };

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

// Floats of eight bits, from sm_89. What is too large becomes the largest.
INLINE unsigned pack_pair(e4m3_t, float low, float high) {
  unsigned short pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

INLINE float e4m3_to_float(unsigned short bits) {
  unsigned pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(bits));
  return half_to_float(pair);
}

// The nearest steps to two values, or the type's limits, below the low half of `above`.
#if __CUDA_ARCH__ >= 750
#define DEFINE_PACK_STEPS(STEP, TYPE)                                                          \
  INLINE unsigned pack_steps(STEP, float low, float high, unsigned above) {                    \
    asm("{.reg .s32 a, b; cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2;\n"                     \
        "cvt.pack.sat." TYPE ".s32.b32 %0, b, a, %0;}" : "+r"(above) : "f"(low), "f"(high));   \
    return above;                                                                              \
  }
DEFINE_PACK_STEPS(int8_t, "s8")
DEFINE_PACK_STEPS(uint8_t, "u8")
#else
template <typename Step>
INLINE unsigned pack_steps(Step, float low, float high, unsigned above) {
  constexpr int LEAST = Step(-1) < 0 ? -128 : 0;
  auto step = [](float value) { return min(max(__float2int_rn(value), LEAST), LEAST + 255) & 255; };
  return above << 16 | step(high) << 8 | step(low);
}
#endif

// In one instruction, which the compiler does not find where two of them are constants.
INLINE unsigned and_or(unsigned bits, unsigned kept, unsigned set) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(kept), "r"(set));
  return bits;
}

INLINE float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float quick_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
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

// Atomic for each element, in global memory.
template <int COUNT>
INLINE void add_at(float* target, const float (&values)[COUNT]) {
#if __CUDA_ARCH__ >= 900
  if constexpr (COUNT == 4) {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
                 ::"l"(target), "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]) : "memory");
    return;
  }
#endif
  for (int i = 0; i < COUNT; ++i) atomicAdd(target + i, values[i]);
}
INLINE void add_at(int32_t* target, const int32_t (&value)[1]) { atomicAdd(target, *value); }
INLINE void add_at(int64_t* target, const int64_t (&value)[1]) { atomicAdd(reinterpret_cast<unsigned long long*>(target), *value); }

INLINE void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// A multiple of 16 bytes. Before sm_90 no kernel starts early enough to gain by it.
INLINE void prefetch_bytes(const void* address, int count) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(count) : "memory");
#endif
}

INLINE int multiprocessor_count() {
  int count;
  asm("mov.u32 %0, %%nsmid;" : "=r"(count));
  return count;
}

// One of the block's 15 further barriers, which opens when `threads` have reached or passed it.
INLINE void wait_at(int barrier, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory"); }
INLINE void pass(int barrier, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory"); }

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

// The same for 4, 8 or 16 bytes of a long run that is read in order, from sm_80. It does nothing unless
// `wanted`, which as a branch would cost more than the copy.
template <int BYTES>
INLINE void stream_async(void* shared, const void* global, bool wanted, bool valid = true) {
  if constexpr (BYTES == 16)
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2; }"
                 ::"r"(shared_address(shared)), "l"(global), "r"(valid ? 16 : 0), "r"(int(wanted)) : "memory");
  else
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p cp.async.ca.shared.global.L2::128B [%0], [%1], %4, %2; }"
                 ::"r"(shared_address(shared)), "l"(global), "r"(valid ? BYTES : 0), "r"(int(wanted)), "n"(BYTES) : "memory");
}

// The same pointer, which the compiler then keeps in a register and does not work out again from its parts.
template <typename Value>
INLINE Value* settled(Value* pointer) { asm("" : "+l"(pointer)); return pointer; }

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

// sums[16 x 8] += a[16 x 32 bytes] * b[8 x 32 bytes], for the types of the first two arguments.
#define DEFINE_MMA(LEFT, RIGHT, SUM, KIND, SHAPE_AND_TYPES)                                      \
  INLINE void mma(LEFT, RIGHT, SUM* sums, const unsigned (&a)[4], unsigned b0, unsigned b1) {    \
    asm("mma.sync.aligned." SHAPE_AND_TYPES                                                      \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                       \
        : KIND(sums[0]), KIND(sums[1]), KIND(sums[2]), KIND(sums[3])                             \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                         \
  }
DEFINE_MMA(half_t, half_t, float, "+f", "m16n8k16.row.col.f32.f16.f16.f32")
DEFINE_MMA(bfloat_t, bfloat_t, float, "+f", "m16n8k16.row.col.f32.bf16.bf16.f32")
DEFINE_MMA(float, float, float, "+f", "m16n8k8.row.col.f32.tf32.tf32.f32")
DEFINE_MMA(e4m3_t, e4m3_t, float, "+f", "m16n8k32.row.col.f32.e4m3.e4m3.f32")
DEFINE_MMA(int8_t, int8_t, int, "+r", "m16n8k32.row.col.s32.s8.s8.s32")
DEFINE_MMA(int8_t, uint8_t, int, "+r", "m16n8k32.row.col.s32.s8.u8.s32")
DEFINE_MMA(uint8_t, int8_t, int, "+r", "m16n8k32.row.col.s32.u8.s8.s32")
DEFINE_MMA(uint8_t, uint8_t, int, "+r", "m16n8k32.row.col.s32.u8.u8.s32")

// Clusters, from sm_90.
INLINE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// The same, without waiting for this thread's stores to land.
INLINE void meet_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// The same shared variable in another block of the cluster.
template <typename Value>
INLINE Value* in_block(Value* shared, int rank) {
  Value* remote;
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

// At the same barrier in a block of the cluster.
INLINE void arrive_in_block(Barrier* barrier, int rank) {
  asm volatile("{.reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;\n"
               "mbarrier.arrive.shared::cluster.b64 _, [remote];}" ::"r"(shared_address(barrier)), "r"(rank) : "memory");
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

// Starts a copy of the map's box from the corner `at`, to the same place in each of the cluster's first BLOCKS.
template <int BLOCKS = 1, int RANK>
INLINE void copy_tile(void* shared, const CUtensorMap* map, const int (&at)[RANK], Barrier* barrier) {
#define COPY(RANK, CORNER, TO_MANY, MASK)                                                                       \
  asm volatile("cp.async.bulk.tensor." RANK ".shared::cluster.global.mbarrier::complete_tx::bytes" TO_MANY     \
               " [%0], [%1, " CORNER "], [%2]" MASK ";"                                                        \
               ::"r"(shared_address(shared)), "l"(map), "r"(shared_address(barrier)), "h"(blocks),             \
                 "r"(of(0)), "r"(of(1)), "r"(of(2)), "r"(of(3)), "r"(of(4)) : "memory")
#define COPY_OF_RANK(NUMBER, CORNER)                                    \
  if constexpr (RANK == NUMBER && BLOCKS == 1) COPY(#NUMBER "d", CORNER, "", ""); \
  if constexpr (RANK == NUMBER && BLOCKS > 1) COPY(#NUMBER "d", CORNER, ".multicast::cluster", ", %3");
  const unsigned short blocks = (1 << BLOCKS) - 1;
  auto of = [&](int axis) { return at[axis < RANK ? axis : 0]; };
  COPY_OF_RANK(2, "{%4, %5}")
  COPY_OF_RANK(3, "{%4, %5, %6}")
  COPY_OF_RANK(4, "{%4, %5, %6, %7}")
  COPY_OF_RANK(5, "{%4, %5, %6, %7, %8}")
#undef COPY_OF_RANK
#undef COPY
}

INLINE void prefetch_tile(const CUtensorMap* map, const int (&at)[3]) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(map), "r"(at[0]), "r"(at[1]), "r"(at[2]));
}

// Starts a copy the other way. Nothing is written beyond the map's edges.
INLINE void store_tile(const void* shared, const CUtensorMap* map, const int (&at)[3]) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1];\n"
               "cp.async.bulk.commit_group;"
               ::"l"(map), "r"(shared_address(shared)), "r"(at[0]), "r"(at[1]), "r"(at[2]) : "memory");
}

// Until this thread's tiles have left shared memory.
INLINE void wait_for_stored_tiles() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Orders this thread's writes to shared memory before reads by wgmma and the accelerator.
INLINE void fence_async_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// What follows is for sm_90a only. A warpgroup gives up registers, or waits for more.
template <int COUNT>
INLINE void lower_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT>
INLINE void raise_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// A warpgroup's products run in the background. Those between `begin` and `commit` are one group.
INLINE void begin_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_wgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
INLINE void wait_for_wgmma() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// Keeps the compiler from moving a use of a register across the start or the end of a product.
INLINE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
INLINE void pin(int& value) { asm volatile("" : "+r"(value)::"memory"); }
INLINE void pin(unsigned& value) { asm volatile("" : "+r"(value)::"memory"); }

// The instruction lists its registers, so wgmma.py writes one function for each shape in use.
#ifdef WGMMA_FUNCTIONS
WGMMA_FUNCTIONS
#endif
