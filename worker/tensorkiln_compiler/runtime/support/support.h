// What kernels need around them in place of TVM: errors, memory and threads.

#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../ffi.h"
#include "tensorkiln.h"

// Kernels assume this of every tensor.
enum { ALIGNMENT = 64 };
enum { MOST_THREADS = 512 };

static inline size_t round_up(size_t size, size_t step) { return (size + step - 1) / step * step; }

// errors.c

typedef struct { int status; char message[1024]; } Error;
extern _Thread_local Error last_error;

// Notes this thread's error, and returns `status`.
__attribute__((format(printf, 2, 3))) int refuse(int status, const char* format, ...);
int no_memory(size_t bytes);

// memory.c

// Pages straight from the system, so that they go back to it and never fragment the caller's heap.
typedef struct { char* data; size_t size; } Buffer;

// Makes it hold at least `size` bytes, and keeps its contents. They may move.
int buffer_fit(Buffer* buffer, size_t size);
void buffer_free(Buffer* buffer);

typedef struct { size_t offset, size; char* data; } Block;
typedef struct {
  Buffer buffer;
  size_t needed;  // The furthest that a block has reached.
  Block* blocks;  // Those in use, by offset.
  size_t count, room;
} Arena;

// NULL if there is no memory, with the error noted.
void* arena_take(Arena* arena, size_t size);
void arena_give(Arena* arena, void* data);
bool arena_holds(const Arena* arena, const void* data);
// Gives back every block, and keeps the memory.
void arena_clear(Arena* arena);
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
} Team;

extern _Thread_local Team* current_team;

int team_create(Team* team, int threads);
// Between these two, this thread's kernels use the team.
int team_enter(Team* team);
void team_leave(void);
void team_destroy(Team* team);
