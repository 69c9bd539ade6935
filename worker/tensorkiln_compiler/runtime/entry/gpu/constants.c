// Puts the program's tensors on a GPU, once for all the models there.

#include "../entry.h"

struct Constants {
  Constants* next;
  int card, users;
  Buffer data;
  Held* tensors;
  struct Any values[];
};

static Lock listing_constants;
static Constants* uploaded;

static size_t room_of(struct Any value) {
  return value.type == FFI_DLTENSOR ? round_up(bytes_of(value.pointer) + 1, DEVICE_ALIGNMENT) : 0;
}

static int fill_constants(Device* device, Constants* constants) {
  size_t total = 0;
  for (int i = 0; i < PROGRAM.constant_count; ++i) total += room_of(PROGRAM.constants[i]);
  int status = device_allocate_shared(device, &constants->data, total);
  char* next = constants->data.data;
  for (int i = 0; !status && i < PROGRAM.constant_count; ++i) {
    const struct Any value = constants->values[i] = PROGRAM.constants[i];
    if (value.type != FFI_DLTENSOR) continue;
    DLTensor* view = constants->values[i].pointer = &constants->tensors[i].view;
    *view = *(const DLTensor*)value.pointer;
    status = device_copy(device, next, view->data, bytes_of(view), TO_DEVICE);
    view->data = next;
    view->device = place_of(device);
    next += room_of(value);
  }
  return status ? status : device_wait(device);
}

static void free_constants(Device* device, Constants* constants) {
  device_free_shared(device, &constants->data);
  free(constants->tensors);
  free(constants);
}

static int upload_constants(Device* device, Constants** result) {
  const size_t count = (size_t)PROGRAM.constant_count;
  Constants* constants = calloc(1, sizeof *constants + count * sizeof *constants->values);
  if (!constants) return no_memory(count * sizeof *constants->values);
  constants->tensors = calloc(count + 1, sizeof *constants->tensors);
  const int status = constants->tensors ? fill_constants(device, constants) : no_memory(count * sizeof(Held));
  if (status) return free_constants(device, constants), status;
  constants->card = device->number;
  constants->next = uploaded;
  *result = uploaded = constants;
  return TK_OK;
}

int constants_open(Machine* machine) {
  Device* device = machine->team.device;
  lock(&listing_constants);
  Constants* found = uploaded;
  while (found && found->card != device->number) found = found->next;
  const int status = found ? TK_OK : upload_constants(device, &found);
  if (!status) ++found->users, machine->uploaded = found, machine->constants = found->values;
  unlock(&listing_constants);
  return status;
}

void constants_close(Machine* machine) {
  Constants* constants = machine->uploaded;
  lock(&listing_constants);
  if (constants && !--constants->users) {
    Constants** link = &uploaded;
    while (*link != constants) link = &(*link)->next;
    *link = constants->next;
    free_constants(machine->team.device, constants);
  }
  unlock(&listing_constants);
}
