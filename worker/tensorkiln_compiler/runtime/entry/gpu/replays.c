// Repeats a call without running the program, and with most of its kernels as one graph.
//
// A call that reads nothing back from the GPU makes the same launches whenever its sizes are the
// same. So they are noted when those sizes come a second time. A graph holds fixed addresses, and
// a kernel that is given something which changes from call to call is therefore launched by itself.
// The compiler moves such kernels to the front, where it can: see backends/cuda/stage_inputs.py.
// Where a caller keeps coming with the same addresses, those get one graph of all the kernels.

#include "../entry.h"

enum {
  MOST_REPLAYS = 32,
  SIZES_REMEMBERED = 256,
  // Making a graph takes as long as several calls, so only common sizes displace another's.
  SIGHTINGS_TO_DISPLACE = 8,
  LEAST_KERNELS_IN_GRAPH = 3,
  MOST_WHOLE_GRAPHS = 2,
  SIGHTINGS_OF_ADDRESSES = 4,
};

typedef struct {
  struct Any value;
  Held tensor;  // Its `origin` says what replaces the data, or a number's value.
} Operand;

// One kernel's call. With no kernel, its operands are the results.
typedef struct Step {
  struct Step *next, *after_graph;
  Graph* graph;  // Of the steps from this one up to `after_graph`.
  const Kernel* kernel;
  bool varies;
  int count;
  Operand operands[];  // Their shapes follow.
} Step;

typedef struct {
  Graph* graph;
  int sightings;
  void** addresses;  // Of each parameter and result.
} Whole;

typedef struct {
  Step *first, **end, *results;
  Whole wholes[MOST_WHOLE_GRAPHS];
  unsigned strangers;
  uint64_t last_use;
  bool takes_key;
  // The symbols' sizes, and each result's room. Then the bytes that each state took.
  int64_t sizes[];
} Replay;

struct Replays {
  Replay* kept[MOST_REPLAYS];
  Replay* noted;  // Of the call that is running.
  uint64_t moves, clock;
  struct { uint64_t hash; int count; } seen[SIZES_REMEMBERED];
};

static size_t size_count(void) { return (size_t)(PROGRAM.symbol_count + PROGRAM.result_count); }
static uint64_t moves_of(const Device* device) { return device->tensors.moves + device->scratch.moves; }

static void free_replay(Replay** replay) {
  if (!*replay) return;
  for (Step *step = (*replay)->first, *next; step; step = next) {
    next = step->next;
    if (step->graph) graph_free(step->graph);
    free(step);
  }
  for (Whole* whole = (*replay)->wholes; whole < (*replay)->wholes + MOST_WHOLE_GRAPHS; ++whole) {
    if (whole->graph) graph_free(whole->graph);
    free(whole->addresses);
  }
  free((*replay)->results);
  free(*replay);
  *replay = NULL;
}

void replays_forget(Machine* machine) {
  for (int i = 0; machine->replays && i < MOST_REPLAYS; ++i) free_replay(machine->replays->kept + i);
}

static Step* make_step(const Machine* machine, const Kernel* kernel, const struct Any* given, int count) {
  int axes = 0;
  for (int i = 0; i < count; ++i)
    if (given[i].type == FFI_DLTENSOR) axes += ((const DLTensor*)given[i].pointer)->ndim;
  Step* step = calloc(1, sizeof *step + (size_t)count * sizeof(Operand) + bytes_of_sizes(axes));
  if (!step) return NULL;
  *step = (Step){.kernel = kernel, .count = count};
  int64_t* shape = (int64_t*)(step->operands + count);
  for (int i = 0; i < count; ++i) {
    Operand* operand = step->operands + i;
    operand->value = given[i];
    if (given[i].type == FFI_INT && machine->drawn && given[i].integer == machine->drawn)
      operand->tensor.origin = FROM_KEY;
    if (given[i].type == FFI_DLTENSOR) {
      const Held* held = given[i].pointer;
      operand->tensor = (Held){.view = held->view, .origin = held->origin};
      operand->value.pointer = &operand->tensor;
      if (held->view.ndim) memcpy(shape, held->view.shape, bytes_of_sizes(held->view.ndim));
      operand->tensor.view.shape = shape;
      shape += held->view.ndim;
    }
    step->varies |= operand->tensor.origin != FIXED;
  }
  return step;
}

