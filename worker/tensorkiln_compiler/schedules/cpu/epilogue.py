"""The elementwise blocks that follow an operator, as one expression for each output."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tensorkiln_compiler import extents
from tensorkiln_compiler.schedules.anchor import Anchor
from tensorkiln_compiler.schedules.blocks import is_spatial
from tensorkiln_compiler.schedules.cpu.bindings import Bindings
from tensorkiln_compiler.schedules.cpu.code import (
    Buffer,
    Code,
    Value,
    index,
    load,
    ravel,
    shape_of,
    unravel,
)
from tensorkiln_compiler.schedules.cpu.functions import expand
from tensorkiln_compiler.schedules.kernel import Kernel


class _NotElementwise(Exception):
    """A block reads the operator's result elsewhere than at its own element."""


class Elementwise:
    """Evaluates a kernel's blocks at one element, with a stand-in for the buffer `source`."""

    def __init__(self, kernel: Kernel, source: Buffer) -> None:
        self._source, self.source_type = source, str(source.dtype)
        self._writers = {b.body.buffer: b for b in kernel.blocks if is_spatial(b)}
        self._inputs = set(kernel.buffers) - kernel.written

    def evaluate(
        self, wanted: Buffer, element: Sequence[Value], position: Value, stand_in: Value
    ) -> Value:
        """`position` is the flat position of the index `element` in `wanted`.

        The stand-in is the source's value at that element, or a flat copy of the whole source.
        """
        let, shape, here = Bindings(), shape_of(wanted), [index(part) for part in element]
        known: dict[Buffer, Value] = {}

        def read(buffer: Buffer, at: Sequence[Any]) -> Value:
            is_here = extents.same_shape(buffer.shape, shape) and all(
                extents.is_one(size) or ours.same_as(theirs)
                for size, ours, theirs in zip(shape, here, at, strict=True)
            )
            if buffer in self._inputs:
                return load(buffer, position) if is_here else tirx.BufferLoad(buffer, list(at))
            if buffer.same_as(self._source) and tirx.is_buffer_var(stand_in):
                return load(stand_in, ravel(at, shape_of(buffer)))
            if not is_here:
                if buffer.same_as(self._source):
                    raise _NotElementwise
                return inline(self._writers[buffer], at)
            if buffer not in known:
                is_source = buffer.same_as(self._source)
                value = stand_in if is_source else expand(let, inline(self._writers[buffer], at))
                known[buffer] = let(value)
            return known[buffer]

        def inline(block: s_tir.SBlock, at: Sequence[Any]) -> Value:
            axes = {axis.var: place for axis, place in zip(block.iter_vars, at, strict=True)}
            callbacks = [
                (tirx.Var, lambda var: axes.get(var, var)),
                (tvm.ir.TensorLoad, lambda item: read(item.source, item.indices)),
            ]
            return tvm_ffi.structural_map(block.body.value, callbacks)

        return let.around(read(wanted, here))


class Epilogue:
    """Stores a kernel's outputs, given its operator's result as rows along the last axis.

    Where TVM has fused more than elementwise work, such as a slice, the result is stored whole
    and the rest follows in loops of its own.
    """

    def __init__(self, code: Code, kernel: Kernel, anchor: Anchor) -> None:
        self.shape = shape_of(anchor.result)
        self._code, self._kernel = code, kernel
        self._blocks = Elementwise(kernel, anchor.result)
        self._outputs = [buffer for buffer in kernel.buffers if buffer in kernel.written]
        self._whole = None
        if not all(map(self._is_elementwise, self._outputs)):
            self._whole = code.workspace(extents.product(self.shape), str(anchor.result.dtype))

    def store(self, row: Value, column: Value, value: Value) -> None:
        element = [*unravel(row, self.shape[:-1]), column]
        position = row * self.shape[-1] + column
        if self._whole is not None:
            return self._code.store(self._whole, position, value)
        for output in self._outputs:
            result = self._blocks.evaluate(output, element, position, value)
            self._code.store(output, position, result)

    def finish(self) -> tirx.PrimFunc:
        """The whole kernel."""
        code = self._code
        for output in () if self._whole is None else self._outputs:
            shape = shape_of(output)
            length = shape[-1] if shape else 1
            rows = extents.product(shape[:-1])
            with code.loop(rows, parallel=True) as row, code.loop(length) as column:
                element = [*unravel(row, shape[:-1]), column][: len(shape)]
                position = row * length + column
                result = self._blocks.evaluate(output, element, position, self._whole)
                code.store(output, position, result)
        return code.finish(self._kernel.func)

    def _is_elementwise(self, output: Buffer) -> bool:
        if not extents.same_shape(output.shape, self.shape):
            return False
        element = [tirx.Var("i", "int64") for _ in self.shape]
        try:
            self._blocks.evaluate(output, element, 0, tirx.const(0, self._blocks.source_type))
        except _NotElementwise:
            return False
        return True
