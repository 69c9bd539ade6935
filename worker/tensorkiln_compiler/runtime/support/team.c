// The three functions that kernels call for threads and workspace.
//
// Kernels reach them through slots, which TVM fills with its own when it loads the library. A team
// takes the slots back, and passes on the calls that come from outside it, so one loaded library
// serves both entries.

#include "../device/device.h"

typedef struct { void* barrier; int32_t tasks; } Group;
typedef int Body(int task, Group* group, void* values);
typedef int Launch(Body* body, void* values, int tasks);
typedef void* Take(int device_type, int device, uint64_t bytes, int code, int bits);
typedef int Give(int device_type, int device, void* data);

TK_EXPORT Launch* __TVMBackendParallelLaunch;
TK_EXPORT Take* __TVMBackendAllocWorkspace;
TK_EXPORT Give* __TVMBackendFreeWorkspace;
static Launch* tvm_launch;
static Take* tvm_take;
static Give* tvm_give;

// Address space that an arena starts with, so that most first calls need not grow it.
enum { FIRST_RESERVE = 64 << 20, FIRST_LANE_RESERVE = 1 << 20 };

_Thread_local Team* current_team;
// Set while this thread runs a task.
static _Thread_local Arena* task_arena;

typedef struct {
  Team* team;
  Body* body;
  void* values;
  Group group;
  _Atomic bool failed;
  Error* error;  // The caller's.
} Job;

static void run_task(Task* task) {
  Job* job = task->job;
  Team* const before = current_team;
  current_team = job->team;
  task_arena = task->number ? job->team->lanes + task->number - 1 : &job->team->arena;
  if (job->body(task->number, &job->group, job->values) && !atomic_exchange(&job->failed, true))
    *job->error = last_error;
  task_arena = NULL;
  current_team = before;
}

static int launch(Body* body, void* values, int asked) {
  Team* team = current_team;
  if (!team) return tvm_launch(body, values, asked);
  // A parallel loop shares its steps among however many tasks there are.
  const int count = task_arena ? 1 : pool_share(team->threads);
  if (count == 1) return body(0, &(Group){NULL, 1}, values);
  Error error;
  Job job = {team, body, values, {NULL, count}, false, &error};
  Task tasks[count];
  for (int number = 0; number < count; ++number) tasks[number] = (Task){run_task, &job, number, NULL};
  pool_run(tasks, count, team->threads, &team->first_worker);
  if (job.failed) last_error = error;
  return job.failed ? -1 : 0;
}

static Arena* workspace_on(int device_type) {
  if (ON_GPU && device_type != kDLCPU) return &current_team->device->scratch;
  return task_arena ? task_arena : &current_team->arena;
}

static void* take(int device_type, int device, uint64_t bytes, int code, int bits) {
  if (!current_team) return tvm_take(device_type, device, bytes, code, bits);
  return arena_take(workspace_on(device_type), bytes);
}

static int give(int device_type, int device, void* data) {
  if (!current_team) return tvm_give(device_type, device, data);
  arena_give(workspace_on(device_type), data);
  return 0;
}

#define TAKE_SLOT(slot, ours, theirs)                                  \
  do {                                                                 \
    __typeof__(slot) found = __atomic_load_n(&slot, __ATOMIC_ACQUIRE); \
    if (found == ours) break;                                          \
    __atomic_store_n(&theirs, found, __ATOMIC_RELAXED);                \
    __atomic_store_n(&slot, ours, __ATOMIC_RELEASE);                   \
  } while (0)

int team_create(Team* team, int threads, int card) {
  *team = (Team){.wanted = threads, .arena.needed = FIRST_RESERVE};
  int status = pool_attach();
  if (ON_GPU && !status && (status = device_open(card, &team->device))) pool_detach();
  return status;
}

static int add_lanes(Team* team, int count) {
  if (count <= team->lane_count) return TK_OK;
  Arena* lanes = realloc(team->lanes, (size_t)count * sizeof *lanes);
  if (!lanes) return no_memory((size_t)count * sizeof *lanes);
  team->lanes = lanes;
  while (team->lane_count < count) lanes[team->lane_count++] = (Arena){.needed = FIRST_LANE_RESERVE};
  return TK_OK;
}

int team_enter(Team* team) {
  TAKE_SLOT(__TVMBackendParallelLaunch, launch, tvm_launch);
  TAKE_SLOT(__TVMBackendAllocWorkspace, take, tvm_take);
  TAKE_SLOT(__TVMBackendFreeWorkspace, give, tvm_give);
  team->threads = pool_enter(team->wanted);
  if (add_lanes(team, team->threads - 1)) return pool_leave(), TK_NO_MEMORY;
  // A kernel that fails does not give its workspace back.
  arena_clear(&team->arena);
  for (int lane = 0; lane < team->lane_count; ++lane) arena_clear(team->lanes + lane);
  if (ON_GPU) {
    Arena* arenas[] = {&team->device->tensors, &team->device->scratch};
    for (int i = 0; i < 2; ++i) arena_clear(arenas[i]), arena_grow(arenas[i]);
  }
  current_team = team;
  return TK_OK;
}

void team_leave(void) {
  current_team = NULL;
  pool_leave();
}

void team_destroy(Team* team) {
  if (ON_GPU) device_close(team->device);
  arena_free(&team->arena);
  for (int lane = 0; lane < team->lane_count; ++lane) arena_free(team->lanes + lane);
  free(team->lanes);
  pool_detach();
}
