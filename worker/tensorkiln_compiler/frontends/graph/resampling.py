"""Reading a tensor between its elements: resizing, grid sampling and regions of interest."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce as fold_left
from typing import Any

from tvm import te, tirx

from tensorkiln_compiler.frontends.graph import dims
from tensorkiln_compiler.frontends.graph.builder import current
from tensorkiln_compiler.frontends.graph.dims import Dim
from tensorkiln_compiler.frontends.graph.elementwise import clip, maximum, minimum, unary, where
from tensorkiln_compiler.frontends.graph.indexing import check_range, floor_index, subscript, take
from tensorkiln_compiler.frontends.graph.kernels import compute, settled, stored
from tensorkiln_compiler.frontends.graph.movement import (
    along,
    expand,
    iota,
    move_axis,
    permute,
    positions,
    replaced,
    reshape,
    select,
    unsqueeze,
)
from tensorkiln_compiler.frontends.graph.reading import read_sizes
from tensorkiln_compiler.frontends.graph.reductions import matmul, reduce
from tensorkiln_compiler.frontends.graph.value import Value, constant, is_static
from tensorkiln_compiler.frontends.graph.windows import Window
from tensorkiln_compiler.ir.dtypes import lowest

_RADIUS = {"linear": 1, "cubic": 2}
_FEW_CHANNELS = 7
_Tap = tuple[list[Value], Value]


def _weight(mode: str, distance: Value, a: float) -> Value:
    d = unary("abs", distance)
    if mode == "linear":
        return maximum(1 - d, 0)
    far = where(d < 2, (((d - 5) * d + 8) * d - 4) * a, 0)
    return where(d <= 1, (d * (a + 2) - (a + 3)) * d * d + 1, far)


def interpolate(
    x: Value,
    axis: int,
    sources: Value,
    mode: str,
    *,
    cubic: float = -0.75,
    shrink: Value | None = None,
    inside_only: bool = False,
) -> Value:
    """Reads `x` along one axis at real positions, with a linear or cubic filter.

    With `shrink`, the scale of a resize, the filter widens to leave no aliasing. Taps beyond the
    edge repeat it, or with `inside_only` count for nothing.
    """
    size, radius = x.shape[axis], constant(_RADIUS[mode], sources.dtype)
    squeeze = constant(1, sources.dtype) if shrink is None else minimum(shrink.to(sources.dtype), 1)
    (reach,) = read_sizes(unary("ceil", radius / squeeze).to("int64"))
    taps = unsqueeze(floor_index(sources), 1) + (iota(2 * reach) - (reach - 1))
    weights = _weight(mode, (taps.to(sources.dtype) - unsqueeze(sources, 1)) * squeeze, cubic)
    if inside_only:
        weights = where((taps >= 0) & (taps < size), weights, 0)
    if inside_only or shrink is not None:
        weights = weights / reduce("sum", weights, [1], True)
    taps, weights = settled(clip(taps, 0, size - 1)), settled(weights.to(x.dtype))
    x = x if is_static(x.shape) else settled(x)
    if reach in (1, 2):  # Written out, the taps of all axes fuse into one kernel.
        terms = [
            take(x, select(taps, 1, tap), axis, wraps=False)
            * along(select(weights, 1, tap), axis, x.rank)
            for tap in range(2 * reach)  # type: ignore[arg-type]
        ]
        return fold_left(operator.add, terms)
    weights = reshape(weights, [*weights.shape, *[1] * (x.rank - axis - 1)])
    return reduce("sum", take(x, taps, axis, wraps=False) * weights, [axis + 1])


def _read(x: Value, images: Value, places: Sequence[Value], zero_outside: bool) -> Value:
    """Pixels of a channels-last tensor, with the channels as a last axis of the result."""
    sizes = x.shape[1:-1]
    pixels = subscript(
        x, [images, *[clip(p, 0, s - 1) for p, s in zip(places, sizes, strict=True)]]
    )
    if not zero_outside:
        return pixels
    inside = [(p >= 0) & (p < size) for p, size in zip(places, sizes, strict=True)]
    return where(unsqueeze(fold_left(operator.and_, inside), -1), pixels, 0)


def _mirror(place: Value, low: Value, high: Value) -> Value:
    span = maximum(high - low, 1e-9)
    return high - unary("abs", unary("abs", place - low) % (span * 2) - span)


def _taps(
    sizes: Sequence[Dim], places: Sequence[Value], mode: str, padding: str, corners: bool
) -> Iterator[_Tap]:
    """The indices and the weight of each pixel that the filter covers around real positions."""
    options = []
    for place, size in zip(places, sizes, strict=True):
        taps = []
        for offset in [0] if mode == "nearest" else range(1 - _RADIUS[mode], 1 + _RADIUS[mode]):
            tap = unary("round", place) if mode == "nearest" else unary("floor", place) + offset
            weight = (
                constant(1, tap.dtype) if mode == "nearest" else _weight(mode, tap - place, -0.75)
            )
            if padding == "reflection" and mode == "cubic":
                tap = unary("round", _mirror(tap, *_borders(size, corners, tap.dtype)))
            taps.append((tap.to("int64"), weight))
        options.append(taps)
    for chosen in itertools.product(*options):
        yield [tap for tap, _ in chosen], fold_left(operator.mul, [weight for _, weight in chosen])


def _weighted_pixels(x: Value, images: Value, places: Sequence[Value], padding: str) -> list[Value]:
    return [
        _read(x, images, taps, padding == "zeros") * unsqueeze(weight.to(x.dtype), -1)
        for taps, weight in _taps(x.shape[1:-1], places, "linear", padding, corners=True)
    ]


def _borders(size: Dim, corners: bool, dtype: str) -> tuple[Value, Value]:
    margin = 0 if corners else 0.5
    return constant(-margin, dtype), constant(size - 1, dtype) + margin


def sample_points(x: Value, images: Value, places: Sequence[Value]) -> Value:
    """Linear, with zeros outside. The channels become the last axis."""
    terms = _weighted_pixels(move_axis(x, 1, -1), images, places, "zeros")
    return fold_left(operator.add, terms)


def grid_sample(x: Value, grid: Value, mode: str, padding: str, corners: bool) -> Value:
    """`mode` is nearest, linear or cubic; `padding` is zeros, border or reflection."""
    source = x.widened() if x.is_float else x.to("float32")
    places = []
    for axis, size in enumerate(x.shape[2:]):
        low, high = _borders(size, corners, source.dtype)
        place = (select(grid.to(source.dtype), -1, -1 - axis) + 1) * (high - low) / 2 + low
        if mode != "cubic" and padding != "zeros":
            place = clip(
                _mirror(place, low, high) if padding == "reflection" else place, 0, size - 1
            )
        places.append(settled(place))
    if mode == "linear" and x.rank == 4 and _is_shallow(x):
        return _mix_in_one_pass(source, places, padding == "zeros").to(x.dtype)
    taps = _taps(x.shape[2:], places, mode, padding, corners)
    return _mix_stored_taps(source, taps, padding == "zeros").to(x.dtype)


def _is_shallow(x: Value) -> bool:
    is_small = is_static(x.shape[2:]) and all(0 < dims.bounds(n)[1] <= 1 << 15 for n in x.shape[2:])
    return is_small and dims.at_most(x.shape[1], _FEW_CHANNELS)


def _mix_in_one_pass(x: Value, places: Sequence[Value], zero_outside: bool) -> Value:
    """Bilinear. For a few channels, finding a point's pixels again costs less than storing them."""
    _, _, height, width = x.shape

    def mixed(index: list[Any], data: te.Tensor, *reals: te.Tensor) -> tirx.Expr:
        options, terms = [], []
        for real, size in zip(reals, (height, width), strict=True):
            place = real(index[0], *index[2:])
            options.append([_tap(place, tirx.floor(place) + n, size) for n in (0, 1)])
        for (row, down, has_row), (column, across, has_column) in itertools.product(*options):
            pixel = data(index[0], index[1], (row * width + column).astype("int64"))
            if zero_outside:
                # With a choice, a GPU would wait for each load in a branch of its own.
                bits = x.dtype.replace("float", "int")
                mask = 0 - (has_row.astype(bits) & has_column.astype(bits))
                pixel = tirx.reinterpret(x.dtype, tirx.reinterpret(bits, pixel) & mask)
            terms.append(pixel * (down * across))
        return fold_left(operator.add, terms)

    shape, planes = [*x.shape[:2], *places[0].shape[1:]], reshape(x, [*x.shape[:2], height * width])
    return compute("bilinear", shape, mixed, planes, *places, fuse=current().on_gpu)


