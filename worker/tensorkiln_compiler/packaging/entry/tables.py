"""Writes one model's tables as C. `runtime/entry/program.h` says what each field means."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.contract.element_types import DLPACK_TYPES
from tensorkiln.contract.manifest import Manifest
from tensorkiln.contract.report import TensorInfo
from tensorkiln.contract.spec import DimRange
from tensorkiln.loading.dlpack import dtype_named
from tensorkiln.targets.levels import older_levels
from tensorkiln.targets.tools import host_of
from tensorkiln_compiler.backends.serialization import SYMBOL
from tensorkiln_compiler.packaging.entry import features
from tensorkiln_compiler.packaging.entry.bytecode import Dtype, Pooled, Register
from tensorkiln_compiler.packaging.entry.c_text import row, table, text
from tensorkiln_compiler.packaging.entry.code import Code, Given, Messages, Step, Weight
from tensorkiln_compiler.packaging.mapped_weights import LOOK_UP, MappedWeights

_LARGEST = 2**63 - 1


def symbol_at(kernel: str, level: int) -> str:
    """The oldest level's has the plain name, so TVM's `main` runs on any of the library's CPUs."""
    return f"level{level}.{kernel}" if level else kernel


class Tables:
    """Making them adds the first state to `weights`, and for a CPU the program's other constants.

    A GPU's are copied to it from TVM's program, which is at `program_start` in the payload.
    """

    def __init__(
        self, code: Code, manifest: Manifest, weights: MappedWeights, program_start: int
    ) -> None:
        assert manifest.signature is not None
        self._code, self._manifest, self._signature = code, manifest, manifest.signature
        self._weights, self._program_start = weights, program_start
        self._constants: dict[str, int] = {}
        self._symbols: dict[str, int] = {}
        self.largest_weight = max(
            (_size(x.shape, x.dtype) for x in self._signature.weights), default=0
        )
        self._steps = [self._step(step) for routine in code.routines for step in routine.steps]
        self._first_state = manifest.read_initial_state()
        self._stored_state = {
            name: weights.number(array)
            for name, array in self._first_state.items()
            if array.reshape(-1).view("uint8").any()
        }

    def source(self, offsets: Sequence[int], manifest_at: int) -> str:
        """The offsets are those of the weights and of the manifest's text in the payload."""
        signature, code, target = self._signature, self._code, self._manifest.target
        hosts = [host_of(each) for each in (*older_levels(target), target)]
        tensors = [
            _held(offset, array.shape, array.dtype.name)
            for array, offset in zip(self._weights.arrays, offsets, strict=True)
        ]
        parameters = [self._input(each, offsets) for each in signature.inputs]
        parameters += [self._parameter(each, "ROLE_WEIGHT") for each in signature.weights]
        inputs = {each.name: number for number, each in enumerate(signature.inputs)}
        replaced = {output: inputs[name] for name, output in signature.state.items()}
        results = [row(text(x.name), replaced.get(x.name, -1)) for x in signature.outputs]
        functions = [
            row(each.start, each.registers, max(len(step.operands) for step in each.steps))
            for each in code.routines
        ]
        functions_of = [
            (name, symbol_at(name, level)) for level in range(len(hosts)) for name in code.kernels
        ]
        kernels = [row(f"kernel{n}", text(name)) for n, (name, _) in enumerate(functions_of)]
        needed = [row(text(name), *each) for name, each in features.by_level(hosts).items()]
        symbols = list(map(self._symbol, self._symbols))
        program = row(
            "code, constants, functions, kernels, parameters, results, symbols, features",
            *map(len, (self._constants, parameters, results, symbols, needed, code.kernels, hosts)),
            f"{text(hosts[0]['mcpu'])}, library_id, payload + {manifest_at}",
        )
        lines = [
            '#include "entry/program.h"',
            f"extern const char payload[] __asm__({text(SYMBOL)});",
            *(
                f"Packed kernel{number} __asm__({text(f'__tvm_ffi_{symbol}')});"
                for number, (_, symbol) in enumerate(functions_of)
            ),
            # As an array, or the linker would order the other strings by it.
            f"static const char library_id[] = {text(self._manifest.recipe.library_id)};",
            table("const Held weights", tensors),
            table("const struct Any constants", self._constants),
            table("const int32_t code", self._steps),
            table("const Function functions", functions),
            table("const Kernel kernels", kernels),
            table("const Parameter parameters", parameters),
            table("const Result results", results),
            table("const Symbol symbols", symbols),
            table("const Feature features", needed),
            f"const Program tensorkiln_program = {program};",
            f"PACKED({LOOK_UP}) {{ return look_up(weights, arguments, result); }}",
        ]
        return "\n".join(lines) + "\n"

    def _step(self, step: Step) -> str:
        target = step.target.number if step.target else "NO_REGISTER"
        operands = [
            each.number
            if isinstance(each, Register)
            else ~self._constants.setdefault(self._constant(each), len(self._constants))
            for each in step.operands
        ]
        return ", ".join(map(str, (step.operation, target, len(operands), *operands)))

    def _constant(self, value: Given) -> str:
        match value:
            case Pooled(file, offset, shape, dtype) if self._manifest.target.is_cpu:
                array = np.fromfile(file, dtype_named(dtype), math.prod(shape), offset=offset)
                return self._constant(Weight(self._weights.number(array.reshape(shape))))
            case Pooled(_, offset, shape, dtype):
                self.largest_weight = max(self.largest_weight, _size(shape, dtype))
                held = _held(self._program_start + offset, shape, dtype)
                return f"{{.type = FFI_DLTENSOR, .pointer = (Held*)&(const Held){held}}}"
            case Messages(texts):
                listed = f"(const struct Any[]){row(*map(self._constant, texts))}"
                return f"{{.type = FFI_POINTER, .pointer = (void*){listed}}}"
            case Weight(number):
                return f"{{.type = FFI_DLTENSOR, .pointer = (Held*)weights + {number}}}"
            case tuple():
                view = f"{{.view = {{.ndim = {len(value)}, .shape = {_sizes(value)}}}}}"
                return f"{{.type = HELD_SHAPE, .pointer = (Held*)&(const Held){view}}}"
            case bytes():
                fields = f"{{.data = {text(value)}, .size = {len(value)}}}"
                return f"{{.type = FFI_STRING, .string = &(const struct String){fields}}}"
            case Dtype(packed):
                return _number("FFI_DTYPE", packed)
            case float():
                return _number("FFI_FLOAT", struct.unpack("<q", struct.pack("<d", value))[0])
            case int():
                return _number("FFI_INT", value)
        return _number("FFI_NONE", 0)

    def _input(self, tensor: TensorInfo, offsets: Sequence[int]) -> str:
        name = tensor.name
        if name not in self._signature.state:
            return self._parameter(tensor, "ROLE_CALLER")
        shape = _sizes(self._first_state[name].shape) if name in self._first_state else "0"
        data = f"payload + {offsets[self._stored_state[name]]}" if name in self._stored_state else 0
        return self._parameter(tensor, "ROLE_STATE", shape, data)

    def _parameter(
        self, tensor: TensorInfo, role: str, first_shape: object = 0, first_data: object = 0
    ) -> str:
        sizes = [
            size if isinstance(size, int) else ~self._symbols.setdefault(size, len(self._symbols))
            for size in tensor.shape or ()
        ]
        described = text(tensor.name), text(tensor.spell()), role, _dtype(tensor.dtype)
        return row(*described, len(sizes), _sizes(sizes), first_shape, first_data)

    def _symbol(self, name: str) -> str:
        own = self._signature.dims.get(name, DimRange())
        # Kernels are compiled for sizes of at least 1, unless `min` says 0.
        least = 1 if own.min is None else own.min
        return row(text(name), min(least, _LARGEST), min(own.max or _LARGEST, _LARGEST))


def _size(shape: Any, dtype: str) -> int:
    return int(math.prod(shape)) * dtype_named(dtype).itemsize


def _held(offset: int, shape: Sequence[int], dtype: str) -> str:
    """A tensor in the payload."""
    view = row(
        f"(char*)payload + {offset}", "{kDLCPU, 0}", len(shape), _dtype(dtype), _sizes(shape)
    )
    return f"{{.view = {view}}}"


def _number(kind: str, value: int) -> str:
    return f"{{.type = {kind}, .integer = {_integer(value)}}}"


def _integer(value: int) -> str:
    """C has no literal for the least one."""
    return str(value) if value >= 0 else f"~{~value}"


def _sizes(sizes: Sequence[int]) -> str:
    return f"(int64_t*)(const int64_t[]){row(*map(_integer, sizes or [0]))}"


def _dtype(name: str) -> str:
    return row(*DLPACK_TYPES[name], 1)
