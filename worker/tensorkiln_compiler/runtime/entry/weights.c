// Reads the safetensors file that was prepared for this library.
//
// Only a file with the library's stamp is read, and TensorKiln writes those with plain names and no
// spaces. So a tensor is found by searching the header, and the stamp's digest shows that it was
// found rightly. The tensors are copied, as the format does not align them.

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "entry.h"

enum { MOST_HEADER_BYTES = 100000000 };  // The format's own limit.

struct Weights {
  Weights* next;
  int users, card;
  struct stat file;
  char digest[65];
  Buffer data;
  size_t offsets[];  // By parameter.
};

typedef struct {
  const char* path;
  int descriptor;
  struct stat status;
  char* header;
  uint64_t header_bytes;
} File;

static Lock listing;
static Weights* loaded;

static bool read_at(const File* file, void* to, size_t size, uint64_t offset) {
  for (size_t done = 0; done < size;) {
    const ssize_t got = pread(file->descriptor, (char*)to + done, size - done, (off_t)(offset + done));
    if (got == 0 || (got < 0 && errno != EINTR)) return false;
    if (got > 0) done += (size_t)got;
  }
  return true;
}

static void close_file(File* file) {
  if (file->descriptor >= 0) close(file->descriptor);
  free(file->header);
  *file = (File){.descriptor = -1};
}

// What follows the first of these words in the text, or NULL.
static const char* after(const char* text, const char* before, const char* name, const char* behind) {
  for (; text && (text = strstr(text, name)); ++text) {
    const size_t lead = strlen(before), length = strlen(name);
    if (!strncmp(text - lead, before, lead) && !strncmp(text + length, behind, strlen(behind)))
      return text + length + strlen(behind);
  }
  return NULL;
}

static const char* stamped(const File* file, const char* field) {
  return after(file->header + 2, "\\\"", field, "\\\":\\\"");
}

