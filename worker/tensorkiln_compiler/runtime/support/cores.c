// How many threads this process can keep busy.

#include <limits.h>
#include <sched.h>
#include <stdarg.h>
#include <unistd.h>

#include "support.h"

// Reads the file's first two numbers, or as many as it starts with.
__attribute__((format(printf, 2, 3))) static int read_numbers(long* numbers, const char* path, ...) {
  char name[PATH_MAX];
  va_list parts;
  va_start(parts, path);
  vsnprintf(name, sizeof name, path, parts);
  va_end(parts);
  FILE* file = fopen(name, "re");
  if (!file) return 0;
  const int count = fscanf(file, "%ld %ld", numbers, numbers + 1);
  fclose(file);
  return count;
}

// In whole cores, rounded up. The files are those of cgroup v2, and then of v1.
static long quota_of(const char* root, const char* group) {
  long quota[2] = {0}, period[2] = {0};
  if (read_numbers(quota, "%s/sys/fs/cgroup%s/cpu.max", root, group) == 2) {
    period[0] = quota[1];
  } else {
    read_numbers(quota, "%s/sys/fs/cgroup/cpu%s/cpu.cfs_quota_us", root, group);
    read_numbers(period, "%s/sys/fs/cgroup/cpu%s/cpu.cfs_period_us", root, group);
  }
  return quota[0] > 0 && period[0] > 0 ? (quota[0] - 1) / period[0] + 1 : LONG_MAX;
}

// The least of the process's group and those above it. A container sees its own at the top.
static long least_quota(const char* root) {
  char line[PATH_MAX];
  long least = quota_of(root, "");
  snprintf(line, sizeof line, "%s/proc/self/cgroup", root);
  FILE* file = fopen(line, "re");
  while (file && fgets(line, sizeof line, file)) {
    char* group = strchr(line, '/');
    const bool has_cpu = strstr(line, "::/") || strstr(line, ":cpu,") || strstr(line, "cpu:/");
    if (!group || !has_cpu) continue;
    group[strcspn(group, "\n")] = 0;
    for (; *group; *strrchr(group, '/') = 0) {
      const long quota = quota_of(root, group);
      if (quota < least) least = quota;
    }
  }
  if (file) fclose(file);
  return least;
}

// Hyper-threads of one core name the same first sibling.
static int physical_cores(const char* root, const cpu_set_t* mask) {
  cpu_set_t firsts;
  CPU_ZERO(&firsts);
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    long siblings[2] = {cpu};
    if (!CPU_ISSET(cpu, mask)) continue;
    read_numbers(siblings, "%s/sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", root, cpu);
    CPU_SET(siblings[0], &firsts);
  }
  return CPU_COUNT(&firsts);
}

static long setting(const char* name) {
  const char* text = getenv(name);
  return text ? strtol(text, NULL, 10) : 0;
}

static int within(long count, long most) { return count < 1 ? 1 : (int)(count < most ? count : most); }

Cores count_cores(const char* root) {
  // The mask of the process's first thread: the caller may have pinned itself to one core.
  cpu_set_t mask;
  const bool masked = !sched_getaffinity(getpid(), sizeof mask, &mask);
  const long allowed = masked ? CPU_COUNT(&mask) : sysconf(_SC_NPROCESSORS_ONLN);
  const int usable = within(allowed, within(least_quota(root), MOST_THREADS));
  long asked = setting("TVM_NUM_THREADS");
  if (asked < 1) asked = setting("OMP_NUM_THREADS");
  if (asked < 1) asked = masked ? physical_cores(root, &mask) : allowed;
  return (Cores){usable, within(asked, usable)};
}
