// Runs the program: it works out sizes, places tensors and calls kernels.
//
// Tensors, shapes and tuples are counted, and go back to free lists, so a repeated call allocates
// nothing. A loop is a function that calls itself on each half of its steps, so the stack is shallow.

#include <unistd.h>

#include "entry.h"

typedef struct Any Value;

// TVM's numbers for what DO_MATCH does with an axis, and where DO_SHAPE and DO_SIZE get a size.
enum { MUST_EQUAL_NUMBER, STORE_IN_HEAP, IGNORE, MUST_EQUAL_HEAP };
enum { USE_NUMBER, LOAD_FROM_HEAP };

static Value integer(int64_t number) { return (Value){.type = FFI_INT, .integer = number}; }
static bool is_held(Value value) { return value.type < 0 || value.type == FFI_DLTENSOR; }
static DLTensor* view_of(Value value) { return value.pointer; }
static Value* items_of(Value tuple) { return view_of(tuple)->data; }

// A new object, which `words` of 8 bytes follow. Its `shape` and `data` point at them.
static int hold(Machine* machine, int type, size_t words, Value* result) {
  uint8_t size_class = 3;
  while (words > (size_t)1 << size_class) ++size_class;
  const size_t bytes = sizeof(Held) + ((size_t)8 << size_class);
  Held* held = machine->unused[size_class];
  if (held)
    machine->unused[size_class] = held->storage;
  else if (!(held = malloc(bytes)))
    return no_memory(bytes);
  *held = (Held){.users = 1, .size_class = size_class};
  held->view.data = held->view.shape = (int64_t*)(held + 1);
  *result = (Value){.type = type, .pointer = held};
  return TK_OK;
}

static Value retained(Value value) {
  Held* held = value.pointer;
  if (is_held(value) && held->users) ++held->users;
  return value;
}

void release(Machine* machine, Value* place) {
  const Value value = *place;
  *place = (Value){0};
  Held* held = value.pointer;
  if (!is_held(value) || !held->users || --held->users) return;
  if (value.type == HELD_TUPLE)
    for (int i = 0; i < held->view.ndim; ++i) release(machine, items_of(value) + i);
  if (held->arena) arena_give(held->arena, held->view.data);
  if (held->storage) release(machine, &(Value){.type = HELD_STORAGE, .pointer = held->storage});
  held->storage = machine->unused[held->size_class];
  machine->unused[held->size_class] = held;
}

void free_unused(Machine* machine) {
  for (size_t i = 0; i < sizeof machine->unused / sizeof *machine->unused; ++i)
    for (Held* held; (held = machine->unused[i]); free(held)) machine->unused[i] = held->storage;
}

static int make_shape(Machine* machine, int64_t rank, const int64_t* sizes, Value* result) {
  if (hold(machine, HELD_SHAPE, (size_t)rank, result)) return TK_NO_MEMORY;
  view_of(*result)->ndim = (int32_t)rank;
  if (sizes && rank) memcpy(view_of(*result)->shape, sizes, bytes_of_sizes((int)rank));
  return TK_OK;
}

static int take_from_arena(Arena* arena, size_t bytes, Held* held) {
  if (!(held->view.data = arena_take(arena, bytes))) return last_error.status;
  held->arena = arena;
  return TK_OK;
}

static int make_heap(Machine* machine, int64_t length, Value* result) {
  if (make_shape(machine, 1, &length, result)) return TK_NO_MEMORY;
  result->type = FFI_DLTENSOR;
  view_of(*result)->device = (DLDevice){kDLCPU, 0};
  view_of(*result)->dtype = (DLDataType){kDLInt, 64, 1};
  return take_from_arena(&machine->team.arena, bytes_of_sizes((int)length), result->pointer);
}

int allocate_output(Machine* machine, Destination* place, size_t size) {
  if (!place->may_allocate || !size) return TK_OK;
  place->may_allocate = false;
  place->data = machine->allocate_output(machine->context, place->number, size);
  return is_aligned(place->data) ? TK_OK : refuse(TK_BAD_OUTPUT, "`allocate_output` gave memory that is not aligned to 64 bytes.");
}

