// Continues a list of token ids with the likeliest tokens, and prints their ids.
//
//   cc generate.c ./lm.so -o generate && ./generate COUNT ID...
//
// The library is one that `compile` exported from a model of transformers, for a CPU or a GPU.
// It takes `input_ids` and the `position` of the first, and gives the last token's `logits`.
#include <stdio.h>
#include <stdlib.h>

#include "tensorkiln.h"

static void check(int status) {
  if (status == TK_OK) return;
  fprintf(stderr, "%s\n", tk_error());
  exit(1);
}

// Writes the tokens into the cache from `position` on, and gives the likeliest next one. To sample
// instead, give tk_step a TkSampling and a random number.
static int64_t step(TkModel* model, int64_t* tokens, int64_t count, int64_t position) {
  const DLDataType int64 = {kDLInt, 64, 1};
  const DLTensor inputs[] = {
      {.data = tokens, .device = {kDLCPU, 0}, .ndim = 2, .dtype = int64, .shape = (int64_t[]){1, count}},
      {.data = &position, .device = {kDLCPU, 0}, .ndim = 1, .dtype = int64, .shape = (int64_t[]){1}},
  };
  int64_t next;
  check(tk_step(model, inputs, 2, NULL, NULL, &next, 1, NULL));
  return next;
}

int main(int argc, char** argv) {
  if (argc < 3) return fprintf(stderr, "usage: %s COUNT ID...\n", argv[0]), 2;
  const int64_t wanted = atoll(argv[1]);
  int64_t count = argc - 2, position = 0, *tokens = calloc((size_t)count, sizeof *tokens);
  if (!tokens) return perror("calloc"), 1;
  for (int64_t i = 0; i < count; ++i) tokens[i] = atoll(argv[i + 2]);

  // With `host_tensors`, a GPU's library copies the tokens there. The logits stay on the card.
  const TkOptions options = {.size = sizeof options, .host_tensors = 1};
  TkModel* model;
  check(tk_create(&options, &model));
  for (int64_t made = 0; made < wanted; ++made) {
    tokens[0] = step(model, tokens, count, position);
    position += count, count = 1;
    printf("%lld\n", (long long)tokens[0]);
  }
  tk_destroy(model);
  free(tokens);
  return 0;
}
