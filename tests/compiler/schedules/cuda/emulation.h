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
struct e4m3_t { unsigned char bits; };
struct CUtensorMap { char* data; long element, swizzle, sizes[5], strides[5], box[5], steps[5]; };
struct { unsigned x, y; } threadIdx, blockIdx, gridDim;

namespace emulation {
using Work = std::vector<std::function<void()>>;
struct Meeting { int waiting = 0, round = 0; };
struct Warp { Meeting meeting; unsigned words[32][6]; const void* rows[32]; };
struct Block { char* shared; Meeting meeting; std::vector<Warp> warps; Meeting named[16]; };
struct Thread { ucontext_t context; unsigned index, block; bool done; Work open, started; std::deque<Work> copies, products, stores; };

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

void pass(Meeting& meeting, int count) {
  progressed = true;
  if (++meeting.waiting == count) meeting.waiting = 0, ++meeting.round;
}

void meet(Meeting& meeting, int count) {
  const int round = meeting.round;
  pass(meeting, count);
  while (meeting.round == round) yield();
}

void finish(std::deque<Work>& groups, size_t pending) {
  for (; groups.size() > pending; groups.pop_front())
    for (auto& work : groups.front()) work();
}

// Runs a grid, and returns what went wrong or null.
const char* launch(int grid, int threads, int shared, int cluster_size, std::function<void()> body) {
  kernel = body, block_size = threads, shared_size = shared, fault = nullptr, gridDim.x = grid;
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

// The byte that the swizzle of 128 or 64 bytes puts in place of another.
char* swizzle(const void* address, int line) {
  const auto bits = reinterpret_cast<uintptr_t>(address);
  return reinterpret_cast<char*>(bits ^ (bits >> 7 & line / 16 - 1) << 4);
}
}  // namespace emulation

inline float __uint_as_float(unsigned bits) { float value; memcpy(&value, &bits, 4); return value; }
inline unsigned __float_as_uint(float value) { unsigned bits; memcpy(&bits, &value, 4); return bits; }
inline float __fdividef(float a, float b) { return a / b; }
inline float min_nan(float a, float b) { return a < b || a != a ? a : b; }
inline float max_nan(float a, float b) { return a > b || a != a ? a : b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float quick_exp2(float x) { return exp2f(x); }
inline float quick_reciprocal(float x) { return 1 / x; }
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

inline float e4m3_to_float(unsigned short bits) {
  const int exponent = bits >> 3 & 15, fraction = bits & 7;
  const float size = (bits & 127) == 127 ? NAN : ldexpf(exponent ? 8 + fraction : 2 * fraction, exponent - 10);
  return bits & 128 ? -size : size;
}

inline unsigned pack_pair(e4m3_t, float low, float high) {
  auto round = [](float value) -> unsigned {
    if (isnan(value)) return 127;
    unsigned bits = 0;
    for (; bits < 126; ++bits) {
      const float middle = (e4m3_to_float(bits) + e4m3_to_float(bits + 1)) / 2;
      if (fabsf(value) < middle || (fabsf(value) == middle && bits % 2 == 0)) break;
    }
    return bits | std::signbit(value) << 7;
  };
  return round(low) | round(high) << 8;
}

inline int element(int8_t, const void* data, int i) { return static_cast<const int8_t*>(data)[i]; }
inline int element(uint8_t, const void* data, int i) { return static_cast<const uint8_t*>(data)[i]; }
inline float element(e4m3_t, const void* data, int i) { return e4m3_to_float(static_cast<const uint8_t*>(data)[i]); }
inline float element(half_t, const void* data, int i) { return half_to_float(static_cast<const uint16_t*>(data)[i]); }
inline float element(bfloat_t, const void* data, int i) { return __uint_as_float(static_cast<const uint16_t*>(data)[i] << 16); }
inline float element(float, const void* data, int i) { return __uint_as_float(static_cast<const unsigned*>(data)[i] & ~0x1fffu); }

inline void __syncthreads() { emulation::meet(emulation::block().meeting, emulation::block_size); }
inline void __syncwarp() { emulation::meet(emulation::warp().meeting, 32); }
inline void sync_cluster() { emulation::meet(emulation::cluster, emulation::block_size * emulation::blocks.size()); }
inline void meet_cluster() { sync_cluster(); }
inline void wait_at(int barrier, int threads) { emulation::meet(emulation::block().named[barrier], threads); }
inline void pass(int barrier, int threads) { emulation::pass(emulation::block().named[barrier], threads); }
// So few that a persistent block has several tiles of a small problem.
inline int multiprocessor_count() { return 2; }

template <typename Value>
Value __shfl_sync(unsigned, Value value, int lane) {
  memcpy(emulation::warp().words[threadIdx.x % 32], &value, sizeof value);
  __syncwarp();
  memcpy(&value, emulation::warp().words[lane], sizeof value);
  __syncwarp();
  return value;
}
template <typename Value>
Value __shfl_xor_sync(unsigned mask, Value value, int distance) { return __shfl_sync(mask, value, threadIdx.x % 32 ^ distance); }

inline unsigned __ballot_sync(unsigned, bool vote) {
  emulation::warp().words[threadIdx.x % 32][0] = vote;
  __syncwarp();
  unsigned votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= emulation::warp().words[lane][0] << lane;
  __syncwarp();
  return votes;
}
inline bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote); }
template <typename Step>
unsigned pack_steps(Step, float low, float high, unsigned above) {
  constexpr int LEAST = Step(-1) < 0 ? -128 : 0;
  auto step = [](float x) { return x != x ? 0 : int(rintf(fminf(fmaxf(x, LEAST), LEAST + 255))) & 255; };
  return above << 16 | step(high) << 8 | step(low);
}
inline unsigned and_or(unsigned bits, unsigned kept, unsigned set) { return bits & kept | set; }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned picks) {
  unsigned picked = 0;
  for (int i = 0; i < 4; ++i) picked |= ((uint64_t(high) << 32 | low) >> 8 * (picks >> 4 * i & 7) & 255) << 8 * i;
  return picked;
}
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline long long __double_as_longlong(double value) { long long bits; memcpy(&bits, &value, 8); return bits; }
inline double __longlong_as_double(long long bits) { double value; memcpy(&value, &bits, 8); return value; }

