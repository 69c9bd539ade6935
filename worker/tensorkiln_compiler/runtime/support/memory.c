// Memory that grows to what the largest call has needed, and no further.
//
// An arena gives each block the lowest gap that fits, so calls of any size use the same pages. Its
// buffer cannot move while a block is in use. One that lies past the end therefore gets pages of
// its own, and the buffer grows when the arena is next empty.

#include <sys/mman.h>

#include "support.h"

// A multiple of every page size. Pages that are never touched cost nothing.
enum { GRAIN = 64 << 10 };
// Huge pages round what is touched up to 2 MiB, which is then a small share.
enum { LEAST_HUGE = 8 << 20 };
static const size_t LARGEST_BLOCK = (size_t)1 << 56;

// With small pages, a kernel that strides through a large tensor waits mostly for the TLB.
static char* in_huge_pages(char* data, size_t size) {
  if (data != MAP_FAILED && size >= LEAST_HUGE) madvise(data, size, MADV_HUGEPAGE);
  return data;
}

static char* allocate(Device* device, size_t size) {
  if (ON_GPU && device) return device_allocate(device, size);
  char* data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return data == MAP_FAILED ? (no_memory(size), NULL) : in_huge_pages(data, size);
}

static void deallocate(Device* device, char* data, size_t size) {
  ON_GPU && device ? device_free(device, data) : (void)munmap(data, size);
}

static bool resize(Buffer* buffer, size_t size) {
  size = round_up(size + !size, GRAIN);
  if (buffer->device) buffer_free(buffer);
  // Pages that move need not be faulted in again.
  char* data = buffer->data ? in_huge_pages(mremap(buffer->data, buffer->size, size, MREMAP_MAYMOVE), size)
                            : allocate(buffer->device, size);
  if (data == MAP_FAILED) return no_memory(size), false;
  if (data) buffer->data = data, buffer->size = size;
  return data;
}

static int grow(Buffer* buffer, size_t size) {
  if (buffer->data && size <= buffer->size) return TK_OK;
  if (size > LARGEST_BLOCK) return no_memory(size);
  // What has grown once is likely to grow again. On a GPU, even unused memory costs.
  if (buffer->data && resize(buffer, size + size / (buffer->device ? 16 : 2))) return TK_OK;
  return resize(buffer, size) ? TK_OK : last_error.status;
}

int buffer_fit(Buffer* buffer, size_t size) {
  return ON_GPU && buffer->device && device_check_size(buffer->device, size) ? last_error.status : grow(buffer, size);
}

void buffer_free(Buffer* buffer) {
  if (buffer->data) deallocate(buffer->device, buffer->data, buffer->size);
  *buffer = (Buffer){.device = buffer->device};
}

static bool is_apart(const Arena* arena, const Block* block) {
  return block->offset + block->size > arena->buffer.size;
}

static bool make_room_in_list(Arena* arena) {
  if (arena->count < arena->room) return true;
  const size_t room = 2 * arena->room + 16;
  Block* blocks = realloc(arena->blocks, room * sizeof *blocks);
  if (!blocks) return false;
  arena->blocks = blocks;
  arena->room = room;
  return true;
}

void arena_grow(Arena* arena) {
  if (arena->needed <= arena->buffer.size) return;
  ++arena->moves;
  // If that fails, the call may still fit in blocks that lie apart.
  grow(&arena->buffer, arena->needed);
}

void* arena_take(Arena* arena, size_t size) {
  if (size > LARGEST_BLOCK || !make_room_in_list(arena)) return no_memory(size), NULL;
  Device* device = arena->buffer.device;
  if (ON_GPU && device && device_check_size(device, size)) return NULL;
  Block block = {.size = round_up(size + !size, device ? DEVICE_ALIGNMENT : ALIGNMENT)};
  if (!arena->count) arena_grow(arena);
  size_t place = 0;
  for (; place < arena->count && arena->blocks[place].offset - block.offset < block.size; ++place)
    block.offset = arena->blocks[place].offset + arena->blocks[place].size;
  block.data = is_apart(arena, &block) ? allocate(device, block.size) : arena->buffer.data + block.offset;
  if (!block.data) return NULL;
  arena->moves += is_apart(arena, &block);
  memmove(arena->blocks + place + 1, arena->blocks + place, (arena->count++ - place) * sizeof block);
  arena->blocks[place] = block;
  if (block.offset + block.size > arena->needed) arena->needed = block.offset + block.size;
  return block.data;
}

void arena_give(Arena* arena, void* data) {
  size_t place = arena->count - 1;
  while (arena->blocks[place].data != data) --place;
  Block* block = arena->blocks + place;
  if (is_apart(arena, block)) deallocate(arena->buffer.device, data, block->size);
  memmove(block, block + 1, (--arena->count - place) * sizeof *block);
}

bool arena_holds(const Arena* arena, const void* data) {
  if ((uintptr_t)data - (uintptr_t)arena->buffer.data < arena->buffer.size) return true;
  for (size_t i = 0; i < arena->count; ++i)
    if ((uintptr_t)data - (uintptr_t)arena->blocks[i].data < arena->blocks[i].size) return true;
  return false;
}

void arena_clear(Arena* arena) {
  while (arena->count) arena_give(arena, arena->blocks[arena->count - 1].data);
}

void arena_free(Arena* arena) {
  arena_clear(arena);
  buffer_free(&arena->buffer);
  free(arena->blocks);
  *arena = (Arena){0};
}
