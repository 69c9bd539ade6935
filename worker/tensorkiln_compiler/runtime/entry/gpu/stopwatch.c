// Times each kernel of a call on the GPU, by marks between them.

#include "../entry.h"

// Nothing lies between the first two marks, so they show what a mark costs.
enum { MARKS_BEFORE = 2 };

int stopwatch_start(Machine* machine) {
  machine->timed_count = 0;
  Queue* queue = machine->team.device->queue;
  if (machine->team.device->is_captured)
    return refuse(TK_BAD_ARGUMENT, "A call that is captured into a graph cannot time its kernels.");
  return queue_mark(queue, 0) ? last_error.status : queue_mark(queue, 1);
}

int stopwatch_note(Machine* machine, const Kernel* kernel) {
  const size_t bytes = (size_t)(machine->timed_count + 1) * sizeof *machine->timed;
  const char** timed = realloc(machine->timed, bytes);
  if (!timed) return no_memory(bytes);
  (machine->timed = timed)[machine->timed_count] = kernel->name;
  return queue_mark(machine->team.device->queue, MARKS_BEFORE + machine->timed_count++);
}

int stopwatch_report(Machine* machine) {
  Device* device = machine->team.device;
  if (device_wait(device)) return last_error.status;
  const double cost = queue_seconds(device->queue, 1);
  for (int i = 0; i < machine->timed_count; ++i) {
    const double seconds = queue_seconds(device->queue, MARKS_BEFORE + i);
    if (machine->timed[i])
      machine->on_kernel(machine->context, machine->timed[i], seconds > 2 * cost ? seconds - cost : seconds / 2);
  }
  return TK_OK;
}
