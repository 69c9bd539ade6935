"""Finds group and instance norms in the formula that the front ends write for them."""

from __future__ import annotations

from collections.abc import Callable

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.dtypes import SINGLE_AND_HALVES
from tensorkiln_compiler.ir.graph import Graph, Node, reduced_axes
from tensorkiln_compiler.operators import GroupNormalize, Normalize
from tensorkiln_compiler.passes.views import Run, View, merged_runs, trace_view

_MOVES = ("reshape", "permute_dims")


def fuse_group_norm(
    accepts_channels: Callable[[int], bool], graph: Graph, node: Node
) -> Node | None:
    """`accepts_channels` says for which channels-last images the back end has a kernel."""
    found = _standardized(node)
    if found is None:
        return None
    value, axes, epsilon = found
    view, moves = trace_view(value, _through_widening), _moves_to(value)
    base = moves[0].inputs[0] if moves else value
    if view.base is not base or view.scale != 1 or not extents.equal(view.offset, 0):
        return None
    runs = [run for axis in axes for run in view.axes[axis] if not extents.is_one(run[0])]
    # Pixels keep their order, and come before a group's channels.
    reduced = merged_runs(sorted(runs, key=lambda run: extents.is_one(run[1])))
    result = _normalized(graph, base, reduced, epsilon, accepts_channels)
    if result is None:
        return None
    result = graph.reshape(result, base.shape)
    for move in (each for each in moves if each.op in _MOVES):
        result = graph.like(move, [result])
    return result


def _standardized(node: Node) -> tuple[Node, list[int], float] | None:
    """The operand, axes and epsilon of `(x - mean) * rsqrt(mean((x - mean)²) + epsilon)`."""
    if node.op != "multiply" or node.dtype != "float32":
        return None
    centred, factor = node.inputs
    if centred.op != "subtract" or factor.op != "rsqrt" or factor.inputs[0].op != "add":
        return None
    (value, mean), (spread, epsilon) = centred.inputs, factor.inputs[0].inputs
    if epsilon.scalar is None or any(
        n.op != "mean" or not n.attrs.keepdims for n in (mean, spread)
    ):
        return None
    square, axes = spread.inputs[0], reduced_axes(mean)
    if square.op != "multiply" or square.inputs != [centred] * 2 or reduced_axes(spread) != axes:
        return None
    views = [trace_view(each, _through_widening) for each in (value, mean.inputs[0])]
    is_same = views[0].base is views[1].base and str(views[0].axes) == str(views[1].axes)
    is_plain = all(view.scale == 1 and extents.equal(view.offset, 0) for view in views)
    return (value, axes, epsilon.scalar) if is_same and is_plain else None


def _is_widening(node: Node) -> bool:
    is_cast = node.op == "astype" and node.dtype == "float32"
    return is_cast and node.inputs[0].dtype in SINGLE_AND_HALVES


def _through_widening(node: Node) -> View | None:
    return trace_view(node.inputs[0], _through_widening) if _is_widening(node) else None


def _moves_to(node: Node) -> list[Node]:
    is_move = (node.op in _MOVES or _is_widening(node)) and node.inputs[0].has_shape
    return [*_moves_to(node.inputs[0]), node] if is_move else []


def _normalized(
    graph: Graph,
    base: Node,
    reduced: list[Run],
    epsilon: float,
    accepts_channels: Callable[[int], bool],
) -> Node | None:
    """In fp32, if the runs are whole rows, or a run of channels in all pixels of an image."""
    size = extents.product(base.shape)
    if not reduced or len(reduced) > 2 or extents.equal(size, 0):
        return None
    (pixels, channels), (run, step) = reduced[0], [*reduced, (1, 1)][1]
    if len(reduced) == 1 and extents.is_one(channels):
        if first := _first_of(base.shape, pixels):
            # With the other axes as they are, so that the channels' scales can be its epilogue.
            rows = graph.reshape(base, [*base.shape[:first], pixels])
        elif extents.is_static(size):
            rows = graph.reshape(base, [size // pixels, pixels])
        else:
            return None
        return graph.apply(Normalize(epsilon, True), [rows], rows.shape, "float32")
    if not extents.is_static(channels, run) or not extents.is_one(step) or channels % run:
        return None
    if not accepts_channels(channels) or not extents.equal(base.shape[-1], channels):
        return None
    first = _first_of(base.shape[:-1], pixels)
    if first is None:
        return None
    # With the input's own shape where it can, so that what follows is its epilogue.
    shape = (
        base.shape
        if extents.equal(extents.product(base.shape[:first]), base.shape[0]) and first < 2
        else [extents.product(base.shape[:first]), pixels, channels]
    )
    return graph.apply(
        GroupNormalize(channels // run, epsilon), [graph.reshape(base, shape)], shape, "float32"
    )


def _first_of(shape: list[extents.Extent], size: extents.Extent) -> int | None:
    """The first of the last axes that together have so many elements."""
    tails = (extents.product(shape[axis:]) for axis in range(len(shape)))
    return next((axis for axis, tail in enumerate(tails) if extents.equal(tail, size)), None)
