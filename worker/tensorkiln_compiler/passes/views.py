"""Follows a chain of reshapes, transposes and slices back to the memory that it reads."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.extents import Extent
from tensorkiln_compiler.ir.graph import Node, permutation

Run = tuple[Extent, Extent]
"""A length and a stride."""


@dataclass(frozen=True)
class View:
    """A node's elements as `scale` times those of `base`. Each axis is runs, the slowest first."""

    base: Node
    axes: list[list[Run]]
    offset: Extent = 0
    scale: float = 1.0

    def stride(self, axis: int, wanted: Extent) -> bool:
        """Whether the axis steps evenly by `wanted` elements, as one of length 1 always does."""
        runs = merged_runs(self.axes[axis])
        return not runs or (len(runs) == 1 and extents.equal(runs[0][1], wanted))


def trace_view(node: Node, further: Callable[[Node], View | None] = lambda node: None) -> View:
    """`further` may give the view of a node of another kind."""
    view = None
    if all(item.has_shape or item.op == "split" for item in node.inputs):
        view = _step(node, partial(trace_view, further=further)) or further(node)
    if view is not None:
        return view
    shape = node.shape
    return View(node, [[(size, extents.product(shape[i + 1 :]))] for i, size in enumerate(shape)])


def _step(node: Node, trace: Callable[[Node], View]) -> View | None:
    if node.op == "multiply" and (factor := node.inputs[1].scalar) is not None:
        view = trace(node.inputs[0])
        return replace(view, scale=view.scale * factor) if len(view.axes) == node.rank else None
    if node.op == "permute_dims":
        view = trace(node.inputs[0])
        return replace(view, axes=[view.axes[axis] for axis in permutation(node)])
    if node.op == "reshape":
        return _regrouped(trace(node.inputs[0]), node.shape)
    if node.op == "item" and node.inputs[0].op == "split" and node.inputs[0].inputs[0].has_shape:
        split = node.inputs[0]
        axis = split.attrs.axis % node.rank
        earlier = split.var.ty.fields[: node.expression.index]
        start = extents.simplify(sum(extents.plain(ty.shape.values[axis]) for ty in earlier))
        return sliced(trace(split.inputs[0]), axis, start, node.shape[axis])
    if node.op == "strided_slice" and len(node.expression.args[1].fields) == 1:
        _, axes, starts, _, *steps = node.expression.args
        if not steps or extents.is_one(steps[0].fields[0]):
            axis, start = axes.fields[0].value % node.rank, extents.plain(starts.fields[0])
            return sliced(trace(node.inputs[0]), axis, start, node.shape[axis])
    return None


def repeated(node: Node, source: View) -> View | None:
    """The view of a node that is its input, or that broadcast."""
    if node.inputs[0].rank != node.rank:
        return None
    sizes = zip(source.axes, node.inputs[0].shape, node.shape, strict=True)
    axes = [runs if extents.equal(old, new) else [(new, 0)] for runs, old, new in sizes]
    return replace(source, axes=axes)


def through_broadcasts(node: Node) -> View | None:
    if node.op != "broadcast_to":
        return None
    return repeated(node, trace_view(node.inputs[0], through_broadcasts))


def sliced(view: View, axis: int, start: Extent, length: Extent) -> View | None:
    runs = merged_runs(view.axes[axis])
    if len(runs) != 1 or not extents.is_static(start) or start < 0:
        return None
    axes = [*view.axes[:axis], [(length, runs[0][1])], *view.axes[axis + 1 :]]
    return replace(view, axes=axes, offset=extents.simplify(view.offset + start * runs[0][1]))


def _regrouped(view: View, shape: list[Extent]) -> View | None:
    runs = [run for axis in view.axes for run in axis if not extents.is_one(run[0])]
    axes: list[list[Run]] = []
    for size in reversed(shape):
        axis: list[Run] = []
        while not extents.equal(taken := extents.product(run[0] for run in axis), size):
            if not runs:
                return None
            length, stride = runs.pop()
            needed = extents.simplify(size // taken)
            if extents.is_static(needed, length) and 1 < needed < length and length % needed == 0:
                runs.append((length // needed, extents.product([stride, needed])))
                length = needed
            axis.insert(0, (length, stride))
        axes.insert(0, axis)
    return None if runs else replace(view, axes=axes)


def merged_runs(runs: list[Run]) -> list[Run]:
    merged: list[Run] = []
    for length, stride in (run for run in runs if not extents.is_one(run[0])):
        if merged and extents.equal(merged[-1][1], extents.product([length, stride])):
            length = extents.product([merged.pop()[0], length])
        merged.append((length, stride))
    return merged
