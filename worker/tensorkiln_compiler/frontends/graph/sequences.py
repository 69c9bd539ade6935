"""Sequences of tensors whose length only a call knows. One of a known length is a Python list."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tensorkiln_compiler.frontends.graph import dims, faults
from tensorkiln_compiler.frontends.graph.builder import current
from tensorkiln_compiler.frontends.graph.calls import conform
from tensorkiln_compiler.frontends.graph.constraints import require
from tensorkiln_compiler.frontends.graph.dims import Dim, Symbol
from tensorkiln_compiler.frontends.graph.elementwise import minimum
from tensorkiln_compiler.frontends.graph.movement import (
    concat,
    flatten,
    full,
    iota,
    move_axis,
    narrow,
    replaced,
    reshape,
    squeeze,
    unsqueeze,
)
from tensorkiln_compiler.frontends.graph.reading import read_sizes
from tensorkiln_compiler.frontends.graph.reductions import reduce
from tensorkiln_compiler.frontends.graph.value import Unsupported, Value

Items: TypeAlias = "list[Value] | Pieces"


@dataclass(frozen=True)
class ItemType:
    """What the items of a sequence have in common. None is a size in which they may differ."""

    shape: tuple[Dim | None, ...]
    dtype: str

    @property
    def ragged_axis(self) -> int | None:
        if self.shape.count(None) > 1:
            raise Unsupported("keeps a sequence whose tensors may differ in more than one size")
        return self.shape.index(None) if None in self.shape else None

    def joined(self, other: ItemType, visible: set[Symbol]) -> ItemType:
        if (len(self.shape), self.dtype) != (len(other.shape), other.dtype):
            raise Unsupported("keeps a sequence whose tensors differ in rank or type")
        shape = (
            a if a is not None and a == b and dims.symbols_in(a) <= visible else None
            for a, b in zip(self.shape, other.shape, strict=True)
        )
        return ItemType(tuple(shape), self.dtype)


@dataclass(frozen=True, eq=False)
class Pieces:
    """The items stacked. If they differ along `axis`, that comes first, and they are joined."""

    rows: Value
    axis: int | None = None
    lengths: Value | None = None

    @property
    def count(self) -> Dim:
        return (self.lengths or self.rows).shape[0]

    @property
    def type(self) -> ItemType:
        shape: list[Dim | None] = list(self.rows.shape[1:])
        if self.axis is not None:
            shape.insert(self.axis, None)
        return ItemType(tuple(shape), self.rows.dtype)

    @property
    def tensors(self) -> list[Value]:
        return [self.rows, self.lengths] if self.lengths else [self.rows]

    def part(self, start: Dim, count: Dim) -> Pieces:
        if self.lengths is None:
            return Pieces(narrow(self.rows, 0, start, count))
        before, own = narrow(self.lengths, 0, 0, start), narrow(self.lengths, 0, start, count)
        first, size = (read_sizes(reduce("sum", each, None))[0] for each in (before, own))
        return Pieces(narrow(self.rows, 0, first, size), self.axis, own)

    def item(self, place: Dim) -> Value:
        rows = self.part(place, 1).rows
        return squeeze(rows, 0) if self.axis is None else move_axis(rows, 0, self.axis)

    def stacked(self) -> Value:
        """A call fails if the items turn out to differ."""
        if self.lengths is None or self.axis is None:
            return self.rows
        each = self.rows.shape[0] // dims.maximum(self.count, 1)
        faults.forbid(self.lengths.differs(each), "joins tensors of different shapes")
        rows = conform(self.rows, [self.count * each, *self.rows.shape[1:]])
        return move_axis(reshape(rows, [self.count, each, *rows.shape[1:]]), 1, self.axis + 1)

    def joined(self, axis: int, is_new: bool) -> Value:
        require(1, self.count, "joins a sequence of no tensors")
        axis %= len(self.type.shape) + is_new
        if axis == self.axis and not is_new:
            return move_axis(self.rows, 0, axis)
        moved = move_axis(self.stacked(), 0, axis)
        return moved if is_new else flatten(moved, axis, axis + 2)


def length_of(items: Items) -> Dim:
    return len(items) if isinstance(items, list) else items.count


def common_type(
    sequences: Iterable[Items], visible: set[Symbol], known: ItemType | None = None
) -> ItemType | None:
    """None if there is no item to tell by. A size must be spelt in `visible` symbols."""
    for items in sequences:
        types = [items.type] if isinstance(items, Pieces) else map(_type_of, items)
        for each in types:
            known = (known or each).joined(each, visible)
    return known


def _type_of(item: Value) -> ItemType:
    return ItemType(item.shape, item.dtype)


def chain(sequences: Sequence[Items], wanted: ItemType | None = None) -> Pieces:
    """One after the other, as items of the `wanted` type, or else of their common one."""
    wanted = wanted or common_type(sequences, current().visible)
    if wanted is None:
        raise Unsupported("reads a sequence that is always empty")
    axis, parts = wanted.ragged_axis, []
    for items in sequences:
        own = [items] if isinstance(items, Pieces) else [Pieces(unsqueeze(x, 0)) for x in items]
        parts += [_ragged(each, axis) for each in own]
    if not parts:
        rows = full([0, *[size for size in wanted.shape if size is not None]], 0, wanted.dtype)
        return Pieces(rows, axis, None if axis is None else full([0], 0, "int64"))
    lengths = [part.lengths for part in parts if part.lengths]
    return Pieces(
        concat([part.rows for part in parts], 0), axis, concat(lengths, 0) if lengths else None
    )


def _ragged(pieces: Pieces, axis: int | None) -> Pieces:
    if axis is None or pieces.axis == axis:
        return pieces
    moved = move_axis(pieces.rows, axis + 1, 1)
    return Pieces(flatten(moved, 0, 2), axis, full(moved.shape[:1], moved.shape[1], "int64"))


def split_evenly(x: Value, axis: int, each: Dim) -> Pieces:
    """Into parts of this size, the last of which may be shorter."""
    rows, size = move_axis(x, axis, 0), x.shape[axis]
    count = dims.ceildiv(size, each)
    if count * each == size:
        return Pieces(move_axis(reshape(rows, replaced(rows.shape, 0, count, each)), 1, axis + 1))
    return Pieces(rows, axis, minimum(size - iota(count) * each, each))
