// A user's program: linked with the C library and model.so, and nothing else.
//
// caller INPUTS OUTPUTS NUMBER_OF_OUTPUTS makes one call, and ends with its status.
#include <stdio.h>
#include <stdlib.h>

#include "tensor_files.h"

int main(int argc, char** argv) {
  TkModel* model;
  if (argc != 4) return 100;
  int count, outputs = atoi(argv[3]);
  DLTensor *inputs = read_tensors(argv[1], &count), *results = calloc(outputs + 1, sizeof *results);
  int status = tk_create(&(TkOptions){.size = sizeof(TkOptions), .host_tensors = 1}, &model);
  if (!status) status = tk_run(model, inputs, count, results, outputs, NULL);
  if (!status) status = tk_wait(model);
  if (status) fputs(tk_error(), stderr);
  if (!status) write_tensors(argv[2], results, outputs);
  tk_destroy(model);
  free_tensors(inputs, count);
  free(results);
  return status;
}
