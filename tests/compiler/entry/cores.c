// cores ROOT prints how many threads the pool would use on the machine that ROOT describes.
#include "support/cores.c"

// That machine has 16 CPUs.
int sched_getaffinity(pid_t process, size_t size, cpu_set_t* mask) {
  (void)process, (void)size;
  CPU_ZERO(mask);
  for (int cpu = 0; cpu < 16; ++cpu) CPU_SET(cpu, mask);
  return 0;
}

int main(int argc, char** argv) {
  const Cores cores = count_cores(argv[argc - 1]);
  printf("%d %d", cores.usable, cores.preferred);
  return 0;
}
