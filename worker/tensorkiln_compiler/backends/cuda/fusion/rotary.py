"""Recognizes a rotary embedding that turns each head's first half with its second."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from tensorkiln_compiler.backends.cuda.fusion.linear import column_range
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.graph import Graph, Node, permutation
from tensorkiln_compiler.passes.fuse_attention import before_casts

# Half the depths of the heads that a product's tile holds whole.
_DISTANCES = (16, 32, 64)
_STEPS = ("strided_slice", "split", "item", "multiply", "negative", "concat", "add", "subtract")
_MOST_NODES = 16
_SWAP_HEADS = [0, 2, 1, 3]


@dataclass(frozen=True)
class Rotation:
    # The result, as `[batch, length, heads, depth]` or, if `by_head`, with those two swapped.
    node: Node
    by_head: bool
    # The cosines and the sines, which the heads share.
    angles: tuple[Node, Node]

    @property
    def distance(self) -> int:
        return int(self.node.shape[-1]) // 2

    def is_like(self, other: Rotation) -> bool:
        origins = [[_origin(each) for each in turn.angles] for turn in (self, other)]
        shapes = [[n for each in turn.angles for n in turn._rows(each)] for turn in (self, other)]
        return (
            self.distance == other.distance
            and origins[0] == origins[1]
            and extents.same_shape(*shapes)
        )

    def tables(self, graph: Graph, known: dict[object, Node]) -> list[Node]:
        """`known` has those of other layers, so that one that takes a kernel takes only one."""
        found = []
        for each in self.angles:
            key = _origin(each), str(self._rows(each))
            if key not in known or not known[key].users:
                known[key] = graph.reshape(each, self._rows(each))
            found.append(known[key])
        return found

    def like(self, graph: Graph, columns: Node) -> Node:
        """Turned `[batch, length, columns]`, in the shape and type of this result."""
        order = _SWAP_HEADS if self.by_head else range(4)
        heads = graph.reshape(columns, [self.node.shape[axis] for axis in order])
        return graph.cast(graph.permute(heads, order), self.node.dtype)

    def _rows(self, table: Node) -> list[extents.Extent]:
        shape = [1] * (4 - table.rank) + table.shape
        return [shape[0], shape[2 if self.by_head else 1], shape[3]]


def rotation_after(projection: Node) -> Rotation | None:
    """Of `[batch, length, columns]`, if nothing else reads it."""
    heads, by_head = projection.only_user, False
    while heads and heads.op == "astype":
        heads = heads.only_user
    if heads is None or heads.op != "reshape" or heads.rank != 4 or projection.rank != 3:
        return None
    if not extents.same_shape(heads.shape[:2], projection.shape[:2]):
        return None
    if (user := heads.only_user) and user.op == "permute_dims" and permutation(user) == _SWAP_HEADS:
        heads, by_head = user, True
    if not any(extents.equal(heads.shape[3], 2 * distance) for distance in _DISTANCES):
        return None
    later = list(dict.fromkeys(heads.users))
    for node in later:
        if node.op not in (*_STEPS, "astype") or len(later) > _MOST_NODES:
            continue
        is_whole = node.has_shape and extents.same_shape(node.shape, heads.shape)
        for angles in _angles(node, heads) if is_whole else ():
            sizes = ([1] * (4 - each.rank) + each.shape for each in angles)
            if all(extents.is_one(size[1 if by_head else 2]) and size[3] > 1 for size in sizes):
                return Rotation(node, by_head, angles) if _only_feeds(heads, node) else None
        later += [user for user in dict.fromkeys(node.users) if user not in later]
    return None


def _angles(node: Node, heads: Node) -> Iterator[tuple[Node, Node]]:
    """Exporters write `x * cos + [-b, a] * sin`, or `[a * cos - b * sin, a * sin + b * cos]`."""

    def is_half(value: Node, number: int) -> bool:
        part, half = column_range(before_casts(value)), heads.shape[3] // 2
        return part is not None and (before_casts(part[0]), part[1], value.shape[3]) == (
            before_casts(heads),
            number * half,
            half,
        )

    def is_swapped(value: Node) -> bool:
        first, second = _halves(before_casts(value)) or (None, None)
        if first is None or second is None:
            return False
        negated = first.op == "negative" or (
            first.op == "multiply" and first.inputs[1].scalar == -1
        )
        return negated and is_half(first.inputs[0], 1) and is_half(second, 0)

    def factor(term: Node, fits: Callable[[Node], bool]) -> Node | None:
        term = before_casts(term)
        orders = (term.inputs, term.inputs[::-1]) if term.op == "multiply" else ()
        return next((table for value, table in orders if fits(value)), None)

    if node.op == "add":
        for own, other in (node.inputs, node.inputs[::-1]):
            cos = factor(own, lambda value: before_casts(value) is before_casts(heads))
            if cos and (sin := factor(other, is_swapped)):
                yield cos, sin
    elif (parts := _halves(node)) and [part.op for part in parts] == ["subtract", "add"]:
        sides = [lambda value, number=number: is_half(value, number) for number in (0, 1)]
        cos, sin = map(factor, parts[0].inputs, sides)
        for terms in (parts[1].inputs, parts[1].inputs[::-1]) if cos and sin else ():
            again = [each and _origin(each) for each in map(factor, terms, sides)]
            if cos and sin and again == [_origin(sin), _origin(cos)]:
                yield cos, sin


def _halves(node: Node) -> tuple[Node, Node] | None:
    if node.op != "concat" or len(node.inputs) != 2 or node.attrs.axis % node.rank != node.rank - 1:
        return None
    return before_casts(node.inputs[0]), before_casts(node.inputs[1])


def _origin(table: Node) -> object:
    """Equal for tables that hold the same numbers in the same order."""
    if table.op == "reshape":
        return _origin(table.inputs[0])
    if table.op == "astype":
        return table.dtype, _origin(table.inputs[0])
    if table.op == "permute_dims":
        return str(table.shape), *permutation(table), _origin(table.inputs[0])
    return (table.dtype, table.array.tobytes()) if isinstance(table.array, np.ndarray) else table


def _only_feeds(node: Node, result: Node, depth: int = 8) -> bool:
    return node is result or (
        depth > 0
        and bool(node.users)
        and all(_only_feeds(n, result, depth - 1) for n in set(node.users))
    )
