"""ATen's convolutions, pools, normalizations, attention and recurrent layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import ml_dtypes

from tensorkiln_compiler.frontends.graph import (
    attention,
    indexing,
    recurrent,
    reductions,
    resampling,
    windows,
)
from tensorkiln_compiler.frontends.graph.dims import Dim
from tensorkiln_compiler.frontends.graph.elementwise import clip
from tensorkiln_compiler.frontends.graph.movement import (
    chunk,
    concat,
    expand,
    flatten,
    iota,
    move_axis,
    select,
    squeeze,
    stack,
    swap_axes,
    unsqueeze,
)
from tensorkiln_compiler.frontends.graph.value import Unsupported, Value, constant
from tensorkiln_compiler.frontends.graph.windows import windows_of
from tensorkiln_compiler.frontends.pytorch.table import convert_all, converts
from tensorkiln_compiler.operators.serial import Activation

Maybe = Value | None
Ints = Sequence[int]


def _batched(rank: int, function: Callable[..., Any]) -> Callable[..., Any]:
    """Tells the function how many axes are spatial, and lends it a batch axis if there is none."""

    def convert(x: Value, *arguments: Any) -> Any:
        if x.rank == rank + 2:
            return function(rank, x, *arguments)
        result = function(rank, unsqueeze(x, 0), *arguments)
        return (
            squeeze(result, 0)
            if isinstance(result, Value)
            else [squeeze(part, 0) for part in result]
        )

    return convert


def _each(entries: Any, rank: int) -> list[Any]:
    entries = [entries] if isinstance(entries, int) else list(entries)
    return entries * rank if len(entries) == 1 else entries


def _conv(
    rank: int,
    x: Value,
    weight: Value,
    bias: Maybe,
    stride: Ints,
    padding: Any,
    dilation: Ints,
    groups: int,
) -> Value:
    named = isinstance(padding, str)
    found = windows_of(weight.shape[2:], stride, dilation, None if named else padding)
    if padding == "same":
        found = [window.same(length) for window, length in zip(found, x.shape[2:], strict=True)]
    return windows.convolve(x, weight, bias, found, groups)


def _conv_transpose(
    rank: int,
    x: Value,
    weight: Value,
    bias: Maybe,
    stride: Ints,
    padding: Ints,
    extra: Ints,
    groups: int,
    dilation: Ints,
) -> Value:
    pairs = zip(
        windows_of(weight.shape[2:], stride, dilation, padding), _each(extra, rank), strict=True
    )
    return windows.convolve_transposed(
        x, weight, bias, [replace(w, after=w.after - more) for w, more in pairs], groups
    )


@converts("convolution")
def _convolution(
    x: Value,
    weight: Value,
    bias: Maybe,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    extra: Ints,
    groups: int,
) -> Value:
    if transposed:
        return _conv_transpose(
            x.rank - 2, x, weight, bias, stride, padding, extra, groups, dilation
        )
    return _conv(x.rank - 2, x, weight, bias, stride, padding, dilation, groups)


def _pool_windows(
    rank: int, size: Ints, stride: Ints, padding: Ints, dilation: Ints = (1,)
) -> list[windows.Window]:
    return windows_of(_each(size, rank), stride or size, dilation, padding)


def _max_pool(rank: int, x: Value, *settings: Any) -> Value:
    return windows.max_pool(x, _pool_windows(rank, *settings[:-1]), settings[-1])


def _max_pool_with_indices(rank: int, x: Value, *settings: Any) -> list[Value]:
    places = expand(windows.flat_positions(x, range(2, x.rank)), x.shape)
    found = _pool_windows(rank, *settings[:-1])
    return [
        windows.max_pool(x, found, settings[-1]),
        windows.max_pool_indices(x, found, settings[-1], places),
    ]


def _average_pool(
    rank: int,
    x: Value,
    size: Ints,
    stride: Ints,
    padding: Ints,
    ceil: bool,
    count_padding: bool,
    divisor: int | None = None,
) -> Value:
    found = _pool_windows(rank, size, stride, padding)
    return (
        windows.sum_pool(x, found, ceil) / divisor
        if divisor
        else windows.average_pool(x, found, ceil, count_padding)
    )


def _adaptive_max_pool(rank: int, x: Value, sizes: Sequence[Dim]) -> list[Value]:
    best, places = x, expand(windows.flat_positions(x, range(2, x.rank)), x.shape)
    for axis, size in reversed(list(enumerate(_each(sizes, rank), 2))):
        taps, _ = windows.adaptive_taps(x.shape[axis], size)
        best, places = indexing.take(best, taps, axis), indexing.take(places, taps, axis)
        chosen = reductions.arg_extreme("max", best, axis + 1, True)
        best, places = (
            squeeze(indexing.gather(part, chosen, axis + 1), axis + 1) for part in (best, places)
        )
    return [windows.adaptive_pool("max", x, _each(sizes, rank)), places]


for _rank in (1, 2, 3):
    convert_all(
        {
            f"conv{_rank}d": _batched(_rank, _conv),
            f"conv_transpose{_rank}d": _batched(_rank, _conv_transpose),
            f"max_pool{_rank}d": _batched(_rank, _max_pool),
            f"max_pool{_rank}d_with_indices": _batched(_rank, _max_pool_with_indices),
            f"avg_pool{_rank}d": _batched(_rank, _average_pool),
            f"adaptive_max_pool{_rank}d": _batched(_rank, _adaptive_max_pool),
            f"adaptive_avg_pool{_rank}d _adaptive_avg_pool{_rank}d": _batched(
                _rank, lambda rank, x, sizes: windows.adaptive_pool("mean", x, _each(sizes, rank))
            ),
        }
    )


def _im2col(rank: int, x: Value, size: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Value:
    patches = windows.patches(x, _pool_windows(rank, size, stride, padding, dilation))
    return flatten(flatten(move_axis(patches, -1, 2), 3), 1, 3)


def _col2im(
    _: int, x: Value, lengths: Ints, size: Ints, dilation: Ints, padding: Ints, stride: Ints
) -> Value:
    return windows.add_patches(x, lengths, _pool_windows(2, size, stride, padding, dilation))


@converts("batch_norm native_batch_norm _native_batch_norm_legit.default")
def _batch_norm(
    x: Value,
    scale: Maybe,
    bias: Maybe,
    mean: Maybe,
    var: Maybe,
    training: bool,
    _: float,
    epsilon: float,
    *__: bool,
) -> Value:
    if training and mean:
        raise Unsupported("is in training mode; export the model after calling eval()")
    if mean is None or var is None:
        axes = [0, *range(2, x.rank)]
        mean, var = (
            reductions.reduce("mean", x.widened(), axes),
            reductions.variance(x.widened(), axes, False),
        )
    return reductions.batch_norm(x, scale, bias, mean, var, epsilon)


@converts("instance_norm")
def _instance_norm(
    x: Value,
    scale: Maybe,
    bias: Maybe,
    mean: Maybe,
    var: Maybe,
    own_statistics: bool,
    _: float,
    epsilon: float,
    __: bool,
) -> Value:
    if own_statistics and mean is None:
        return reductions.group_norm(x, x.shape[1], scale, bias, epsilon)
    return _batch_norm(x, scale, bias, mean, var, own_statistics, 0, epsilon)


@converts("rms_norm _fused_rms_norm")
def _rms_norm(x: Value, shape: Ints, scale: Maybe, epsilon: float | None) -> Value:
    default = float(ml_dtypes.finfo("float64" if x.dtype == "float64" else "float32").eps)
    return reductions.rms_norm(x, -len(shape), scale, default if epsilon is None else epsilon)


@converts(
    "dropout feature_dropout alpha_dropout feature_alpha_dropout dropout_ feature_dropout_ "
    "native_dropout"
)
def _dropout(x: Value, chance: float, training: bool) -> Value:
    if training and chance:
        raise Unsupported("is in training mode; export the model after calling eval()")
    return x


@converts("scaled_dot_product_attention")
def _attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Maybe,
    dropout: float,
    causal: bool,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    masks = [attention.causal_mask(query.shape[-2], key.shape[-2])] if causal else []
    masks += [mask] if mask else []
    return attention.attend(
        _dropout(query, dropout, True), key, value, masks, scale, safe=bool(mask)
    )


convert_all(
    {
        "im2col": _batched(2, _im2col),
        "col2im": _batched(1, _col2im),
        "_native_batch_norm_legit_no_training": lambda x, *statistics_momentum_epsilon: _batch_norm(
            x, *statistics_momentum_epsilon[:4], False, *statistics_momentum_epsilon[4:]
        ),
        "_native_batch_norm_legit.no_stats": lambda x, scale, bias, *rest: _batch_norm(
            x, scale, bias, None, None, *rest
        ),
        "layer_norm native_layer_norm": lambda x, shape, scale, bias, epsilon, *_: (
            reductions.layer_norm(x, -len(shape), scale, bias, epsilon)
        ),
        "group_norm": lambda x, groups, scale, bias, epsilon, _: reductions.group_norm(
            x, groups, scale, bias, epsilon
        ),
        "native_group_norm": lambda x, scale, bias, _n, _c, _size, groups, epsilon: (
            reductions.group_norm(x, groups, scale, bias, epsilon)
        ),
        "grid_sampler grid_sampler_2d grid_sampler_3d": lambda x, grid, mode, padding, corners: (
            resampling.grid_sample(
                x,
                grid,
                ("linear", "nearest", "cubic")[mode],
                ("zeros", "border", "reflection")[padding],
                corners,
            )
        ),
    }
)


def _upsample(mode: str, antialias: bool = False) -> Callable[..., Value]:
    def convert(x: Value, sizes: Sequence[Dim] | None, *rest: Any) -> Value:
        corners, given = (False, rest) if "nearest" in mode else (rest[0], rest[1:])
        factors: list[Any] = given[0] if isinstance(given[0], list) else [*given, None, None]
        dtype = "float64" if x.dtype == "float64" and "nearest" not in mode else "float32"
        result = x if "nearest" in mode else x.to(dtype)
        for axis, old in enumerate(x.shape[2:], 2):
            factor = factors[axis - 2]
            new = (
                sizes[axis - 2]
                if sizes
                else resampling.scaled_size(old, constant(factor, "float64"))
            )
            if new == old:
                continue
            step = constant(1 / factor, dtype) if factor else resampling.ratio(old, new, dtype)
            step = resampling.ratio(old - 1, new - 1, dtype) if corners else step
            i = iota(new).to(dtype)
            if "nearest" in mode:
                places = indexing.floor_index((i + 0.5 if mode == "nearest_exact" else i) * step)
                result = indexing.take(result, clip(places, 0, old - 1), axis)
                continue
            sources = i * step if corners and not antialias else (i + 0.5) * step - 0.5
            options = {"cubic": -0.5, "shrink": 1 / step, "inside_only": True} if antialias else {}
            result = resampling.interpolate(result, axis, sources, mode, **options)  # type: ignore[arg-type]
        return result if x.is_float or "nearest" in mode else clip(result + 0.5, 0, 255)

    return convert


convert_all(
    {
        "upsample_nearest1d upsample_nearest2d upsample_nearest3d": _upsample("nearest"),
        "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d": _upsample(
            "nearest_exact"
        ),
        "upsample_linear1d upsample_bilinear2d upsample_trilinear3d": _upsample("linear"),
        "upsample_bicubic2d": _upsample("cubic"),
        "_upsample_bilinear2d_aa": _upsample("linear", antialias=True),
        "_upsample_bicubic2d_aa": _upsample("cubic", antialias=True),
    }
)


def _recurrent(kind: str, gate_order: Ints, *activations: str) -> Callable[..., list[Value]]:
    def reordered(x: Value) -> Value:
        gates = chunk(x, 0, len(gate_order))
        return concat([gates[gate] for gate in gate_order], 0)

    def convert(
        x: Value,
        first: Value | list[Value],
        weights: list[Value],
        has_bias: bool,
        layers: int,
        dropout: float,
        training: bool,
        both_ways: bool,
        batch_first: bool,
    ) -> list[Value]:
        ways = 1 + both_ways
        each, cells = len(weights) // (layers * ways), 4 if has_bias else 2
        states = first if isinstance(first, list) else [first]
        x, last = swap_axes(_dropout(x, dropout, training and layers > 1), 0, int(batch_first)), []
        for layer in range(layers):
            for way in range(ways):
                place = layer * ways + way
                own: list[Any] = weights[place * each : (place + 1) * each]
                own[:cells] = map(reordered, own[:cells])
                cell = recurrent.Cell(kind, list(map(Activation, activations)), *own[:cells])
                hidden, memory, *_ = *[select(state, 0, place) for state in states], None
                if own[cells:]:
                    last.append(
                        recurrent.run_projected(cell, own[-1], x, hidden, memory, bool(way))
                    )
                else:
                    last.append(recurrent.run_cell(cell, x, hidden, memory, None, bool(way)))
            x = concat([result[0] for result in last[-ways:]], 2)
        finals = [stack([result[1 + i] for result in last], 0) for i in range(len(states))]
        return [swap_axes(x, 0, int(batch_first)), *finals]

    return convert


convert_all(
    {
        "lstm.input": _recurrent("lstm", (0, 3, 1, 2), "sigmoid", "tanh", "tanh"),
        "gru.input": _recurrent("gru", (1, 0, 2), "sigmoid", "tanh"),
        "rnn_tanh.input": _recurrent("rnn", (0,), "tanh"),
        "rnn_relu.input": _recurrent("rnn", (0,), "relu"),
    }
)
