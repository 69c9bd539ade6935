// Addresses for a driver whose memory has none: an allocation's number, and an offset within it.
// No address of the host's is as high.

#pragma once

#include "../support/support.h"

enum { OFFSET_BITS = 40, MOST_ALLOCATIONS = 1 << 14 };
static const uint64_t FIRST_ADDRESS = (uint64_t)1 << 62;
static void* _Atomic allocations[MOST_ALLOCATIONS];

// NULL if there are too many, with the error noted.
static char* address_for(void* allocation) {
  for (uint64_t number = 0; number < MOST_ALLOCATIONS; ++number)
    if (!allocations[number] && atomic_compare_exchange_strong(allocations + number, &(void*){NULL}, allocation))
      return (char*)(FIRST_ADDRESS + (number << OFFSET_BITS));
  return refuse(TK_NO_MEMORY, "The models of this library hold too many allocations on the GPU."), NULL;
}

static void* _Atomic* allocation_at(const char* address) {
  return allocations + (((uint64_t)address - FIRST_ADDRESS) >> OFFSET_BITS);
}

static uint64_t offset_at(const char* address) { return (uint64_t)address % ((uint64_t)1 << OFFSET_BITS); }
