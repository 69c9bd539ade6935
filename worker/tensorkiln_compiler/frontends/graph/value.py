"""A tensor of the model, known at compile time or not."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, Protocol, TypeAlias

import numpy as np
from tvm import relax

from tensorkiln_compiler.frontends.graph import dims
from tensorkiln_compiler.frontends.graph.dims import Dim, Size
from tensorkiln_compiler.ir.dtypes import FLOATS, HALVES

Operand: TypeAlias = "Value | Dim | float"

# A constant may grow to this many elements by folding; beyond it, it is computed at run time.
FOLD_LIMIT = 1 << 22


class Unsupported(Exception):
    """A use of an operator that cannot be compiled. The message completes "The node ..."."""


class Invalid(Exception):
    """A node that breaks its operator's rules, or whose shapes do not fit together."""


class Arithmetic(Protocol):
    """What the operators of a `Value` call. It is `elementwise.py`, which builds on this module."""

    def binary(self, name: str, left: Operand, right: Operand) -> Value: ...

    def unary(self, name: str, x: Value) -> Value: ...

    def cast(self, x: Value, dtype: str) -> Value: ...


_arithmetic: ContextVar[Arithmetic] = ContextVar("arithmetic")


@contextmanager
def computing_with(arithmetic: Arithmetic) -> Iterator[None]:
    token = _arithmetic.set(arithmetic)
    try:
        yield
    finally:
        _arithmetic.reset(token)


def _operator(name: str, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        left, right = (other, self) if reflected else (self, other)
        return _arithmetic.get().binary(name, left, right)

    return apply


@dataclass(eq=False, repr=False)
class Value:
    """Has `data` if it is known at compile time, and `expr` otherwise.

    Data that depends on symbolic sizes is an array of objects: integers, fractions and `Size`s.
    Its operators and `to` work only while a `GraphBuilder` is active.
    """

    shape: tuple[Dim, ...]
    dtype: str
    data: np.ndarray | None = None
    expr: relax.Expr | None = None
    # The operation that made it and its operands, to recognise a formula by.
    origin: tuple[Any, ...] = ()
    # The integer inputs of the model that flow into it.
    sources: frozenset[str] = field(default_factory=frozenset)
    # For a short vector put together at run time, the entries that are known all the same.
    entries: list[Dim | None] | None = None

    __array_ufunc__ = None

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __mod__ = _operator("floor_divide"), _operator("floor_mod")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __and__, __or__ = _operator("bitwise_and"), _operator("bitwise_or")
    __xor__ = _operator("bitwise_xor")
    equals, differs = _operator("equal"), _operator("not_equal")

    def __neg__(self) -> Value:
        return self * -1 if self.is_float else 0 - self

    def __invert__(self) -> Value:
        return _arithmetic.get().unary(
            "logical_not" if self.dtype == "bool" else "bitwise_not", self
        )

    def to(self, dtype: str) -> Value:
        return _arithmetic.get().cast(self, dtype)

    def widened(self) -> Value:
        """In single precision, if it was in half."""
        return self.to("float32") if self.dtype in HALVES else self

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS

    @property
    def is_constant(self) -> bool:
        return self.data is not None and self.data.dtype != object

    @property
    def scalar(self) -> Any:
        """The number, if the value is a constant with one element; else None."""
        return self.data.item() if self.is_constant and self.size == 1 else None  # type: ignore[union-attr]

    def array(self, role: str = "an operand") -> np.ndarray:
        if self.data is None or self.data.dtype == object:
            raise Unsupported(f"needs {role} to be a constant, but it is computed at run time")
        return self.data

    def ints(self, role: str = "an operand") -> list[int]:
        return [int(number) for number in self.array(role).flat]

    def axis(self, axis: int, extra: int = 0) -> int:
        """Counts from the front, in a tensor with `extra` more axes."""
        rank = max(self.rank + extra, 1)
        if not -rank <= axis < rank:
            raise Invalid(f"axis {axis} is out of range for a tensor of rank {self.rank + extra}")
        return axis % rank

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def constant(data: Any, dtype: str | None = None) -> Value:
    """From numbers, arrays or sizes."""
    array = np.asarray(data)
    if array.dtype == object:
        dtype = dtype or "int64"
        if any(isinstance(entry, Size) for entry in array.flat):
            return Value(array.shape, dtype, array)
        if any(isinstance(entry, Fraction) for entry in array.flat):
            array = array.astype(np.float64)
    with np.errstate(all="ignore"):
        array = array.astype(dtype or array.dtype, copy=False)
    return Value(array.shape, array.dtype.name, array)


def derived(result: Value, name: str, source: Value, *options: Any) -> Value:
    """A constant keeps its origin only if it comes from quantized weights: see `steps.py`."""
    if source.origin:
        result.origin = (name, source, *options)
    return result


def as_value(operand: Operand, dtype: str) -> Value:
    return operand if isinstance(operand, Value) else constant(operand, dtype)


def is_static(shape: Sequence[Dim]) -> bool:
    return all(isinstance(size, int) for size in shape)


def may_fold(shape: Sequence[Dim], *operands: Value) -> bool:
    """Whether a result of this shape is worth keeping as a constant."""
    if not is_static(shape) or any(operand.data is None for operand in operands):
        return False
    size = dims.product(shape)
    return size <= FOLD_LIMIT or size <= sum(operand.size for operand in operands)  # type: ignore[operator]


def exact_entries(value: Value) -> np.ndarray | None:
    """The data as objects that mix with sizes, unless that would round differently."""
    if value.data is None or value.data.dtype == object:
        return value.data
    if value.data.size > 64:
        return None
    if not value.is_float:
        return value.data.astype(np.int64).astype(object)
    numbers = value.data.astype(np.float64)
    if not np.isfinite(numbers).all() or (numbers * 1024 % 1).any() or (abs(numbers) > 2**24).any():
        return None
    exact = [int(n) if n % 1 == 0 else Fraction(n) for n in numbers.flat]
    return np.array(exact, object).reshape(numbers.shape)