static int open_file(const char* path, File* file) {
  // With O_NONBLOCK, a pipe is refused below and not waited for.
  *file = (File){.path = path, .descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
  // glibc before 2.33 has no function fstat.
  if (file->descriptor < 0 || syscall(SYS_fstat, file->descriptor, &file->status))
    return refuse(TK_BAD_WEIGHTS, "The weights file %s cannot be read: %m.", path);
  uint64_t* bytes = &file->header_bytes;
  const char* owner = NULL;
  if (read_at(file, bytes, sizeof *bytes, 0) && *bytes >= 2 && *bytes <= MOST_HEADER_BYTES) {
    if (!(file->header = calloc(*bytes + 1, 1))) return no_memory(*bytes);
    if (read_at(file, file->header, *bytes, sizeof *bytes)) owner = stamped(file, "library");
  }
  if (!owner)
    return refuse(TK_BAD_WEIGHTS, "%s is not a weights file that was prepared for this library, or "
                  "it is damaged. `tensorkiln weights` makes one from a checkpoint.", path);
  const size_t length = strlen(PROGRAM.library_id);
  if (strncmp(owner, PROGRAM.library_id, length) || owner[length] != '\\')
    return refuse(TK_BAD_WEIGHTS, "%s was prepared for another library.", path);
  return TK_OK;
}

// NAME.weights.safetensors for NAME.so, or else weights.safetensors. `path` gets the one chosen.
static int open_beside(const char* library, char path[PATH_MAX], File* file) {
  const char *slash = strrchr(library, '/'), *name = slash ? slash + 1 : library;
  const int length = (int)strlen(library);
  const int stem = strlen(name) > 3 && !strcmp(library + length - 3, ".so") ? length - 3 : length;
  snprintf(path, PATH_MAX, "%.*s.weights.safetensors", stem, library);
  if (access(path, F_OK))
    snprintf(path, PATH_MAX, "%.*sweights.safetensors", (int)(name - library), library);
  return open_file(path, file);
}

static int open_default(char path[PATH_MAX], File* file) {
  Dl_info own;
  dladdr(&loaded, &own);
  const int status = open_beside(own.dli_fname, path, file);
  // A link, such as libnet.so to libnet.so.2, also has the file beside its target.
  char target[PATH_MAX];
  if (file->descriptor >= 0 || !realpath(own.dli_fname, target)) return status;
  return open_beside(target, path, file);
}

static size_t bytes_of_weight(const Parameter* parameter) {
  if (parameter->role != ROLE_WEIGHT) return 0;
  int64_t* shape = (int64_t*)parameter->sizes;
  return bytes_of(&(DLTensor){.ndim = parameter->rank, .dtype = parameter->dtype, .shape = shape});
}

// For a GPU, each goes through `passing`.
static int read_tensors(Device* device, const File* file, Weights* weights, Buffer* passing) {
  Sha256 digest = sha256_start();
  bool is_whole = true;
  for (int i = 0; is_whole && i < PROGRAM.parameter_count; ++i) {
    const Parameter* parameter = PROGRAM.parameters + i;
    if (parameter->role != ROLE_WEIGHT) continue;
    const size_t bytes = bytes_of_weight(parameter);
    const char* entry = after(file->header + 2, "\"", parameter->name, "\":{");
    const char* range = after(entry, "\"", "data_offsets", "\":[");
    if (ON_GPU && buffer_fit(passing, bytes)) return TK_NO_MEMORY;
    char* data = ON_GPU ? passing->data : weights_data(weights, i);
    const uint64_t start = sizeof file->header_bytes + file->header_bytes;
    is_whole = range && read_at(file, data, bytes, start + strtoull(range, NULL, 10));
    sha256_add(&digest, data, bytes);
    if (ON_GPU && device_copy(device, weights_data(weights, i), data, bytes, TO_DEVICE)) return last_error.status;
  }
  sha256_finish(&digest, weights->digest);
  const char* wanted = stamped(file, "sha256");
  if (is_whole && wanted && !strncmp(wanted, weights->digest, 64)) return ON_GPU ? device_wait(device) : TK_OK;
  return refuse(TK_BAD_WEIGHTS, "%s is damaged: it does not match the digest that it was written with.", file->path);
}

static void free_weights(Device* device, Weights* weights) {
  ON_GPU ? device_free_shared(device, &weights->data) : buffer_free(&weights->data);
  free(weights);
}

static int read_weights(Device* device, const File* file, Weights** result) {
  const size_t bytes = sizeof(Weights) + (size_t)PROGRAM.parameter_count * sizeof(size_t);
  Weights* weights = calloc(1, bytes);
  if (!weights) return no_memory(bytes);
  size_t total = 0;
  for (int i = 0; i < PROGRAM.parameter_count; ++i) {
    weights->offsets[i] = total;
    total += round_up(bytes_of_weight(PROGRAM.parameters + i) + ON_GPU, ON_GPU ? DEVICE_ALIGNMENT : ALIGNMENT);
  }
  Buffer passing = {0};
  int status = ON_GPU ? device_allocate_shared(device, &weights->data, total) : buffer_fit(&weights->data, total);
  if (!status) status = read_tensors(device, file, weights, &passing);
  buffer_free(&passing);
  if (status) return free_weights(device, weights), status;
  weights->card = ON_GPU ? device->number : 0;
  weights->file = file->status;
  weights->next = loaded;
  *result = loaded = weights;
  return TK_OK;
}

// The digest too, as a file that is rewritten within one tick of the clock keeps its time.
static bool is_from(const Weights* weights, const Device* device, const File* file) {
  if (ON_GPU && weights->card != device->number) return false;
  const struct stat *a = &weights->file, *b = &file->status;
  const char* digest = stamped(file, "sha256");
  return a->st_dev == b->st_dev && a->st_ino == b->st_ino && a->st_size == b->st_size &&
         a->st_ctim.tv_sec == b->st_ctim.tv_sec && a->st_ctim.tv_nsec == b->st_ctim.tv_nsec &&
         digest && !strncmp(digest, weights->digest, 64);
}

int weights_open(Device* device, const char* path, Weights** result) {
  char beside[PATH_MAX];
  File file;
  int status = path ? open_file(path, &file) : open_default(beside, &file);
  if (!status) {
    lock(&listing);
    for (*result = loaded; *result && !is_from(*result, device, &file);) *result = (*result)->next;
    if (!*result) status = read_weights(device, &file, result);
    if (!status) ++(*result)->users;
    unlock(&listing);
  }
  close_file(&file);
  return status;
}

char* weights_data(const Weights* weights, int parameter) {
  return weights->data.data + weights->offsets[parameter];
}

void weights_close(Device* device, Weights* weights) {
  if (!weights) return;
  lock(&listing);
  if (!--weights->users) {
    Weights** link = &loaded;
    while (*link != weights) link = &(*link)->next;
    *link = weights->next;
    free_weights(device, weights);
  }
  unlock(&listing);
}