def _tap(place: tirx.Expr, tap: tirx.Expr, size: Any) -> tuple[tirx.Expr, tirx.Expr, tirx.Expr]:
    """The nearest index that exists, the weight, and whether the tap is that index."""
    zero, last = (tirx.const(n, str(tap.ty.dtype)) for n in (0, size - 1))
    nearest = tirx.Select(tap > zero, tirx.Select(tap < last, tap, last), zero)
    return nearest.astype("int32"), tirx.max(1 - tirx.abs(tap - place), zero), nearest.equal(tap)


def _mix_stored_taps(x: Value, taps: Iterable[_Tap], zero_outside: bool) -> Value:
    """Finds each point's pixels once for all channels.

    Many channels are read in vectors, from a channels-last copy.
    """
    batch, channels, *sizes = x.shape
    is_deep, area = not dims.at_most(channels, _FEW_CHANNELS), dims.product(sizes)
    axis = x.rank - 1 if is_deep else 1
    planes = [batch, area, channels] if is_deep else [batch, channels, area]
    pixels = stored(reshape(stored(move_axis(x, 1, axis)), planes))

    def pixel(index: list[Any], data: te.Tensor, rows: te.Tensor) -> tirx.Expr:
        at = tirx.max(rows(*index), 0)
        return data(index[0], at, index[axis]) if is_deep else data(index[0], index[axis], at)

    def for_each_channel(value: Value, points: Sequence[Dim]) -> Value:
        shape, kept = [*points[:axis], channels, *points[axis:]], stored(expand(value, points))
        return compute("spread", shape, lambda i, each: each(*replaced(i, axis)), kept)

    terms = []
    for places, weight in taps:
        row, inside = constant(0, "int64"), constant(True)
        for place, size in zip(places, sizes, strict=True):
            row = row * size + clip(place, 0, size - 1)
            inside = inside & (place >= 0) & (place < size)
        rows = for_each_channel(where(inside, row, -1) if zero_outside else row, row.shape)
        # Not one formula: inside a plain `Select`, TVM drops the clamp but still loads both sides.
        read = where(rows >= 0, compute("tap", rows.shape, pixel, pixels, rows), 0)
        terms.append(read * for_each_channel(weight, row.shape))
    total = fold_left(operator.add, terms)
    return move_axis(stored(total), -1, 1) if is_deep else total