static int make_storage(Machine* machine, const DLTensor* shape, int64_t output, Value* result) {
  const int64_t bytes = shape->shape[0];
  if (bytes < 0)
    return refuse(TK_FAULT, "With these inputs, a tensor of the model has a negative or vast size.");
  if (hold(machine, HELD_STORAGE, 0, result)) return TK_NO_MEMORY;
  Held* held = result->pointer;
  held->view.shape[0] = bytes;
  Destination* place = output < 0 ? &(Destination){0} : machine->destinations + output;
  // A call that may be replayed must not depend on that address, so its output is copied there.
  if (machine->has_read && allocate_output(machine, place, (size_t)bytes)) return last_error.status;
  if (place->buffer) {
    if (buffer_fit(place->buffer, place->taken = (size_t)bytes)) return last_error.status;
    held->view.data = place->buffer->data;
  } else if (place->given ? takes_kernels(place) && place->size == (size_t)bytes : !!place->data) {
    held->view.data = place->data;
  } else {
    return take_from_arena(ON_GPU ? &machine->team.device->tensors : &machine->team.arena, (size_t)bytes, held);
  }
  held->origin = from_result((int)output);
  return TK_OK;
}

// A tensor in the `room` bytes at `data`, which `storage` keeps.
static int make_view(Machine* machine, Held* storage, int origin, char* data, size_t room,
                     const DLTensor* shape, DLDataType dtype, Value* result) {
  if (make_shape(machine, shape->ndim, shape->shape, result)) return TK_NO_MEMORY;
  Held* held = result->pointer;
  result->type = FFI_DLTENSOR;
  held->view.data = data;
  held->view.device = machine->place;
  held->view.dtype = dtype;
  held->origin = origin;
  if (storage) held->storage = retained((Value){.type = HELD_STORAGE, .pointer = storage}).pointer;
  bool fits = bytes_of(&held->view) <= room;
  for (int axis = 0; axis < shape->ndim; ++axis) fits &= shape->shape[axis] >= 0;
  return fits ? TK_OK : refuse(TK_FAULT, "With these inputs, a tensor of the model has no valid size.");
}

static int make_tensor(Machine* machine, const Value* given, Value* result) {
  Held* storage = given[0].pointer;
  const int64_t offset = given[1].integer, bytes = storage->view.shape[0];
  DLDataType dtype;
  memcpy(&dtype, &given[3].integer, sizeof dtype);
  return make_view(machine, storage, storage->origin, (char*)storage->view.data + offset,
                   (size_t)(bytes > offset ? bytes - offset : 0), view_of(given[2]), dtype, result);
}

static int64_t* heap_of(Value heap) { return heap.type ? view_of(heap)->data : NULL; }

static int64_t size_by(Value heap, const Value* rule) {
  return rule[0].integer == LOAD_FROM_HEAP ? heap_of(heap)[rule[1].integer] : rule[1].integer;
}

static int match(const Value* given, int count) {
  const DLTensor* value = view_of(given[0]);
  const char* place = given[count - 1].type == FFI_STRING ? given[count - 1].string->data : "";
  if (value->ndim != given[2].integer)
    return refuse(TK_FAULT, "A value has %d axes, not %lld. %s", value->ndim,
                  (long long)given[2].integer, place);
  int64_t* heap = heap_of(given[1]);
  for (int axis = 0; axis < value->ndim; ++axis) {
    const int64_t rule = given[3 + 2 * axis].integer, number = given[4 + 2 * axis].integer;
    if (rule == STORE_IN_HEAP) heap[number] = value->shape[axis];
    if (rule == STORE_IN_HEAP || rule == IGNORE) continue;
    const int64_t wanted = rule == MUST_EQUAL_HEAP ? heap[number] : number;
    if (value->shape[axis] != wanted)
      return refuse(TK_FAULT, "Axis %d of a value has the size %lld, not %lld. %s", axis,
                    (long long)value->shape[axis], (long long)wanted, place);
  }
  return TK_OK;
}

