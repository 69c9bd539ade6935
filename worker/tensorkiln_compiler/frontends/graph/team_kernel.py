"""Kernels with a serial part, written once for CPUs and GPUs.

A sort, a scatter or a recurrence cannot be a formula for each output element. A `TeamKernel` is a
series of stages, each made of independent teams. On a GPU a team is a thread block whose threads
share out its inner loops; on a CPU it is one iteration of a parallel loop.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tvm import te, tirx

from tensorkiln_compiler.frontends.graph.builder import current
from tensorkiln_compiler.frontends.graph.dims import Dim, Size
from tensorkiln_compiler.frontends.graph.kernels import KernelWriter, finished_kernel
from tensorkiln_compiler.frontends.graph.value import Value
from tensorkiln_compiler.ir.operator import Operator

# The largest block that every GPU API allows.
_THREADS = 256
_LANES = 16


def index(number: Any) -> tirx.Expr:
    return tirx.IntImm("int64", number) if isinstance(number, int) else number.astype("int64")


class Array:
    """A buffer that is read and written by subscript."""

    def __init__(self, kernel: TeamKernel, buffer: tirx.Buffer, dtype: str) -> None:
        self._kernel, self.buffer, self.dtype = kernel, buffer, dtype
        self.shape = list(buffer.shape)

    def __getitem__(self, at: Any) -> tirx.Expr:
        return tirx.BufferLoad(self.buffer, self._indices(at))

    def __setitem__(self, at: Any, value: Any) -> None:
        if isinstance(value, int | float):
            value = tirx.const(value, self.dtype)
        self._kernel.add(tirx.BufferStore(self.buffer, value.astype(self.dtype), self._indices(at)))

    def around(self, axis: int) -> list[tirx.Expr]:
        """The numbers of elements before the axis, along it and after it."""
        parts = self.shape[:axis], self.shape[axis : axis + 1], self.shape[axis + 1 :]
        return [math.prod(sizes, start=index(1)) for sizes in parts]

    def flat(self, position: Any) -> tuple[Any, ...]:
        """The subscript for a position in memory. Nothing checks an index against its own axis."""
        return *[0] * (len(self.shape) - 1), position

    @staticmethod
    def _indices(at: Any) -> list[tirx.Expr]:
        return [index(entry) for entry in (at if isinstance(at, tuple) else (at,))]


class TeamKernel:
    def __init__(self, writer: KernelWriter, on_gpu: bool) -> None:
        self._writer, self.on_gpu = writer, on_gpu
        self.threads = _THREADS if on_gpu else 1
        """Of a team."""
        self._statements: list[tirx.Stmt] = []
        self._thread: tirx.Expr | None = None

    def add(self, statement: tirx.Stmt) -> None:
        self._statements.append(statement)

    def size(self, size: Any) -> tirx.Expr:
        return self._writer.size(size) if isinstance(size, int | Size) else size

    def body(self) -> tirx.Stmt:
        return tirx.stmt_seq(*self._statements)

    @contextmanager
    def _nested(self, wrap: Callable[[tirx.Stmt], tirx.Stmt]) -> Iterator[None]:
        outer, self._statements = self._statements, []
        yield
        inner, self._statements = self.body(), outer
        self.add(wrap(inner))

    @contextmanager
    def _loop(self, extent: Any, kind: tirx.ForKind, thread: str = "") -> Iterator[tirx.Var]:
        var = tirx.Var("i", "int64")
        binding = te.thread_axis(thread) if thread else None
        with self._nested(
            lambda body: tirx.For(var, index(0), self.size(extent), kind, body, binding)
        ):
            yield var

    def serial(self, extent: Any) -> Any:
        return self._loop(extent, tirx.ForKind.SERIAL)

    def when(self, condition: tirx.Expr) -> Any:
        return self._nested(lambda body: tirx.IfThenElse(condition, body, None))

    def repeat_while(self, condition: tirx.Expr) -> Any:
        return self._nested(lambda body: tirx.While(condition, body))

    def strips(self, extent: tirx.Expr) -> Iterator[tuple[tirx.Expr, Any]]:
        """Covers a range with a CPU's vectors, and then the rest with single elements.

        Yields the start of each, and a loop over its lanes, which may hold no `variable`.
        """
        whole = self.variable(extent // _LANES)[0]
        with self.serial(whole) as strip:
            yield strip * _LANES, self._loop(_LANES, tirx.ForKind.VECTORIZED)
        with self.serial(extent - whole * _LANES) as item:
            yield whole * _LANES + item, self.serial(1)

    def local(self, size: int, dtype: str) -> Array:
        """Private to the thread."""
        buffer = tirx.decl_buffer([size], dtype, "variable", scope="local", layout=None)
        on_stack = {"disable_lower_builtin": tirx.const(1, "int32")}
        self.add(tirx.AllocBuffer(buffer, on_stack if size > 1 else {}))
        return Array(self, buffer, dtype)

    def variable(self, initial: Any, dtype: str = "int64") -> Array:
        """One such element, at subscript 0."""
        array = self.local(1, dtype)
        array[0] = initial
        return array

    @contextmanager
    def teams(self, count: Any) -> Iterator[tirx.Expr]:
        """A stage. Within it, write to arrays only inside `shared`."""
        count = self.size(count)
        if not self.on_gpu:
            with self._loop(count, tirx.ForKind.PARALLEL) as team:
                yield team
            return
        bound = tirx.ForKind.THREAD_BINDING
        with (
            self._loop(tirx.max(count, index(1)), bound, "blockIdx.x") as team,
            self._loop(_THREADS, bound, "threadIdx.x") as self._thread,
            self.when(team < count),
        ):
            yield team

    @contextmanager
    def shared(self, extent: Any) -> Iterator[tirx.Expr]:
        """Independent iterations, all of which have ended before the team goes on."""
        extent = self.size(extent)
        if not self.on_gpu:
            with self.serial(extent) as item:
                yield item
            return
        with self.serial((extent + (_THREADS - 1)) // _THREADS) as turn:
            item = turn * _THREADS + self._thread
            with self.when(item < extent):
                yield item
        self.add(tirx.Evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared")))

    @contextmanager
    def each(self, extent: Any) -> Iterator[tirx.Expr]:
        """A stage of independent iterations."""
        extent, width = self.size(extent), self.threads
        with self.teams((extent + (width - 1)) // width) as team:
            item = team * width + (self._thread if self.on_gpu else 0)
            with self.when(item < extent):
                yield item


def run(
    name: str,
    write: Callable[..., None],
    inputs: Sequence[Value],
    outputs: Sequence[tuple[Sequence[Dim], str]],
    operator: Operator | None = None,
) -> list[Value]:
    """Calls `write(kernel, *input_arrays, *output_arrays)` to fill in the kernel, and emits it.

    Scratch space is an output that the caller ignores, so that it is planned with the rest. With
    `operator`, a back end may replace the kernel.
    """
    graph, writer = current(), KernelWriter(name)
    results = [Value(tuple(shape), dtype) for shape, dtype in outputs]
    tensors = [*inputs, *results]
    folds = writer.folds(inputs, results)
    kernel = TeamKernel(writer, graph.on_gpu and not folds)
    graph.bound_to_threads |= graph.on_gpu and not folds
    buffers = [tirx.decl_buffer(writer.shape(t.shape), t.dtype, "x", layout=None) for t in tensors]
    write(kernel, *[Array(kernel, b, t.dtype) for b, t in zip(buffers, tensors, strict=True)])
    params = [*buffers[: len(inputs)], *writer.scalars(tensors), *buffers[len(inputs) :]]
    func = finished_kernel(params, kernel.body())
    return writer.call(
        func.with_attrs(operator.annotation()) if operator else func, inputs, results
    )
