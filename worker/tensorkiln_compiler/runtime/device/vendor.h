// What a call of a vendor's library needs of the runtime, under either entry. See launches.c.

#pragma once

#include "../ffi.h"

// Starts a record from calloc that lasts as long as its model, or under TVM as long as the process.
typedef struct Kept {
  struct Kept* next;
  void (*drop)(struct Kept* kept);
  int device;
} Kept;

typedef struct {
  int device_type, device;
  void* stream;
  Kept** kept;
} Surroundings;

Surroundings tensorkiln_surroundings(void);
void drop_kept(Kept** list);
