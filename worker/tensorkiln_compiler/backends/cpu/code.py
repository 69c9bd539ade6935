"""Writes the body of a CPU kernel statement by statement. Every buffer is indexed as if flat."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeAlias

import tvm
from tvm import tirx

from tensorkiln_compiler.backends.cpu.bindings import legalize_bindings
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.extents import Extent
from tensorkiln_compiler.lowering.plain_loops import PLAIN_LOOPS

Buffer: TypeAlias = tirx.Var
Value = Any  # a TIR expression, or a Python number

_PREFETCH_FOR_READING, _KEEP_IN_L2, _DATA_CACHE = 0, 2, 1


class Code:
    def __init__(self) -> None:
        self._scopes: list[list[tirx.Stmt]] = [[]]
        self._linked: set[str] = set()

    def finish(self, original: tirx.PrimFunc) -> tirx.PrimFunc:
        (statements,) = self._scopes
        body = legalize_bindings(_sequence(statements))
        for definitions in sorted(self._linked):
            body = tirx.AttrStmt(0, "pragma_import_llvm", tvm.ir.StringImm(definitions), body)
        return original.with_body(body).with_attr(PLAIN_LOOPS, True)

    def loop(self, extent: Extent, *, parallel: bool = False) -> AbstractContextManager[Value]:
        return self._loop(extent, tirx.ForKind.PARALLEL if parallel else tirx.ForKind.SERIAL)

    def unrolled(self, extent: int) -> AbstractContextManager[Value]:
        return self._loop(extent, tirx.ForKind.UNROLLED)

    def lanes(self, count: int) -> AbstractContextManager[Value]:
        """A loop that becomes vector instructions. Nothing may be allocated inside it."""
        return self._loop(count, tirx.ForKind.VECTORIZED)

    def strips(self, extent: Extent, width: int) -> Iterator[tuple[Value, Value]]:
        """Covers an axis with vectors and a tail: yields each one's position and lane."""
        extent = extents.plain(extent)
        whole, rest = quotient(extent, width), remainder(extent, width)
        if not _is_zero(whole):
            with self.loop(whole) as strip, self.lanes(width) as lane:
                yield strip * width + lane, lane
        if not _is_zero(rest):
            with self._tail(rest) as lane:
                yield whole * width + lane, lane

    def strip(self, number: Value, width: int, extent: Extent) -> Iterator[Value]:
        """Yields the lanes of one of the strips that cover an axis. The last may be short."""
        whole, rest = quotient(extent, width), remainder(extent, width)
        if not _is_zero(whole):
            with self.when(_is_zero(rest) or number < whole), self.lanes(width) as lane:
                yield lane
        if not _is_zero(rest):
            with self.when(True) if _is_zero(whole) else self.otherwise(), self._tail(rest) as lane:
                yield lane

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        self._scopes.append([])
        yield
        body = _sequence(self._scopes.pop())
        if condition is not False:
            self._emit(body if condition is True else tirx.IfThenElse(condition, body, None))

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """Follows a `when`."""
        branch = self._scopes[-1].pop()
        self._scopes.append([])
        yield
        body = _sequence(self._scopes.pop())
        self._emit(tirx.IfThenElse(branch.condition, branch.then_case, body))

    def local(self, size: int, dtype: str = "float32") -> Buffer:
        """A small buffer on the stack. It lives in registers if every index is a constant."""
        buffer = tirx.decl_buffer([index(size)], dtype, "local", scope="local", layout=None)
        # TVM would otherwise take it from the heap, as its scope is not global.
        self._emit(tirx.AllocBuffer(buffer, {"disable_lower_builtin": tirx.const(1, "int32")}))
        return buffer

    def aligned_local(self, size: int, dtype: str, lanes: int) -> Buffer:
        """One that stays in memory. TVM aligns scalars to 16 bytes, less than a vector."""
        vectors = self.local(size // lanes, f"{dtype}x{lanes}")
        buffer = tirx.decl_buffer([index(size)], dtype, "local", scope="local", layout=None)
        self._emit(tirx.DeclBuffer(buffer, data=vectors.data))
        return buffer

    def workspace(self, size: Extent, dtype: str = "float32") -> Buffer:
        """A buffer from the calling thread's pool."""
        size = index(size) if extents.is_static(size) else tirx.max(size, index(1))
        buffer = tirx.decl_buffer([size], dtype, "workspace", layout=None)
        self._emit(tirx.AllocBuffer(buffer))
        return buffer

    def keep(self, value: Value) -> Value:
        """Computes a scalar once. TVM's simplifier, which is slow on divisions, sees no further."""
        value = extents.plain(value)
        if isinstance(value, int):
            return value
        return load(self.cell(value, str(value.ty.dtype)), 0)

    def cell(self, value: Value, dtype: str = "int64") -> Buffer:
        """A variable, at position 0."""
        cell = self.local(1, dtype)
        self.store(cell, 0, value)
        return cell

    def unravel(self, position: Value, shape: Sequence[Extent]) -> list[Value]:
        return [self.keep(part) for part in unravel(position, shape)]

    def store(self, buffer: Buffer, position: Value, value: Value) -> None:
        if isinstance(value, int | float):
            value = tirx.const(value, str(buffer.dtype))
        self._emit(tirx.BufferStore(buffer, value, _flat(buffer, position)))

    def fill(self, buffer: Buffer, count: int, value: float) -> None:
        with self.lanes(count) as lane:
            self.store(buffer, lane, value)

    def fold_lanes(self, buffer: Buffer, count: int, combine: Any) -> Value:
        """Combines the values of a local buffer by halves. `count` is a power of two."""
        while count > 1:
            count //= 2
            with self.lanes(count) as lane:
                self.store(buffer, lane, combine(load(buffer, lane), load(buffer, lane + count)))
        return self.keep(load(buffer, 0))

    def prefetch(self, buffer: Buffer, position: Value) -> None:
        """The position may lie outside the buffer."""
        hints = [tirx.const(h, "int32") for h in (_PREFETCH_FOR_READING, _KEEP_IN_L2, _DATA_CACHE)]
        address = tirx.address_of(load(buffer, position))
        self._emit(tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", address, *hints)))

    def link(self, definitions: str) -> None:
        """Functions in LLVM's own language, which are inlined where the kernel calls them."""
        self._linked.add(definitions)

    def _tail(self, count: Extent) -> AbstractContextManager[Value]:
        return self.lanes(count) if isinstance(count, int) else self.loop(count)

    @contextmanager
    def _loop(self, extent: Extent, kind: tirx.ForKind) -> Iterator[Value]:
        if extents.is_one(extent):
            yield 0
            return
        counter = tirx.Var(f"i{len(self._scopes)}", "int64")
        self._scopes.append([])
        yield counter
        body = _sequence(self._scopes.pop())
        self._emit(tirx.For(counter, index(0), index(extent), kind, body))

    def _emit(self, statement: tirx.Stmt) -> None:
        self._scopes[-1].append(statement)


def index(value: Value) -> tirx.Expr:
    return extents.as_expression(value)


def load(buffer: Buffer, position: Value) -> tirx.Expr:
    return tirx.BufferLoad(buffer, _flat(buffer, position))


def load_wide(buffer: Buffer, position: Value) -> tirx.Expr:
    return load(buffer, position).astype("float32")


def vector(position: Value, lanes: int) -> tirx.Expr:
    """Adjacent positions, for a vector that is written out and not made by `Code.lanes`."""
    return tirx.Ramp(index(position), index(1), lanes)


def shuffle(vectors: Sequence[tirx.Expr], picks: Sequence[int]) -> tirx.Expr:
    return tirx.Shuffle(list(vectors), [tirx.const(pick, "int32") for pick in picks])


def position_in(buffer: Buffer, indices: Sequence[Value]) -> Value:
    position = index(0)
    for size, place in zip(buffer.shape, indices, strict=True):
        position = position * size + place
    return position


def shape_of(buffer: Buffer) -> list[Extent]:
    return [extents.plain(size) for size in buffer.shape]


def quotient(value: Value, divisor: Value) -> Value:
    """Of numbers that are not negative, which spares the corrections of a floored division."""
    if isinstance(value, int) and isinstance(divisor, int):
        return value // divisor
    return extents.plain(tirx.truncdiv(index(value), index(divisor)))


def remainder(value: Value, divisor: Value) -> Value:
    if isinstance(value, int) and isinstance(divisor, int):
        return value % divisor
    return extents.plain(tirx.truncmod(index(value), index(divisor)))


def parts(value: Value, size: int) -> Value:
    """How many parts of this size cover the value."""
    return quotient(value + (size - 1), size)


def least(left: Value, right: Value) -> Value:
    return extents.plain(tirx.min(index(left), index(right)))


def unravel(position: Value, shape: Sequence[Extent]) -> list[Value]:
    """The index in a row-major array of this shape that has this flat position."""
    found = []
    for axis in reversed(range(len(shape))):
        if all(map(extents.is_one, shape[:axis])):
            found.append(0 if extents.is_one(shape[axis]) else position)
            position = 0
        else:
            found.append(remainder(position, shape[axis]))
            position = quotient(position, shape[axis])
    return found[::-1]


def fma(left: Value, right: Value, addend: Value) -> tirx.Expr:
    operands = [
        tirx.const(item, "float32") if isinstance(item, int | float) else item
        for item in (left, right, addend)
    ]
    return tirx.call_intrin(str(operands[0].ty.dtype), "tirx.fma", *operands)


def _is_zero(extent: Extent) -> bool:
    return isinstance(extent, int) and extent == 0


def _flat(buffer: Buffer, position: Value) -> list[tirx.Expr]:
    # Flattening makes this the position itself, and nothing checks an index against its own axis.
    rank = len(buffer.shape)
    return [index(0)] * (rank - 1) + [index(position)] if rank else []


def _sequence(statements: Sequence[tirx.Stmt]) -> tirx.Stmt:
    if not statements:
        return tirx.Evaluate(index(0))
    return statements[0] if len(statements) == 1 else tirx.SeqStmt(list(statements))
