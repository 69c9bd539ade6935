// Lets the tuner run a library's one kernel with the threads, memory and launches of a model.
//
// execution/trials.py calls these, and each `int` is a TkStatus. The tensors are the host's.

#include "device/device.h"

Packed __tvm_ffi_main;

// A small kernel takes less time than its launch, so it is timed in a graph of several.
enum { RUNS_IN_GRAPH = 20 };

static Team team;
static int32_t count;
static const struct Any* given;
static struct Any* arguments;
static struct { DLTensor view; Buffer memory; }* placed;
static Graph* graph;

static size_t bytes_in(const DLTensor* tensor) {
  size_t bytes = tensor->dtype.bits / 8;
  for (int axis = 0; axis < tensor->ndim; ++axis) bytes *= (size_t)tensor->shape[axis];
  return bytes;
}

static int begin_trial(void) { return ON_GPU ? device_enter(team.device, NULL, true) : TK_OK; }

static int end_trial(int status) {
  return ON_GPU ? device_leave(team.device, status ? status : device_wait(team.device)) : status;
}

static int place_arguments(void) {
  arguments = calloc((size_t)count + 1, sizeof *arguments);
  placed = calloc((size_t)count + 1, sizeof *placed);
  if (!arguments || !placed) return no_memory((size_t)count * sizeof *placed);
  for (int i = 0; i < count; ++i) {
    arguments[i] = given[i];
    if (!ON_GPU || given[i].type != FFI_DLTENSOR) continue;
    const DLTensor* host = given[i].pointer;
    DLTensor* view = arguments[i].pointer = &placed[i].view;
    placed[i].memory.device = team.device;
    if (buffer_fit(&placed[i].memory, bytes_in(host))) return last_error.status;
    *view = *host;
    view->data = placed[i].memory.data, view->device = place_of(team.device);
    if (device_copy(team.device, view->data, host->data, bytes_in(host), TO_DEVICE)) return last_error.status;
  }
  return TK_OK;
}

static int run_times(int times) {
  int status = team_enter(&team);
  if (status) return status;
  while (times-- && !status) status = __tvm_ffi_main(NULL, arguments, count, &(struct Any){0}) ? TK_FAULT : TK_OK;
  team_leave();
  return status;
}

static int make_graph(void) {
  int status = graph_begin(team.device->queue);
  if (status) return status;
  status = run_times(RUNS_IN_GRAPH);
  return graph_end(team.device->queue, &graph) ? last_error.status : status;
}

TK_EXPORT const char* tensorkiln_trial_error(void) { return last_error.message; }

TK_EXPORT int tensorkiln_trial_open(int card) { return team_create(&team, 0, card); }

// They must last until the trial is closed.
TK_EXPORT int tensorkiln_trial_take(const struct Any* values, int32_t value_count) {
  given = values, count = value_count;
  const int status = begin_trial();
  return end_trial(status ? status : place_arguments());
}

// Runs the kernel that often, and gives the seconds that it took. Run it twice before more.
TK_EXPORT int tensorkiln_trial_run(int times, double* seconds) {
  int status = begin_trial();
  const int graphs = ON_GPU && DRIVER.has_graphs ? times / RUNS_IN_GRAPH : 0;
  if (ON_GPU && !status && graphs && !graph) status = make_graph();
  const double start = seconds_now();
  for (int i = 0; ON_GPU && !status && i < graphs; ++i) status = graph_launch(team.device->queue, graph);
  status = end_trial(status ? status : run_times(times - graphs * RUNS_IN_GRAPH));
  *seconds = seconds_now() - start;
  return status;
}

// Brings one tensor back to where it was given.
TK_EXPORT int tensorkiln_trial_fetch(int number) {
  const DLTensor* host = given[number].pointer;
  int status = begin_trial();
  if (ON_GPU && !status)
    status = device_copy(team.device, host->data, placed[number].view.data, bytes_in(host), TO_HOST);
  return end_trial(status);
}

TK_EXPORT void tensorkiln_trial_close(void) {
  begin_trial();
  if (ON_GPU && graph) graph_free(graph);
  team_destroy(&team);
  free(arguments);
  free(placed);
}
