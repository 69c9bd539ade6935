// One call: takes the inputs, runs the program, and hands over the outputs and the next state.

#include "entry.h"

typedef struct {
  TkModel* model;
  const DLTensor* inputs;
  DLTensor* outputs;
  bool uses_host;  // A GPU's call copies from or to the host's memory.
  const Picks* picks;      // For tk_step,
  const DLTensor* logits;  // with the output that they are made from.
} Call;

static bool overlaps(const Destination* place, const char* data, size_t size) {
  const uintptr_t a = (uintptr_t)place->data, b = (uintptr_t)data;
  return place->given && a < b + size && b < a + place->size;
}

// Whether it is memory that the next call uses again.
static bool is_models(Machine* machine, const void* data) {
  const Device* device = machine->team.device;
  return arena_holds(&machine->team.arena, data) ||
         (ON_GPU && (arena_holds(&device->tensors, data) || arena_holds(&device->scratch, data)));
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

static int choose_destinations(Call* call) {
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
    place->number = (int)(output - call->outputs);
    const DLTensor* given = output++;
    call->uses_host |= place->is_brought_back = goes_to_host(machine, given);
    if (!given->data || is_models(machine, given->data)) {
      place->may_allocate = machine->allocate_output && !place->is_brought_back && !call->picks;
      continue;
    }
    if (check_writable(machine, result->name, given)) return TK_BAD_OUTPUT;
    place->given = true, place->data = start_of(given), place->size = bytes_of(given);
    for (int other = 0; other < i; ++other)
      if (overlaps(machine->destinations + other, place->data, place->size))
        return refuse(TK_BAD_OUTPUT, "The tensors for '%s' and '%s' overlap.",
                      PROGRAM.results[other].name, result->name);
  }
  return TK_OK;
}

// Kernels can read it where it is, and nothing will write there meanwhile.
static bool can_stay(Machine* machine, const DLTensor* input) {
  const char* data = start_of(input);
  const size_t bytes = bytes_of(input);
  if (!data || !is_aligned(data) || !is_row_major(input) || (ON_GPU && is_on_host(input))) return false;
  for (int i = 0; i < PROGRAM.result_count; ++i)
    if (overlaps(machine->destinations + i, data, bytes)) return false;
  return !is_models(machine, data);
}

static int check_inputs(const Call* call) {
  TkModel* model = call->model;
  memset(model->bindings, 0, (size_t)PROGRAM.symbol_count * sizeof *model->bindings);
  const DLTensor* input = call->inputs;
  for (int i = 0; i < PROGRAM.parameter_count; ++i) {
    const Parameter* parameter = PROGRAM.parameters + i;
    const DLTensor* kept = &model->slots[i].held.view;
    if (parameter->role != ROLE_CALLER && !kept->data)
      return refuse(parameter->role == ROLE_WEIGHT ? TK_BAD_WEIGHTS : TK_BAD_INPUT,
                    "'%s' has no value. Give it one with tk_set.", parameter->name);
    if (parameter->role == ROLE_WEIGHT) continue;
    const DLTensor* value = parameter->role == ROLE_STATE ? kept : input++;
    if (parameter->role == ROLE_CALLER && check_sound(&model->machine, parameter->name, value, TK_BAD_INPUT))
      return TK_BAD_INPUT;
    if (check_value(parameter, value, model->bindings, TK_BAD_INPUT)) return TK_BAD_INPUT;
  }
  return TK_OK;
}

