// The values that a model keeps from call to call: its state and its separate weights.

#include "entry.h"

void point_slot(Slot* slot, const int64_t* like, char* data) {
  DLTensor* view = &slot->held.view;
  if (view->ndim) memmove(view->shape, like, bytes_of_sizes(view->ndim));
  view->data = data;
}

// From then on a graph may hold its address.
void keep_in_place(TkModel* model, int parameter, const int64_t* shape) {
  Slot* slot = model->slots + parameter;
  point_slot(slot, shape, slot->own.data);
  slot->held.origin = FIXED;
}

static bool is_in_place(const TkModel* model, int parameter) {
  return PROGRAM.parameters[parameter].role == ROLE_STATE && model->slots[parameter].held.origin == FIXED;
}

// Before its address changes.
static void let_move(TkModel* model, int parameter) {
  if (ON_GPU && is_in_place(model, parameter)) replays_forget(&model->machine);
  if (is_in_place(model, parameter)) model->slots[parameter].held.origin = from_parameter(parameter);
}

int keep_spare(TkModel* model, int parameter, const int64_t* shape) {
  Slot* slot = model->slots + parameter;
  Device* device = model->machine.team.device;
  DLTensor next = slot->held.view;
  next.shape = (int64_t*)shape;
  // A graph, ours or the caller's, reads it where it is now.
  if (ON_GPU && (device->was_captured || is_in_place(model, parameter)) && slot->own.data) {
    if (!memcmp(shape, slot->held.view.shape, bytes_of_sizes(next.ndim)))
      return device_copy(device, slot->own.data, slot->spare.data, bytes_of(&next), WITHIN_DEVICE);
    if (device->is_captured)
      return refuse(TK_BAD_ARGUMENT, "The state '%s' changes its shape, so the call cannot be captured "
                    "into a graph.", PROGRAM.parameters[parameter].name);
  }
  let_move(model, parameter);
  const Buffer old = slot->own;
  slot->own = slot->spare;
  slot->spare = old;
  point_slot(slot, shape, slot->own.data);
  return TK_OK;
}

static int fill_with_zeros(Machine* machine, char* data, size_t bytes) {
  if (!ON_GPU) return memset(data, 0, bytes), TK_OK;
  Buffer zeros = {0};
  int status = buffer_fit(&zeros, bytes);
  if (!status) status = device_copy(machine->team.device, data, zeros.data, bytes, TO_DEVICE);
  buffer_free(&zeros);
  return status;
}

int reset_state(TkModel* model) {
  for (int i = 0; i < PROGRAM.parameter_count; ++i) {
    const Parameter* parameter = PROGRAM.parameters + i;
    Slot* slot = model->slots + i;
    if (parameter->role != ROLE_STATE) continue;
    slot->held.view.data = NULL;
    if (!parameter->first_shape) continue;
    point_slot(slot, parameter->first_shape, NULL);
    DLTensor first = slot->held.view;
    first.data = (void*)parameter->first_data, first.device = (DLDevice){kDLCPU, 0};
    if (bytes_of(&first) > slot->own.size) let_move(model, i);
    if (buffer_fit(&slot->own, bytes_of(&first)) ||
        (first.data ? transfer(&model->machine, slot->own.data, !ON_GPU, &first)
                    : fill_with_zeros(&model->machine, slot->own.data, bytes_of(&first))))
      return last_error.status;
    slot->held.view.data = slot->own.data;
  }
  model->calls = 0;
  return TK_OK;
}

int tk_reset(TkModel* model) {
  if (claim(model)) return TK_BAD_ARGUMENT;
  const int status = begin_work(model, NULL, true);
  return end_waited_work(model, status ? status : reset_state(model));
}

// The parameter's number, or -1 with the error noted.
static int find_kept(const char* name, const DLTensor* value) {
  if (!name || !value) return refuse(TK_BAD_ARGUMENT, "The name or the tensor is NULL."), -1;
  for (int i = 0; i < PROGRAM.parameter_count; ++i)
    if (PROGRAM.parameters[i].role != ROLE_CALLER && !strcmp(PROGRAM.parameters[i].name, name))
      return i;
  return refuse(TK_BAD_ARGUMENT, "The model has no state or separate weight called '%s'.", name), -1;
}

static void drop_file_if_replaced(TkModel* model) {
  Device* device = model->machine.team.device;
  if (ON_GPU && device->was_captured) return;
  for (int i = 0; i < PROGRAM.parameter_count; ++i)
    if (PROGRAM.parameters[i].role == ROLE_WEIGHT && !model->slots[i].own.data) return;
  // Another model may be the last to use them, and free them without waiting for this one.
  if (ON_GPU) device_wait(device);
  weights_close(device, model->weights);
  model->weights = NULL;
}

static int set_kept(TkModel* model, const char* name, const DLTensor* value) {
  const int number = find_kept(name, value);
  if (number < 0) return TK_BAD_ARGUMENT;
  const Parameter* parameter = PROGRAM.parameters + number;
  const bool is_weight = parameter->role == ROLE_WEIGHT, needs_no_spare = is_in_place(model, number);
  const int refusal = is_weight ? TK_BAD_WEIGHTS : TK_BAD_INPUT;
  Slot* slot = model->slots + number;
  memset(model->bindings, 0, (size_t)PROGRAM.symbol_count * sizeof *model->bindings);
  // Through the spare buffer, since the value may be a view of the present one.
  if (check_sound(&model->machine, name, value, refusal) || check_value(parameter, value, model->bindings, refusal) ||
      buffer_fit(&slot->spare, bytes_of(value)) || transfer(&model->machine, slot->spare.data, !ON_GPU, value) ||
      keep_spare(model, number, value->shape))
    return last_error.status;
  if (is_weight) {
    if (ON_GPU) replays_forget(&model->machine);
    buffer_free(&slot->spare);
    drop_file_if_replaced(model);
  } else if (needs_no_spare) {
    if (ON_GPU && device_wait(model->machine.team.device)) return last_error.status;
    buffer_free(&slot->spare);
  }
  return TK_OK;
}

int tk_set(TkModel* model, const char* name, const DLTensor* value) {
  if (claim(model)) return TK_BAD_ARGUMENT;
  const int status = begin_work(model, NULL, true);
  return end_waited_work(model, status ? status : set_kept(model, name, value));
}

static int get_kept(TkModel* model, const char* name, DLTensor* value) {
  const int number = find_kept(name, value);
  if (number < 0) return TK_BAD_ARGUMENT;
  Machine* machine = &model->machine;
  Slot* slot = model->slots + number;
  const DLTensor* kept = &slot->held.view;
  if (!kept->data) return refuse(TK_BAD_ARGUMENT, "'%s' has no value yet.", name);
  if (!value->data) {
    if (!goes_to_host(machine, value)) return *value = *kept, TK_OK;
    if (buffer_fit(&slot->shown, bytes_of(kept))) return TK_NO_MEMORY;
    *value = *kept;
    value->data = slot->shown.data, value->device = (DLDevice){kDLCPU, 0};
  }
  if (check_writable(machine, name, value) || check_fits(name, value, kept)) return TK_BAD_OUTPUT;
  return transfer(machine, start_of(value), is_on_host(value), kept);
}

int tk_get(TkModel* model, const char* name, DLTensor* value) {
  if (claim(model)) return TK_BAD_ARGUMENT;
  const int status = begin_work(model, NULL, true);
  return end_waited_work(model, status ? status : get_kept(model, name, value));
}
