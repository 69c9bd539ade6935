"""64-bit integers as pairs of words, with the operators of a `Scalar`; and variables of either."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from tensorkiln_compiler.backends.portable.spirv.builder import Builder, Storage
from tensorkiln_compiler.backends.portable.spirv.scalars import Scalar

_WORD = 2.0**32


@dataclass(frozen=True, eq=False)
class Pair:
    """Both words are of the kind `uint`."""

    low: Scalar
    high: Scalar
    is_signed: bool

    @staticmethod
    def of(builder: Builder, number: int, is_signed: bool) -> Pair:
        low, high = (Scalar.of(builder, "uint", word) for word in (number, number >> 32))
        return Pair(low, high, is_signed)

    @staticmethod
    def widened(value: Scalar, is_signed: bool) -> Pair:
        if value.is_real:
            size = value.call("fabs").call("trunc")
            high = (size * (1 / _WORD)).call("floor")
            whole = Pair((size - high * _WORD).to("uint"), high.to("uint"), is_signed)
            return select(value < 0, -whole, whole)
        high = (value >> 31).to("uint") if value.kind == "int" else value.to("uint").like(0)
        return Pair(value.to("uint"), high, is_signed)

    def to(self, kind: str) -> Scalar:
        if kind == "bool":
            return (self.low | self.high).to(kind)
        if kind in ("int", "uint"):
            return self.low.to(kind)
        size = self._size()
        real = size.high.to(kind) * _WORD + size.low.to(kind)
        return self._is_negative().choose(-real, real)

    def _with(self, low: Scalar, high: Scalar) -> Pair:
        return Pair(low, high, self.is_signed)

    def _signed_high(self) -> Scalar:
        return self.high.to("int") if self.is_signed else self.high

    def _is_negative(self) -> Scalar:
        return self._signed_high() < 0

    def _size(self) -> Pair:
        return replace(select(self._is_negative(), -self, self), is_signed=False)

    def __add__(self, other: Pair) -> Pair:
        low = self.low + other.low
        return self._with(low, self.high + other.high + (low < self.low).to("uint"))

    def __sub__(self, other: Pair) -> Pair:
        borrow = (self.low < other.low).to("uint")
        return self._with(self.low - other.low, self.high - other.high - borrow)

    def __neg__(self) -> Pair:
        return Pair.of(self.low.builder, 0, self.is_signed) - self

    def __mul__(self, other: Pair) -> Pair:
        builder = self.low.builder
        both = builder.type("TypeStruct", builder.type("uint"), builder.type("uint"))
        product = builder.get("UMulExtended", both, self.low.id, other.low.id)
        carried = self.low.emit("CompositeExtract", "uint", product, 1)
        high = carried + self.low * other.high + self.high * other.low
        return self._with(self.low * other.low, high)

    def __truediv__(self, other: Pair) -> Pair:
        """Towards zero."""

        def in_words() -> Pair:
            return self._with(self.low / other.low, self.low.like(0))

        def in_full() -> Pair:
            size = self._with(*_long_division(self._size(), other._size()))
            return select(self._is_negative() ^ other._is_negative(), -size, size)

        key = "quotient", self.is_signed, self.low.id, self.high.id, other.low.id, other.high.id
        is_small = (self.high | other.high).equals(0)
        return self.low.builder.once(key, lambda: either(is_small, in_words, in_full))

    def short_quotient(self, divisor: Pair) -> Pair:
        """For a signed dividend that fits in a word."""
        word = divisor.to("int")
        fits = Pair.widened(word, True).equals(divisor)
        return Pair.widened(fits.choose(self.to("int") / word, 0), True)

    def __mod__(self, other: Pair) -> Pair:
        return self - self / other * other

    def __and__(self, other: Pair) -> Pair:
        return self._with(self.low & other.low, self.high & other.high)

    def __or__(self, other: Pair) -> Pair:
        return self._with(self.low | other.low, self.high | other.high)

    def __xor__(self, other: Pair) -> Pair:
        return self._with(self.low ^ other.low, self.high ^ other.high)

    def __invert__(self) -> Pair:
        return self._with(~self.low, ~self.high)

    def __lshift__(self, other: Pair | Scalar) -> Pair:
        count = other.to("uint")
        step, is_far = count & 31, (count & 32).to("bool")
        low, high = self.low << step, self.high << step | self.low >> 1 >> (31 - step)
        return self._with(is_far.choose(0, low), is_far.choose(low, high))

    def __rshift__(self, other: Pair | Scalar) -> Pair:
        count = other.to("uint")
        step, is_far = count & 31, (count & 32).to("bool")
        low = self.low >> step | self.high << 1 << (31 - step)
        high = (self._signed_high() >> step).to("uint")
        fill = (self._signed_high() >> 31 >> 1).to("uint")
        return self._with(is_far.choose(high, low), is_far.choose(fill, high))

    def __lt__(self, other: Pair) -> Scalar:
        is_lower = self._signed_high() < other._signed_high()
        return is_lower | self.high.equals(other.high) & (self.low < other.low)

    def __le__(self, other: Pair) -> Scalar:
        return ~(other < self)

    def equals(self, other: Pair) -> Scalar:
        return self.low.equals(other.low) & self.high.equals(other.high)

    def differs(self, other: Pair) -> Scalar:
        return ~self.equals(other)


Value = Scalar | Pair
Either = TypeVar("Either", Scalar, Pair)


class Cell:
    """A variable, of the type of the first value that it gets."""

    def __init__(self, first: Value | None = None) -> None:
        self._places: list[int] = []
        if first is not None:
            self.set(first)

    def set(self, value: Value) -> None:
        words = [value.low, value.high] if isinstance(value, Pair) else [value]
        builder = words[0].builder
        if not self._places:
            self._like, self._word = value, words[0]
            self._places = [builder.variable(builder.type(x.kind), Storage.FUNCTION) for x in words]
        for place, word in zip(self._places, words, strict=True):
            builder.do("Store", place, word.id)

    def get(self) -> Any:
        low, *high = (
            self._word.emit_anew("Load", self._word.kind, place) for place in self._places
        )
        return Pair(low, high[0], self._like.is_signed) if isinstance(self._like, Pair) else low


def select(condition: Scalar, then: Either, otherwise: Either) -> Either:
    if isinstance(then, Scalar):
        return condition.choose(then, otherwise)
    low, high = (
        condition.choose(then.low, otherwise.low),
        condition.choose(then.high, otherwise.high),
    )
    return Pair(low, high, then.is_signed)


def either(
    condition: Scalar, then: Callable[[], Either], otherwise: Callable[[], Either]
) -> Either:
    """Computes only one of them."""
    cell = Cell()
    condition.builder.branch(condition.id, lambda: cell.set(then()), lambda: cell.set(otherwise()))
    result: Either = cell.get()
    return result


def _long_division(dividend: Pair, divisor: Pair) -> tuple[Scalar, Scalar]:
    """Of unsigned numbers. The dividend is shifted out as the quotient is shifted in."""
    builder, one = dividend.low.builder, dividend.low.like(1)
    bits, rest, count = Cell(dividend), Cell(Pair.of(builder, 0, False)), Cell(one.like(0))
    with builder.loop(lambda: (count.get() < 64).id):
        before, overflows = bits.get(), (rest.get().high >> 31).to("bool")
        shifted = rest.get() << one | Pair.widened(before.high >> 31, False)
        fits = overflows | (divisor <= shifted)
        rest.set(select(fits, shifted - divisor, shifted))
        bits.set(before << one | Pair.widened(fits, False))
        count.set(count.get() + 1)
    quotient = bits.get()
    return quotient.low, quotient.high