void replays_note(Machine* machine, const Kernel* kernel, const struct Any* given, int count) {
  Replay* replay = machine->replays ? machine->replays->noted : NULL;
  if (!replay) return;
  Step* step = *replay->end = make_step(machine, kernel, given, count);
  if (!step) return free_replay(&machine->replays->noted);
  replay->end = &step->next;
  for (int i = 0; i < count; ++i) replay->takes_key |= step->operands[i].tensor.origin == FROM_KEY;
}

static void* address_of(const TkModel* model, int origin) {
  if (origin < from_result(0)) return model->slots[origin - from_parameter(0)].held.view.data;
  const Destination* place = model->machine.destinations + (origin - from_result(0));
  return place->buffer ? place->buffer->data : takes_kernels(place) ? place->data : NULL;
}

static void fill_in(const TkModel* model, Step* step, struct Any* values) {
  for (int i = 0; i < step->count; ++i) {
    Operand* operand = step->operands + i;
    if (operand->tensor.origin == FROM_KEY)
      operand->value.integer = model->machine.drawn;
    else if (operand->tensor.origin != FIXED)
      operand->tensor.view.data = address_of(model, operand->tensor.origin);
    values[i] = operand->value;
  }
}

static int take_step(TkModel* model, Step* step) {
  struct Any values[step->count + 1];
  fill_in(model, step, values);
  return step->kernel->run(NULL, values, step->count, &(struct Any){0}) ? last_error.status : TK_OK;
}

// Gives NULL if that fails.
static Graph* graph_of(TkModel* model, Step* first, const Step* until) {
  Queue* queue = model->machine.team.device->queue;
  if (graph_begin(queue)) return NULL;
  int status = TK_OK;
  for (Step* step = first; step != until && !status; step = step->next) status = take_step(model, step);
  Graph* graph;
  if (!graph_end(queue, &graph) && status) graph_free(graph);
  return status ? NULL : graph;
}

static void make_graphs(TkModel* model, Replay* replay) {
  for (Step* first = replay->first; first; first = first->graph ? first->after_graph : first->next) {
    int length = 0;
    Step* until = first;
    for (; until && !until->varies; until = until->next) ++length;
    if (length >= LEAST_KERNELS_IN_GRAPH) first->graph = graph_of(model, first, first->after_graph = until);
  }
}

// The graph for this call's addresses, if they have come often enough.
static Graph* whole_graph(TkModel* model, Replay* replay) {
  if (replay->takes_key || !replay->first || !replay->first->next) return NULL;
  const int count = PROGRAM.parameter_count + PROGRAM.result_count;
  void* addresses[count];
  for (int i = 0; i < count; ++i) addresses[i] = address_of(model, from_parameter(i));
  // Nothing goes to the spare buffer of state that is updated in place, so it may move.
  for (int i = 0; i < PROGRAM.result_count; ++i)
    if (model->machine.destinations[i].buffer && !replay->sizes[size_count() + (size_t)i])
      addresses[PROGRAM.parameter_count + i] = NULL;
  for (Whole* whole = replay->wholes; whole < replay->wholes + MOST_WHOLE_GRAPHS; ++whole) {
    if (!whole->addresses || memcmp(whole->addresses, addresses, sizeof addresses)) continue;
    if (whole->sightings < SIGHTINGS_OF_ADDRESSES && ++whole->sightings == SIGHTINGS_OF_ADDRESSES)
      whole->graph = graph_of(model, replay->first, NULL);
    return whole->graph;
  }
  Whole* spare = replay->wholes + replay->strangers++ % MOST_WHOLE_GRAPHS;
  if (!spare->graph && (spare->addresses || (spare->addresses = malloc(sizeof addresses))))
    memcpy(spare->addresses, addresses, sizeof addresses), spare->sightings = 1;
  return NULL;
}