def roi_align(
    x: Value,
    boxes: Value,
    images: Value,
    sizes: Sequence[Dim],
    *,
    scale: float,
    samples: int,
    aligned: bool,
    largest: bool = False,
) -> Value:
    """Pools each box (x1, y1, x2, y2) to `sizes`. With no `samples`, a bin takes one a pixel."""
    check_range(images, x.shape[0], wraps=False)
    wide, count = x.widened(), boxes.shape[0]
    boxes = boxes.to(wide.dtype) * scale - (0.5 if aligned else 0)
    places, valid, totals = [], [], []
    # The axes are: box, row, column, sample in the row, sample in the column.
    for axis, bins in enumerate(sizes):
        start, end = (reshape(select(boxes, 1, c - axis), [count, 1, 1, 1, 1]) for c in (1, 3))
        step = (end - start if aligned else maximum(end - start, 1)) / bins
        each = constant(samples, wide.dtype) if samples > 0 else clip(unary("ceil", step), 0, 4096)
        (most,) = read_sizes(reduce("max", where(each > 1, each, 1), None).to("int64"))
        sample = along(iota(most), 3 + axis, 5).to(wide.dtype)
        place = start + along(iota(bins), 1 + axis, 5).to(wide.dtype) * step
        place = place + (sample + 0.5) * step / maximum(each, 1)
        length = x.shape[2 + axis]
        valid.append((sample < each) & (place >= -1) & (place <= length))
        places.append(clip(place, 0, length - 1))
        totals.append(maximum(each, 1))
    images = reshape(images, [count, 1, 1, 1, 1])
    terms = _weighted_pixels(move_axis(wide, 1, -1), images, places, "border")
    values = fold_left(maximum if largest else operator.add, terms)
    values = where(unsqueeze(valid[0] & valid[1], -1), values, 0)
    if not largest:
        values = values / unsqueeze(totals[0] * totals[1], -1)
    return permute(reduce("max" if largest else "sum", values, [3, 4]), [0, 3, 1, 2]).to(x.dtype)


