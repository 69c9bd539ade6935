// Checks and copies the tensors that a caller gives.

#include "entry.h"

enum { LONGEST_TEXT = 200, MOST_AXES_SHOWN = 8 };

size_t bytes_of(const DLTensor* tensor) {
  size_t bytes = tensor->dtype.bits / 8;
  bool overflows = false;
  for (int axis = 0; axis < tensor->ndim; ++axis) {
    if (!tensor->shape[axis]) return 0;
    overflows |= __builtin_mul_overflow(bytes, (size_t)tensor->shape[axis], &bytes);
  }
  return overflows || bytes > INT64_MAX ? SIZE_MAX : bytes;
}

// How many of the first axes are left when the last ones are taken as one run with no gaps.
static int scattered_axes(const DLTensor* tensor, size_t* run) {
  int axes = tensor->ndim;
  for (*run = 1; axes; *run *= (size_t)tensor->shape[--axes])
    if (tensor->strides && tensor->shape[axes - 1] != 1 && (size_t)tensor->strides[axes - 1] != *run)
      break;
  return axes;
}

bool is_row_major(const DLTensor* tensor) {
  size_t run;
  return !scattered_axes(tensor, &run) || !bytes_of(tensor);
}

static char* gather_axis(char* to, const char* from, const DLTensor* tensor, int axis, int axes,
                         size_t run) {
  const int64_t step = tensor->strides[axis] * (tensor->dtype.bits / 8);
  for (int64_t i = 0; i < tensor->shape[axis]; ++i) {
    if (axis + 1 < axes) {
      to = gather_axis(to, from + i * step, tensor, axis + 1, axes, run);
      continue;
    }
    // With a constant size, the commonest case is one instruction and not a call.
    run == 4 ? memcpy(to, from + i * step, 4) : memcpy(to, from + i * step, run);
    to += run;
  }
  return to;
}

static void gather(char* to, const DLTensor* from) {
  if (!bytes_of(from)) return;
  size_t run;
  const int axes = scattered_axes(from, &run);
  run *= from->dtype.bits / 8;
  if (axes)
    gather_axis(to, start_of(from), from, 0, axes, run);
  else
    memmove(to, start_of(from), run);
}

int transfer(Machine* machine, char* to, bool to_host, const DLTensor* from) {
  if (!ON_GPU || (to_host && is_on_host(from))) return gather(to, from), TK_OK;
  const char* rows = start_of(from);
  if (!is_row_major(from)) {
    if (buffer_fit(&machine->staging, bytes_of(from))) return TK_NO_MEMORY;
    gather(machine->staging.data, from);
    rows = machine->staging.data;
  }
  const enum Way way = is_on_host(from) ? TO_DEVICE : to_host ? TO_HOST : WITHIN_DEVICE;
  return device_copy(machine->team.device, to, rows, bytes_of(from), way);
}

bool goes_to_host(const Machine* machine, const DLTensor* given) {
  if (!ON_GPU || !machine->takes_host_tensors) return false;
  return !DRIVER.takes_device_tensors || is_on_host(given) || (!given->data && !given->device.device_type);
}

static const char* spell(char text[LONGEST_TEXT], const DLTensor* tensor) {
  static const char* const kinds[] = {"int", "uint", "float", "handle", "bfloat", "complex"};
  const DLDataType type = tensor->dtype;
  char* end = text;
  if (type.code == kDLBool && type.bits == 8)
    end += sprintf(end, "bool");
  else
    end += sprintf(end, "%s%d", type.code < kDLBool ? kinds[type.code] : "unknown", type.bits);
  if (type.lanes != 1) end += sprintf(end, "x%d", type.lanes);
  end += sprintf(end, " [");
  for (int axis = 0; axis < tensor->ndim; ++axis) {
    if (axis == MOST_AXES_SHOWN || end - text > LONGEST_TEXT - 32) {
      end += sprintf(end, ", ...");
      break;
    }
    end += sprintf(end, "%s%lld", axis ? ", " : "", (long long)tensor->shape[axis]);
  }
  sprintf(end, "]");
  return text;
}

static bool same_type(DLDataType a, DLDataType b) {
  return a.code == b.code && a.bits == b.bits && a.lanes == b.lanes;
}

