// Stands in for kernels/ptx.cuh, so that the CUDA kernels run on a CPU.
//
// Each CUDA thread of a cluster is a coroutine. Asynchronous copies and products take effect only
// when waited for, and shared memory starts as NaNs, so a missing wait gives a wrong result.

#include <ucontext.h>

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <vector>

#define INLINE inline
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
using std::isnan;

struct half_t { unsigned short bits; };
struct bfloat_t { unsigned short bits; };
struct CUtensorMap { const char* data; long columns, rows, stride, box_rows, element; };
struct { unsigned x; } threadIdx, blockIdx;

namespace emulation {
using Work = std::vector<std::function<void()>>;
struct Meeting { int waiting = 0, round = 0; };
struct Warp { Meeting meeting; unsigned words[32][6]; const void* rows[32]; };
struct Block { char* shared; Meeting meeting; std::vector<Warp> warps; };
struct Thread { ucontext_t context; unsigned index, block; bool done; Work open; std::deque<Work> copies, products; };

constexpr int STACK = 1 << 16, GUARD = 4096;
std::vector<Block> blocks;
Meeting cluster;
Thread* current;
ucontext_t scheduler;
std::function<void()> kernel;
int block_size, shared_size;
bool progressed;
const char* fault;

void yield() { swapcontext(&current->context, &scheduler); }
Block& block() { return blocks[current->block]; }
Warp& warp() { return block().warps[threadIdx.x / 32]; }

void meet(Meeting& meeting, int count) {
  const int round = meeting.round;
  progressed = true;
  if (++meeting.waiting == count) meeting.waiting = 0, ++meeting.round;
  while (meeting.round == round) yield();
}

void finish(std::deque<Work>& groups, size_t pending) {
  for (; groups.size() > pending; groups.pop_front())
    for (auto& work : groups.front()) work();
}

// Runs a grid, and returns what went wrong or null.
const char* launch(int grid, int threads, int shared, int cluster_size, std::function<void()> body) {
  kernel = body, block_size = threads, shared_size = shared, fault = nullptr;
  std::vector<char> stacks(size_t(STACK) * threads * cluster_size);
  const size_t room = (shared + GUARD + 1023) / 1024 * 1024 + 1024;
  char* memory = static_cast<char*>(aligned_alloc(1024, room * cluster_size));
  for (int first = 0; first < grid && !fault; first += cluster_size) {
    memset(memory, 0xff, room * cluster_size);
    blocks.assign(cluster_size, Block{nullptr, {}, std::vector<Warp>((threads + 31) / 32)});
    // The least aligned start that the driver could give.
    for (int i = 0; i < cluster_size; ++i) blocks[i].shared = memory + i * room + 16;
    std::vector<Thread> all(threads * cluster_size);
    for (size_t i = 0; i < all.size(); ++i) {
      all[i].index = i % threads, all[i].block = i / threads, all[i].done = false;
      getcontext(&all[i].context);
      all[i].context.uc_stack = {&stacks[i * STACK], 0, STACK};
      all[i].context.uc_link = &scheduler;
      makecontext(&all[i].context, [] { kernel(), current->done = progressed = true; }, 0);
    }
    for (bool running = true; running && !fault;) {
      running = progressed = false;
      for (Thread& thread : all) {
        if (thread.done) continue;
        current = &thread, threadIdx.x = thread.index, blockIdx.x = first + thread.block;
        swapcontext(&scheduler, &thread.context);
        running = true;
      }
      if (running && !progressed) fault = "deadlock";
    }
    for (Block& each : blocks)
      for (int i = 0; i < GUARD; ++i)
        if (each.shared[shared + i] != -1) fault = "a write beyond shared memory";
  }
  free(memory);
  return fault;
}

// The byte that SWIZZLE_128B puts in place of another.
char* swizzle(const void* address) {
  const auto bits = reinterpret_cast<uintptr_t>(address);
  return reinterpret_cast<char*>(bits ^ (bits >> 7 & 7) << 4);
}
}  // namespace emulation

