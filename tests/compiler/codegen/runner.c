// Runs a library through tvm-ffi's C API, small enough to cross-compile and run under qemu.
// runner LIBRARY, then for each input: FILE TYPE_CODE BITS RANK SIZE... The outputs' bytes go to stdout.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tvm/ffi/c_api.h>

#define INT(value) ((TVMFFIAny){.type_index = kTVMFFIInt, .v_int64 = (value)})
#define TEXT(value) ((TVMFFIAny){.type_index = kTVMFFIRawStr, .v_c_str = (value)})
#define COUNTED(...) (TVMFFIAny[]){__VA_ARGS__}, sizeof((TVMFFIAny[]){__VA_ARGS__}) / sizeof(TVMFFIAny)

static TVMFFIAny call(void *function, TVMFFIAny *arguments, int count) {
  TVMFFIAny result = {0};
  if (TVMFFIFunctionCall(function, arguments, count, &result) == 0) return result;
  TVMFFIObjectHandle error;
  TVMFFIErrorMoveFromRaised(&error);
  fputs(((TVMFFIErrorCell *)((TVMFFIObject *)error + 1))->message.data, stderr);
  exit(1);
}

static void *global(const char *name) {
  TVMFFIObjectHandle function;
  TVMFFIFunctionGetGlobal(&(TVMFFIByteArray){name, strlen(name)}, &function);
  return function;
}

static void *member(TVMFFIAny module, const char *name) {
  TVMFFIAny no = {.type_index = kTVMFFIBool};
  return call(global("ffi.ModuleGetFunction"), COUNTED(module, TEXT(name), no)).v_obj;
}

static size_t byte_size(const DLTensor *tensor) {
  size_t size = tensor->dtype.bits / 8;
  for (int i = 0; i < tensor->ndim; i++) size *= tensor->shape[i];
  return size;
}

static void print(TVMFFIAny value) {
  const DLTensor *tensor = (DLTensor *)(value.v_obj + 1);
  fwrite((char *)tensor->data + tensor->byte_offset, 1, byte_size(tensor), stdout);
}

int main(int argc, char **argv) {
  TVMFFIAny library = call(global("ffi.ModuleLoadFromFile"), COUNTED(TEXT(argv[1])));
  TVMFFIAny vm = call(member(library, "vm_load_executable"), NULL, 0);
  call(member(vm, "vm_initialization"), COUNTED(INT(kDLCPU), INT(0), INT(2)));

  TVMFFIAny inputs[8] = {0};
  int count = 0;
  for (char **word = argv + 2; *word; count++) {
    FILE *file = fopen(*word++, "rb");
    DLManagedTensor *managed = calloc(1, sizeof *managed);
    DLTensor *tensor = &managed->dl_tensor;
    tensor->device.device_type = kDLCPU;
    tensor->dtype = (DLDataType){atoi(word[0]), atoi(word[1]), 1};
    tensor->ndim = atoi(word[2]);
    word += 3;
    tensor->shape = calloc(tensor->ndim, sizeof(int64_t));
    for (int i = 0; i < tensor->ndim; i++) tensor->shape[i] = atoi(*word++);
    if (posix_memalign(&tensor->data, 64, byte_size(tensor))) return 1;
    if (fread(tensor->data, 1, byte_size(tensor), file) != byte_size(tensor)) return 1;
    inputs[count].type_index = kTVMFFITensor;
    TVMFFITensorFromDLPack(managed, 64, 1, (TVMFFIObjectHandle *)&inputs[count].v_obj);
  }

  TVMFFIAny result = call(member(vm, "main"), inputs, count);
  if (result.type_index == kTVMFFITensor) {
    print(result);
    return 0;
  }
  for (int i = 0; i < call(global("ffi.ArraySize"), COUNTED(result)).v_int64; i++)
    print(call(global("ffi.ArrayGetItem"), COUNTED(result, INT(i))));
}