static int check_place(const Machine* machine, const char* name, const DLTensor* tensor, int status) {
  const DLDevice found = tensor->device, own = machine->place;
  if (is_on_host(tensor) && machine->takes_host_tensors) return TK_OK;
  if (!ON_GPU || !DRIVER.takes_device_tensors)
    return refuse(status, "'%s' must be on the CPU (kDLCPU), but its device type is %d.", name, found.device_type);
  if (found.device_type != own.device_type || found.device_id != own.device_id)
    return refuse(status, "'%s' must be on GPU %d (device type %d), but is on %d (device type %d).%s", name,
                  own.device_id, own.device_type, found.device_id, found.device_type,
                  is_on_host(tensor) ? " With the option `host_tensors`, it would be copied." : "");
  return is_row_major(tensor) ? TK_OK : refuse(status, "On a GPU, '%s' must be row-major, with no gaps.", name);
}

int check_sound(const Machine* machine, const char* name, const DLTensor* tensor, int status) {
  if (tensor->ndim < 0 || (tensor->ndim && !tensor->shape))
    return refuse(status, "'%s' has a rank of %d and no shape.", name, tensor->ndim);
  for (int axis = 0; axis < tensor->ndim; ++axis)
    if (tensor->shape[axis] < 0) return refuse(status, "'%s' has a negative size.", name);
  if (bytes_of(tensor) == SIZE_MAX) return refuse(status, "'%s' is larger than any memory.", name);
  if (!tensor->data && bytes_of(tensor)) return refuse(status, "'%s' has no data.", name);
  return check_place(machine, name, tensor, status);
}

static int bind_symbol(const Parameter* parameter, int number, int64_t size, Binding* bindings,
                       int status) {
  const Symbol* symbol = PROGRAM.symbols + number;
  Binding* binding = bindings + number;
  if (binding->owner && binding->size != size)
    return refuse(status, "'%s' is %s, but the value has %s = %lld, and '%s' has %s = %lld.",
                  parameter->name, parameter->spelled, symbol->name, (long long)size,
                  binding->owner, symbol->name, (long long)binding->size);
  if (size < symbol->least || size > symbol->most) {
    char most[24] = "any";
    if (symbol->most < INT64_MAX) sprintf(most, "%lld", (long long)symbol->most);
    return refuse(status, "'%s' is %s, but the value has %s = %lld, outside %lld to %s.",
                  parameter->name, parameter->spelled, symbol->name, (long long)size,
                  (long long)symbol->least, most);
  }
  *binding = (Binding){size, parameter->name};
  return TK_OK;
}

int check_value(const Parameter* parameter, const DLTensor* value, Binding* bindings, int status) {
  bool fits = same_type(value->dtype, parameter->dtype) && value->ndim == parameter->rank;
  for (int axis = 0; fits && axis < parameter->rank; ++axis)
    fits = parameter->sizes[axis] < 0 || parameter->sizes[axis] == value->shape[axis];
  char text[LONGEST_TEXT];
  if (!fits)
    return refuse(status, "'%s' is %s, but the value is %s.", parameter->name, parameter->spelled,
                  spell(text, value));
  for (int axis = 0; axis < parameter->rank; ++axis)
    if (parameter->sizes[axis] < 0 &&
        bind_symbol(parameter, (int)~parameter->sizes[axis], value->shape[axis], bindings, status))
      return status;
  return TK_OK;
}

int check_writable(const Machine* machine, const char* name, const DLTensor* given) {
  if (check_sound(machine, name, given, TK_BAD_OUTPUT)) return TK_BAD_OUTPUT;
  if (is_row_major(given)) return TK_OK;
  return refuse(TK_BAD_OUTPUT, "The tensor for '%s' must be row-major, with no gaps.", name);
}

int check_fits(const char* name, const DLTensor* given, const DLTensor* result) {
  bool fits = same_type(given->dtype, result->dtype) && given->ndim == result->ndim;
  for (int axis = 0; fits && axis < given->ndim; ++axis) fits = given->shape[axis] == result->shape[axis];
  if (fits) return TK_OK;
  char wanted[LONGEST_TEXT], found[LONGEST_TEXT];
  return refuse(TK_BAD_OUTPUT, "'%s' is %s, but the tensor for it is %s.", name,
                spell(wanted, result), spell(found, given));
}
