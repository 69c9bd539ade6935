// What each kind of GPU provides. A library holds one implementation, such as cuda/.
//
// Each `int` result is a TkStatus, with the error noted.

#pragma once

#include <math.h>

#include "../support/support.h"
#include "code.h"
#include "picking.h"

// One GPU with the library's code loaded, which the library's models share.
typedef struct Card Card;
// One model's work on a card, in order. It has one caller at a time.
typedef struct Queue Queue;
typedef struct Graph Graph;

typedef struct {
  DLDeviceType type;
  bool takes_device_tensors;  // Whether a caller can have memory that the kernels can use.
  bool has_graphs;
} Driver;
extern const Driver DRIVER;

int card_open(int number, Card** card);
void card_close(Card* card);
// The most bytes that a kernel can reach through one argument.
size_t card_largest_tensor(const Card* card);
int queue_open(Card* card, Queue** queue);
void queue_close(Queue* queue);
// For all work up to the last `queue_leave`.
int queue_wait_for_calls(Queue* queue);

// All that follows is called between these two. Work goes on `stream`, or on one of the queue's
// own, after the queue's earlier work. `captured` is whether the caller records that stream.
int queue_enter(Queue* queue, void* stream, bool on_own_stream, bool* captured);
int queue_leave(Queue* queue);
// For the work so far.
int queue_wait(Queue* queue);
// For a vendor's library.
void* queue_stream(const Queue* queue);

// NULL if that fails. The host does no more with such an address than add to it.
char* queue_allocate(Queue* queue, size_t size);
// Once the work so far has ended. Any queue of the card may do it.
void queue_free(Queue* queue, char* data);
int queue_copy(Queue* queue, char* to, const char* from, size_t size, enum Way way);

typedef struct {
  int kernel;
  void** arguments;
  uint32_t extents[EXTENT_COUNT];
} KernelLaunch;
int queue_launch(Queue* queue, const KernelLaunch* launch);
// Any other function that the host's side of a kernel calls, or NULL.
Packed* driver_function(const char* name);
// Zeroed memory of the host, which the kernels `DEVICE_CODE.latch` and `DEVICE_CODE.pick` can use.
volatile int64_t* queue_latch(const Queue* queue);
enum { LATCH_MESSAGES, LATCH_ROW, LATCH_DRAWS = LATCH_ROW + KERNEL_ROW, LATCH_WORDS = LATCH_DRAWS + MOST_TEXTS };

// Between these two, launches are recorded and not run. `graph` is NULL after an error.
int graph_begin(Queue* queue);
int graph_end(Queue* queue, Graph** graph);
int graph_launch(Queue* queue, Graph* graph);
void graph_free(Graph* graph);

// Notes when the GPU gets here. Marks are made in order, from 0.
int queue_mark(Queue* queue, int mark);
// From the mark before it, once both have been passed.
double queue_seconds(Queue* queue, int mark);
