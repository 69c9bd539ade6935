// A model's life: its options, its state and its separate weights.

#include "entry.h"

int tk_abi_version(void) { return TK_ABI_VERSION; }
const char* tk_manifest(void) { return PROGRAM.manifest; }
const char* tk_error(void) { return last_error.message; }

int claim(TkModel* model) {
  if (!model) return refuse(TK_BAD_ARGUMENT, "The model is NULL.");
  if (!atomic_flag_test_and_set(&model->in_use)) return TK_OK;
  return refuse(TK_BAD_ARGUMENT, "The model is in another call. Make one model for each thread.");
}

int unclaim(TkModel* model, int status) {
  atomic_flag_clear(&model->in_use);
  return status;
}

void point_slot(Slot* slot, const int64_t* like, char* data) {
  DLTensor* view = &slot->held.view;
  if (view->ndim) memmove(view->shape, like, bytes_of_sizes(view->ndim));
  view->data = data;
}

void keep_spare(Slot* slot, const int64_t* shape) {
  const Buffer old = slot->own;
  slot->own = slot->spare;
  slot->spare = old;
  point_slot(slot, shape, slot->own.data);
}

static int read_options(const TkOptions* given, TkOptions* options) {
  *options = (TkOptions){0};
  if (!given) return TK_OK;
  if (given->size < sizeof given->size || given->size > 4096)
    return refuse(TK_BAD_ARGUMENT, "Set the options' `size` to sizeof(TkOptions), not %zu.", given->size);
  memcpy(options, given, given->size < sizeof *options ? given->size : sizeof *options);
  for (size_t i = sizeof *options; i < given->size; ++i)
    if (((const char*)given)[i])
      return refuse(TK_BAD_ARGUMENT, "An option is set that is newer than this library.");
  if (options->threads < 0 || options->threads > MOST_THREADS)
    return refuse(TK_BAD_ARGUMENT, "`threads` is %d, outside 0 to %d.", options->threads, MOST_THREADS);
  if (options->device)
    return refuse(TK_BAD_ARGUMENT, "`device` is %d, but this library runs on the CPU.", options->device);
  return TK_OK;
}

static int make_slots(TkModel* model) {
  const size_t count = (size_t)PROGRAM.parameter_count;
  model->slots = calloc(count + 1, sizeof *model->slots);
  model->arguments = calloc(count + 1, sizeof *model->arguments);
  model->bindings = calloc((size_t)PROGRAM.symbol_count + 1, sizeof *model->bindings);
  model->machine.destinations = calloc((size_t)PROGRAM.result_count + 1, sizeof(Destination));
  if (!model->slots || !model->arguments || !model->bindings || !model->machine.destinations)
    return no_memory(count * sizeof(Slot));
  for (size_t i = 0; i < count; ++i) {
    const Parameter* parameter = PROGRAM.parameters + i;
    DLTensor* view = &model->slots[i].held.view;
    *view = (DLTensor){.device = {kDLCPU, 0}, .ndim = parameter->rank, .dtype = parameter->dtype};
    if (!(view->shape = malloc(bytes_of_sizes(view->ndim + 1))))
      return no_memory(bytes_of_sizes(view->ndim));
    model->arguments[i] = (struct Any){.type = FFI_DLTENSOR, .pointer = view};
    model->input_count += parameter->role == ROLE_CALLER;
  }
  for (int i = 0; i < PROGRAM.result_count; ++i) model->output_count += PROGRAM.results[i].state < 0;
  return TK_OK;
}

static int use_weights_file(TkModel* model, const char* path) {
  if (path && !*path) return TK_OK;
  // The weights are the last parameters.
  const int count = PROGRAM.parameter_count;
  if (!count || PROGRAM.parameters[count - 1].role != ROLE_WEIGHT)
    return path ? refuse(TK_BAD_WEIGHTS, "This library holds its own weights.") : TK_OK;
  const int status = weights_open(path, &model->weights);
  for (int i = 0; !status && i < count; ++i)
    if (PROGRAM.parameters[i].role == ROLE_WEIGHT)
      point_slot(model->slots + i, PROGRAM.parameters[i].sizes, weights_data(model->weights, i));
  return status;
}

static int reset(TkModel* model) {
  for (int i = 0; i < PROGRAM.parameter_count; ++i) {
    const Parameter* parameter = PROGRAM.parameters + i;
    Slot* slot = model->slots + i;
    if (parameter->role != ROLE_STATE) continue;
    slot->held.view.data = NULL;
    if (!parameter->first_shape) continue;
    point_slot(slot, parameter->first_shape, NULL);
    const size_t bytes = bytes_of(&slot->held.view);
    if (buffer_fit(&slot->own, bytes)) return TK_NO_MEMORY;
    slot->held.view.data = parameter->first_data ? memcpy(slot->own.data, parameter->first_data, bytes)
                                                 : memset(slot->own.data, 0, bytes);
  }
  model->calls = 0;
  return TK_OK;
}

