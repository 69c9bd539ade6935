// A model's life, from its options to giving its memory back.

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

int begin_work(TkModel* model, void* stream, bool on_own_stream) {
  return ON_GPU ? device_enter(model->machine.team.device, stream, on_own_stream) : TK_OK;
}

int end_work(TkModel* model, int status) {
  return unclaim(model, ON_GPU ? device_leave(model->machine.team.device, status) : status);
}

int end_waited_work(TkModel* model, int status) {
  return end_work(model, ON_GPU && !status ? device_wait(model->machine.team.device) : status);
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
  if (!ON_GPU && options->device)
    return refuse(TK_BAD_ARGUMENT, "`device` is %d, but this library runs on the CPU.", options->device);
  return TK_OK;
}

static int make_slots(TkModel* model) {
  const size_t count = (size_t)PROGRAM.parameter_count;
  model->slots = calloc(count + 1, sizeof *model->slots);
  model->arguments = calloc(count + 1, sizeof *model->arguments);
  model->bindings = calloc((size_t)PROGRAM.symbol_count + 1, sizeof *model->bindings);
  model->machine.destinations = calloc((size_t)PROGRAM.result_count + 1, sizeof(Destination));
  model->results = calloc((size_t)PROGRAM.result_count + 1, sizeof *model->results);
  if (!model->slots || !model->arguments || !model->bindings || !model->machine.destinations || !model->results)
    return no_memory(count * sizeof(Slot));
  for (size_t i = 0; i < count; ++i) {
    const Parameter* parameter = PROGRAM.parameters + i;
    Slot* slot = model->slots + i;
    DLTensor* view = &slot->held.view;
    *view = (DLTensor){.device = model->machine.place, .ndim = parameter->rank, .dtype = parameter->dtype};
    slot->held.origin = parameter->role == ROLE_WEIGHT ? FIXED : from_parameter((int)i);
    slot->own.device = slot->spare.device = model->machine.team.device;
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
  const int status = weights_open(model->machine.team.device, path, &model->weights);
  for (int i = 0; !status && i < count; ++i)
    if (PROGRAM.parameters[i].role == ROLE_WEIGHT)
      point_slot(model->slots + i, PROGRAM.parameters[i].sizes, weights_data(model->weights, i));
  return status;
}

static int prepare(TkModel* model, const TkOptions* options) {
  Machine* machine = &model->machine;
  machine->constants = PROGRAM.constants;
  machine->place = ON_GPU ? place_of(machine->team.device) : (DLDevice){kDLCPU, 0};
  machine->takes_host_tensors = !ON_GPU || options->host_tensors || !DRIVER.takes_device_tensors;
  machine->key = options->key;
  machine->on_kernel = options->on_kernel;
  machine->allocate_output = ON_GPU ? options->allocate_output : NULL;
  machine->context = options->context;
  model->seed = options->key ? 0 : options->seed;
  int status = ON_GPU ? constants_open(machine) : TK_OK;
  if (status || (status = make_slots(model)) || (status = use_weights_file(model, options->weights_file)))
    return status;
  return reset_state(model);
}

int tk_create(const TkOptions* given, TkModel** result) {
  if (!result) return refuse(TK_BAD_ARGUMENT, "The place for the model is NULL.");
  *result = NULL;
  TkOptions options;
  const Kernel* kernels = NULL;
  int status;
  if ((status = read_options(given, &options)) || (status = choose_kernels(options.level, &kernels))) return status;
  TkModel* model = calloc(1, sizeof *model);
  if (!model) return no_memory(sizeof *model);
  model->machine.kernels = kernels;
  if ((status = team_create(&model->machine.team, options.threads, options.device))) return free(model), status;
  status = begin_work(model, NULL, true);
  if ((status = end_waited_work(model, status ? status : prepare(model, &options)))) {
    const Error cause = last_error;
    tk_destroy(model);
    last_error = cause;
    return status;
  }
  *result = model;
  return TK_OK;
}

void tk_destroy(TkModel* model) {
  if (!model) return;
  Machine* machine = &model->machine;
  if (ON_GPU) {
    begin_work(model, NULL, true);
    device_wait(machine->team.device);
    replays_forget(machine);
    constants_close(machine);
  }
  release(machine, &model->returned);
  free_unused(machine);
  weights_close(machine->team.device, model->weights);
  for (int i = 0; model->slots && i < PROGRAM.parameter_count; ++i) {
    free(model->slots[i].held.view.shape);
    buffer_free(&model->slots[i].own);
    buffer_free(&model->slots[i].spare);
    buffer_free(&model->slots[i].shown);
  }
  buffer_free(&machine->picking);
  team_destroy(&machine->team);
  buffer_free(&machine->staging);
  free(machine->replays);
  free(machine->timed);
  free(machine->destinations);
  free(model->slots);
  free(model->arguments);
  free(model->bindings);
  free(model->results);
  free(model);
}

int tk_wait(TkModel* model) {
  if (claim(model)) return TK_BAD_ARGUMENT;
  return unclaim(model, ON_GPU ? device_wait_for_calls(model->machine.team.device) : TK_OK);
}