// An empty place, or else the one that has gone unused the longest.
static Replay** next_place(Replays* replays) {
  Replay** place = replays->kept;
  for (Replay** each = place; *place && each < replays->kept + MOST_REPLAYS; ++each)
    if (!*each || (*each)->last_use < (*place)->last_use) place = each;
  return place;
}

// The call has been queued, so this work is done while the GPU is busy. If it fails, nothing is lost.
void replays_finish(TkModel* model, bool succeeded) {
  Machine* machine = &model->machine;
  Replays* replays = machine->replays;
  Replay* replay = replays ? replays->noted : NULL;
  if (!replay) return;
  const bool repeats = succeeded && !machine->has_read && replay->takes_key == !!machine->drawn &&
                       replays->moves == moves_of(machine->team.device);
  if (repeats && (replay->results = make_step(machine, NULL, model->results, PROGRAM.result_count))) {
    make_graphs(model, replay);
    for (int i = 0; i < PROGRAM.result_count; ++i)
      replay->sizes[size_count() + (size_t)i] = (int64_t)machine->destinations[i].taken;
    Replay** place = next_place(replays);
    free_replay(place);
    *place = replay;
    replays->noted = NULL;
  }
  free_replay(&replays->noted);
}

static int repeat(TkModel* model, Replay* replay) {
  int status = replay->takes_key ? draw_key(&model->machine) : TK_OK;
  for (int i = 0; !status && i < PROGRAM.result_count; ++i) {
    Buffer* state = model->machine.destinations[i].buffer;
    if (state) status = buffer_fit(state, (size_t)replay->sizes[size_count() + (size_t)i]);
  }
  Queue* queue = model->machine.team.device->queue;
  Graph* whole = status ? NULL : whole_graph(model, replay);
  if (whole) status = graph_launch(queue, whole);
  for (Step* step = replay->first; step && !whole && !status; step = step->graph ? step->after_graph : step->next)
    status = step->graph ? graph_launch(queue, step->graph) : take_step(model, step);
  fill_in(model, replay->results, model->results);
  return status;
}

static void begin_noting(Replays* replays, const int64_t* sizes) {
  uint64_t hash = 0;
  for (size_t i = 0; i < size_count(); ++i) hash = (hash + (uint64_t)sizes[i]) * 0x9E3779B97F4A7C15;
  __auto_type seen = replays->seen + (hash >> 32) % SIZES_REMEMBERED;
  seen->count = seen->hash == hash ? seen->count + 1 : 1;
  seen->hash = hash;
  if (seen->count < (*next_place(replays) ? SIGHTINGS_TO_DISPLACE : 2)) return;
  seen->count = 1;
  Replay* replay = replays->noted = calloc(1, sizeof *replay + 2 * size_count() * sizeof *sizes);
  if (!replay) return;
  *replay = (Replay){.end = &replay->first, .last_use = replays->clock};
  memcpy(replay->sizes, sizes, size_count() * sizeof *sizes);
}

bool replays_run(TkModel* model, int* status) {
  Machine* machine = &model->machine;
  const Device* device = machine->team.device;
  if (!DRIVER.has_graphs || device->is_captured || machine->on_kernel || machine->has_read) return false;
  if (!machine->replays && !(machine->replays = calloc(1, sizeof(Replays)))) return false;
  Replays* replays = machine->replays;
  if (replays->moves != moves_of(device)) replays_forget(machine);
  replays->moves = moves_of(device);
  ++replays->clock;

  int64_t sizes[size_count() + 1];
  for (int i = 0; i < PROGRAM.symbol_count; ++i) sizes[i] = model->bindings[i].size;
  for (int i = 0; i < PROGRAM.result_count; ++i) {
    const Destination* place = machine->destinations + i;
    sizes[PROGRAM.symbol_count + i] = takes_kernels(place) ? (int64_t)place->size : -1;
  }
  for (int i = 0; i < MOST_REPLAYS; ++i) {
    Replay* replay = replays->kept[i];
    if (!replay || memcmp(replay->sizes, sizes, size_count() * sizeof *sizes)) continue;
    replay->last_use = replays->clock;
    *status = repeat(model, replay);
    return true;
  }
  begin_noting(replays, sizes);
  return false;
}
