"""Carries sequences and optionals out of a branch or round a loop, which take only tensors."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from tensorkiln_compiler.frontends.graph.dims import Symbol
from tensorkiln_compiler.frontends.graph.sequences import (
    Items,
    ItemType,
    Pieces,
    chain,
    common_type,
)
from tensorkiln_compiler.frontends.graph.value import Unsupported, Value
from tensorkiln_compiler.frontends.onnx.sequences import Maybe


@dataclass(frozen=True)
class Form:
    """Fits each value that a name has on any path."""

    kind: Literal["tensor", "optional", "sequence"]
    # None for a sequence or an optional that is always empty.
    item: ItemType | None = None

    @classmethod
    def of(cls, values: list[Any], visible: set[Symbol], known: Form | None = None) -> Form:
        kinds = {*map(_kind, values), *([known.kind] if known else [])}
        if kinds == {"tensor"}:
            return cls("tensor")
        if "sequence" in kinds and len(kinds) > 1:
            raise Unsupported("gives a sequence on only some of its paths")
        item = common_type(map(_items, values), visible, known.item if known else None)
        return cls("sequence" if "sequence" in kinds else "optional", item)

    def pack(self, value: Any) -> list[Value]:
        if self.kind == "tensor":
            return [value]
        return chain([_items(value)], self.item).tensors if self.item else []

    def unpack(self, tensors: Iterator[Value]) -> Any:
        """Takes as many as `pack` gives."""
        if self.kind == "tensor":
            return next(tensors)
        items: Items = []
        if self.item:
            axis = self.item.ragged_axis
            items = Pieces(next(tensors), axis, None if axis is None else next(tensors))
        return items if self.kind == "sequence" else Maybe(items)


def _kind(value: Any) -> str:
    if isinstance(value, Value):
        return "tensor"
    return "optional" if isinstance(value, Maybe) else "sequence"


def _items(value: Any) -> Items:
    return (
        [value] if isinstance(value, Value) else value.items if isinstance(value, Maybe) else value
    )
