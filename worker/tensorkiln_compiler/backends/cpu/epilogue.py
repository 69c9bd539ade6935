"""The elementwise blocks that follow an operator, as one expression for each output."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tensorkiln_compiler.backends.cpu.bindings import Bindings
from tensorkiln_compiler.backends.cpu.code import (
    Buffer,
    Code,
    Value,
    index,
    load,
    shape_of,
    unravel,
)
from tensorkiln_compiler.backends.cpu.functions import expand
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.anchor import Anchor
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.ir.tir_code import is_spatial
from tensorkiln_compiler.schedules.gpu import Unsuitable


class Elementwise:
    """Evaluates a kernel's blocks at one element of `source`, whose value is already known."""

    def __init__(self, kernel: FusedKernel, source: Buffer) -> None:
        self._source, self._shape = source, shape_of(source)
        self._writers = {b.body.buffer: b for b in kernel.blocks if is_spatial(b)}
        self._inputs = set(kernel.buffers) - kernel.written

    def evaluate(
        self, wanted: Buffer, element: Sequence[Value], position: Value, value: Value
    ) -> Value:
        """`position` is the flat position of the index `element`."""
        if not extents.same_shape(wanted.shape, self._shape):
            raise Unsuitable("an output has another shape than the operator's result")
        let, here = Bindings(), [index(part) for part in element]
        known = {self._source: let(value)}
        # An exception that passes through nested calls of `structural_map` corrupts the heap.
        out_of_reach: list[Buffer] = []

        def read(buffer: Buffer, at: Sequence[Any]) -> Value:
            is_here = extents.same_shape(buffer.shape, self._shape) and all(
                extents.is_one(size) or ours.same_as(theirs)
                for size, ours, theirs in zip(self._shape, here, at, strict=True)
            )
            if buffer in self._inputs:
                return load(buffer, position) if is_here else tirx.BufferLoad(buffer, list(at))
            if is_here and buffer in known:
                return known[buffer]
            if buffer.same_as(self._source) or buffer not in self._writers:
                out_of_reach.append(buffer)
                return tirx.BufferLoad(buffer, list(at))
            result = inline(self._writers[buffer], at)
            return known.setdefault(buffer, let(expand(let, result))) if is_here else result

        def inline(block: s_tir.SBlock, at: Sequence[Any]) -> Value:
            at = at or [index(0)] * len(block.iter_vars)  # A scalar's block has one idle axis.
            axes = {axis.var: place for axis, place in zip(block.iter_vars, at, strict=True)}
            callbacks = [
                (tirx.Var, lambda var: axes.get(var, var)),
                (tvm.ir.TensorLoad, lambda item: read(item.source, item.indices)),
            ]
            return tvm_ffi.structural_map(block.body.value, callbacks)

        whole = let.around(read(wanted, here))
        if out_of_reach:
            raise Unsuitable("an epilogue reads other elements than its own")
        return whole


class Epilogue:
    """Stores a kernel's outputs, given its operator's result as rows along the last axis."""

    def __init__(self, code: Code, kernel: FusedKernel, anchor: Anchor) -> None:
        self.shape = shape_of(anchor.result)
        self._code, self._kernel = code, kernel
        self._blocks = Elementwise(kernel, anchor.result)
        self._outputs = [buffer for buffer in kernel.buffers if buffer in kernel.written]

    def store(self, row: Value, column: Value, value: Value) -> None:
        element = [*unravel(row, self.shape[:-1]), column]
        position = row * self.shape[-1] + column
        for output in self._outputs:
            result = self._blocks.evaluate(output, element, position, value)
            self._code.store(output, position, result)

    def finish(self) -> tirx.PrimFunc:
        """The whole kernel."""
        return self._code.finish(self._kernel.func)
