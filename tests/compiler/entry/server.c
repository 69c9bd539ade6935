// Uses libraries as a busy server does, for the sanitizers to watch.
//
// server FIRST.so SECOND.so OUTPUTS CALL...: each thread opens one of the libraries, makes a model,
// goes through the calls, and closes both again, many times. Each call must give the status and the
// bytes that it gave at first.
#include <dlfcn.h>
#include <pthread.h>
#include <string.h>

#include "tensor_files.h"

enum { THREADS = 4, ROUNDS = 12, MOST = 16 };
#define ENTRY(name) ((__typeof__(&name))dlsym(library, #name))

static char** paths;
static int outputs, calls, counts[MOST];
static DLTensor* inputs[MOST];
static uint64_t expected[MOST];

static uint64_t outcome(void* library, TkModel* model, DLTensor* results, int call) {
  if (ENTRY(tk_reset)(model)) abort();
  uint64_t hash = ENTRY(tk_run)(model, inputs[call], counts[call], results, outputs, NULL);
  if (hash) return hash;
  for (int i = 0; i < outputs; ++i)
    for (size_t j = 0; j < byte_size(results + i); ++j) hash = hash * 31 + ((uint8_t*)results[i].data)[j];
  return hash << 8;
}

static void round_of_calls(const char* path, int threads, int first, int learn) {
  void* library = dlopen(path, RTLD_NOW | RTLD_GLOBAL);
  if (!library) fputs(dlerror(), stderr), abort();
  TkModel* model;
  TkOptions options = {.size = sizeof options, .threads = threads, .seed = 1, .host_tensors = 1};
  if (ENTRY(tk_create)(&options, &model)) fputs(ENTRY(tk_error)(), stderr), abort();
  DLTensor results[MOST] = {{0}};
  for (int step = 0; step < 3 * calls; ++step) {
    const int call = (first + step) % calls;
    const uint64_t found = outcome(library, model, results, call);
    if (learn && step < calls) expected[call] = found, printf("%d ", (int)(found & 255));
    if (found != expected[call]) fprintf(stderr, "Call %d differs.\n", call), abort();
  }
  ENTRY(tk_destroy)(model);
  dlclose(library);
}

static void* serve(void* own) {
  const int number = (int)(intptr_t)own;
  for (int round = 0; round < ROUNDS; ++round)
    round_of_calls(paths[(number + round / 3) % 2], (number + round) % 3 * 4, number + round, 0);
  return NULL;
}

int main(int argc, char** argv) {
  paths = argv + 1, outputs = atoi(argv[3]), calls = argc - 4;
  for (int call = 0; call < calls; ++call) inputs[call] = read_tensors(argv[4 + call], counts + call);
  round_of_calls(paths[0], 1, 0, 1);
  pthread_t threads[THREADS];
  for (intptr_t i = 0; i < THREADS; ++i) pthread_create(threads + i, NULL, serve, (void*)i);
  for (int i = 0; i < THREADS; ++i) pthread_join(threads[i], NULL);
  for (int call = 0; call < calls; ++call) free_tensors(inputs[call], counts[call]);
  return 0;
}