inline char* shared_memory(unsigned alignment) {
  char* start = emulation::block().shared;
  return start + (-reinterpret_cast<uintptr_t>(start) & (alignment - 1));
}
inline unsigned shared_address(const void* pointer) { return static_cast<const char*>(pointer) - (emulation::block().shared - 16); }
template <typename Value>
Value* in_block(Value* shared, int rank) {
  return reinterpret_cast<Value*>(reinterpret_cast<uintptr_t>(shared) + (emulation::blocks[rank].shared - emulation::block().shared));
}

inline unsigned atomicAdd(unsigned* cell, unsigned value) { return (*cell += value) - value; }
inline unsigned long long atomicAdd(unsigned long long* cell, unsigned long long value) { return (*cell += value) - value; }
template <typename Value, int COUNT>
void add_at(Value* target, const Value (&values)[COUNT]) {
  if (reinterpret_cast<uintptr_t>(target) % sizeof values) emulation::fault = "a misaligned sum";
  for (int i = 0; i < COUNT; ++i) target[i] += values[i];
}
inline void wait_for_inputs() {}
inline void prefetch_line(const void*) {}
inline void prefetch_bytes(const void* address, int count) {
  if (reinterpret_cast<uintptr_t>(address) % 16 || count % 16 || count <= 0) emulation::fault = "a misaligned prefetch";
}
inline void prefetch_map(const CUtensorMap*) {}
inline void prefetch_tile(const CUtensorMap*, const int (&)[3]) {}
inline void fence_async_shared() {}

template <int BYTES>
void stream_async(void* shared, const void* global, bool wanted, bool valid = true) {
  if (!wanted) return;
  if ((reinterpret_cast<uintptr_t>(shared) | reinterpret_cast<uintptr_t>(global)) % BYTES) emulation::fault = "a misaligned copy";
  memset(shared, 0xff, BYTES);  // Whoever still reads the old bytes is racing with the copy.
  emulation::current->open.push_back([=] { valid ? memcpy(shared, global, BYTES) : memset(shared, 0, BYTES); });
}
template <bool REUSED = false>
void copy_async(void* shared, const void* global, bool valid) { stream_async<16>(shared, global, true, valid); }
template <typename Value>
Value settled(Value value) { return value; }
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

