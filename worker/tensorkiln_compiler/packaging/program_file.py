"""Writes the program for TVM's virtual machine, with each constant streamed from where it is.

TVM would hash all of them, and then hold two more copies while it writes. So it gets a number in
place of each, and the file that it writes is filled in afterwards.
"""

from __future__ import annotations

import struct
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import relax
from tvm.relax import vm_build

from tensorkiln_compiler.ir.arrays import as_array
from tensorkiln_compiler.ir.relax_code import rewrite_functions
from tensorkiln_compiler.packaging.entry.bytecode import pooled_tensors
from tensorkiln_compiler.packaging.mapped_weights import MappedWeights, as_bytes

# Before a scalar's value: its rank, its type and its length in bytes.
_HEAD = struct.Struct("<iBBHq")


def write_program(module: tvm.IRModule, target: tvm.target.Target, path: Path) -> tvm.IRModule:
    """Gives the kernels of a lowered module."""
    builder, constants = relax.ExecBuilder(), MappedWeights()
    numbered = rewrite_functions(module, _NumberConstants(module, constants))
    kernels = vm_build._vmcodegen(builder, numbered)
    tvm.get_global_func("relax.VMLink")(builder, target, None, [], {}).write_to_file(str(path))
    outline, places, done = path.read_bytes(), pooled_tensors(path), 0
    with path.open("wb") as file:
        for place in places:
            file.write(outline[done : place.offset - _HEAD.size])
            done = place.offset + 8
            array = constants.arrays[int.from_bytes(outline[place.offset : done], "little")]
            dtype = tvm.DataType(array.dtype.name)
            head = (array.ndim, dtype.type_code, dtype.bits, 1, *array.shape, array.nbytes)
            file.write(struct.pack(_HEAD.format + "q" * array.ndim, *head))
            file.write(as_bytes(array).data)
        file.write(outline[done:])
    return kernels


@relax.expr_functor.mutator
class _NumberConstants(relax.PyExprMutator):
    def __init__(self, module: tvm.IRModule, constants: MappedWeights) -> None:
        super().__init__(module)
        self._constants = constants

    def visit_generic_const_(self, constant: Any) -> Any:
        if not isinstance(constant.value, tvm.runtime.Tensor):
            return constant
        number = np.array(self._constants.number(as_array(constant.value)), np.int64)
        return tvm.ir.GenericConst(tvm.runtime.tensor(number), constant.ty)
