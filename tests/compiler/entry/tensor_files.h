// A file is a count and then, for each tensor, its type's code and bits, its rank and its sizes, all
// as 64-bit numbers, and its bytes.
#include <stdio.h>
#include <stdlib.h>

#include "tensorkiln.h"

static inline size_t byte_size(const DLTensor* tensor) {
  size_t size = tensor->dtype.bits / 8;
  for (int axis = 0; axis < tensor->ndim; ++axis) size *= tensor->shape[axis];
  return size;
}

static inline int64_t read_number(FILE* file) {
  int64_t number;
  if (!fread(&number, sizeof number, 1, file)) abort();
  return number;
}

static inline DLTensor* read_tensors(const char* path, int* count) {
  FILE* file = fopen(path, "rb");
  DLTensor* tensors = calloc((*count = read_number(file)) + 1, sizeof *tensors);
  for (DLTensor* each = tensors; each < tensors + *count; ++each) {
    each->device.device_type = kDLCPU;
    each->dtype.code = read_number(file);
    each->dtype.bits = read_number(file);
    each->dtype.lanes = 1;
    each->ndim = read_number(file);
    each->shape = malloc(each->ndim * sizeof *each->shape);
    for (int axis = 0; axis < each->ndim; ++axis) each->shape[axis] = read_number(file);
    each->data = malloc(byte_size(each));
    if (fread(each->data, 1, byte_size(each), file) != byte_size(each)) abort();
  }
  fclose(file);
  return tensors;
}

static inline void free_tensors(DLTensor* tensors, int count) {
  for (int i = 0; i < count; ++i) free(tensors[i].data), free(tensors[i].shape);
  free(tensors);
}

static inline void write_tensors(const char* path, const DLTensor* tensors, int count) {
  FILE* file = fopen(path, "wb");
  fwrite(&(int64_t){count}, 8, 1, file);
  for (const DLTensor* each = tensors; each < tensors + count; ++each) {
    fwrite((int64_t[]){each->dtype.code, each->dtype.bits, each->ndim}, 8, 3, file);
    fwrite(each->shape, 8, each->ndim, file);
    fwrite(each->data, 1, byte_size(each), file);
  }
  fclose(file);
}
