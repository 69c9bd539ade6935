"""Lets CPU kernels read their weights where the loader maps them, in the library's own pages.

TVM copies a constant of the Relax program three times while loading it. A mapped weight is never
copied, takes memory only once it is read, and is shared by both entries and by every process that
loads the file.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx

from tensorkiln_compiler.backends import serialization
from tensorkiln_compiler.backends.serialization import Piece
from tensorkiln_compiler.ir.arrays import as_array
from tensorkiln_compiler.ir.relax_code import rewrite_functions

# The function from a weight's number to its tensor, which the entry's tables define.
LOOK_UP = "tensorkiln_weight"
_ALIGNMENT = 64
_COMPARED_FIRST = 256


class MappedWeights:
    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []
        self._alike: dict[tuple[Any, ...], list[int]] = {}

    def take_from(self, module: tvm.IRModule) -> tvm.IRModule:
        """The lowered module, with a look-up in place of each constant of a kernel's call."""
        return rewrite_functions(module, _LookUpWeights(module, self))

    def number(self, array: np.ndarray) -> int:
        """Equal weights share one."""
        data = as_bytes(array)
        key = (array.shape, array.dtype, data[:_COMPARED_FIRST].tobytes())
        alike = self._alike.setdefault(key, [])
        for number in alike:
            if np.array_equal(data, as_bytes(self.arrays[number])):
                return number
        alike.append(len(self.arrays))
        self.arrays.append(array)
        return alike[-1]

    def append_to(self, payload: list[Piece], folder: Path) -> list[int]:
        """Adds the weights to the payload, and returns the offset of each."""
        start, offsets = serialization.size(payload), []
        with (folder / "weights").open("wb") as file:
            for array in self.arrays:
                file.write(bytes(-(start + file.tell()) % _ALIGNMENT))
                offsets.append(start + file.tell())
                file.write(as_bytes(array).data)
        payload.append(folder / "weights")
        return offsets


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
        number = tirx.IntImm("int64", self._weights.number(as_array(argument.value)))
        call = relax.Call(relax.ExternFunc(LOOK_UP), [number], ty_args=[argument.ty])
        return self.builder_.emit(call)


def as_bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view("uint8")