int tk_create(const TkOptions* given, TkModel** result) {
  if (!result) return refuse(TK_BAD_ARGUMENT, "The place for the model is NULL.");
  *result = NULL;
  TkOptions options;
  int status;
  if ((status = read_options(given, &options)) || (status = check_cpu())) return status;
  TkModel* model = calloc(1, sizeof *model);
  if (!model) return no_memory(sizeof *model);
  if ((status = team_create(&model->machine.team, options.threads))) return free(model), status;
  model->machine.key = options.key;
  model->machine.on_kernel = options.on_kernel;
  model->machine.context = options.context;
  model->seed = options.key ? 0 : options.seed;
  if ((status = make_slots(model)) || (status = use_weights_file(model, options.weights_file)) ||
      (status = reset(model)))
    return tk_destroy(model), status;
  *result = model;
  return TK_OK;
}

void tk_destroy(TkModel* model) {
  if (!model) return;
  release(&model->machine, &model->result);
  free_unused(&model->machine);
  team_destroy(&model->machine.team);
  weights_close(model->weights);
  for (int i = 0; model->slots && i < PROGRAM.parameter_count; ++i) {
    free(model->slots[i].held.view.shape);
    buffer_free(&model->slots[i].own);
    buffer_free(&model->slots[i].spare);
  }
  free(model->slots);
  free(model->arguments);
  free(model->bindings);
  free(model->machine.destinations);
  free(model);
}

int tk_wait(TkModel* model) { return claim(model) ? TK_BAD_ARGUMENT : unclaim(model, TK_OK); }

int tk_reset(TkModel* model) { return claim(model) ? TK_BAD_ARGUMENT : unclaim(model, reset(model)); }

// The parameter's number, or -1 with the error noted.
static int find_kept(const char* name, const DLTensor* value) {
  if (!name || !value) return refuse(TK_BAD_ARGUMENT, "The name or the tensor is NULL."), -1;
  for (int i = 0; i < PROGRAM.parameter_count; ++i)
    if (PROGRAM.parameters[i].role != ROLE_CALLER && !strcmp(PROGRAM.parameters[i].name, name))
      return i;
  return refuse(TK_BAD_ARGUMENT, "The model has no state or separate weight called '%s'.", name), -1;
}

static void drop_file_if_replaced(TkModel* model) {
  for (int i = 0; i < PROGRAM.parameter_count; ++i)
    if (PROGRAM.parameters[i].role == ROLE_WEIGHT && !model->slots[i].own.data) return;
  weights_close(model->weights);
  model->weights = NULL;
}

static int set_kept(TkModel* model, const char* name, const DLTensor* value) {
  const int number = find_kept(name, value);
  if (number < 0) return TK_BAD_ARGUMENT;
  const Parameter* parameter = PROGRAM.parameters + number;
  const bool is_weight = parameter->role == ROLE_WEIGHT;
  Slot* slot = model->slots + number;
  memset(model->bindings, 0, (size_t)PROGRAM.symbol_count * sizeof *model->bindings);
  int status = check_value(parameter, value, model->bindings, is_weight ? TK_BAD_WEIGHTS : TK_BAD_INPUT);
  // Through the spare buffer, since the value may be a view of the present one.
  if (status || (status = buffer_fit(&slot->spare, bytes_of(value)))) return status;
  gather(slot->spare.data, value);
  keep_spare(slot, value->shape);
  if (is_weight) {
    buffer_free(&slot->spare);
    drop_file_if_replaced(model);
  }
  return TK_OK;
}

int tk_set(TkModel* model, const char* name, const DLTensor* value) {
  return claim(model) ? TK_BAD_ARGUMENT : unclaim(model, set_kept(model, name, value));
}

static int get_kept(TkModel* model, const char* name, DLTensor* value) {
  const int number = find_kept(name, value);
  if (number < 0) return TK_BAD_ARGUMENT;
  const DLTensor* kept = &model->slots[number].held.view;
  if (!kept->data) return refuse(TK_BAD_ARGUMENT, "'%s' has no value yet.", name);
  if (!value->data) return *value = *kept, TK_OK;
  if (check_writable(name, value) || check_fits(name, value, kept)) return TK_BAD_OUTPUT;
  gather(start_of(value), kept);
  return TK_OK;
}

int tk_get(TkModel* model, const char* name, DLTensor* value) {
  return claim(model) ? TK_BAD_ARGUMENT : unclaim(model, get_kept(model, name, value));
}
