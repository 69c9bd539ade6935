"""ONNX's convolutions, pools, normalizations and recurrent layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tensorkiln_compiler.frontends.graph import dims, indexing, recurrent, reductions, windows
from tensorkiln_compiler.frontends.graph.builder import current
from tensorkiln_compiler.frontends.graph.elementwise import binary, unary, where
from tensorkiln_compiler.frontends.graph.movement import (
    chunk,
    expand,
    flatten,
    full,
    permute,
    reshape,
    select,
    stack,
    swap_axes,
    unsqueeze,
)
from tensorkiln_compiler.frontends.graph.reading import read_sizes
from tensorkiln_compiler.frontends.graph.reductions import reduce
from tensorkiln_compiler.frontends.graph.value import Invalid, Unsupported, Value
from tensorkiln_compiler.frontends.graph.windows import Window
from tensorkiln_compiler.frontends.onnx.table import (
    OnnxNode,
    choice,
    convert_all,
    converts,
    dtype_of,
    one_of,
)
from tensorkiln_compiler.operators.serial import ACTIVATIONS, Activation

Ints = list[int] | None
SLIDING = ("auto_pad", "dilations", "kernel_shape", "pads", "strides")


def sliding(
    lengths: Sequence[Any],
    sizes: Sequence[Any] = (),
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> list[Window]:
    """The windows that the attributes named in `SLIDING` describe."""
    sizes = sizes or kernel_shape or ()
    if kernel_shape and list(sizes) != kernel_shape:
        raise Invalid(f"kernel_shape is {kernel_shape}, but the weights have {list(sizes)}")
    mode = one_of("auto_pad", auto_pad or "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    pads = pads if pads and mode == "NOTSET" else [0] * 2 * len(sizes)
    found = windows.windows_of(sizes, strides, dilations, pads[: len(sizes)], pads[len(sizes) :])
    if mode.startswith("SAME"):
        return [
            w.same(length, mode == "SAME_LOWER") for w, length in zip(found, lengths, strict=True)
        ]
    return found


@converts("Conv", passes_on=SLIDING)
def conv(
    x: Value, weight: Value, bias: Value | None = None, *, group: int = 1, **rest: Any
) -> Value:
    if x.rank != weight.rank:
        raise Invalid(f"the input {x} and the weights {weight} differ in rank")
    return windows.convolve(x, weight, bias, sliding(x.shape[2:], weight.shape[2:], **rest), group)


@converts("ConvTranspose", passes_on=SLIDING)
def _conv_transpose(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    group: int = 1,
    output_padding: Ints = None,
    output_shape: Ints = None,
    **rest: Any,
) -> Value:
    rank = x.rank - 2
    same = one_of("auto_pad", auto_pad, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER").startswith(
        "SAME"
    )
    cropping = []
    for axis, window in enumerate(sliding(x.shape[2:], weight.shape[2:], **rest)):
        extra, length = (output_padding or [0] * rank)[axis], x.shape[2 + axis]
        if output_shape or same:
            wanted = output_shape[axis - rank] if output_shape else length * window.stride
            total = (length - 1) * window.stride + window.span + extra - wanted
            if not output_shape and dims.at_most(total, -1):
                current().remark(
                    "follows_onnx_runtime",
                    f"has auto_pad={auto_pad} and a kernel smaller than its stride. As in ONNX "
                    "Runtime its result is not padded, so it is shorter than the standard says",
                    "Give the node `output_shape` to get the standard's size.",
                )
                total = 0
            before = dims.maximum(total // 2 if auto_pad == "SAME_UPPER" else total - total // 2, 0)
            window = replace(window, before=before, after=total - before)
        cropping.append(replace(window, after=window.after - extra))
    return windows.convolve_transposed(x, weight, bias, cropping, group)


@converts("MaxPool", passes_on=SLIDING)
def _max_pool(
    x: Value, *, ceil_mode: int = 0, storage_order: int = 0, node: OnnxNode, **rest: Any
) -> Any:
    found = sliding(x.shape[2:], **rest)
    pooled = windows.max_pool(x, found, bool(ceil_mode))
    if not node.wants(1):
        return pooled
    order = [0, 1, *range(2, x.rank)[:: -1 if storage_order else 1]]
    places = expand(windows.flat_positions(x, order), x.shape)
    return pooled, windows.max_pool_indices(x, found, bool(ceil_mode), places)


@converts("AveragePool", passes_on=SLIDING)
def average_pool(x: Value, *, ceil_mode: int = 0, count_include_pad: int = 0, **rest: Any) -> Value:
    return windows.average_pool(
        x, sliding(x.shape[2:], **rest), bool(ceil_mode), bool(count_include_pad)
    )


@converts("LpPool", passes_on=SLIDING)
def _lp_pool(x: Value, *, ceil_mode: int = 0, p: int = 2, **rest: Any) -> Value:
    powers = binary("power", unary("abs", x.widened()), p)
    total = windows.sum_pool(powers, sliding(x.shape[2:], **rest), bool(ceil_mode))
    return binary("power", total, 1 / p).to(x.dtype)


@converts("MaxUnpool", passes_on=("kernel_shape", "pads", "strides"))
def _max_unpool(x: Value, indices: Value, shape: Value | None = None, **rest: Any) -> Value:
    pairs = zip(x.shape[2:], sliding(x.shape[2:], **rest), strict=True)
    sizes = [*x.shape[:2], *[(n - 1) * w.stride + w.span - w.before - w.after for n, w in pairs]]
    sizes = read_sizes(shape) if shape else sizes
    indexing.check_range(indices, dims.product(sizes), wraps=False)
    zeros = full([dims.product(sizes)], 0, x.dtype)
    return reshape(indexing.put_points(zeros, [flatten(indices)], flatten(x)), sizes)


@converts("Col2Im", passes_on=("dilations", "pads", "strides"))
def _col2im(x: Value, image_shape: Value, block_shape: Value, **rest: Any) -> Value:
    lengths = read_sizes(image_shape)
    return windows.add_patches(
        x, lengths, sliding(lengths, block_shape.ints("its block's shape"), **rest)
    )


@converts("BatchNormalization")
def _batch_norm(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    var: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Any:
    # With spatial=0 the parameters have the shape of one item, and broadcast as they are.
    if not training_mode:
        return reductions.batch_norm(x, scale, bias, mean, var, epsilon)
    axes = [0, *range(2, x.rank)]
    seen = reduce("mean", x.widened(), axes), reductions.variance(x.widened(), axes, False)
    running = [
        old * momentum + new.to(old.dtype) * (1 - momentum)
        for old, new in zip((mean, var), seen, strict=True)
    ]
    return reductions.batch_norm(x, scale, bias, *seen, epsilon), *running


@converts("LayerNormalization")
def _layer_norm(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    node: OnnxNode,
) -> Any:
    result = reductions.layer_norm(x, axis, scale, bias, epsilon)
    if not node.wants(1) and not node.wants(2):
        return result
    wide, axes = x.to(dtype_of(stash_type)), range(x.axis(axis), x.rank)
    return (
        result,
        reduce("mean", wide, axes, True),
        unary("rsqrt", reductions.variance(wide, axes, True) + epsilon),
    )


@converts("RMSNormalization", "SimplifiedLayerNormalization")
def _rms_norm(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    x = x.to("float64") if dtype_of(stash_type) == "float64" else x
    return reductions.rms_norm(x, axis, scale, epsilon).to(scale.dtype)


@converts("GroupNormalization")
def _group_norm(
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    # Before opset 21 the parameters were for each group.
    scale, bias = (
        flatten(expand(unsqueeze(p, 1), [1, x.shape[1] // p.size])) for p in (scale, bias)
    )
    wide = x.to("float64") if dtype_of(stash_type) == "float64" else x
    return reductions.group_norm(wide, num_groups, scale, bias, epsilon).to(x.dtype)


@converts("LpNormalization")
def _lp_normalization(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    length = reductions.norm(x.widened(), p, [axis], True)
    return where(length.equals(0), 0, x.widened() / length).to(x.dtype)


@converts("LRN")
def _lrn(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    wide = x.widened()
    around = [Window(size, before=(size - 1) // 2, after=size // 2), *[Window(1)] * (x.rank - 2)]
    total = reshape(windows.sum_pool(unsqueeze(wide * wide, 1), around, False), x.shape)
    return (wide / binary("power", total * (alpha / size) + bias, beta)).to(x.dtype)


def _along_axis(function: Callable[[Value, int], Value]) -> Callable[..., Value]:
    def convert(x: Value, *, axis: int | None = None, node: OnnxNode) -> Value:
        if node.opset >= 13:
            return function(x, -1 if axis is None else axis)
        # Before opset 13 the axis and all after it counted as one.
        first = x.axis(1 if axis is None else axis)
        return reshape(function(flatten(x, first), first), x.shape)

    return convert


def _hardmax(x: Value, axis: int) -> Value:
    best = reductions.arg_extreme("max", x, axis, False)
    return indexing.one_hot(best, x.shape[axis], axis).to(x.dtype)


@converts("Dropout")
def _dropout(
    x: Value,
    given: Value | None = None,
    training: Value | None = None,
    *,
    ratio: float = 0.5,
    seed: int = 0,
    node: OnnxNode,
) -> Any:
    if training and training.scalar != 0 and (given is None or given.scalar != 0):
        raise Unsupported("is in training mode; export the model after calling eval()")
    return (x, full(x.shape, 1, "bool" if node.opset >= 10 else x.dtype)) if node.wants(1) else x


convert_all(
    {
        "GlobalAveragePool": lambda x: reduce("mean", x, range(2, x.rank), True),
        "GlobalMaxPool": lambda x: reductions.reduce("max", x, range(2, x.rank), True),
        "GlobalLpPool": lambda x, *, p=2: reductions.norm(x, p, range(2, x.rank), True),
        "InstanceNormalization": lambda x, scale, bias, *, epsilon=1e-5: reductions.group_norm(
            x, x.shape[1], scale, bias, epsilon
        ),
        "Softmax": _along_axis(reductions.softmax),
        "LogSoftmax": _along_axis(lambda x, axis: reductions.softmax(x, axis, log=True)),
        "Hardmax": _along_axis(_hardmax),
    }
)


def _activation(name: str, supplies: Sequence[list[float]], limit: float | None) -> Activation:
    """Takes its parameters from the front of the lists of alphas and betas."""
    _, defaults = choice("activations", name.lower(), ACTIVATIONS)
    numbers = [
        given.pop(0) if given else default
        for given, default in zip(supplies, defaults, strict=False)
    ]
    return Activation(name.lower(), numbers, limit)


# For each pass of a recurrent layer, whether it runs backwards.
DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def _recurrent(kind: str, defaults: list[str]) -> Callable[..., tuple[Value, ...]]:
    def convert(
        x: Value,
        w: Value,
        r: Value,
        bias: Value | None = None,
        lengths: Value | None = None,
        hidden: Value | None = None,
        memory: Value | None = None,
        peepholes: Value | None = None,
        *,
        activations: list[str] | None = None,
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        clip: float | None = None,
        direction: str = "forward",
        hidden_size: int | None = None,
        input_forget: int = 0,
        layout: int = 0,
        linear_before_reset: int = 0,
    ) -> tuple[Value, ...]:
        ways = choice("direction", direction, DIRECTIONS)
        if any(each and each.rank != 3 for each in (x, w, r, hidden, memory)):
            raise Invalid("its input, weights and states must each have three axes")
        if hidden_size not in (None, r.shape[2]):
            raise Invalid(f"hidden_size is {hidden_size}, but the weights are {r}")
        if lengths:
            indexing.check_lengths(lengths, x.shape[layout])
        names, supplies = (
            activations or defaults * len(ways),
            [list(activation_alpha), list(activation_beta)],
        )
        # An LSTM's last activation reads the cell's state, which is not clipped.
        functions = [
            _activation(name, supplies, clip if i % len(defaults) < 2 else None)
            for i, name in enumerate(names)
        ]
        results = []
        for way, reverse in enumerate(ways):
            biases: Sequence[Any] = chunk(select(bias, 0, way), 0, 2) if bias else (None, None)
            cell = recurrent.Cell(
                kind,
                functions[way * len(defaults) : (way + 1) * len(defaults)],
                select(w, 0, way),
                select(r, 0, way),
                biases[0],
                biases[1],
                peepholes=peepholes and select(peepholes, 0, way),
                resets_product=bool(linear_before_reset),
                coupled=bool(input_forget),
            )
            first = [state and select(state, layout, way) for state in (hidden, memory)]
            results.append(
                recurrent.run_cell(
                    cell, swap_axes(x, 0, layout), first[0], first[1], lengths, reverse
                )
            )
        steps, *last = zip(*results, strict=True)
        outputs = stack(steps, 1)
        return permute(outputs, [2, 0, 1, 3]) if layout else outputs, *(
            stack(state, layout) for state in last
        )

    return convert


convert_all(
    {
        "RNN": _recurrent("rnn", ["Tanh"]),
        "GRU": _recurrent("gru", ["Sigmoid", "Tanh"]),
        "LSTM": _recurrent("lstm", ["Sigmoid", "Tanh", "Tanh"]),
    }
)
