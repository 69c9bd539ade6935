// One call: takes the inputs, runs the program, and hands over the outputs and the next state.

#include "entry.h"

typedef struct {
  TkModel* model;
  const DLTensor* inputs;
  DLTensor* outputs;
} Call;

static bool overlaps(const Destination* place, const char* data, size_t size) {
  const uintptr_t a = (uintptr_t)place->data, b = (uintptr_t)data;
  return place->given && a < b + size && b < a + place->size;
}

static int check_counts(const TkModel* model, const Call* call, int inputs, int outputs) {
  if (inputs != model->input_count || (inputs && !call->inputs))
    return refuse(TK_BAD_INPUT, "The model takes %d inputs, but %d were given.", model->input_count,
                  call->inputs ? inputs : 0);
  if (outputs != model->output_count || (outputs && !call->outputs))
    return refuse(TK_BAD_OUTPUT, "The model has %d outputs, but there is room for %d.",
                  model->output_count, call->outputs ? outputs : 0);
  return TK_OK;
}

static int choose_destinations(const Call* call) {
  Machine* machine = &call->model->machine;
  const DLTensor* output = call->outputs;
  for (int i = 0; i < PROGRAM.result_count; ++i) {
    const Result* result = PROGRAM.results + i;
    Destination* place = machine->destinations + i;
    *place = (Destination){0};
    if (result->state >= 0) {
      place->buffer = &call->model->slots[result->state].spare;
      continue;
    }
    const DLTensor* given = output++;
    if (!given->data || arena_holds(&machine->team.arena, given->data)) continue;
    if (check_writable(result->name, given)) return TK_BAD_OUTPUT;
    *place = (Destination){.given = true, .data = start_of(given), .size = bytes_of(given)};
    for (int other = 0; other < i; ++other)
      if (overlaps(machine->destinations + other, place->data, place->size))
        return refuse(TK_BAD_OUTPUT, "The tensors for '%s' and '%s' overlap.",
                      PROGRAM.results[other].name, result->name);
  }
  return TK_OK;
}

// Kernels can read it where it is, and nothing will write there meanwhile.
static bool can_stay(const TkModel* model, const DLTensor* input) {
  const char* data = start_of(input);
  const size_t bytes = bytes_of(input);
  if (!data || !is_aligned(data) || !is_row_major(input)) return false;
  for (int i = 0; i < PROGRAM.result_count; ++i)
    if (overlaps(model->machine.destinations + i, data, bytes)) return false;
  return !arena_holds(&model->machine.team.arena, data);
}

static int take_inputs(const Call* call) {
  TkModel* model = call->model;
  memset(model->bindings, 0, (size_t)PROGRAM.symbol_count * sizeof *model->bindings);
  const DLTensor* input = call->inputs;
  for (int i = 0; i < PROGRAM.parameter_count; ++i) {
    const Parameter* parameter = PROGRAM.parameters + i;
    Slot* slot = model->slots + i;
    if (parameter->role != ROLE_CALLER && !slot->held.view.data)
      return refuse(parameter->role == ROLE_WEIGHT ? TK_BAD_WEIGHTS : TK_BAD_INPUT,
                    "'%s' has no value. Give it one with tk_set.", parameter->name);
    if (parameter->role == ROLE_WEIGHT) continue;
    const DLTensor* value = parameter->role == ROLE_STATE ? &slot->held.view : input++;
    if (check_value(parameter, value, model->bindings, TK_BAD_INPUT)) return TK_BAD_INPUT;
    if (parameter->role == ROLE_STATE) continue;
    const bool stays = can_stay(model, value);
    if (!stays && buffer_fit(&slot->own, bytes_of(value))) return TK_NO_MEMORY;
    if (!stays) gather(slot->own.data, value);
    point_slot(slot, value->shape, stays ? start_of(value) : slot->own.data);
  }
  return TK_OK;
}

