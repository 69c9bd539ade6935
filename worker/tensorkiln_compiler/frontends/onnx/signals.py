"""ONNX's operators on images and sound."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorkiln_compiler.frontends.graph import dims, indexing, resampling, signal
from tensorkiln_compiler.frontends.graph.dims import Dim
from tensorkiln_compiler.frontends.graph.elementwise import binary, clip, maximum, unary, where
from tensorkiln_compiler.frontends.graph.movement import (
    along,
    iota,
    narrow,
    reshape,
    select,
    unsqueeze,
)
from tensorkiln_compiler.frontends.graph.reading import read_sizes
from tensorkiln_compiler.frontends.graph.signal import Complex
from tensorkiln_compiler.frontends.graph.value import Invalid, Value, constant
from tensorkiln_compiler.frontends.onnx.layers import sliding
from tensorkiln_compiler.frontends.onnx.table import OnnxNode, choice, converts, dtype_of, one_of
from tensorkiln_compiler.frontends.onnx.tensors import entries
from tensorkiln_compiler.ir.dtypes import highest, lowest

_NEAREST: dict[str, Callable[[Value], Value]] = {
    "round_prefer_floor": lambda x: unary("ceil", x - 0.5),
    "round_prefer_ceil": lambda x: unary("floor", x + 0.5),
    "floor": lambda x: unary("floor", x),
    "ceil": lambda x: unary("ceil", x),
}


def _sources(mode: str, old: Dim, new: Dim, scale: Value, region: list[Value]) -> Value:
    """Where in the input each element of the output lies."""
    i, dtype = iota(new).to(scale.dtype), scale.dtype
    single, gaps = constant(new, "int64").equals(1), constant(dims.maximum(new - 1, 1), dtype)

    def cropped() -> Value:
        start, end = (edge.to(dtype) * (old - 1) for edge in region)
        return where(single, (start + end) / 2, start + i * (end - start) / gaps)

    def symmetric() -> Value:
        offset = (1 - constant(new, dtype) / (scale * old)) * old / 2
        return offset + (i + 0.5) / scale - 0.5

    formulas: dict[str, Callable[[], Value]] = {
        "half_pixel": lambda: (i + 0.5) / scale - 0.5,
        "half_pixel_symmetric": symmetric,
        "pytorch_half_pixel": lambda: where(single, i, (i + 0.5) / scale - 0.5),
        "align_corners": lambda: i * (old - 1) / gaps,
        "asymmetric": lambda: i / scale,
        "tf_half_pixel_for_nn": lambda: (i + 0.5) / scale,
        "tf_crop_and_resize": cropped,
    }
    return reshape(choice("coordinate_transformation_mode", mode, formulas)(), [new])


def _targets(
    old: list[Dim], scales: Value | None, sizes: Value | None, policy: str
) -> tuple[list[Dim], list[Value]]:
    if scales and scales.size != 0:
        factors = entries(scales.to("float32"))
        return list(map(resampling.scaled_size, old, factors)), factors
    if sizes is None:
        raise Invalid("neither scales nor sizes are given")
    new = read_sizes(sizes)
    factors = [resampling.ratio(a, b, "float32") for a, b in zip(new, old, strict=True)]
    pick = choice(
        "keep_aspect_ratio_policy",
        policy,
        {"stretch": "", "not_larger": "minimum", "not_smaller": "maximum"},
    )
    if not pick:
        return new, factors
    common = factors[0]
    for factor in factors[1:]:
        common = binary(pick, common, factor)
    return [read_sizes(indexing.floor_index(common * size + 0.5))[0] for size in old], [
        common
    ] * len(old)


@converts("Resize")
def _resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    node: OnnxNode,
) -> Value:
    transformation = coordinate_transformation_mode
    if node.opset < 11:
        roi, scales, transformation = None, roi, "asymmetric"
    mode = choice(
        "mode",
        mode,
        {"nearest": "nearest", "linear": "linear", "bilinear": "linear", "cubic": "cubic"},
    )
    chosen = [x.axis(axis) for axis in axes or range(x.rank)]
    new, factors = _targets(
        [x.shape[axis] for axis in chosen], scales, sizes, keep_aspect_ratio_policy
    )
    crops = transformation == "tf_crop_and_resize"
    edges = entries(roi) if roi and crops else []
    result = x if mode == "nearest" else x.widened() if x.is_float else x.to("float32")
    outside = constant(False)
    for place, (axis, size, scale) in enumerate(zip(chosen, new, factors, strict=True)):
        old = x.shape[axis]
        if size == old and scale.scalar == 1 and not crops:
            continue
        sources = _sources(transformation, old, size, scale, edges[place :: len(chosen)])
        if crops:
            outside = outside | along((sources < 0) | (sources > old - 1), axis, x.rank)
        if mode != "nearest":
            shrink = scale if antialias else None
            result = resampling.interpolate(
                result,
                axis,
                sources,
                mode,
                cubic=cubic_coeff_a,
                shrink=shrink,
                inside_only=bool(exclude_outside),
            )
            continue
        nearest = choice("nearest_mode", nearest_mode, _NEAREST)(sources)
        if node.opset < 11:
            nearest = where(scale < 1, unary("ceil", sources), unary("floor", sources))
        result = indexing.take(result, clip(nearest.to("int64"), 0, old - 1), axis)
    if result.is_float and not x.is_float:
        result = clip(unary("round", result), lowest(x.dtype), highest(x.dtype))
    return where(outside, extrapolation_value, result).to(x.dtype)


@converts("Upsample")
def _upsample(
    x: Value,
    given: Value | None = None,
    *,
    mode: str = "nearest",
    scales: list[float] | None = None,
    node: OnnxNode,
) -> Value:
    return _resize(
        x,
        given or constant(scales, "float32"),
        mode=mode,
        node=OnnxNode(node.name, 10, node.outputs),
    )


@converts("GridSample", "com.microsoft::GridSample")
def _grid_sample(
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Value:
    mode = one_of("mode", mode.removeprefix("bi"), "linear", "nearest", "cubic")
    padding = one_of("padding_mode", padding_mode, "zeros", "border", "reflection")
    return resampling.grid_sample(x, grid, mode, padding, bool(align_corners))


@converts("RoiAlign")
def _roi_align(
    x: Value,
    boxes: Value,
    images: Value,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    node: OnnxNode,
) -> Value:
    shifts = {"half_pixel": node.opset >= 16, "output_half_pixel": False}
    return resampling.roi_align(
        x,
        boxes,
        images,
        [output_height, output_width],
        scale=spatial_scale,
        samples=sampling_ratio,
        aligned=choice("coordinate_transformation_mode", coordinate_transformation_mode, shifts),
        largest=choice("mode", mode, {"avg": False, "max": True}),
    )


@converts("MaxRoiPool")
def _max_roi_pool(
    x: Value, regions: Value, *, pooled_shape: list[int], spatial_scale: float = 1.0
) -> Value:
    images, boxes = select(regions, 1, 0).to("int64"), narrow(regions, 1, 1, 4)
    return resampling.roi_pool(x, boxes, images, pooled_shape, spatial_scale)


@converts("DeformConv", passes_on=("dilations", "kernel_shape", "pads", "strides"))
def _deform_conv(
    x: Value,
    weight: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    **rest: Any,
) -> Value:
    found = sliding(x.shape[2:], weight.shape[2:], **rest)
    return resampling.convolve_deformed(x, weight, offset, bias, mask, found, group, offset_group)


def _signal(x: Value) -> Value | Complex:
    return Complex.from_pairs(x) if x.shape[-1] == 2 else select(x, -1, 0)


@converts("DFT")
def _dft(
    x: Value,
    length: Value | None = None,
    given: Value | None = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
    node: OnnxNode,
) -> Value:
    axis = x.axis(given.ints("its axis")[0] if given else -2 if node.opset >= 20 else axis)
    own = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    size = read_sizes(length)[0] if length else own
    if inverse and onesided:
        result = unsqueeze(signal.inverse_real_dft(Complex.of(_signal(x)), axis, size), -1)
    else:
        result = signal.dft(_signal(x), axis, size, bool(inverse), bool(onesided)).pairs()
    return (result / size if inverse else result).to(x.dtype)


@converts("STFT")
def _stft(
    x: Value,
    step: Value,
    window: Value | None = None,
    length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    x = x if x.rank == 3 else unsqueeze(x, -1)
    size = read_sizes(length)[0] if length else window.size if window else x.shape[1]
    framed = signal.frames(x, 1, size, dims.maximum(read_sizes(step)[0], 1))
    framed = framed * unsqueeze(window, 1) if window else framed
    return signal.dft(_signal(framed), 2, size, False, bool(onesided)).pairs().to(x.dtype)


@converts("MelWeightMatrix")
def _mel_weight_matrix(
    bands: Value, length: Value, rate: Value, low: Value, high: Value, *, output_datatype: int = 1
) -> Value:
    (count,), (size,) = read_sizes(bands), read_sizes(length)
    first, last = (unary("log", edge.to("float64") / 700 + 1) for edge in (low, high))
    hertz = (
        unary("exp", iota(count + 2).to("float64") * (last - first) / (count + 2) + first) - 1
    ) * 700
    edges = unary("floor", hertz * (size + 1) / rate.to("float64"))
    left, centre, right = (indexing.take(edges, iota(count) + shift, 0) for shift in range(3))
    bins = unsqueeze(iota(size // 2 + 1), 1).to("float64")
    rising, falling = (
        (bins - left) / maximum(centre - left, 1),
        (right - bins) / maximum(right - centre, 1),
    )
    weights = where(bins.equals(centre), 1, maximum(where(bins < centre, rising, falling), 0))
    return weights.to(dtype_of(output_datatype))