static int64_t element(const void* data, int bits, int64_t index) {
  switch (bits) {
    case 8: return ((const int8_t*)data)[index];
    case 16: return ((const int16_t*)data)[index];
    case 32: return ((const int32_t*)data)[index];
    default: return ((const int64_t*)data)[index];
  }
}

// The tensor's first elements. On a GPU this waits for them.
static int read_integers(Machine* machine, const DLTensor* tensor, int64_t count, int64_t* numbers) {
  const void* data = tensor->data;
  if (ON_GPU) {
    machine->has_read = true;
    if (buffer_fit(&machine->staging, bytes_of(tensor)) || transfer(machine, machine->staging.data, true, tensor) ||
        device_fault(machine->team.device))
      return last_error.status;
    data = machine->staging.data;
  }
  for (int64_t i = 0; i < count; ++i) numbers[i] = element(data, tensor->dtype.bits, i);
  return TK_OK;
}

static int run_kernel(Machine* machine, const Kernel* kernel, const Value* given, int count,
                      Value* result) {
  const bool is_timed_here = !ON_GPU && machine->on_kernel && kernel->name;
  const double start = is_timed_here ? seconds_now() : 0;
  const uint64_t launches = ON_GPU ? machine->team.device->launches : 0;
  if (kernel->run(NULL, given, count, result)) return last_error.status ? last_error.status : TK_FAULT;
  if (is_timed_here) machine->on_kernel(machine->context, kernel->name, seconds_now() - start);
  // Those that work out sizes launch nothing.
  if (!ON_GPU || launches == machine->team.device->launches) return TK_OK;
  replays_note(machine, kernel, given, count);
  return machine->on_kernel ? stopwatch_note(machine, kernel) : TK_OK;
}

static int check_table(void* self, const Value* given, int32_t count, Value* result) {
  (void)self, (void)count, (void)result;
  const DLTensor* table = view_of(given[0]);
  if (ON_GPU) return device_check(current_team->device, table, given[1].pointer);
  return tensorkiln_raise_first(table->data, (size_t)table->shape[0], KERNEL_ROW, given[1].pointer);
}

static const Kernel TABLE_CHECK = {check_table, NULL};

int draw_key(Machine* machine) {
  if (ON_GPU && machine->team.device->is_captured)
    return refuse(TK_BAD_ARGUMENT, "The model draws random numbers, so its call cannot be captured into "
                  "a graph: each replay would have the same ones.");
  uint64_t fresh = 0;
  if (!machine->key && getentropy(&fresh, sizeof fresh))
    return refuse(TK_FAULT, "The system gave no random seed.");
  machine->drawn = (int64_t)(machine->key ? machine->key : fresh >> 1 | 1);
  return TK_OK;
}

