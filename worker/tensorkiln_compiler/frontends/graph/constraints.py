"""What a model needs of its sizes: proved now, learned about its inputs, or tested at each call."""

from __future__ import annotations

import itertools
import operator
from typing import Any

import tvm_ffi

from tensorkiln_compiler.frontends.graph import dims
from tensorkiln_compiler.frontends.graph.builder import Retry, current
from tensorkiln_compiler.frontends.graph.dims import Dim, Operation, Size, Symbol
from tensorkiln_compiler.frontends.graph.requirements import Requirement, about, relation
from tensorkiln_compiler.frontends.graph.value import Invalid, Value
from tensorkiln_compiler.ir import host_calls
from tensorkiln_compiler.ir.host_calls import NUMBER

_FARTHEST_LOW = 1024


class Learned(Retry):
    """The model works only if a symbol of its inputs is tied down; conversion starts again."""

    def __init__(self, name: str, same_as: Dim | None = None, high: int | None = None):
        self.name, self.same_as, self.high = name, same_as, high
        self.node = current().node


def unify(a: Dim, b: Dim) -> Dim:
    """The size that two sizes must both be. Use `conform` to hold a tensor to it."""
    if a == b:
        return a
    graph = current()
    if dims.at_most(a + 1, b) or dims.at_most(b + 1, a):
        raise Invalid(f"sizes {a} and {b} must be equal")
    if graph.is_outermost:
        _learn(a, b)
    if dims.symbols_in(a) | dims.symbols_in(b) <= graph.input_symbols and (a, b) not in graph.ties:
        graph.ties += [(a, b), (b, a)]
        problem = f"needs two sizes to be equal, but they are {NUMBER} and {NUMBER}"
        insist(relation(a, operator.eq, b, about(graph.node, problem), [a, b]))
    return min(a, b, key=lambda size: (isinstance(size, Size), len(str(size))))


def _learn(a: Dim, b: Dim) -> None:
    graph = current()
    for first, second in ((a, b), (b, a)):
        symbol, other = dims.atom_of(first), dims.atom_of(second)
        if not isinstance(symbol, Symbol) or symbol not in graph.open_symbols:
            continue
        is_later = isinstance(other, Symbol) and other.order > symbol.order
        if dims.symbols_in(second) <= graph.open_symbols - {symbol} and not is_later:
            raise Learned(symbol.name, same_as=second)
        if isinstance(other, Operation) and other.name == "min":
            limit = other.left if other.right == first else other.right
            if first in (other.left, other.right) and isinstance(limit, int):
                raise Learned(symbol.name, high=limit)
    for symbol in dims.symbols_in(a - b) & graph.open_symbols:
        factor = dims.exact_quotient(a - b - (offset := _constant_term(a - b)), symbol.size)
        if isinstance(factor, int) and offset % factor == 0:
            raise Learned(symbol.name, same_as=-offset // factor)


def _constant_term(size: Dim) -> Any:
    return size.terms.get((), 0) if isinstance(size, Size) else size


def require(lesser: Dim, greater: Dim, problem: str, *numbers: Dim) -> None:
    """Has a call fail unless one size is at most another.

    `problem` completes "Node 'name' ...", and holds NUMBER for each of `numbers`.
    """
    graph = current()
    if ("required", greater - lesser) in graph.memo:
        return
    graph.memo["required", greater - lesser] = True
    if dims.at_most(lesser, greater):
        return
    if graph.is_outermost and not any(map(dims.symbols_in, (lesser, greater, *numbers))):
        raise Invalid(
            relation(lesser, operator.le, greater, f"it {problem}", numbers).complaint({})
        )
    insist(relation(lesser, operator.le, greater, about(graph.node, problem), numbers))


def insist(requirement: Requirement) -> None:
    graph = current()
    if not is_known_on_entry(requirement.symbols):
        graph.bind(host_calls.check_sizes([requirement.size_test()]))
    elif not any(tvm_ffi.structural_equal(requirement.test, r.test) for r in graph.requirements):
        graph.requirements.append(requirement)
        _raise_low(requirement)


def _raise_low(requirement: Requirement) -> None:
    """No kernel sees a size that fails. Knowing that an image is at least as large as a window
    keeps `min` and `max` out of all later sizes, where they would pile up."""
    if len(requirement.symbols) == 1:
        (symbol,) = requirement.symbols
        sizes = range(symbol.low, min(symbol.low + _FARTHEST_LOW, symbol.high))
        symbol.low = next((s for s in sizes if requirement.holds({symbol.name: s})), symbol.low)


def is_known_on_entry(symbols: set[Symbol]) -> bool:
    """Whether every call gets to this point, with these sizes from its inputs."""
    graph = current()
    return graph.is_outermost and symbols <= graph.input_symbols


def require_below(size: Dim, limit: Dim) -> None:
    """Bounds a symbol of the inputs, if `size` is that symbol plus a number."""
    graph = current()
    for symbol in dims.symbols_in(size) & graph.open_symbols if graph.is_outermost else ():
        high = limit - 1 - (size - symbol.size)
        if isinstance(high, int) and symbol.low <= high < symbol.high:
            raise Learned(symbol.name, high=high)


def expect(size: Dim, usual: Dim) -> None:
    """Has seeded inputs keep to a relation that the library does not require."""
    graph = current()
    symbol = dims.atom_of(size)
    if not isinstance(symbol, Symbol) or symbol not in graph.open_symbols:
        return
    if dims.symbols_in(usual) <= graph.open_symbols - {symbol}:
        graph.usual[symbol.name] = dims.minimum(usual, symbol.high)


def note_index(indices: Value, limit: Dim) -> None:
    graph = current()
    smallest = max(int(dims.bounds(limit)[0]), 1)
    for name in indices.sources:
        known = graph.traits.index_limits.get(name, smallest)
        graph.traits.index_limits[name] = min(known, smallest)


def note_comparison(condition: Value) -> None:
    """Has seeded inputs take a path that an input such as a sample rate must equal a number for."""
    name, *operands = condition.origin or ("",)
    for given, number in itertools.permutations(operands) if name == "equal" else ():
        if given.size == 1 and len(given.sources) == 1 and isinstance(number.scalar, int):
            (source,) = given.sources
            current().traits.compared.setdefault(source, set()).add(number.scalar)
