"""Symbolic sizes, as polynomials in a canonical form.

TVM's simplifier cannot cancel `batch * length * 384` by `length * batch`, which every reshape to
-1 needs, so sizes are worked out here and become TVM expressions only when they are emitted.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import Any, TypeAlias

from tvm import tirx

# No tensor is this long, so a slice to the largest integer is known to end at the tensor's end.
LARGEST = 2**31 - 2

Number: TypeAlias = int | Fraction
Dim: TypeAlias = "int | Size"
_serial = itertools.count()


@dataclass(eq=False)
class Symbol:
    name: str
    low: int = 1
    high: int = LARGEST
    order: int = field(default_factory=_serial.__next__)

    @cached_property
    def var(self) -> tirx.Var:
        return tirx.Var(self.name, "int64")

    @property
    def size(self) -> Size:
        return Size({(self,): 1})

    @property
    def key(self) -> str:
        return f"#{self.order:09}"

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Operation:
    """What a polynomial cannot express: `floordiv`, `min` or `max`."""

    name: str
    left: Dim
    right: Dim
    _ranges: dict[int, tuple[Number, Number]] = field(default_factory=dict, compare=False)

    @cached_property
    def key(self) -> str:
        return f"{self.name}({_key(self.left)},{_key(self.right)})"

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset(symbols_in(self.left) | symbols_in(self.right))

    @cached_property
    def zero(self) -> Size | None:
        """If this is `n // 2`, the size `n // 2 + (n + 1) // 2 - n`."""
        if self.name != "floordiv" or not isinstance(self.right, int) or self.right % 2:
            return None
        whole = self.left // (self.right // 2)
        zero = _sum(Size({(self,): 1}), (whole + 1) // 2, -whole)
        return zero if isinstance(zero, Size) else None

    @property
    def range(self) -> tuple[Number, Number]:
        """Worked out again when a symbol's `low` has risen."""
        lows = sum(symbol.low for symbol in self.symbols)
        if lows not in self._ranges:
            self._ranges[lows] = self._range()
        return self._ranges[lows]

    def _range(self) -> tuple[Number, Number]:
        (a, b), (c, d) = bounds(self.left), bounds(self.right)
        if self.name == "floordiv":
            corners = [x // max(y, 1) for x in (a, b) for y in (c, d)]
            return min(corners), max(corners)
        pick = min if self.name == "min" else max
        return pick(a, c), pick(b, d)

    def __str__(self) -> str:
        if self.name != "floordiv":
            return f"{self.name}({self.left}, {self.right})"
        left, right = (f"({x})" if " " in str(x) else x for x in (self.left, self.right))
        return f"({left} // {right})"


Atom: TypeAlias = Symbol | Operation
Terms: TypeAlias = Mapping[tuple[Atom, ...], Number]


class Size:
    """A sum of products of atoms. A size without atoms is a plain number instead."""

    def __init__(self, terms: Terms) -> None:
        ordered = sorted(terms, key=lambda atoms: (not atoms, [atom.key for atom in atoms]))
        self.terms = {atoms: terms[atoms] for atoms in ordered}

    def __hash__(self) -> int:
        return hash(tuple(self.terms.items()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.terms == other.terms

    def __add__(self, other: Dim | Fraction) -> Dim:
        return _shortened(_sum(self, other))

    def __mul__(self, other: Dim | Fraction) -> Dim:
        total: dict[tuple[Atom, ...], Number] = {}
        for (a, x), (b, y) in itertools.product(self.terms.items(), _terms(other).items()):
            atoms = tuple(sorted(a + b, key=lambda atom: atom.key))
            total[atoms] = total.get(atoms, 0) + x * y
        return _make(total)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim | Fraction) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floordiv(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floordiv(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __repr__(self) -> str:
        parts = [
            " * ".join(map(str, atoms if factor == 1 and atoms else (factor, *atoms)))
            for atoms, factor in self.terms.items()
        ]
        return " + ".join(parts).replace("+ -1 * ", "- ").replace("+ -", "- ")


def _terms(size: Dim | Fraction) -> Terms:
    return size.terms if isinstance(size, Size) else {(): size}


def _key(size: Dim) -> str:
    return str([([atom.key for atom in atoms], str(k)) for atoms, k in _terms(size).items()])


def _make(terms: Terms) -> Any:
    kept = {atoms: int(k) if k.denominator == 1 else k for atoms, k in terms.items() if k}
    return Size(kept) if any(kept) else kept.get((), 0)


def _sum(*sizes: Dim | Fraction) -> Dim:
    total: dict[tuple[Atom, ...], Number] = {}
    for atoms, factor in itertools.chain(*(_terms(size).items() for size in sizes)):
        total[atoms] = total.get(atoms, 0) + factor
    return _make(total)


def _shortened(size: Dim) -> Dim:
    """By `n == n // 2 + (n + 1) // 2`. Halving with padding gives `n - n // 2`, whose bounds would
    be of no use."""

    def length(each: Dim) -> int:
        return sum(map(bool, _terms(each)))

    for atoms, factor in _terms(size).items() if length(size) > 1 else ():
        atom = atoms[0] if len(atoms) == 1 else None
        if isinstance(atom, Operation) and atom.zero:
            other = _sum(size, atom.zero * -factor)
            if length(other) < length(size):
                return _shortened(other)
    return size


def _operation(name: str, left: Dim, right: Dim) -> Dim:
    atom = Operation(name, left, right)
    low, high = atom.range
    return int(low) if low == high else Size({(atom,): 1})


def atom_of(size: Dim) -> Atom | None:
    """The atom, if the size is one and nothing more."""
    (atoms, factor), *others = _terms(size).items()
    return atoms[0] if len(atoms) == 1 and factor == 1 and not others else None


def symbols_in(size: Dim) -> set[Symbol]:
    found: set[Symbol] = set()
    for atom in itertools.chain(*_terms(size)):
        found |= {atom} if isinstance(atom, Symbol) else atom.symbols
    return found


def denominator(size: Dim | Fraction) -> int:
    return math.lcm(*(factor.denominator for factor in _terms(size).values()))


def bounds(size: Dim) -> tuple[Number, Number]:
    low: Number = 0
    high: Number = 0
    for atoms, factor in _terms(size).items():
        ends = [factor]
        for atom in atoms:
            reach = (atom.low, atom.high) if isinstance(atom, Symbol) else atom.range
            ends = [end * limit for end in (min(ends), max(ends)) for limit in reach]
        low, high = low + min(ends), high + max(ends)
    return low, high


def at_most(a: Dim, b: Any) -> bool:
    """Whether a <= b is certain."""
    gap = b - a
    if bounds(gap)[0] >= 0:
        return True
    # Intervals lose the tie between `n` and `min(n, 8)` or `n // 2`: try what each atom implies.
    for atoms, factor in _terms(gap).items():
        atom = atoms[0] if len(atoms) == 1 else None
        if not isinstance(atom, Operation):
            continue
        rest = gap - Size({atoms: factor})
        if atom.name != "floordiv":
            either = (atom.name == "max") == (factor > 0)
            sides = (at_most(0, rest + side * factor) for side in (atom.left, atom.right))
            return any(sides) if either else all(sides)
        if isinstance(atom.right, int):
            lost = atom.right - 1 if factor > 0 else 0
            # A whole number that is above -1 is at least 0.
            slack = atom.right - 1 if denominator(gap) == 1 else 0
            return at_most(-slack, rest * atom.right + (atom.left - lost) * factor)
    return False


def minimum(a: Dim, b: Dim) -> Dim:
    if at_most(a, b):
        return a
    return b if at_most(b, a) else _operation("min", *sorted((a, b), key=_key))


def maximum(a: Dim, b: Dim) -> Dim:
    if at_most(a, b):
        return b
    return a if at_most(b, a) else _operation("max", *sorted((a, b), key=_key))


def less(a: Dim, b: Dim) -> Dim:
    """One where a < b, else zero."""
    gap = b - a
    return minimum(maximum(gap * denominator(gap), 0), 1)


def equal(a: Dim, b: Dim) -> Dim:
    return 1 - less(a, b) - less(b, a)


def product(sizes: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for size in sizes:
        total = total * size
    return total


def ceildiv(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


def exact_quotient(a: Dim, b: Dim) -> Dim | None:
    """a / b as a polynomial, perhaps with fractions, if there is one."""

    def leading(size: Dim) -> tuple[tuple[Atom, ...], Number]:
        return max(_terms(size).items(), key=lambda t: (len(t[0]), [atom.key for atom in t[0]]))

    quotient: Dim = 0
    atoms, factor = leading(b)
    while a != 0:
        top, top_factor = leading(a)
        if not factor or Counter(atoms) - Counter(top):
            return None
        left = tuple((Counter(top) - Counter(atoms)).elements())
        step = _make({left: Fraction(top_factor) / factor})
        quotient, a = quotient + step, a - step * b
    return quotient


def _floordiv(a: Dim, b: Dim) -> Dim:
    if isinstance(b, Size):
        quotient = exact_quotient(a, b)
        if quotient is not None:
            return quotient // 1
        return _operation("floordiv", -a, -b) if at_most(b, 0) else _operation("floordiv", a, b)
    scaled = _terms(a * (1 / Fraction(b)))
    inexact = [factor for atoms, factor in scaled.items() if atoms and factor.denominator > 1]
    if inexact and max(inexact) < 0:
        # Padding to a multiple gives -n // 4. As -n + 3 * n // 4, it would have no useful bounds.
        common = denominator(_make(scaled))
        return -ceildiv(_make(scaled) * -common, common)
    whole = _make({atoms: math.floor(factor) for atoms, factor in scaled.items()})
    fraction = _make({atoms: factor % 1 for atoms, factor in scaled.items()})
    if not isinstance(fraction, Size):
        return whole
    offset = fraction.terms.get((), 0)
    divisor = denominator(fraction - offset)
    rest, offset = (fraction - offset) * divisor, math.floor(offset * divisor)
    inner = atom_of(rest)
    if isinstance(inner, Operation) and inner.name == "floordiv" and isinstance(inner.right, int):
        return whole + (inner.left + offset * inner.right) // (inner.right * divisor)
    return whole + _operation("floordiv", rest + offset, divisor)


_TO_TVM = {"floordiv": tirx.floordiv, "min": tirx.Min, "max": tirx.Max}


def to_tvm(size: Dim, variables: Mapping[Symbol, tirx.Var] | None = None) -> tirx.Expr:
    if isinstance(size, int):
        return tirx.IntImm("int64", size)
    total = tirx.IntImm("int64", 0)
    for atoms, factor in _terms(size).items():
        term = tirx.IntImm("int64", 1)
        for atom in atoms:
            if isinstance(atom, Symbol):
                term = term * (variables[atom] if variables else atom.var)
            else:
                sides = (to_tvm(side, variables) for side in (atom.left, atom.right))
                term = term * _TO_TVM[atom.name](*sides)
        term = term * tirx.IntImm("int64", abs(factor))
        total = total + term if factor > 0 else total - term
    return total


def substitute(size: Dim, sizes: Mapping[str, Dim]) -> Dim:
    """Replaces each symbol by the entry under its name."""

    def value(atom: Atom) -> Dim:
        if isinstance(atom, Symbol):
            return sizes[atom.name]
        left, right = substitute(atom.left, sizes), substitute(atom.right, sizes)
        if atom.name == "floordiv":
            return left // (right or 1)  # As in a library, which then refuses such sizes.
        return (minimum if atom.name == "min" else maximum)(left, right)

    return sum(product(map(value, atoms)) * factor for atoms, factor in _terms(size).items())  # type: ignore[misc]