static int take_inputs(Call* call) {
  TkModel* model = call->model;
  const DLTensor* input = call->inputs;
  for (int i = 0; i < PROGRAM.parameter_count; ++i) {
    if (PROGRAM.parameters[i].role != ROLE_CALLER) continue;
    Slot* slot = model->slots + i;
    const bool stays = can_stay(&model->machine, input);
    call->uses_host |= ON_GPU && is_on_host(input);
    if (!stays && (buffer_fit(&slot->own, bytes_of(input)) ||
                   transfer(&model->machine, slot->own.data, !ON_GPU, input)))
      return last_error.status;
    point_slot(slot, input->shape, stays ? start_of(input) : slot->own.data);
    ++input;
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

// Sets the model's `results`.
static int compute(TkModel* model) {
  Machine* machine = &model->machine;
  int status = TK_OK;
  if (ON_GPU && replays_run(model, &status)) return status;
  const bool is_timed = ON_GPU && machine->on_kernel;
  if (is_timed && (status = stopwatch_start(machine))) return status;
  machine->drawn = 0;
  status = call_function(machine, 0, model->arguments, PROGRAM.parameter_count, &model->returned);
  const Held* whole = model->returned.pointer;
  for (int i = 0; !status && i < PROGRAM.result_count; ++i)
    model->results[i] = model->returned.type == HELD_TUPLE ? ((struct Any*)whole->view.data)[i] : model->returned;
  if (ON_GPU) replays_finish(model, !status);
  return is_timed && !status ? stopwatch_report(machine) : status;
}

// For an output that the caller has no memory for.
static char* room_for_output(Machine* machine, const Destination* place, const DLTensor* result) {
  if (place->is_brought_back) return arena_take(&machine->team.arena, bytes_of(result));
  // One that is an input, state or a constant must outlast them, and be the caller's to change.
  if (is_models(machine, result->data)) return result->data;
  return arena_take(ON_GPU ? &machine->team.device->scratch : &machine->team.arena, bytes_of(result));
}

// Before anything of the caller's or the state is replaced.
static int make_room_for_results(const Call* call) {
  Machine* machine = &call->model->machine;
  const DLTensor* output = call->outputs;
  for (int i = 0; i < PROGRAM.result_count; ++i) {
    const DLTensor* result = call->model->results[i].pointer;
    Destination* place = machine->destinations + i;
    if (place->buffer && result->data == call->model->slots[PROGRAM.results[i].state].own.data) {
      place->data = result->data;
    } else if (place->buffer) {
      if (buffer_fit(place->buffer, bytes_of(result))) return last_error.status;
      place->data = place->buffer->data;
    } else if (place->given) {
      if (check_fits(PROGRAM.results[i].name, output, result)) return TK_BAD_OUTPUT;
    } else if (allocate_output(machine, place, bytes_of(result)) ||
               (!place->data && !(place->data = room_for_output(machine, place, result)))) {
      return last_error.status;
    }
    output += !place->buffer;
    // Its shape may be that of a slot, and must last too.
    if (!(place->shape = arena_take(&machine->team.arena, bytes_of_sizes(result->ndim)))) return TK_NO_MEMORY;
    if (result->ndim) memcpy(place->shape, result->shape, bytes_of_sizes(result->ndim));
  }
  return TK_OK;
}

static int hand_over(const Call* call) {
  Machine* machine = &call->model->machine;
  DLTensor* output = call->outputs;
  for (int i = 0; i < PROGRAM.result_count; ++i) {
    const DLTensor* result = call->model->results[i].pointer;
    const Destination* place = machine->destinations + i;
    if (place->data != result->data && transfer(machine, place->data, !ON_GPU || place->is_brought_back, result))
      return last_error.status;
    if (place->buffer) continue;
    if (!place->given) {
      *output = *result;
      output->data = place->data;
      output->shape = place->shape;
      if (place->is_brought_back) output->device = (DLDevice){kDLCPU, 0};
    }
    ++output;
  }
  return TK_OK;
}

// The host's memory must be the caller's again, and a fault must leave the state as it was.
static int settle(const Call* call) {
  if (call->picks) return pick_tokens(&call->model->machine, call->logits, call->picks);
  if (!ON_GPU) return TK_OK;
  Device* device = call->model->machine.team.device;
  const bool has_state = call->model->output_count < PROGRAM.result_count;
  if (device->is_captured || !(call->uses_host || (has_state && device->has_findings))) return TK_OK;
  return device_wait(device) ? last_error.status : device_fault(device);
}

// Last, as a result may be the present state.
static int keep_state(TkModel* model) {
  for (int i = 0; i < PROGRAM.result_count; ++i) {
    const Destination* place = model->machine.destinations + i;
    const int parameter = PROGRAM.results[i].state;
    if (!place->buffer) continue;
    if (place->data == model->slots[parameter].own.data) keep_in_place(model, parameter, place->shape);
    else if (keep_spare(model, parameter, place->shape)) return last_error.status;
  }
  return TK_OK;
}

// What the last call filled in is gone, and must not pass for the caller's memory in the next.
static void clear_outputs(const Call* call) {
  DLTensor* output = call->outputs;
  for (int i = 0; i < PROGRAM.result_count; ++i) {
    const Destination* place = call->model->machine.destinations + i;
    if (!place->buffer && !place->given) *output = (DLTensor){.device = output->device};
    output += !place->buffer;
  }
}

static int run(Call* call) {
  TkModel* model = call->model;
  Machine* machine = &model->machine;
  int status;
  if ((ON_GPU && (status = device_fault(machine->team.device))) || (status = choose_destinations(call)) ||
      (status = check_inputs(call)) || (status = take_inputs(call)))
    return status;
  // Only now, since an input may be an output of the last call.
  release(machine, &model->returned);
  if (model->seed) machine->key = key_of_call(model->seed, ++model->calls);
  if (!(status = team_enter(&machine->team))) {
    status = compute(model);
    team_leave();
  }
  if (status || (status = make_room_for_results(call)) || (status = hand_over(call)) ||
      (status = settle(call)) || (status = keep_state(model)))
    clear_outputs(call);
  // A finding is the earlier cause, and must not be left for the next call.
  Device* device = machine->team.device;
  if (ON_GPU && status && device->has_findings && !device->is_captured && !device_wait(device) && device_fault(device))
    return TK_FAULT;
  return status;
}

// Then there is nothing on the default stream to wait for.
static bool is_all_on_host(const Call* call) {
  const TkModel* model = call->model;
  bool all = model->machine.takes_host_tensors;
  for (int i = 0; i < model->input_count; ++i) all &= is_on_host(call->inputs + i);
  for (int i = 0; !call->picks && i < model->output_count; ++i) all &= goes_to_host(&model->machine, call->outputs + i);
  return all;
}

// Of a model that has been claimed.
static int make_call(Call* call, int input_count, int output_count, void* stream) {
  TkModel* model = call->model;
  int status = check_counts(model, call, input_count, output_count);
  if (status) return unclaim(model, status);
  status = begin_work(model, stream, ON_GPU && !stream && is_all_on_host(call));
  if (!status && call->picks) status = check_picks(&model->machine, call->picks);
  return end_work(model, status ? status : run(call));
}

int tk_run(TkModel* model, const DLTensor* inputs, int input_count, DLTensor* outputs,
           int output_count, void* stream) {
  if (claim(model)) return TK_BAD_ARGUMENT;
  return make_call(&(Call){.model = model, .inputs = inputs, .outputs = outputs}, input_count, output_count, stream);
}

int tk_step(TkModel* model, const DLTensor* inputs, int input_count, const TkSampling* sampling,
            const double* uniforms, int64_t* tokens, int count, void* stream) {
  if (claim(model)) return TK_BAD_ARGUMENT;
  DLTensor outputs[model->output_count + 1], *output = outputs;
  Call call = {model, inputs, outputs, .picks = &(Picks){sampling, uniforms, tokens, count}};
  for (const Result* result = PROGRAM.results; result < PROGRAM.results + PROGRAM.result_count; ++result) {
    if (result->state >= 0) continue;
    if (model->output_count == 1 || !strcmp(result->name, "logits")) call.logits = output;
    *output++ = (DLTensor){.device = model->machine.place};
  }
  if (!call.logits) return unclaim(model, refuse(TK_BAD_ARGUMENT, "The model has no output called 'logits'."));
  return make_call(&call, input_count, model->output_count, stream);
}
