// A model's card, memory and findings, for any kind of GPU.

#include "device.h"

typedef struct SharedCard {
  struct SharedCard* next;
  int number, users;
  Card* card;
} SharedCard;

static Lock listing_cards;
static SharedCard* cards;

static int share_card(int number, SharedCard** result) {
  int status = TK_OK;
  lock(&listing_cards);
  SharedCard* found = cards;
  while (found && found->number != number) found = found->next;
  if (!found) {
    found = malloc(sizeof *found);
    if (found) *found = (SharedCard){.next = cards, .number = number};
    if ((status = found ? card_open(number, &found->card) : no_memory(sizeof *found)))
      free(found);
    else
      cards = found;
  }
  if (!status) ++(*result = found)->users;
  unlock(&listing_cards);
  return status;
}

static void unshare_card(SharedCard* card) {
  lock(&listing_cards);
  if (!--card->users) {
    SharedCard** link = &cards;
    while (*link != card) link = &(*link)->next;
    *link = card->next;
    card_close(card->card);
    free(card);
  }
  unlock(&listing_cards);
}

int device_check_size(const Device* device, size_t size) {
  const size_t most = card_largest_tensor(device->card->card);
  if (size <= most) return TK_OK;
  return refuse(TK_WRONG_HARDWARE, "A tensor of the model has %zu bytes, and this GPU allows %zu in one.", size, most);
}

int device_open(int number, Device** result) {
  Device* device = malloc(sizeof *device);
  if (!device) return no_memory(sizeof *device);
  *device = (Device){.number = number, .tensors.buffer.device = device, .scratch.buffer.device = device};
  int status = share_card(number, &device->card);
  if (!status && ((status = device_check_size(device, DEVICE_CODE.largest_weight)) ||
                  (status = queue_open(device->card->card, &device->queue))))
    unshare_card(device->card);
  if (status) return free(device), status;
  *result = device;
  return TK_OK;
}

void device_close(Device* device) {
  drop_kept(&device->kept);
  arena_free(&device->tensors);
  arena_free(&device->scratch);
  for (size_t i = 0; i < device->allocation_count; ++i)
    queue_free(device->queue, device->allocations[i].data);
  queue_wait(device->queue);
  queue_leave(device->queue);
  queue_close(device->queue);
  unshare_card(device->card);
  free(device->allocations);
  free(device);
}

int device_enter(Device* device, void* stream, bool on_own_stream) {
  const int status = queue_enter(device->queue, stream, on_own_stream, &device->is_captured);
  device->was_captured |= device->is_captured;
  return status;
}

int device_leave(Device* device, int status) {
  for (size_t i = 0; device->is_captured && i < device->allocation_count; ++i)
    device->allocations[i].is_in_callers_graph = true;
  device->is_captured = false;
  if (!status) return queue_leave(device->queue);
  const Error first = last_error;
  queue_leave(device->queue);
  last_error = first;
  return status;
}

char* device_allocate(Device* device, size_t size) {
  const size_t bytes = (device->allocation_count + 1) * sizeof(Allocation);
  Allocation* allocations = realloc(device->allocations, bytes);
  if (!allocations) return no_memory(bytes), NULL;
  device->allocations = allocations;
  char* data = queue_allocate(device->queue, size);
  if (data) allocations[device->allocation_count++] = (Allocation){data, false};
  return data;
}

// What the caller's graph may use stays until the model is destroyed.
void device_free(Device* device, char* data) {
  Allocation* found = device->allocations + device->allocation_count - 1;
  while (found->data != data) --found;
  if (device->is_captured || found->is_in_callers_graph) return;
  queue_free(device->queue, data);
  *found = device->allocations[--device->allocation_count];
}

int device_allocate_shared(Device* device, Buffer* buffer, size_t size) {
  *buffer = (Buffer){.data = queue_allocate(device->queue, size + !size), .size = size};
  return buffer->data ? TK_OK : last_error.status;
}

void device_free_shared(Device* device, Buffer* buffer) {
  if (buffer->data) queue_free(device->queue, buffer->data);
}

int device_copy(Device* device, char* to, const char* from, size_t size, enum Way way) {
  if (device->is_captured && way != WITHIN_DEVICE)
    return refuse(TK_BAD_ARGUMENT, "A call that is captured into a graph cannot use the host's memory: "
                  "its tensors must be on the GPU, and no size or branch may depend on their values.");
  if (!size) return TK_OK;
  const int status = queue_copy(device->queue, to, from, size, way);
  return status || way != TO_HOST ? status : device_wait(device);
}

int device_wait(Device* device) {
  device->has_findings = false;
  return queue_wait(device->queue);
}

static int check_now(Device* device, const DLTensor* table, const struct Any* messages) {
  const size_t size = (size_t)table->shape[0];
  int64_t* rows = arena_take(&current_team->arena, size * sizeof *rows);
  if (!rows) return TK_NO_MEMORY;
  int status = device_copy(device, (char*)rows, table->data, size * sizeof *rows, TO_HOST);
  if (!status && tensorkiln_raise_first(rows, size, KERNEL_ROW, messages)) status = TK_FAULT;
  arena_give(&current_team->arena, rows);
  return status;
}

int device_check(Device* device, const DLTensor* table, const struct Any* messages) {
  if (DEVICE_CODE.latch < 0) return check_now(device, table, messages);
  volatile int64_t* latch = queue_latch(device->queue);
  void* arguments[] = {(void*)&table->data, table->shape, &messages, &latch};
  ++device->launches;
  device->has_findings = true;
  return queue_launch(device->queue, &(KernelLaunch){DEVICE_CODE.latch, arguments, {1, 1, 1, 32, 1, 1, 1, 1, 1}});
}

static int open_latch(Device* device, bool has_waited) {
  volatile int64_t* latch = DEVICE_CODE.latch < 0 ? NULL : queue_latch(device->queue);
  if (!latch || !latch[LATCH_MESSAGES]) return TK_OK;
  // Calls that are still queued must not find the latch open, and report the same fault again.
  const int status = has_waited ? TK_OK : device_wait(device);
  if (status) return status;
  int64_t row[KERNEL_ROW];
  for (int i = 0; i < KERNEL_ROW; ++i) row[i] = latch[LATCH_ROW + i];
  spell_finding(row, KERNEL_ROW, (const struct Any*)latch[LATCH_MESSAGES], last_error.message,
            sizeof last_error.message);
  latch[LATCH_MESSAGES] = 0;
  return last_error.status = TK_FAULT;
}

int device_fault(Device* device) { return open_latch(device, device->is_captured); }

int device_wait_for_calls(Device* device) {
  const int status = queue_wait_for_calls(device->queue);
  return status ? status : open_latch(device, true);
}
