// The rest of driver.h, for a driver with no graphs and no latch. Its `Queue` has these two members:
//
//   double* marks; int mark_count;

#pragma once

volatile int64_t* queue_latch(const Queue* queue) { return (void)queue, NULL; }
Packed* driver_function(const char* name) { return (void)name, NULL; }
int graph_begin(Queue* queue) { return (void)queue, TK_BAD_ARGUMENT; }
int graph_end(Queue* queue, Graph** graph) { return (void)queue, *graph = NULL, TK_BAD_ARGUMENT; }
int graph_launch(Queue* queue, Graph* graph) { return (void)queue, (void)graph, TK_BAD_ARGUMENT; }
void graph_free(Graph* graph) { (void)graph; }

// By the host's clock, so a kernel's time includes that of starting it and of waiting for it.
int queue_mark(Queue* queue, int mark) {
  if (mark == queue->mark_count) {
    double* marks = realloc(queue->marks, (size_t)(mark + 1) * sizeof *marks);
    if (!marks) return no_memory((size_t)(mark + 1) * sizeof *marks);
    queue->marks = marks, ++queue->mark_count;
  }
  const int status = queue_wait(queue);
  queue->marks[mark] = seconds_now();
  return status;
}

double queue_seconds(Queue* queue, int mark) { return queue->marks[mark] - queue->marks[mark - 1]; }
