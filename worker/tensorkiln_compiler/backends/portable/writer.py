"""Writes a GPU kernel around one reduction, and stores its results through the epilogue."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, te, tirx

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.ir.tir_code import is_spatial, loads
from tensorkiln_compiler.lowering.opaque import Expr
from tensorkiln_compiler.schedules.blocks import inline_producers, new_schedule
from tensorkiln_compiler.schedules.gpu import Unsuitable

# With room for the last tile, and for the parts of a split sum.
_MOST_ELEMENTS_IN_32_BITS = 2**30


class Writer:
    """`reduction` is the kernel's one, with every block before it inlined."""

    def __init__(self, kernel: FusedKernel) -> None:
        schedule = new_schedule(kernel.func)
        inline_producers(schedule)
        self.reduction, *after = FusedKernel(kernel.name, schedule.mod["main"]).blocks
        self._kernel, self._after = kernel, after
        self.result = self.reduction.body.buffer
        if is_spatial(self.reduction) or not all(map(self._follows_result, after)):
            raise Unsuitable("it is not one reduction and an elementwise epilogue")
        shapes = [list(map(extents.plain, each.shape)) for each in kernel.buffers]
        is_small = all(
            extents.is_static(*shape) and math.prod(shape) < _MOST_ELEMENTS_IN_32_BITS
            for shape in shapes
        )
        self.index_type = "int32" if is_small else "int64"
        self._statements: list[tirx.Stmt] = []

    def _follows_result(self, block: s_tir.SBlock) -> bool:
        """Whether it makes an output, and reads only its own element of the result."""
        if not is_spatial(block) or block.body.buffer not in set(self._kernel.buffers):
            return False
        shape, axes = self.result.shape, [axis.var for axis in block.iter_vars]

        def is_own(indices: Sequence[Expr]) -> bool:
            places = zip(indices, axes, shape, strict=False)
            return all(at.same_as(axis) or extents.is_one(size) for at, axis, size in places)

        inputs = set(self._kernel.buffers) - self._kernel.written
        return extents.same_shape(block.body.buffer.shape, shape) and all(
            is_own(load.indices) if load.source.same_as(self.result) else load.source in inputs
            for load in loads(block.body.value)
        )

    def index(self, value: Any) -> Expr:
        value = extents.plain(value)
        is_number = isinstance(value, int)
        return tirx.const(value, self.index_type) if is_number else value.astype(self.index_type)

    def unravel(self, position: Expr, shape: Sequence[Any]) -> list[Expr]:
        parts = []
        for size in map(self.index, reversed(shape[1:])):
            parts.append(tirx.truncmod(position, size))
            position = tirx.truncdiv(position, size)
        return [position, *reversed(parts)] if shape else []

    def array(self, size: Any, dtype: str = "float32", scope: str = "local") -> tirx.Var:
        buffer = tirx.decl_buffer([size], dtype, scope, scope=scope, layout=None)
        self._statements.append(tirx.AllocBuffer(buffer))
        return buffer

    def keep(self, value: Expr) -> Expr:
        """Computes it once."""
        self.store(cell := self.array(1, str(value.ty.dtype)), 0, value)
        return self.load(cell, 0)

    def load(self, buffer: tirx.Var, position: Any) -> Expr:
        return tirx.BufferLoad(buffer, self._flat(buffer, position))

    def store(self, buffer: tirx.Var, position: Any, value: Expr) -> None:
        self._statements.append(tirx.BufferStore(buffer, value, self._flat(buffer, position)))

    def _flat(self, buffer: tirx.Var, position: Any) -> list[Expr]:
        """Nothing checks an index against its own axis."""
        rank = len(buffer.shape)
        return [self.index(0)] * (rank - 1) + [self.index(position)] if rank else []

    def store_result(self, position: Expr, element: Sequence[Expr], value: Expr) -> None:
        """`position` is the flat position of the index `element`."""
        if self.result in set(self._kernel.buffers):
            self.store(self.result, position, value)
        for block in self._after:
            finished = self.evaluate(block, block.body.value, element, value, position)
            self.store(block.body.buffer, position, finished)

    def evaluate(
        self, block: Any, formula: Expr, at: Sequence[Expr], result: Expr, position: Expr = None
    ) -> Expr:
        """A block's formula at these values of its axes, with `result` for the reduction's."""
        axes = [axis.var for axis in block.iter_vars]
        places = {x: place.astype(str(x.ty.dtype)) for x, place in zip(axes, at, strict=False)}

        def read(load: tvm.ir.TensorLoad) -> Expr:
            if load.source.same_as(self.result):
                return result
            is_own = (
                position is not None
                and extents.same_shape(load.source.shape, self.result.shape)
                and all(a.same_as(b) for a, b in zip(load.indices, axes, strict=False))
            )
            return self.load(load.source, position) if is_own else load

        formula = tvm_ffi.structural_map(formula, (tvm.ir.TensorLoad, read))
        idle = {axis: tirx.const(0, str(axis.ty.dtype)) for axis in axes}
        return tvm_ffi.structural_map(formula, (tirx.Var, lambda x: (idle | places).get(x, x)))

    def synchronize(self) -> None:
        call = tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared")
        self._statements.append(tirx.Evaluate(call))

    def when(self, condition: Expr) -> AbstractContextManager[None]:
        return self._nested(lambda body: tirx.IfThenElse(condition, body, None))

    @contextmanager
    def loop(
        self, extent: Any, kind: Any = tirx.ForKind.SERIAL, thread: str = ""
    ) -> Iterator[Expr]:
        counter = tirx.Var("i", self.index_type)
        binding = te.thread_axis(thread) if thread else None
        span = self.index(0), self.index(extent)
        with self._nested(lambda body: tirx.For(counter, *span, kind, body, binding)):
            yield counter

    def unrolled(self, extent: int) -> AbstractContextManager[Expr]:
        return self.loop(extent, tirx.ForKind.UNROLLED)

    @contextmanager
    def launch(self, blocks: Any, threads: int) -> Iterator[tuple[Expr, Expr]]:
        with (
            self.loop(blocks, tirx.ForKind.THREAD_BINDING, "blockIdx.x") as block,
            self.loop(threads, tirx.ForKind.THREAD_BINDING, "threadIdx.x") as thread,
        ):
            yield block, thread

    @contextmanager
    def each_result(self, threads: int) -> Iterator[tuple[Expr, list[Expr]]]:
        """A launch with a thread for each element. Gives its flat position and its index."""
        count = extents.product(self.result.shape)
        with self.launch(extents.ceil_div(count, threads), threads) as (block, thread):
            position = block * threads + thread
            with self.when(position < self.index(count)):
                yield (
                    position,
                    list(map(self.keep, self.unravel(position, list(self.result.shape)))),
                )

    def finish(self) -> tirx.PrimFunc:
        return self._kernel.func.with_body(tirx.stmt_seq(*self._statements))

    @contextmanager
    def _nested(self, wrap: Callable[[tirx.Stmt], tirx.Stmt]) -> Iterator[None]:
        outer, self._statements = self._statements, []
        yield
        outer.append(wrap(tirx.stmt_seq(*self._statements)))
        self._statements = outer
