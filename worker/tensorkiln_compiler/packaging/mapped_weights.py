"""Lets CPU kernels read their weights where the loader maps them, in the library's own pages.

TVM copies a constant of the Relax program three times while loading it. A mapped weight is never
copied, takes memory only once it is read, and is shared by every process that loads the file.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends import serialization
from tensorkiln_compiler.backends.serialization import Piece
from tensorkiln_compiler.ir.relax_code import as_array, rewrite_functions

_FUNCTION = "tensorkiln.weight"
_LEAST_BYTES = 16 << 10
_ALIGNMENT = 64
_COMPARED_FIRST = 256
# From DLPack and tvm-ffi.
_CPU_DEVICE, _DLTENSOR_POINTER = 1, 7

# A packed function from a weight's number to its DLTensor. `protected` binds the payload to this
# library, even where another has put its own in the global scope.
_TABLE = """
%DLTensor = type {{ ptr, i32, i32, i32, i8, i8, i16, ptr, ptr, i64 }}
@{payload} = external protected constant i8
{shapes}
@table = private constant [{count} x %DLTensor] [{tensors}]

define i32 @"__tvm_ffi_{function}"(ptr %self, ptr %arguments, i32 %count, ptr %result) {{
  %argument = getelementptr i64, ptr %arguments, i64 1
  %number = load i64, ptr %argument
  %tensor = getelementptr %DLTensor, ptr @table, i64 %number
  %value = getelementptr i64, ptr %result, i64 1
  store i64 {type_index}, ptr %result
  store ptr %tensor, ptr %value
  ret i32 0
}}

!llvm.module.flags = !{{!0}}
!0 = !{{i32 2, !"tvm_target", !"{target}"}}
"""


class MappedWeights:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._arrays: list[np.ndarray] = []
        self._alike: dict[tuple[Any, ...], list[int]] = {}

    def take_from(self, module: tvm.IRModule) -> tvm.IRModule:
        """The lowered module, with a look-up in place of each large constant of a kernel's call."""
        return rewrite_functions(module, _LookUpWeights(module, self))

    def number(self, array: np.ndarray) -> int:
        """Equal weights share one."""
        data = _bytes(array)
        key = (array.shape, array.dtype, data[:_COMPARED_FIRST].tobytes())
        alike = self._alike.setdefault(key, [])
        for number in alike:
            if np.array_equal(data, _bytes(self._arrays[number])):
                return number
        alike.append(len(self._arrays))
        self._arrays.append(array)
        return alike[-1]

    def append_to(self, payload: list[Piece], folder: Path) -> list[Path]:
        """Adds the weights to the payload, and returns the objects that the library then needs."""
        if not self._arrays:
            return []
        start, offsets = serialization.size(payload), []
        with (folder / "weights").open("wb") as file:
            for array in self._arrays:
                file.write(bytes(-(start + file.tell()) % _ALIGNMENT))
                offsets.append(start + file.tell())
                file.write(_bytes(array).data)
        payload.append(folder / "weights")
        (folder / "weights.ll").write_text(self._table(offsets))
        tvm.runtime.load_module(str(folder / "weights.ll")).write_to_file(str(folder / "weights.o"))
        return [folder / "weights.o"]

    def _table(self, offsets: list[int]) -> str:
        shapes, tensors = [], []
        for number, (array, offset) in enumerate(zip(self._arrays, offsets, strict=True)):
            sizes = ", ".join(f"i64 {size}" for size in array.shape)
            shapes.append(f"@shape{number} = private constant [{array.ndim} x i64] [{sizes}]")
            dtype = tvm.DataType(array.dtype.name)
            tensors.append(
                f"%DLTensor {{ ptr getelementptr (i8, ptr @{serialization.SYMBOL}, i64 {offset}), "
                f"i32 {_CPU_DEVICE}, i32 0, i32 {array.ndim}, i8 {dtype.type_code}, "
                f"i8 {dtype.bits}, i16 1, ptr @shape{number}, ptr null, i64 0 }}"
            )
        machine = {"kind": "llvm", "mtriple": self._target.resolved["mtriple"]}
        return _TABLE.format(
            payload=serialization.SYMBOL,
            shapes="\n".join(shapes),
            count=len(tensors),
            tensors=",\n".join(tensors),
            function=_FUNCTION,
            type_index=_DLTENSOR_POINTER,
            target=json.dumps(machine).replace('"', r"\22"),
        )


@relax.expr_functor.mutator
class _LookUpWeights(relax.PyExprMutator):
    def __init__(self, module: tvm.IRModule, weights: MappedWeights) -> None:
        super().__init__(module)
        self._module, self._weights = module, weights

    def visit_call_(self, call: relax.Call) -> Any:
        # Only kernels take a bare DLTensor: the machine's own functions need a tensor object.
        if not isinstance(call.op, relax.GlobalVar):
            return call
        if not isinstance(self._module[call.op], tirx.PrimFunc):
            return call
        return relax.Call(call.op, list(map(self._look_up, call.args)), call.attrs, call.ty_args)

    def _look_up(self, argument: Any) -> Any:
        if not isinstance(getattr(argument, "value", None), tvm.runtime.Tensor):
            return argument
        array = as_array(argument.value)
        if array.nbytes < _LEAST_BYTES:
            return argument
        number = tirx.IntImm("int64", self._weights.number(array))
        call = relax.Call(relax.ExternFunc(_FUNCTION), [number], ty_args=[argument.ty])
        return self.builder_.emit(call)


def _bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view("uint8")
