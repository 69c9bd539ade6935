// A lock that holds its owner's process id, so that a fork cannot leave it held for ever.

#include <time.h>
#include <unistd.h>

#include "support.h"

void lock(Lock* lock) {
  const int process = getpid();
  while (atomic_exchange(lock, process) == process)
    nanosleep(&(struct timespec){.tv_nsec = 100000}, NULL);
}

void unlock(Lock* lock) { *lock = 0; }
