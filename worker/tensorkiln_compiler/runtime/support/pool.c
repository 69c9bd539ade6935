// The one pool of threads that all of TensorKiln's libraries in a process share.
//
// A caller puts each task into the mailbox of an idle worker, runs the first itself, and then takes
// back and runs any that no worker has begun. So it never waits for a worker that is busy, asleep
// or gone. A worker spins for a moment after its task, and then sleeps on a futex.
//
// Libraries find each other's pool through a note in their program headers, which works however
// they were opened. A worker runs the code of the library that started it, so a library ends its
// workers when its last model is destroyed. Another starts new ones when it needs them.

#include <link.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "support.h"

// Released libraries share Pool, Worker and Task with later ones. Change this if they change.
#define POOL_LAYOUT 1
#define NOTE_NAME "TensorKiln!"
#define TEXT_OF(number) #number
#define TEXT(number) TEXT_OF(number)

// A mailbox holds one of these, or the address of a task.
enum { ABSENT, IDLE, BUSY, ENDING };
// How long a worker spins: across the serial kernels of a call, and between calls.
static const double PATIENCE_IN_CALL = 5e-3, PATIENCE_BETWEEN_CALLS = 1e-3;
enum { SPINS_PER_YIELD = 256 };

typedef struct {
  _Alignas(128) _Atomic uintptr_t mailbox;
  _Atomic uint32_t asleep;
  void* _Atomic library;
  pthread_t thread;
} Worker;

typedef struct {
  _Atomic int process;  // That which the workers are threads of.
  _Atomic int calls;
  Lock adopting;
  Cores cores;
  _Atomic int libraries;
  Worker workers[MOST_THREADS];
} Pool;

// It and `libraries` change only under the loader's lock, which ThreadSanitizer does not see.
__attribute__((used, visibility("hidden"))) Pool* _Atomic tensorkiln_pool;
static Lock attaching;
static int attached;

__asm__(
    ".pushsection .note.tensorkiln, \"a\", %note\n"
    ".balign 4\n"
    ".long 12, 8, " TEXT(POOL_LAYOUT) "\n"
    ".asciz \"" NOTE_NAME "\"\n"
    ".quad tensorkiln_pool - .\n"
    ".popsection");

double seconds_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

// One turn of a busy wait. True for the turns that let another thread have the core.
static bool spin(unsigned turn) {
#ifdef __x86_64__
  __asm__ volatile("pause");
#else
  __asm__ volatile("isb");
#endif
  return turn % SPINS_PER_YIELD == 0 && !sched_yield();
}

static bool replace(Worker* worker, uintptr_t old, uintptr_t new) {
  return atomic_compare_exchange_strong(&worker->mailbox, &old, new);
}

