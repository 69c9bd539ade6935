"""Bounds on the entries of an integer tensor, from how it was made. They spare a check."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from tensorkiln_compiler.frontends.graph import dims
from tensorkiln_compiler.frontends.graph.builder import current
from tensorkiln_compiler.frontends.graph.dims import Dim
from tensorkiln_compiler.frontends.graph.value import Value
from tensorkiln_compiler.ir.dtypes import highest, lowest

_DEEPEST = 16


class Span(NamedTuple):
    low: Dim
    high: Dim
    # Whether both ends occur, unless the tensor is empty.
    exact: bool = False

    def within(self, low: Dim, high: Dim) -> bool:
        return dims.at_most(low, self.low) and dims.at_most(self.high, high)


def _product(a: Span, b: Span) -> Span | None:
    is_natural = dims.at_most(0, a.low) and dims.at_most(0, b.low)
    return Span(a.low * b.low, a.high * b.high) if is_natural else None


def _quotient(a: Span, b: Span) -> Span | None:
    is_natural = dims.at_most(0, a.low) and dims.at_most(1, b.low)
    return Span(a.low // b.high, a.high // b.low) if is_natural else None


_BINARY: dict[str, Callable[[Span, Span], Span | None]] = {
    "add": lambda a, b: Span(a.low + b.low, a.high + b.high),
    "subtract": lambda a, b: Span(a.low - b.high, a.high - b.low),
    "multiply": _product,
    "divide": _quotient,
    "floor_divide": _quotient,
    "floor_mod": lambda a, b: Span(0, b.high - 1) if dims.at_most(1, b.low) else None,
    "minimum": lambda a, b: Span(dims.minimum(a.low, b.low), dims.minimum(a.high, b.high)),
    "maximum": lambda a, b: Span(dims.maximum(a.low, b.low), dims.maximum(a.high, b.high)),
}


def span(x: Value, depth: int = _DEEPEST) -> Span:
    """The whole range of its type, where nothing more is known."""
    memo = current().memo
    if ("span", x) not in memo:
        whole = Span(_end(lowest(x.dtype)), _end(highest(x.dtype)))
        found = None if x.is_float or x.size == 0 or not depth else _derive(x, depth - 1)
        # Beyond its type, arithmetic wraps round. No size is that large.
        numbers = [end for end in (found or whole)[:2] if isinstance(end, int)]
        fits = all(Span(number, number).within(whole.low, whole.high) for number in numbers)
        memo["span", x] = found if found and fits else whole
    return memo["span", x]


def note_picked(result: Value, x: Value) -> None:
    """`result` holds some of the entries of `x`."""
    if not x.is_float:
        current().memo["span", result] = span(x)._replace(exact=False)


def _end(limit: Any) -> int:
    return int(max(min(limit, 2**64), -(2**64)))


def _derive(x: Value, depth: int) -> Span | None:
    if x.is_constant:
        return Span(int(x.array().min()), int(x.array().max()), True)
    if x.data is not None:
        return Span(x.data.item(), x.data.item(), True) if x.size == 1 else None
    name, *operands = x.origin or ("",)
    if name == "iota":
        return Span(0, operands[0] - 1, True)
    if name in ("reshape", "permute", "expand", "cast"):
        return span(operands[0], depth)
    if name == "slice":
        return span(operands[0], depth)._replace(exact=False)
    if name == "where":
        yes, no = (span(each, depth) for each in operands[1:])
        return Span(dims.minimum(yes.low, no.low), dims.maximum(yes.high, no.high))
    if name not in _BINARY:
        return None
    a, b = (span(each, depth) for each in operands)
    found = _BINARY[name](a, b)
    # Each of these only rises or only falls, so with one operand fixed it takes ends to ends.
    exact = a.exact and b.exact and (a.low == a.high or b.low == b.high) and name != "floor_mod"
    return found and found._replace(exact=exact)