def roi_pool(x: Value, boxes: Value, images: Value, sizes: Sequence[Dim], scale: float) -> Value:
    """The largest pixel in each of `sizes` bins of each box (x1, y1, x2, y2), or zero if none."""
    check_range(images, x.shape[0], wraps=False)
    scaled = boxes.widened() * scale
    corners = (unary("floor", unary("abs", scaled) + 0.5) * unary("sign", scaled)).to("int64")
    places, valid = [], []
    # The axes are: box, row, column, pixel in the row, pixel in the column.
    for axis, bins in enumerate(sizes):
        start, end = (reshape(select(corners, 1, c - axis), [-1, 1, 1, 1, 1]) for c in (1, 3))
        step = maximum(end - start + 1, 1).to(scaled.dtype) / bins
        number, length = along(iota(bins), 1 + axis, 5).to(scaled.dtype), x.shape[2 + axis]
        first = clip(unary("floor", number * step).to("int64") + start, 0, length)
        last = clip(unary("ceil", (number + 1) * step).to("int64") + start, 0, length)
        (most,) = read_sizes(clip(reduce("max", last - first, None), 1, None))
        places.append(first + along(iota(most), 3 + axis, 5))
        valid.append(places[-1] < last)
    pixels = _read(move_axis(x, 1, -1), reshape(images, [-1, 1, 1, 1, 1]), places, False)
    inside = unsqueeze(valid[0] & valid[1], -1)
    largest = reduce("max", where(inside, pixels, lowest(x.dtype)), [3, 4])
    return permute(where(reduce("max", inside, [3, 4]), largest, 0), [0, 3, 1, 2])


def convolve_deformed(
    x: Value,
    weight: Value,
    offset: Value,
    bias: Value | None,
    mask: Value | None,
    found: Sequence[Window],
    group: int,
    offset_group: int,
) -> Value:
    """A convolution whose every tap is moved by `offset` and weighted by `mask`."""
    rank, batch, steps = len(found), x.shape[0], offset.shape[2:]
    taps = [window.size for window in found]
    # The axes are: each image's group of offsets, the taps, the places in the output.
    offset = reshape(offset.widened(), [batch * offset_group, *taps, rank, *steps])
    places = []
    for axis, window in enumerate(found):
        moved = select(offset, 1 + rank, axis)
        start = positions(moved, 1 + rank + axis) * window.stride - window.before
        places.append(
            moved + (start + positions(moved, 1 + axis) * window.dilation).to(moved.dtype)
        )
    images = reshape(x.widened(), [batch * offset_group, -1, *x.shape[2:]])
    columns = sample_points(images, positions(places[0], 0), places).to(x.dtype)
    if mask:
        columns = columns * reshape(mask, [*places[0].shape, 1])
    columns = reshape(move_axis(columns, -1, 1), [batch, group, -1, dims.product(steps)])
    result = matmul(reshape(weight, [group, weight.shape[0] // group, -1]), columns)
    result = reshape(result, [batch, weight.shape[0], *steps])
    return result + along(bias, 1, x.rank) if bias else result


def scaled_size(size: Dim, scale: Value) -> Dim:
    """floor(size * scale), multiplied in the scale's precision."""
    return read_sizes(maximum(unary("floor", constant(size, scale.dtype) * scale), 0).to("int64"))[
        0
    ]


def ratio(a: Dim, b: Dim, dtype: str) -> Value:
    return constant(a, dtype) / constant(dims.maximum(b, 1), dtype)