static void wake(Worker* worker) {
  if (worker->asleep && atomic_exchange(&worker->asleep, 0))
    syscall(SYS_futex, &worker->asleep, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
}

static uintptr_t await_mail(Worker* worker) {
  double since = 0;
  for (unsigned turn = 1;; ++turn) {
    const uintptr_t mail = worker->mailbox;
    if (mail != IDLE) return mail;
    if (!spin(turn)) continue;
    const double now = seconds_now();
    if (!since) since = now;
    if (now - since < (tensorkiln_pool->calls ? PATIENCE_IN_CALL : PATIENCE_BETWEEN_CALLS)) continue;
    worker->asleep = 1;
    if (worker->mailbox == IDLE)
      syscall(SYS_futex, &worker->asleep, FUTEX_WAIT_PRIVATE, 1, NULL, NULL, 0);
    worker->asleep = 0;
    since = 0;
  }
}

static void* work(void* own) {
  Worker* worker = own;
  // It has the mask of the thread that started it, which may be pinned to one core.
  cpu_set_t mask;
  if (!sched_getaffinity(getpid(), sizeof mask, &mask)) sched_setaffinity(0, sizeof mask, &mask);
  pthread_setname_np(pthread_self(), "tensorkiln");
  for (uintptr_t mail; (mail = await_mail(worker)) != ENDING;) {
    if (mail == BUSY || !replace(worker, mail, BUSY)) continue;
    Task* task = (Task*)mail;
    task->run(task);
    // In this order, so that the caller's next launch finds the worker idle.
    worker->mailbox = IDLE;
    --*task->unfinished;
  }
  return NULL;
}

static bool start(Worker* worker, Task* task) {
  if (!replace(worker, ABSENT, BUSY)) return false;
  // The program's signals are not for our threads.
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  const bool started = !pthread_create(&worker->thread, NULL, work, worker);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  worker->library = started ? &attached : NULL;
  worker->mailbox = started ? (uintptr_t)task : ABSENT;
  return started;
}

static bool offer(Worker* worker, Task* task) {
  if (!replace(worker, IDLE, (uintptr_t)task)) return start(worker, task);
  wake(worker);
  return true;
}

static void end(Worker* worker) {
  for (unsigned turn = 1; !replace(worker, IDLE, ENDING); ++turn) spin(turn);
  wake(worker);
  pthread_join(worker->thread, NULL);
  worker->library = NULL;
  worker->mailbox = ABSENT;
}

// A forked child has the pool's memory and none of its threads, and may have other cores.
static Pool* own_pool(void) {
  Pool* pool = tensorkiln_pool;
  const int process = getpid();
  if (pool->process == process) return pool;
  lock(&pool->adopting);
  if (pool->process != process) {
    memset(pool->workers, 0, sizeof pool->workers);
    pool->cores = count_cores("");
    pool->calls = 0;
    pool->process = process;
  }
  unlock(&pool->adopting);
  return pool;
}

static Pool* pool_in_notes(const char* note, const char* end, size_t step) {
  for (ElfW(Nhdr) head; note + sizeof head <= end;) {
    memcpy(&head, note, sizeof head);
    const char* value = note + round_up(sizeof head + head.n_namesz, step);
    if (head.n_type == POOL_LAYOUT && head.n_namesz == sizeof NOTE_NAME &&
        !memcmp(note + sizeof head, NOTE_NAME, sizeof NOTE_NAME)) {
      int64_t distance;
      memcpy(&distance, value, sizeof distance);
      return *(Pool* _Atomic*)((uintptr_t)value + (uintptr_t)distance);
    }
    note = value + round_up(head.n_descsz, step);
  }
  return NULL;
}

static int look_in(struct dl_phdr_info* library, size_t size, void* found) {
  (void)size;
  for (int i = 0; i < library->dlpi_phnum && !*(Pool**)found; ++i) {
    const ElfW(Phdr)* header = library->dlpi_phdr + i;
    if (header->p_type != PT_NOTE) continue;
    const char* notes = (const char*)(library->dlpi_addr + header->p_vaddr);
    *(Pool**)found = pool_in_notes(notes, notes + header->p_memsz, header->p_align == 8 ? 8 : 4);
  }
  return *(Pool**)found != NULL;
}

// dl_iterate_phdr calls this once, under the one lock that every library can reach.
static int join_or_part(struct dl_phdr_info* first, size_t size, void* unused) {
  (void)first, (void)size, (void)unused;
  Pool* pool = NULL;
  if (tensorkiln_pool) {
    if (!--tensorkiln_pool->libraries) free(tensorkiln_pool);
  } else {
    if (!dl_iterate_phdr(look_in, &pool) && (pool = aligned_alloc(_Alignof(Pool), sizeof *pool)))
      memset(pool, 0, sizeof *pool);
    if (pool) ++pool->libraries;
  }
  tensorkiln_pool = pool;
  return 1;
}

int pool_attach(void) {
  lock(&attaching);
  if (!tensorkiln_pool) dl_iterate_phdr(join_or_part, NULL);
  const bool joined = tensorkiln_pool;
  attached += joined;
  unlock(&attaching);
  return joined ? TK_OK : no_memory(sizeof(Pool));
}

void pool_detach(void) {
  lock(&attaching);
  if (!--attached) {
    Worker* workers = own_pool()->workers;
    for (int i = 0; i < MOST_THREADS; ++i)
      if (workers[i].library == &attached) end(workers + i);
    dl_iterate_phdr(join_or_part, NULL);
  }
  unlock(&attaching);
}

int pool_enter(int threads) {
  Pool* pool = own_pool();
  ++pool->calls;
  return threads ? threads : pool->cores.preferred;
}

void pool_leave(void) { --tensorkiln_pool->calls; }

// The threads that callers and workers may be together. A model may ask for more than the cores.
static int room_for(int threads) {
  return threads > tensorkiln_pool->cores.usable ? threads : tensorkiln_pool->cores.usable;
}

int pool_share(int threads) {
  const int share = room_for(threads) / tensorkiln_pool->calls;
  return share < 1 ? 1 : share < threads ? share : threads;
}

void pool_run(Task* tasks, int count, int threads, int* first) {
  Worker* given[count];
  _Atomic int unfinished = count;
  const int workers = room_for(threads) - tensorkiln_pool->calls, from = *first;
  for (int number = 0, tried = 0; number < count; ++number) {
    tasks[number].unfinished = &unfinished;
    given[number] = NULL;
    // The same worker gets the same part of each kernel, which its cache may still hold.
    while (number && !given[number] && tried < workers) {
      const int place = (from + tried++) % workers;
      if (!offer(tensorkiln_pool->workers + place, tasks + number)) continue;
      given[number] = tensorkiln_pool->workers + place;
      if (number == 1) *first = place;
    }
  }
  for (int number = 0; number < count; ++number) {
    if (given[number] && !replace(given[number], (uintptr_t)(tasks + number), IDLE)) continue;
    tasks[number].run(tasks + number);
    --unfinished;
  }
  for (unsigned turn = 1; atomic_load(&unfinished); ++turn) spin(turn);
}
