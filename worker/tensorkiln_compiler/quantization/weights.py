"""Rounds a layer's weights by channel, and evens out the channels of its input."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorkiln_compiler.frontends.outline import OutlineNode
from tensorkiln_compiler.frontends.plan import Weights
from tensorkiln_compiler.ir.dtypes import highest
from tensorkiln_compiler.quantization.ranges import Channels

# How much of the channels' unevenness moves into the weights, as in SmoothQuant.
_STRENGTHS = (0.25, 0.5, 0.75)
# Of the noise without smoothing, what must be left at most.
_WORTH_SMOOTHING = 0.8
# A channel that is silent in the samples may not be so later.
_FAINTEST = 1e-2
_UNEVEN = 4


def smoothing(layers: Sequence[OutlineNode], channels: Channels) -> np.ndarray | None:
    """A factor for each channel of the input that these layers share, where that helps."""
    if not channels.peaks.any():
        return None
    peaks = np.maximum(channels.peaks, _FAINTEST * channels.peaks.max())
    if all(map(is_depthwise, layers)):
        # Each channel has a scale of its own among the weights, so they lose nothing.
        is_uneven = peaks.max() > _UNEVEN * np.median(peaks)
        return np.sqrt(peaks.max() / peaks).astype(np.float32) if is_uneven else None
    if any(layer.kind != "dense" for layer in layers):
        return None
    sizes = np.abs(np.concatenate([_by_channel(layer)[:, :, 0] for layer in layers]))
    if not sizes.any():
        return None
    reach, energy = np.maximum(sizes.max(0), _FAINTEST * sizes.max()), np.square(sizes).sum(0)

    def noise(factors: np.ndarray) -> float:
        """In proportion to what rounding both operands adds to the results."""
        from_input = (peaks * factors).max() ** 2 * (energy / factors**2).sum()
        steps = (sizes / factors.astype(np.float32)).max(1)
        return float(from_input + np.square(steps).sum() * (channels.squares * factors**2).sum())

    best = min((reach ** (1 - each) / peaks**each for each in _STRENGTHS), key=noise)
    if noise(best) > _WORTH_SMOOTHING * noise(np.ones_like(best)):
        return None
    return np.asarray(best / best.max(), np.float32)


def is_depthwise(layer: OutlineNode) -> bool:
    return layer.groups > 1 and layer.weights is not None and layer.weights.shape[1] == 1


def round_layer(
    layer: OutlineNode, dtype: str, factors: np.ndarray | None, means: np.ndarray
) -> tuple[Weights, np.ndarray]:
    """Its weights for an input that has been multiplied by `factors`, and its bias correction."""
    exact = _by_channel(layer)
    filters, depth, _ = exact.shape

    def for_each_filter(vector: np.ndarray) -> np.ndarray:
        groups = np.broadcast_to(vector, layer.groups * depth).reshape(layer.groups, depth, 1)
        return np.asarray(groups.repeat(filters // layer.groups, 0), np.float32)

    if factors is not None:
        exact, means = exact / for_each_filter(factors), means * factors
    rounded = round_rows(exact, dtype)
    shift = ((exact - rounded.widened()) * for_each_filter(means)).sum((1, 2))
    assert layer.weights is not None
    shape = np.moveaxis(layer.weights, layer.role.axis, 0).shape
    codes = np.moveaxis(rounded.codes.reshape(shape), 0, layer.role.axis)
    scales = np.moveaxis(rounded.scales.reshape(-1, *[1] * (len(shape) - 1)), 0, layer.role.axis)
    return Weights(codes, scales), along_channels(layer, shift)


def along_channels(layer: OutlineNode, vector: np.ndarray) -> np.ndarray:
    """Shaped to broadcast against the layer's input or result."""
    return vector.reshape(-1, *[1] * (len(layer.shape) - 2)) if layer.kind == "conv" else vector


def round_rows(weights: np.ndarray, dtype: str) -> Weights:
    """With a scale for each entry of the first axis."""
    weights = weights.astype(np.float32, copy=False)
    peaks = np.abs(weights).max(tuple(range(1, weights.ndim)), keepdims=True)
    scales = np.maximum(peaks / np.float32(highest(dtype)), np.finfo(np.float32).tiny)
    scales = np.where(peaks > 0, scales, np.float32(1))
    steps = np.clip(weights / scales, -highest(dtype), highest(dtype))
    return Weights((np.rint(steps) if dtype == "int8" else steps).astype(dtype), scales)


def _by_channel(layer: OutlineNode) -> np.ndarray:
    """The weights as `[outputs, inputs of a group, taps]`."""
    assert layer.weights is not None
    weights = np.moveaxis(layer.weights, layer.role.axis, 0).astype(np.float32, copy=False)
    return weights.reshape(*weights.shape[:2], -1)
