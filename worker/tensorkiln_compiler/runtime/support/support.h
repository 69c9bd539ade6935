// What kernels need around them in place of TVM: errors, memory and threads.

#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../ffi.h"
#include "tensorkiln.h"

// The runtime is compiled once for each kind of device. For a CPU, the compiler leaves out what
// this guards, so nothing needs to define what is called there.
#ifndef ON_GPU
#define ON_GPU 0
#endif

// Kernels assume this of every tensor.
enum { ALIGNMENT = 64 };
// Every GPU can give a kernel a part of an allocation that starts at a multiple of this.
enum { DEVICE_ALIGNMENT = 512 };
enum { MOST_THREADS = 512 };

static inline size_t round_up(size_t size, size_t step) { return (size + step - 1) / step * step; }

// errors.c

typedef struct { int status; char message[1024]; } Error;
extern _Thread_local Error last_error;

// Notes this thread's error, and returns `status`.
__attribute__((format(printf, 2, 3))) int refuse(int status, const char* format, ...);
int no_memory(size_t bytes);

// memory.c

typedef struct Device Device;
enum Way { TO_DEVICE, TO_HOST, WITHIN_DEVICE };
// In device.c. NULL if there is no memory, with the error noted.
char* device_allocate(Device* device, size_t size);
void device_free(Device* device, char* data);
// Refuses a tensor that is too large for its kernels.
int device_check_size(const Device* device, size_t size);

// Without a `device`, pages straight from the system, so that they go back to it and never fragment
// the caller's heap.
typedef struct { char* data; size_t size; Device* device; } Buffer;

// Makes it hold at least `size` bytes. If it must grow, its contents are lost.
int buffer_fit(Buffer* buffer, size_t size);
void buffer_free(Buffer* buffer);

typedef struct { size_t offset, size; char* data; } Block;
typedef struct {
  Buffer buffer;
  size_t needed;  // The furthest that a block has reached.
  Block* blocks;  // Those in use, by offset.
  size_t count, room;
  uint64_t moves;  // While it stays the same, so do the addresses of the same series of blocks.
} Arena;

// NULL if there is no memory, with the error noted.
void* arena_take(Arena* arena, size_t size);
void arena_give(Arena* arena, void* data);
bool arena_holds(const Arena* arena, const void* data);
// Gives back every block, and keeps the memory.
void arena_clear(Arena* arena);
// Makes an empty one as large as it has needed to be.
void arena_grow(Arena* arena);
void arena_free(Arena* arena);

// cores.c

typedef struct {
  int usable;     // By the affinity mask and the control group's quota.
  int preferred;  // For a model that names no number of threads.
} Cores;

// `root` goes before each path of /proc and /sys.
Cores count_cores(const char* root);

// lock.c

// For short, rare work. A forked child takes over one that another thread of its parent held.
typedef _Atomic int Lock;
void lock(Lock* lock);
void unlock(Lock* lock);

// pool.c

typedef struct Task Task;
struct Task {
  void (*run)(Task* task);
  void* job;
  int number;
  _Atomic int* unfinished;
};

// Each user of the pool in this library attaches once. The last to detach ends its threads.
int pool_attach(void);
void pool_detach(void);
// Around a call. Gives the most threads that it may use.
int pool_enter(int threads);
void pool_leave(void);
// How many of those are its fair share now.
int pool_share(int threads);
// Returns when all have run. `first` keeps a caller's place among the workers.
void pool_run(Task* tasks, int count, int threads, int* first);
double seconds_now(void);

// team.c

// The threads and the memory with which one model's kernels run.
typedef struct {
  int wanted, threads, first_worker;
  Arena arena;   // The calling thread's.
  Arena* lanes;  // For the workspaces of the other tasks.
  int lane_count;
  Device* device;  // NULL on a CPU.
} Team;

extern _Thread_local Team* current_team;

int team_create(Team* team, int threads, int card);
// Between these two, this thread's kernels use the team.
int team_enter(Team* team);
void team_leave(void);
// On a GPU, after `device_enter`.
void team_destroy(Team* team);
