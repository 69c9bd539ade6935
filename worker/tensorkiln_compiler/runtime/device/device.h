// One model's use of a GPU.

#pragma once

#include "driver.h"
#include "vendor.h"

typedef struct { char* data; bool is_in_callers_graph; } Allocation;

struct Device {
  int number;
  struct SharedCard* card;
  Queue* queue;
  Arena tensors;
  Arena scratch;  // For one kernel at a time.
  Allocation* allocations;
  size_t allocation_count;
  bool is_captured;   // The caller records this call into a graph of its own.
  bool was_captured;  // Such a graph may exist.
  bool has_findings;  // A check has been queued, and not waited for.
  uint64_t launches;
  Kept* kept;
};

static inline DLDevice place_of(const Device* device) {
  return (DLDevice){DRIVER.type, device->number};
}

int device_open(int number, Device** device);
// Between `device_enter` and this, give back all that the model holds on it.
void device_close(Device* device);

// As `queue_enter`. `device_leave` returns `status`, unless that is TK_OK and it fails.
int device_enter(Device* device, void* stream, bool on_own_stream);
int device_leave(Device* device, int status);

// Memory on the host is the caller's again when it returns, unless that memory is pinned.
int device_copy(Device* device, char* to, const char* from, size_t size, enum Way way);
int device_wait(Device* device);
// Outside `device_enter` and `device_leave`. It also gives `device_fault`.
int device_wait_for_calls(Device* device);

// Raises the table's first finding, now or in a later `device_fault`.
int device_check(Device* device, const DLTensor* table, const struct Any* messages);
// A finding that the GPU has made by now. Each is returned once.
int device_fault(Device* device);

// For memory that the models on one card share, and that any of them may free.
int device_allocate_shared(Device* device, Buffer* buffer, size_t size);
void device_free_shared(Device* device, Buffer* buffer);
