// counter OUTPUTS CALL... prints how often the library asks for memory in each call, in order.
#define _GNU_SOURCE
#include <stdarg.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tensor_files.h"

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void*, size_t);
static _Atomic int asked;

void* malloc(size_t size) { ++asked; return __libc_malloc(size); }
void* calloc(size_t count, size_t size) { ++asked; return __libc_calloc(count, size); }
void* realloc(void* old, size_t size) { ++asked; return __libc_realloc(old, size); }
void* mmap(void* at, size_t size, int protection, int flags, int file, long offset) {
  ++asked;
  return (void*)syscall(SYS_mmap, at, size, protection, flags, file, offset);
}
void* mremap(void* at, size_t old, size_t size, int flags, ...) {
  ++asked;
  return (void*)syscall(SYS_mremap, at, old, size, flags);
}

int main(int argc, char** argv) {
  TkModel* model;
  // One thread, as a worker's first task may come in any call.
  if (tk_create(&(TkOptions){.size = sizeof(TkOptions), .threads = 1}, &model)) return 1;
  DLTensor results[16] = {{0}};
  for (int call = 2, count; call < argc; ++call) {
    DLTensor* inputs = read_tensors(argv[call], &count);
    const int before = asked;
    if (tk_run(model, inputs, count, results, atoi(argv[1]), NULL)) return 2;
    printf("%d ", asked - before);
    free_tensors(inputs, count);
  }
  return 0;
}
