// Compiles all of a library's OpenCL C as one program, and keeps the result in the user's cache.
//
// An entry is a digest of what follows, the text that was compiled with the device's name before
// it, and the driver's binary. An entry that is damaged, or is another's, is written again.

#include <fcntl.h>
#include <limits.h>
#include <sys/stat.h>
#include <unistd.h>

#include "api.h"

enum { LONGEST_HEAD = 1024, DIGEST_BYTES = sizeof(uint64_t) };

typedef struct { char* data; size_t size; } Text;

// FNV-1a.
static uint64_t digest_of(const char* data, size_t size) {
  uint64_t digest = 0xCBF29CE484222325;
  for (size_t i = 0; i < size; ++i) digest = (digest ^ (unsigned char)data[i]) * 0x100000001B3;
  return digest;
}

static Text whole_source(const Card* card, const char* options) {
  size_t size = LONGEST_HEAD;
  for (int i = 0; i < DEVICE_CODE.module_count; ++i) size += DEVICE_CODE.modules[i].size;
  Text text = {malloc(size), 0};
  if (!text.data) return no_memory(size), text;
  char driver[256] = "";
  cl.clGetDeviceInfo(card->device, CL_DRIVER, sizeof driver - 1, driver, NULL);
  text.size = (size_t)snprintf(text.data, LONGEST_HEAD, "// %s, %s, %s\n", card->name, driver, options);
  for (int i = 0; i < DEVICE_CODE.module_count; text.size += DEVICE_CODE.modules[i++].size)
    memcpy(text.data + text.size, DEVICE_CODE.modules[i].code, DEVICE_CODE.modules[i].size);
  return text;
}

// Makes its folders too. False if there is no cache.
static bool entry_path(Text source, char path[PATH_MAX]) {
  const char *own = secure_getenv("TENSORKILN_OPENCL_CACHE"), *usual = secure_getenv("XDG_CACHE_HOME");
  const char* home = secure_getenv("HOME");
  const char* root = own ? own : usual && *usual ? usual : home;
  const char* below = own ? "" : root == usual ? "/tensorkiln/opencl" : "/.cache/tensorkiln/opencl";
  const unsigned long long name = digest_of(source.data, source.size);
  if (!root || !*root || snprintf(path, PATH_MAX, "%s%s/%016llx", root, below, name) >= PATH_MAX - 8) return false;
  for (char* slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') *slash = 0, mkdir(path, 0700);
  return true;
}

static void* program_from_entry(Card* card, const char* path, Text source, const char* options) {
  FILE* file = fopen(path, "rbe");
  if (!file) return NULL;
  const long size = fseek(file, 0, SEEK_END) ? 0 : ftell(file), head = (long)(DIGEST_BYTES + source.size);
  char* entry = size > head ? malloc((size_t)size) : NULL;
  void* program = NULL;
  rewind(file);
  if (entry && fread(entry, (size_t)size, 1, file) && !memcmp(entry + DIGEST_BYTES, source.data, source.size) &&
      *(uint64_t*)entry == digest_of(entry + DIGEST_BYTES, (size_t)size - DIGEST_BYTES))
    program = cl.clCreateProgramWithBinary(card->context, 1, &card->device, &(size_t){(size_t)(size - head)},
                                           &(const char*){entry + head}, NULL, NULL);
  free(entry);
  fclose(file);
  if (program && cl.clBuildProgram(program, 1, &card->device, options, NULL, NULL))
    return cl.clReleaseProgram(program), NULL;
  return program;
}

// A cache that is full or read-only costs time, and nothing else.
static void write_entry(void* program, const char* path, Text source) {
  size_t binary_size = 0;
  cl.clGetProgramInfo(program, CL_BINARY_SIZES, sizeof binary_size, &binary_size, NULL);
  const size_t size = DIGEST_BYTES + source.size + binary_size;
  char *entry = binary_size ? malloc(size) : NULL, partial[PATH_MAX];
  if (entry && !cl.clGetProgramInfo(program, CL_BINARIES, sizeof entry, &(char*){entry + size - binary_size}, NULL)) {
    memcpy(entry + DIGEST_BYTES, source.data, source.size);
    *(uint64_t*)entry = digest_of(entry + DIGEST_BYTES, size - DIGEST_BYTES);
    const int file = mkostemp(strcat(strcpy(partial, path), ".XXXXXX"), O_CLOEXEC);
    if (file >= 0 && (((size_t)write(file, entry, size) != size) | close(file) || rename(partial, path))) unlink(partial);
  }
  free(entry);
}

static int compile(Card* card, Text source, const char* options) {
  int error;
  card->program = cl.clCreateProgramWithSource(card->context, 1, (const char**)&source.data, &source.size, &error);
  if (error) return cl_status("clCreateProgramWithSource", error);
  if (!(error = cl.clBuildProgram(card->program, 1, &card->device, options, NULL, NULL))) return TK_OK;
  size_t size = 0;
  cl.clGetProgramBuildInfo(card->program, card->device, CL_BUILD_LOG, 0, NULL, &size);
  char* log = calloc(size + 1, 1);
  if (log) cl.clGetProgramBuildInfo(card->program, card->device, CL_BUILD_LOG, size, log, NULL);
  refuse(TK_DEVICE_ERROR, "The OpenCL device %s does not compile the library's kernels (%d): %s", card->name, error,
         log ? log : "");
  free(log);
  return TK_DEVICE_ERROR;
}

int build_program(Card* card) {
  uint64_t features = 0;
  cl.clGetDeviceInfo(card->device, CL_FLOAT_FEATURES, sizeof features, &features, NULL);
  // Otherwise 6 / 3 may be below 2, and round down to 1.
  const char* options = features & CL_EXACT_DIVISION ? "-w -DWITH_OFFSETS -cl-fp32-correctly-rounded-divide-sqrt"
                                                     : "-w -DWITH_OFFSETS";
  const Text source = whole_source(card, options);
  if (!source.data) return TK_NO_MEMORY;
  char path[PATH_MAX];
  const bool has_cache = entry_path(source, path);
  int status = TK_OK;
  if (!has_cache || !(card->program = program_from_entry(card, path, source, options))) {
    status = compile(card, source, options);
    if (has_cache && !status) write_entry(card->program, path, source);
  }
  free(source.data);
  return status;
}
