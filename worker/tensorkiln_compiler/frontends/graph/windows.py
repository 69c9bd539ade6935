"""Convolution and pooling, with channels first."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from tvm import relax, te, tirx

from tensorkiln_compiler.frontends.graph import dims
from tensorkiln_compiler.frontends.graph.builder import current
from tensorkiln_compiler.frontends.graph.calls import conform, emit
from tensorkiln_compiler.frontends.graph.constraints import require, unify
from tensorkiln_compiler.frontends.graph.dims import Dim
from tensorkiln_compiler.frontends.graph.elementwise import clip, where
from tensorkiln_compiler.frontends.graph.indexing import gather, take
from tensorkiln_compiler.frontends.graph.kernels import compute, flat_index
from tensorkiln_compiler.frontends.graph.movement import (
    along,
    flatten,
    flip,
    iota,
    move_axis,
    pad,
    permute,
    positions,
    replaced,
    reshape,
    squeeze,
    swap_axes,
    unsqueeze,
)
from tensorkiln_compiler.frontends.graph.reductions import arg_extreme, reduce
from tensorkiln_compiler.frontends.graph.steps import eight_bit_operands, rearranged_filters
from tensorkiln_compiler.frontends.graph.value import (
    Invalid,
    Unsupported,
    Value,
    constant,
    is_static,
)
from tensorkiln_compiler.ir.dtypes import SINGLE_AND_HALVES, accumulator, lowest
from tensorkiln_compiler.ir.host_calls import NUMBER

_FEW_OVERLAPS = 16


@dataclass(frozen=True)
class Window:
    """How a window slides along one axis."""

    size: int
    stride: int = 1
    dilation: int = 1
    before: Dim = 0
    after: Dim = 0

    def __post_init__(self) -> None:
        if not isinstance(self.size, int):
            raise Unsupported("has a kernel whose size is symbolic")
        if min(self.size, self.stride, self.dilation) < 1:
            raise Invalid("kernel sizes, strides and dilations must be positive")

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def steps(self, length: Dim, ceil: bool = False) -> Dim:
        room = length + self.before + self.after - self.span
        if not ceil:
            count = room // self.stride + 1
        else:  # A last window that would start in the padding is dropped.
            starts = dims.ceildiv(length + self.before, self.stride)
            count = dims.minimum(dims.ceildiv(room, self.stride) + 1, starts)
        if dims.at_most(count, 0):
            raise Invalid(f"a window of {self.span} does not fit in a size of {length}")
        problem = f"has a window of {self.span}, which does not fit in a size of {NUMBER}"
        require(1, count, problem, length)
        return count

    def same(self, length: Dim, extra_first: bool = False) -> Window:
        """Padded so that there is a window for each stride."""
        total = dims.maximum(
            (dims.ceildiv(length, self.stride) - 1) * self.stride + self.span - length, 0
        )
        small, large = total // 2, total - total // 2
        return replace(
            self, before=large if extra_first else small, after=small if extra_first else large
        )


def windows_of(
    sizes: Sequence[Any],
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    before: Sequence[Dim] | None = None,
    after: Sequence[Dim] | None = None,
) -> list[Window]:
    """A list of one entry stands for all axes."""

    def each(entries: Sequence[Any] | None, default: int) -> Sequence[Any]:
        return list(entries or [default]) * len(sizes) if len(entries or ()) <= 1 else entries or ()

    columns = each(strides, 1), each(dilations, 1), each(before, 0), each(after or before, 0)
    return [Window(*row) for row in zip(sizes, *columns, strict=True)]


def _attributes(windows: Sequence[Window]) -> dict[str, Any]:
    return {
        "strides": [window.stride for window in windows],
        "dilation": [window.dilation for window in windows],
        "padding": [window.before for window in windows] + [window.after for window in windows],
    }


def _pad_ahead(x: Value, windows: Sequence[Window], fill: float = 0) -> tuple[Value, list[Window]]:
    padded = pad(x, [(window.before, window.after) for window in windows], fill=fill)
    return padded, [replace(window, before=0, after=0) for window in windows]


def _has_plain_padding(windows: Sequence[Window]) -> bool:
    return all(isinstance(p, int) and p >= 0 for p in _attributes(windows)["padding"])


def convolve(
    x: Value, weight: Value, bias: Value | None, windows: Sequence[Window], groups: int
) -> Value:
    if x.rank != weight.rank or x.rank != len(windows) + 2 or x.dtype != weight.dtype:
        raise Invalid(f"an input of {x} does not fit a kernel of {weight}")
    if not 1 <= len(windows) <= 3:
        raise Unsupported(f"convolves along {len(windows)} axes; 1 to 3 are supported")
    x = conform(x, replaced(x.shape, 1, unify(x.shape[1], weight.shape[1] * groups)))
    if len(windows) == 1:  # As an image of one row, which has the fast schedules.
        rows = convolve(unsqueeze(x, 2), unsqueeze(weight, 2), bias, [Window(1), *windows], groups)
        return squeeze(rows, 2)
    if x.origin[:1] == ("pad",) and x.origin[2][:2] == [(0, 0)] * 2:
        pairs = zip(windows, x.origin[2][2:], strict=True)
        windows = [replace(w, before=w.before + a, after=w.after + b) for w, (a, b) in pairs]
        x = x.origin[1]
    dtype, factor = x.dtype, None
    if len(windows) == 2 and (in_steps := eight_bit_operands(x, weight, 0)):
        x, weight, factor = in_steps
    if not _has_plain_padding(windows):
        x, windows = _pad_ahead(x, windows)
    for window, length in zip(windows, x.shape[2:], strict=True):
        window.steps(length)
    operator = getattr(relax.op.nn, f"conv{len(windows)}d")
    sums = accumulator(x.dtype) if factor else None
    result = emit(operator, x, weight, groups=groups, out_dtype=sums, **_attributes(windows))
    if factor:
        result = (result.to("float32") * along(factor, 1, x.rank)).to(dtype)
    return result if bias is None else result + along(bias, 1, x.rank)


def convolve_transposed(
    x: Value, weight: Value, bias: Value | None, windows: Sequence[Window], groups: int
) -> Value:
    """The windows' padding is cropped from the result; a negative one extends it.

    Each of the `stride` phases of the output is an ordinary convolution with every stride-th tap,
    so all run as one with more channels, and no work is spent on inserted zeros.
    """
    if x.rank != weight.rank or not is_static(weight.shape):
        raise Invalid(f"an input of {x} does not fit a kernel of {weight}")
    kernel = rearranged_filters(weight, partial(_by_phase, windows=windows, groups=groups))
    channels = weight.shape[1] * groups
    full = [Window(count, before=count - 1, after=count - 1) for count in map(_phase_taps, windows)]
    phases = convolve(x, kernel, None, full, groups)
    spans = zip(windows, x.shape[2:], strict=True)
    sizes = [(length - 1) * w.stride + w.span - w.before - w.after for w, length in spans]

    def element(index: list[Any], data: te.Tensor, offsets: list[Any]) -> tirx.Expr:
        channel, places, inside = index[-1], [], []
        for i, offset, window, length in zip(
            index[1:-1], offsets, windows, data.shape[1:-1], strict=True
        ):
            channel = channel * window.stride + (i + offset) % window.stride
            places.append((i + offset) // window.stride)
            inside += [places[-1] >= 0, places[-1] < length]
        picked = data(index[0], *places, channel)
        if all(dims.at_most(0, w.before) and dims.at_most(0, w.after) for w in windows):
            return picked
        return tirx.if_then_else(tirx.all(*inside), picked, tirx.const(0, x.dtype))

    offsets = [window.before for window in windows]
    # Channels-last, so that the transposes cancel with those of the convolutions on either side.
    shape, phases = [x.shape[0], *sizes, channels], move_axis(phases, 1, -1)
    result = move_axis(compute("interleave", shape, element, phases, offsets), -1, 1)
    return result if bias is None else result + along(bias, 1, x.rank)


def _phase_taps(window: Window) -> int:
    return -(-window.span // window.stride)


def _by_phase(weight: Value, windows: Sequence[Window], groups: int) -> Value:
    """A transposed convolution's kernel, as one filter for each phase of each channel."""
    kernel = reshape(weight, [groups, weight.shape[0] // groups, *weight.shape[1:]])
    kernel = flatten(swap_axes(kernel, 1, 2), 0, 2)
    for place, window in enumerate(windows):
        axis, count = 2 + 2 * place, _phase_taps(window)
        tap, gap = np.divmod(np.arange(count * window.stride), window.dilation)
        spread = take(kernel, constant(np.minimum(tap, window.size - 1)), axis)
        spread = where(
            along(constant((gap == 0) & (tap < window.size)), axis, spread.rank), spread, 0
        )
        kernel = flip(reshape(spread, replaced(spread.shape, axis, count, window.stride)), axis)
    kernel = permute(kernel, [0, *range(3, kernel.rank, 2), 1, *range(2, kernel.rank, 2)])
    return flatten(kernel, 0, len(windows) + 1)


def _cover(x: Value, windows: Sequence[Window], ceil: bool) -> list[Window]:
    """Pads the end just enough for the last window, so that rounding down gives them all."""
    covering = []
    for window, length in zip(windows, x.shape[2:], strict=True):
        reach = (window.steps(length, ceil) - 1) * window.stride + window.span
        after = dims.maximum(reach - length - window.before, 0)
        covering.append(replace(window, after=after) if ceil else window)
    return covering


def _fold_windows(name: str, x: Value, windows: Sequence[Window]) -> Value:
    x, windows = _pad_ahead(x, windows, lowest(x.dtype) if name == "max" else 0)
    steps = [window.steps(length) for window, length in zip(windows, x.shape[2:], strict=True)]

    def element(index: list[Any], data: te.Tensor) -> tirx.Expr:
        taps = [te.reduce_axis((0, tirx.IntImm("int64", w.size)), "tap") for w in windows]
        rows = zip(index[2:], taps, windows, strict=True)
        tapped = data(*index[:2], *[i * w.stride + tap * w.dilation for i, tap, w in rows])
        return getattr(te, name)(tapped, axis=taps)

    return compute(f"{name}_pool", [*x.shape[:2], *steps], element, x)


def _suits_cpu_pools(x: Value) -> bool:
    """Whether `Pool` will take it. A CPU needs that for its vectors, where a GPU has threads."""
    return not (current().on_gpu or x.is_constant) and x.dtype in SINGLE_AND_HALVES


def _pool(name: str, x: Value, windows: Sequence[Window], **options: bool) -> Value:
    if len(windows) == 1 and _suits_cpu_pools(x):
        return squeeze(_pool(name, unsqueeze(x, 2), [Window(1), *windows], **options), 2)
    operator = getattr(relax.op.nn, f"{name}_pool{len(windows)}d")
    return emit(operator, x, [window.size for window in windows], **options, **_attributes(windows))


def max_pool(x: Value, windows: Sequence[Window], ceil: bool) -> Value:
    windows = _cover(x, windows, ceil)
    # TVM pads with the lowest finite number, so only our own operator may be left to pad.
    is_ours = len(windows) == 2 or _suits_cpu_pools(x)
    padded = not is_ours and any(width != 0 for width in _attributes(windows)["padding"])
    if len(windows) > 3 or padded or not _has_plain_padding(windows):
        return _fold_windows("max", x, windows)
    return _pool("max", x, windows)


def sum_pool(x: Value, windows: Sequence[Window], ceil: bool) -> Value:
    return _fold_windows("sum", x.widened(), _cover(x, windows, ceil))


def _taps(window: Window, steps: Dim) -> Value:
    """The position of each tap (last axis) of each window."""
    starts = unsqueeze(iota(steps) * window.stride - window.before, 1)
    return starts + iota(window.size) * window.dilation


def average_pool(x: Value, windows: Sequence[Window], ceil: bool, count_padding: bool) -> Value:
    covering = _cover(x, windows, ceil)
    unpadded = all((window.before, window.after) == (0, 0) for window in covering)
    if unpadded and tuple(window.size for window in windows) == x.shape[2:]:
        return reduce("mean", x, range(2, x.rank), True)
    whole = unpadded or (count_padding and covering == list(windows))
    has_operator = len(windows) <= 3 and _has_plain_padding(covering)
    if whole and has_operator:
        return _pool("avg", x.widened(), covering, count_include_pad=True).to(x.dtype)
    if count_padding and covering != list(windows) and any(w.dilation > 1 for w in windows):
        raise Unsupported(
            "counts padding in dilated windows that overhang it, where ONNX's own tests and ONNX "
            "Runtime disagree on the divisor; pad the input explicitly"
        )
    if has_operator and _suits_cpu_pools(x):
        pooled = _pool("avg", x.widened(), covering, count_include_pad=True)
        taps = math.prod(window.size for window in windows)
    else:
        pooled, taps = sum_pool(x, windows, ceil), 1
    divisor = _counted_taps(x, windows, pooled.shape, count_padding).to(pooled.dtype)
    return (pooled / (divisor if taps == 1 else divisor / taps)).to(x.dtype)


def _counted_taps(
    x: Value, windows: Sequence[Window], shape: Sequence[Dim], count_padding: bool
) -> Value:
    count = constant(1, "int64")
    for axis, window in enumerate(windows, 2):
        taps = _taps(window, shape[axis])
        low, high = (
            (-window.before, x.shape[axis] + window.after) if count_padding else (0, x.shape[axis])
        )
        counted = reduce("sum", ((taps >= low) & (taps < high)).to("int64"), [1])
        count = count * along(counted, axis, x.rank)
    return count


def patches(x: Value, windows: Sequence[Window], ceil: bool = False, fill: float = 0) -> Value:
    """The last axes become each window's place, followed by one axis for its elements."""
    first = x.rank - len(windows)
    steps = [
        window.steps(size, ceil) for window, size in zip(windows, x.shape[first:], strict=True)
    ]
    widths = [(w.before, w.after + (w.stride if ceil else 0)) for w in windows]

    def element(index: list[Any], data: te.Tensor) -> tirx.Expr:
        places: list[Any] = []
        rest = index[-1]
        for i, window in zip(index[-2::-1], windows[::-1], strict=False):
            places.insert(0, i * window.stride + rest % window.size * window.dilation)
            rest = rest // window.size
        return data(*index[:first], *places)

    shape = [*x.shape[:first], *steps, math.prod(window.size for window in windows)]
    return compute("patches", shape, element, pad(x, widths, fill=fill))


def max_pool_indices(x: Value, windows: Sequence[Window], ceil: bool, places: Value) -> Value:
    """For each window, the entry of `places` (shaped as `x`) at its first largest element."""
    best = arg_extreme("max", patches(x, windows, ceil, lowest(x.dtype)), -1, True)
    return squeeze(gather(patches(places, windows, ceil), best, -1), -1)


def adaptive_taps(length: Dim, size: Dim) -> tuple[Value, Value]:
    """A row of indices for each of `size` bins, and how many of them count; the last repeats."""
    starts = unsqueeze(iota(size) * length // size, 1)
    stops = unsqueeze(((iota(size) + 1) * length + (size - 1)) // size, 1)
    return clip(starts + iota(dims.ceildiv(length, size) + 1), None, stops - 1), stops - starts


def adaptive_pool(name: str, x: Value, sizes: Sequence[Dim]) -> Value:
    """`name` is mean or max."""
    first = x.rank - len(sizes)
    if all(size == 1 for size in sizes):
        return reduce(name, x, range(first, x.rank), True)
    result = x.widened()
    for axis, size in enumerate(sizes, first):
        length = x.shape[axis]
        if size == length:
            continue
        if length % size == 0:
            blocks = reshape(result, replaced(result.shape, axis, size, length // size))
            result = reduce(name, blocks, [axis + 1])
            continue
        taps, counts = adaptive_taps(length, size)
        taken = take(result, taps, axis)
        if name == "max":
            result = reduce("max", taken, [axis + 1])
        else:
            share = (iota(taps.shape[1]) < counts).to(taken.dtype) / counts.to(taken.dtype)
            weights = reshape(share, [*share.shape, *[1] * (x.rank - axis - 1)])
            result = reduce("sum", taken * weights, [axis + 1])
    return result.to(x.dtype)


def flat_positions(x: Value, axes: Sequence[int]) -> Value:
    """Each element's index when these axes are flattened in this order."""
    index = constant(0, "int64")
    for axis in axes:
        index = index * x.shape[axis] + positions(x, axis)
    return index


def _add_few_patches(
    x: Value, lengths: Sequence[Dim], windows: Sequence[Window], steps: Sequence[Dim]
) -> Value:
    """In one formula, with a term for each window that may cover a pixel."""

    def covering(at: Any, window: Window, count: Any) -> Iterator[tuple[Any, Any, Any]]:
        """The tap, the window's place, and whether there is such a window."""
        for back in range(-(-window.size // window.stride)):
            tap = (at + window.before) % window.stride + back * window.stride
            place = (at + window.before) // window.stride - back * window.dilation
            yield tap, place, tirx.all(tap < window.size, place >= 0, place < count)

    def element(index: list[Any], data: te.Tensor) -> tirx.Expr:
        total = zero = tirx.const(0, x.dtype)
        for chosen in itertools.product(*map(covering, index[2:], windows, steps)):
            taps, places, exists = zip(*chosen, strict=True)
            row = flat_index([index[1], *taps], [1, *sizes])
            value = data(index[0], row, flat_index(places, steps))
            total = total + tirx.if_then_else(tirx.all(*exists), value, zero)
        return total

    sizes = [window.size for window in windows]
    return compute("fold", [x.shape[0], x.shape[1] // math.prod(sizes), *lengths], element, x)


def add_patches(x: Value, lengths: Sequence[Dim], windows: Sequence[Window]) -> Value:
    """Sums [batch, channels * window, places] back into images of these lengths."""
    sizes = [window.size for window in windows]
    steps = [window.steps(length) for window, length in zip(windows, lengths, strict=True)]
    result = reshape(x, [x.shape[0], x.shape[1] // math.prod(sizes), *sizes, *steps])
    overlaps = math.prod(-(-window.size // window.stride) for window in windows)
    is_regular = all(1 in (window.stride, window.dilation) for window in windows)
    if is_regular and overlaps <= _FEW_OVERLAPS and is_static([*x.shape[1:], *lengths]):
        return _add_few_patches(x.widened(), lengths, windows, steps).to(x.dtype)
    for done, (window, length, count) in enumerate(zip(windows, lengths, steps, strict=True)):
        # The axes are: batch, channels, the taps left, the lengths done, the places left.
        offset = unsqueeze(iota(length) + window.before, 1) - iota(window.size) * window.dilation
        place = offset // window.stride
        covers = (offset % window.stride).equals(0) & (place >= 0) & (place < count)
        axis = 1 + len(windows)
        paired = flatten(move_axis(result, 2, axis), axis, axis + 2)
        taken = take(paired, iota(window.size) * count + clip(place, 0, count - 1), axis)
        covers = reshape(covers, [*covers.shape, *[1] * (len(windows) - done - 1)])
        result = reduce("sum", where(covers, taken, 0), [axis + 1])
    return result