template <typename Left, typename Right, typename Sum>
void mma(Left left, Right right, Sum* sums, const unsigned (&a)[4], unsigned b0, unsigned b1) {
  const int lane = threadIdx.x % 32;
  auto& words = emulation::warp().words;
  memcpy(words[lane], a, 16), words[lane][4] = b0, words[lane][5] = b1;
  __syncwarp();
  for (int i = 0; i < 4; ++i)
    for (int word = 0; word < 8; ++word)
      for (unsigned part = 0; part < 4 / sizeof(Left); ++part)
        sums[i] += element(left, &words[lane / 4 * 4 + word % 4][i / 2 + word / 4 * 2], part) *
                   element(right, &words[(lane % 4 * 2 + i % 2) * 4 + word % 4][4 + word / 4], part);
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
inline void arrive_in_block(Barrier* barrier, int rank) { arrive(in_block(barrier, rank)); }
inline void wait_for_phase(Barrier* barrier, int parity) { while (barrier->phase == parity) emulation::yield(); }

// Calls `visit` with each element's offset in the box, and its address or else null. Gives the box's bytes.
template <int RANK, typename Visit>
long each_element(const CUtensorMap& map, const int (&at)[RANK], Visit visit) {
  long count = 1;
  for (int axis = 0; axis < RANK; ++axis) count *= map.box[axis] / map.steps[axis];
  for (long row = 0; row < count / map.box[0]; ++row) {
    char* start = map.data;
    for (long axis = 1, rest = row; axis < RANK; rest /= map.box[axis] / map.steps[axis], ++axis) {
      const long place = at[axis] + rest % (map.box[axis] / map.steps[axis]) * map.steps[axis];
      start = start && place >= 0 && place < map.sizes[axis] ? start + place * map.strides[axis - 1] : nullptr;
    }
    for (long i = 0, place = at[0]; i < map.box[0]; ++i, ++place)
      visit((row * map.box[0] + i) * map.element, start && place >= 0 && place < map.sizes[0] ? start + place * map.element : nullptr);
  }
  return count * map.element;
}

template <int BLOCKS = 1, int RANK>
void copy_tile(void* shared, const CUtensorMap* map, const int (&at)[RANK], Barrier* barrier) {
  if (reinterpret_cast<uintptr_t>(shared) & 1023 || map->swizzle != map->box[0] * map->element) emulation::fault = "a misaligned tile";
  for (int rank = 0; rank < BLOCKS; ++rank) {
    const int block = BLOCKS > 1 ? rank : emulation::current->block;
    Barrier* own = in_block(barrier, block);
    own->bytes -= each_element(*map, at, [&](long offset, const char* source) {
      char* place = emulation::swizzle(in_block(static_cast<char*>(shared), block) + offset, map->swizzle);
      source ? memcpy(place, source, map->element) : memset(place, 0, map->element);
    });
    own->settle();
  }
}

inline void store_tile(const void* shared, const CUtensorMap* map, const int (&at)[3]) {
  if (reinterpret_cast<uintptr_t>(shared) & 127) emulation::fault = "a misaligned tile";
  emulation::current->stores.push_back({[=, x = at[0], y = at[1], z = at[2]] {
    each_element(*map, {x, y, z}, [&](long offset, char* place) {
      if (place) memcpy(place, static_cast<const char*>(shared) + offset, map->element);
    });
  }});
}
inline void wait_for_stored_tiles() { emulation::finish(emulation::current->stores, 0); }

template <int COUNT> void lower_registers() {}
template <int COUNT> void raise_registers() {}
inline void pin(float&) {}
inline void pin(int&) {}
inline void pin(unsigned&) {}
inline void begin_wgmma() {}
inline void commit_wgmma() {
  emulation::current->products.push_back(std::move(emulation::current->started));
  emulation::current->started.clear();
}

template <int PENDING>
void wait_for_wgmma() {
  emulation::finish(emulation::current->products, PENDING);
  __syncwarp();
}

// Element k of a row or column, for an operand in shared memory as its descriptor lays that out.
template <bool ALONG_K, typename Type>
auto described(unsigned long long bits, int line, int k) {
  const long start = (bits & 0x3fff) << 4, panel = (bits >> 16 & 0x3fff) << 4, group = (bits >> 32 & 0x3fff) << 4;
  const int width = 256 >> (bits >> 62);
  const long offset = ALONG_K ? line / 8 * group + line % 8 * width + k * sizeof(Type)
                              : line / 64 * panel + k / 8 * group + k % 8 * 128 + line % 64 * 2;
  return element(Type{}, emulation::swizzle(emulation::block().shared - 16 + start + offset, width), 0);
}

template <bool TRANSPOSED, typename Right, typename Sum, int COUNT, typename Row>
void start_product(Sum (&sums)[COUNT], Row left, unsigned long long b, int adds) {
  emulation::current->started.push_back([=, &sums] {
    constexpr int DEPTH = 32 / sizeof(Right);
    Sum rows[2][DEPTH];
    for (int k = 0; k < 2 * DEPTH; ++k) rows[k / DEPTH][k % DEPTH] = left(k / DEPTH, k % DEPTH);
    if (!adds) memset(sums, 0, sizeof sums);
    for (int i = 0; i < COUNT / 2; ++i)
      for (int k = 0; k < DEPTH; ++k) {
        const Sum right = described<TRANSPOSED, Right>(b, i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2, k);
        for (int half = 0; half < 2; ++half) sums[i / 2 * 4 + half * 2 + i % 2] += rows[half][k] * right;
      }
  });
}

template <bool TRANSPOSED, typename Left, typename Right, typename Sum, int COUNT>
void wgmma(Left, Right, Sum (&sums)[COUNT], unsigned long long a, unsigned long long b, int adds) {
  const int row = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
  start_product<TRANSPOSED, Right>(sums, [=](int half, int k) { return described<true, Left>(a, row + half * 8, k); }, b, adds);
}

template <bool TRANSPOSED, typename Type, int COUNT>
void wgmma(Type type, Type, float (&sums)[COUNT], const unsigned (&a)[4], unsigned long long b, int adds) {
  struct { unsigned words[4][4]; } row;
  memcpy(emulation::warp().words[threadIdx.x % 32], a, 16);
  __syncwarp();
  for (int lane = 0; lane < 4; ++lane) memcpy(row.words[lane], emulation::warp().words[threadIdx.x % 32 / 4 * 4 + lane], 16);
  __syncwarp();
  start_product<TRANSPOSED, Type>(sums, [=](int half, int k) { return element(type, &row.words[k % 8 / 2][half + k / 8 * 2], k % 2); }, b, adds);
}
