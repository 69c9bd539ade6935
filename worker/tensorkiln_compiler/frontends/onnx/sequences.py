"""ONNX's operators on sequences and optionals."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tensorkiln_compiler.frontends.graph import control, dims, faults, movement
from tensorkiln_compiler.frontends.graph.constraints import require
from tensorkiln_compiler.frontends.graph.dims import Dim
from tensorkiln_compiler.frontends.graph.indexing import check_range, from_start, take
from tensorkiln_compiler.frontends.graph.movement import concat, move_axis, reshape, squeeze, stack
from tensorkiln_compiler.frontends.graph.reading import read_sizes
from tensorkiln_compiler.frontends.graph.reductions import reduce
from tensorkiln_compiler.frontends.graph.sequences import (
    Items,
    Pieces,
    chain,
    length_of,
    split_evenly,
)
from tensorkiln_compiler.frontends.graph.value import Invalid, Value, constant
from tensorkiln_compiler.frontends.onnx.table import OnnxNode, Subgraph, convert_all, converts


@dataclass(frozen=True, eq=False)
class Maybe:
    """An optional that may hold nothing, as a sequence of at most one tensor. An optional that is
    known to hold something is that thing itself."""

    items: Items


@converts("SplitToSequence")
def _split(x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1) -> Items:
    axis = x.axis(axis)
    if split and split.rank and isinstance(split.size, int):
        return movement.split(x, axis, read_sizes(split))
    if split and split.rank:
        lengths = split.to("int64")
        faults.check_between(lengths, x.shape[axis], "splits off a part that does not fit")
        is_wrong = reduce("sum", lengths, None).differs(x.shape[axis])
        faults.forbid(is_wrong, "splits into parts that do not add up to the whole")
        return Pieces(move_axis(x, axis, 0), axis, lengths)
    size, each = x.shape[axis], read_sizes(split)[0] if split else 1
    require(1, each, "splits into parts of no size")
    count, keeps = dims.ceildiv(size, each), keepdims or split
    if not isinstance(count, int):
        return split_evenly(x, axis, each) if keeps else Pieces(move_axis(x, axis, 0))
    parts = movement.split(x, axis, [*[each] * (count - 1), size - each * (count - 1)])
    return parts if keeps else [squeeze(part, axis) for part in parts]


def _place(position: Value, count: Dim, may_be_end: bool = False) -> Dim:
    """From the front."""
    position = from_start(reshape(position, []), count)
    check_range(position, count + may_be_end, wraps=False)
    return read_sizes(position)[0]


@converts("SequenceAt")
def _at(items: Items, position: Value) -> Value:
    if isinstance(items, list) and position.is_constant:
        if not -len(items) <= position.scalar < len(items):
            raise Invalid(f"a sequence of {len(items)} has no item {position.scalar}")
        return items[int(position.scalar)]
    pieces = chain([items])
    if pieces.axis is not None:
        return pieces.item(_place(position, pieces.count))
    check_range(position, pieces.count)
    return take(pieces.rows, reshape(position, []), 0)


def _spliced(items: Items, start: Dim, removed: int, added: list[Value]) -> Items:
    if isinstance(items, list) and isinstance(start, int):
        return [*items[:start], *added, *items[start + removed :]]
    if isinstance(items, list) and not items:
        return added
    pieces, stop = chain([items]), start + removed
    if start == pieces.count:
        return chain([pieces, added])
    return chain([pieces.part(0, start), added, pieces.part(stop, pieces.count - stop)])


@converts("SequenceInsert")
def _insert(items: Items, item: Value, position: Value | None = None) -> Items:
    count = length_of(items)
    return _spliced(items, _place(position, count, True) if position else count, 0, [item])


@converts("SequenceErase")
def _erase(items: Items, position: Value | None = None) -> Items:
    return _spliced(items, _place(position or constant(-1), length_of(items)), 1, [])


@converts("ConcatFromSequence")
def _join(items: Items, *, axis: int, new_axis: int = 0) -> Value:
    if isinstance(items, Pieces):
        return items.joined(axis, bool(new_axis))
    if not items:
        raise Invalid("it joins a sequence of no tensors")
    return (stack if new_axis else concat)(items, axis)


@converts("SequenceMap")
def _map(*operands: Any, body: Subgraph, node: OnnxNode) -> tuple[Items, ...]:
    def row(number: Dim) -> list[Value]:
        at = constant(number, "int64")
        return body(*[x if isinstance(x, Value) else _at(x, at) for x in operands])

    count = length_of(operands[0])
    if isinstance(count, int):
        rows = [row(number) for number in range(count)]
        return tuple([each[column] for each in rows] for column in range(len(node.outputs)))
    go = constant(True)
    return tuple(map(Pieces, control.loop(count, go, [], lambda at, _: (go, [], row(at)))[1]))


@converts("OptionalHasElement")
def _has_element(x: Any = None) -> Value:
    count = length_of(x.items) if isinstance(x, Maybe) else int(x is not None)
    return constant(count, "int64") > 0


@converts("OptionalGetElement")
def _element(x: Any) -> Any:
    if not isinstance(x, Maybe):
        return x
    if isinstance(x.items, list):
        raise Invalid("it reads an optional that holds nothing")
    require(1, x.items.count, "reads an optional that holds nothing")
    return x.items.item(0)


convert_all(
    {
        "SequenceEmpty": lambda *, dtype=1: [],
        "SequenceConstruct": lambda *items: list(items),
        "SequenceLength": lambda items: constant(length_of(items), "int64"),
        "Optional": lambda x=None, *, type=None: Maybe([]) if x is None else x,
    }
)