// The caller releases `result`, after an error too.
static int perform(Machine* machine, enum Operation operation, const Value* given, int count,
                   Value* result) {
  switch (operation) {
    case DO_KERNEL:
      return run_kernel(machine, machine->kernels + given[0].integer, given + 1, count - 1, result);
    case DO_FUNCTION:
      return call_function(machine, (int)given[0].integer, given + 1, count - 1, result);
    case DO_HEAP:
      return make_heap(machine, given[0].integer, result);
    case DO_STORAGE:
      return make_storage(machine, view_of(given[0]), given[1].integer, result);
    case DO_TENSOR:
      return make_tensor(machine, given, result);
    case DO_RESHAPE: {
      const Held* old = given[0].pointer;
      return make_view(machine, old->storage, old->origin, old->view.data, bytes_of(&old->view),
                       view_of(given[1]), old->view.dtype, result);
    }
    case DO_MATCH:
      return match(given, count);
    case DO_SIZE:
      *result = integer(size_by(given[0], given + 1));
      return TK_OK;
    case DO_SHAPE:
      if (make_shape(machine, given[1].integer, NULL, result)) return TK_NO_MEMORY;
      for (int axis = 0; axis < given[1].integer; ++axis)
        view_of(*result)->shape[axis] = size_by(given[0], given + 2 + 2 * axis);
      return TK_OK;
    case DO_SHAPE_OF:
      return make_shape(machine, view_of(given[0])->ndim, view_of(given[0])->shape, result);
    case DO_READ_SHAPE:
      if (make_shape(machine, view_of(given[0])->shape[0], NULL, result)) return TK_NO_MEMORY;
      return read_integers(machine, view_of(given[0]), view_of(*result)->ndim, view_of(*result)->shape);
    case DO_PACK_SIZES:
      if (make_shape(machine, count, NULL, result)) return TK_NO_MEMORY;
      for (int axis = 0; axis < count; ++axis) view_of(*result)->shape[axis] = given[axis].integer;
      return TK_OK;
    case DO_CONDITION:
      *result = integer(given[0].integer);
      return is_held(given[0]) ? read_integers(machine, view_of(given[0]), 1, &result->integer) : TK_OK;
    case DO_TUPLE:
      if (hold(machine, HELD_TUPLE, 2 * (size_t)count, result)) return TK_NO_MEMORY;
      view_of(*result)->ndim = count;
      for (int i = 0; i < count; ++i) items_of(*result)[i] = retained(given[i]);
      return TK_OK;
    case DO_ITEM:
      *result = retained(items_of(given[0])[given[1].integer]);
      return TK_OK;
    case DO_DROP_ITEM:
      release(machine, items_of(given[0]) + given[1].integer);
      return TK_OK;
    case DO_CHECK: {
      const DLTensor* rows = view_of(given[0]);
      const size_t width = (size_t)given[1].integer;
      return tensorkiln_raise_first(rows->shape, (size_t)rows->ndim, width, given + 2) ? TK_FAULT : TK_OK;
    }
    case DO_CHECK_TABLE:
      return run_kernel(machine, &TABLE_CHECK, given, count, result);
    case DO_KEY:
      if (draw_key(machine)) return last_error.status;
      *result = integer(machine->drawn);
      return TK_OK;
    case DO_COPY:
    case DO_RETURN:
      *result = retained(given[0]);
      return TK_OK;
    case DO_JUMP:
    case DO_JUMP_UNLESS:
      break;
  }
  return TK_OK;
}

int call_function(Machine* machine, int number, const Value* arguments, int count, Value* result) {
  const Function* function = PROGRAM.functions + number;
  Value frame;
  if (hold(machine, HELD_TUPLE, 2 * (size_t)(function->registers + function->most_operands), &frame))
    return TK_NO_MEMORY;
  Value *registers = items_of(frame), *given = registers + function->registers;
  view_of(frame)->ndim = function->registers;
  memset(registers, 0, (size_t)function->registers * sizeof *registers);
  for (int i = 0; i < count; ++i) registers[i] = retained(arguments[i]);

  int status = TK_OK;
  for (const int32_t* next = PROGRAM.code + function->start; !status;) {
    const int32_t operation = next[0], target = next[1], operands = next[2];
    next += 3;
    for (int i = 0; i < operands; ++i, ++next)
      given[i] = *next < 0 ? machine->constants[~*next] : registers[*next];
    if (operation == DO_JUMP || (operation == DO_JUMP_UNLESS && !given[1].integer))
      next = PROGRAM.code + given[0].integer;
    Value made = {0};
    status = perform(machine, (enum Operation)operation, given, operands, &made);
    if (operation == DO_RETURN) {
      *result = made;
      break;
    }
    release(machine, target == NO_REGISTER ? &made : registers + target);
    if (target != NO_REGISTER) registers[target] = made;
  }
  release(machine, &frame);
  return status;
}