inline float __uint_as_float(unsigned bits) { float value; memcpy(&value, &bits, 4); return value; }
inline unsigned __float_as_uint(float value) { unsigned bits; memcpy(&bits, &value, 4); return bits; }
inline float __fdividef(float a, float b) { return a / b; }
inline float min_nan(float a, float b) { return a < b || a != a ? a : b; }
inline float max_nan(float a, float b) { return a > b || a != a ? a : b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float quick_exp2(float x) { return exp2f(x); }
inline float half_to_float(unsigned short bits) { _Float16 value; memcpy(&value, &bits, 2); return value; }

inline unsigned pack_pair(half_t, float low, float high) {
  const _Float16 pair[2] = {_Float16(low), _Float16(high)};
  unsigned bits;
  memcpy(&bits, pair, 4);
  return bits;
}

inline unsigned pack_pair(bfloat_t, float low, float high) {
  auto round = [](unsigned bits) { return isnan(__uint_as_float(bits)) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16; };
  return round(__float_as_uint(low)) | round(__float_as_uint(high)) << 16;
}

inline float element(half_t, const void* data, int i) { return half_to_float(static_cast<const uint16_t*>(data)[i]); }
inline float element(bfloat_t, const void* data, int i) { return __uint_as_float(static_cast<const uint16_t*>(data)[i] << 16); }
inline float element(float, const void* data, int i) { return __uint_as_float(static_cast<const unsigned*>(data)[i] & ~0x1fffu); }

inline void __syncthreads() { emulation::meet(emulation::block().meeting, emulation::block_size); }
inline void __syncwarp() { emulation::meet(emulation::warp().meeting, 32); }
inline void sync_cluster() { emulation::meet(emulation::cluster, emulation::block_size * emulation::blocks.size()); }
inline void meet_cluster() { sync_cluster(); }

template <typename Value>
Value __shfl_sync(unsigned, Value value, int lane) {
  memcpy(emulation::warp().words[threadIdx.x % 32], &value, 4);
  __syncwarp();
  memcpy(&value, emulation::warp().words[lane], 4);
  __syncwarp();
  return value;
}
inline float __shfl_xor_sync(unsigned mask, float value, int distance) { return __shfl_sync(mask, value, threadIdx.x % 32 ^ distance); }

inline char* shared_memory(unsigned alignment) {
  char* start = emulation::block().shared;
  return start + (-reinterpret_cast<uintptr_t>(start) & (alignment - 1));
}
inline const float* in_block(const float* shared, int rank) {
  return shared + (emulation::blocks[rank].shared - emulation::block().shared) / 4;
}

inline unsigned atomicAdd(unsigned* cell, unsigned value) { return (*cell += value) - value; }
inline void wait_for_inputs() {}
inline void prefetch_line(const void*) {}
inline void prefetch_map(const CUtensorMap*) {}
inline void fence_async_shared() {}

template <bool REUSED = false>
void copy_async(void* shared, const void* global, bool valid) {
  if ((reinterpret_cast<uintptr_t>(shared) | reinterpret_cast<uintptr_t>(global)) & 15) emulation::fault = "a misaligned copy";
  memset(shared, 0xff, 16);  // Whoever still reads the old bytes is racing with the copy.
  emulation::current->open.push_back([=] { valid ? memcpy(shared, global, 16) : memset(shared, 0, 16); });
}
inline void commit_copies() {
  emulation::current->copies.push_back(std::move(emulation::current->open));
  emulation::current->open.clear();
}
template <int PENDING>
void wait_for_copies() { emulation::finish(emulation::current->copies, PENDING); }

template <bool TRANSPOSED = false>
void load_matrices(unsigned (&out)[4], const void* row) {
  const int lane = threadIdx.x % 32;
  emulation::warp().rows[lane] = row;
  __syncwarp();
  for (int matrix = 0; matrix < 4; ++matrix) {
    auto at = [&](int r, int c) -> unsigned {
      return static_cast<const uint16_t*>(emulation::warp().rows[matrix * 8 + (TRANSPOSED ? c : r)])[TRANSPOSED ? r : c];
    };
    out[matrix] = at(lane / 4, lane % 4 * 2) | at(lane / 4, lane % 4 * 2 + 1) << 16;
  }
  __syncwarp();
}

template <typename Type>
void mma(Type type, float* sums, const unsigned (&a)[4], unsigned b0, unsigned b1) {
  const int lane = threadIdx.x % 32;
  auto& words = emulation::warp().words;
  memcpy(words[lane], a, 16), words[lane][4] = b0, words[lane][5] = b1;
  __syncwarp();
  for (int i = 0; i < 4; ++i)
    for (int word = 0; word < 8; ++word)
      for (unsigned part = 0; part < 4 / sizeof(Type); ++part)
        sums[i] += element(type, &words[lane / 4 * 4 + word % 4][i / 2 + word / 4 * 2], part) *
                   element(type, &words[(lane % 4 * 2 + i % 2) * 4 + word % 4][4 + word / 4], part);
  __syncwarp();
}

struct Barrier {
  int bytes;
  unsigned char arrivals, pending, phase;
  void settle() {
    emulation::progressed = true;
    if (!pending && !bytes) pending = arrivals, phase ^= 1;
  }
};
inline void init_barrier(Barrier* barrier, int arrivals) { *barrier = {0, (unsigned char)arrivals, (unsigned char)arrivals, 0}; }
inline void arrive_expecting(Barrier* barrier, int bytes) { barrier->bytes += bytes, --barrier->pending, barrier->settle(); }
inline void arrive(Barrier* barrier) { arrive_expecting(barrier, 0); }
inline void wait_for_phase(Barrier* barrier, int parity) { while (barrier->phase == parity) emulation::yield(); }

inline void copy_tile(void* shared, const CUtensorMap* map, int column, int row, Barrier* barrier) {
  if (reinterpret_cast<uintptr_t>(shared) & 1023) emulation::fault = "a misaligned tile";
  for (long r = 0; r < map->box_rows; ++r)
    for (long byte = 0; byte < 128; ++byte) {
      const bool inside = row + r < map->rows && column + byte / map->element < map->columns;
      *emulation::swizzle(static_cast<char*>(shared) + r * 128 + byte) =
          inside ? map->data[(row + r) * map->stride + column * map->element + byte] : 0;
    }
  barrier->bytes -= map->box_rows * 128, barrier->settle();
}

#ifdef WGMMA_INSTRUCTION
template <int COUNT>
void start_wgmma(float (&sums)[COUNT], const void* a, const void* b) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
  const bool bfloat = strstr(WGMMA_INSTRUCTION, "bf16");
  auto at = [=](const void* tile, int row, int k) {
    const char* place = emulation::swizzle(static_cast<const char*>(tile) + row * 128 + k * 2);
    return bfloat ? element(bfloat_t{}, place, 0) : element(half_t{}, place, 0);
  };
  emulation::current->products.push_back({[=, &sums] {
    for (int i = 0; i < COUNT; ++i)
      for (int k = 0; k < 64; ++k)
        sums[i] += at(a, warp * 16 + lane / 4 + i / 2 % 2 * 8, k) * at(b, i / 4 * 8 + lane % 4 * 2 + i % 2, k);
  }});
}

template <int PENDING, int COUNT>
void wait_for_wgmma(float (&)[COUNT]) {
  emulation::finish(emulation::current->products, PENDING);
  __syncwarp();
}
#endif