// SplitMix64. tensorkiln/loading/seeding.py gives the same keys, so a seed repeats on any device.
static uint64_t key_of_call(uint64_t seed, uint64_t number) {
  uint64_t mixed = seed + number * 0x9E3779B97F4A7C15;
  mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9;
  mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB;
  return (mixed ^ mixed >> 31) >> 1 | 1;
}

static const DLTensor* result_of(const TkModel* model, int number) {
  const DLTensor* whole = model->result.pointer;
  return model->result.type == HELD_TUPLE ? ((const struct Any*)whole->data)[number].pointer : whole;
}

// All that can fail, before anything of the caller's or the state is replaced.
static int make_room_for_results(const Call* call) {
  TkModel* model = call->model;
  Arena* arena = &model->machine.team.arena;
  const DLTensor* output = call->outputs;
  for (int i = 0; i < PROGRAM.result_count; ++i) {
    const DLTensor* result = result_of(model, i);
    Destination* place = model->machine.destinations + i;
    const size_t bytes = bytes_of(result);
    if (place->buffer) {
      if (buffer_fit(place->buffer, bytes)) return TK_NO_MEMORY;
      place->data = place->buffer->data;
    } else if (place->given) {
      if (check_fits(PROGRAM.results[i].name, output, result)) return TK_BAD_OUTPUT;
    } else {
      // One that is an input, state or a constant must outlast them, and be the caller's to change.
      place->data = arena_holds(arena, result->data) ? result->data : arena_take(arena, bytes);
      if (!place->data) return TK_NO_MEMORY;
    }
    output += !place->buffer;
    // So must its shape, which may be that of a slot.
    if (!(place->shape = arena_take(arena, bytes_of_sizes(result->ndim)))) return TK_NO_MEMORY;
    if (result->ndim) memcpy(place->shape, result->shape, bytes_of_sizes(result->ndim));
  }
  return TK_OK;
}

static void hand_over(const Call* call) {
  TkModel* model = call->model;
  const Destination* places = model->machine.destinations;
  DLTensor* output = call->outputs;
  for (int i = 0; i < PROGRAM.result_count; ++i) {
    const DLTensor* result = result_of(model, i);
    if (places[i].data != result->data) gather(places[i].data, result);
    if (places[i].buffer) continue;
    if (!places[i].given) {
      *output = *result;
      output->data = places[i].data;
      output->shape = places[i].shape;
    }
    ++output;
  }
  // Last, as a result may be the present state.
  for (int i = 0; i < PROGRAM.result_count; ++i)
    if (places[i].buffer) keep_spare(model->slots + PROGRAM.results[i].state, places[i].shape);
}

// What the last call filled in is gone, and must not pass for the caller's memory in the next.
static void clear_outputs(const Call* call) {
  DLTensor* output = call->outputs;
  for (int i = 0; i < PROGRAM.result_count; ++i) {
    const Destination* place = call->model->machine.destinations + i;
    if (!place->buffer && !place->given) *output = (DLTensor){0};
    output += !place->buffer;
  }
}

static int run(const Call* call) {
  TkModel* model = call->model;
  Machine* machine = &model->machine;
  int status;
  if ((status = choose_destinations(call)) || (status = take_inputs(call))) return status;
  // Only now, since an input may be an output of the last call.
  release(machine, &model->result);
  if (model->seed) machine->key = key_of_call(model->seed, ++model->calls);
  if (!(status = team_enter(&machine->team))) {
    status = call_function(machine, 0, model->arguments, PROGRAM.parameter_count, &model->result);
    team_leave();
  }
  if (!status) status = make_room_for_results(call);
  status ? clear_outputs(call) : hand_over(call);
  return status;
}

int tk_run(TkModel* model, const DLTensor* inputs, int input_count, DLTensor* outputs,
           int output_count, void* stream) {
  (void)stream;
  if (claim(model)) return TK_BAD_ARGUMENT;
  const Call call = {model, inputs, outputs};
  const int status = check_counts(model, &call, input_count, output_count);
  return unclaim(model, status ? status : run(&call));
}
