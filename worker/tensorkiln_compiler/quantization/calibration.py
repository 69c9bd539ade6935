"""Works out how each layer would be quantized, so that a plan can be made of any of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from tensorkiln_compiler.frontends.outline import OutlineNode
from tensorkiln_compiler.frontends.plan import Change, Plan, Quantizer, Weights
from tensorkiln_compiler.ir.dtypes import FLOAT8, highest
from tensorkiln_compiler.quantization import weights
from tensorkiln_compiler.quantization.network import Calls, Network
from tensorkiln_compiler.quantization.ranges import Channels, Histogram
from tensorkiln_compiler.quantization.samples import refusal

# Float8 is as exact for small values as for large ones, so it can leave room for larger inputs.
_FLOAT8_ROOM = 2
_FLOAT8_STEPS = 2 * 448 * 2**9 / _FLOAT8_ROOM
_LEAST_SCALE = 1e-30


@dataclass
class Calibration:
    changes: dict[OutlineNode, Change] = field(default_factory=dict)
    # For a layer, the other nodes that read steps if it does, and at which of their places.
    followers: dict[OutlineNode, list[tuple[OutlineNode, int, Quantizer]]] = field(
        default_factory=lambda: defaultdict(list)
    )

    def plan(self, layers: Collection[OutlineNode]) -> Plan:
        plan = {layer.result: change for layer, change in self.changes.items() if layer in layers}
        for layer in (each for each in self.changes if each in layers):
            for node, place, quantizer in self.followers[layer]:
                known = plan.get(node.result, Change(node.dtype)).operands
                plan[node.result] = Change(node.dtype, {**known, place: quantizer})
        return plan


def in_halves(layers: Sequence[OutlineNode], dtype: str) -> Calibration:
    """Rounds each layer's operands. That ranks the layers, and only a build shows the rest."""
    result, one = Calibration(), np.ones((), np.float32)
    quantizers: dict[str, Quantizer] = {}
    for layer in layers:
        # Attention's fourth operand is a mask.
        operands: dict[int, Quantizer | Weights] = {
            place: quantizers.setdefault(value, Quantizer(value, dtype, one, 1))
            for place, value in list(layer.operands.items())[:3]
        }
        if layer.weights is not None:
            with np.errstate(over="ignore"):
                codes = layer.weights.astype(dtype)
            # A build leaves weights that overflow as they are.
            if np.isfinite(codes).all():
                operands[layer.role.weights] = Weights(codes, one)
        result.changes[layer] = Change(layer.dtype, operands)
    return result


def in_eight_bits(
    network: Network,
    layers: Sequence[OutlineNode],
    kept: Collection[str],
    calls: Calls,
    dtype: str,
    symmetric: bool,
) -> Calibration:
    """`dtype` is that of the weights. The nodes that are named in `kept` read no steps."""
    readers: dict[str, list[OutlineNode]] = defaultdict(list)
    for layer in (each for each in layers if each.kind != "table"):
        readers[layer.source].append(layer)
    shortcuts = _shortcuts(network, layers, readers)
    channels = {v: Channels(1 if own[0].kind == "conv" else -1) for v, own in readers.items()}
    histograms = {value: Histogram() for value in (*readers, *shortcuts)}
    for value, array in network.watch(histograms, calls):
        if not np.isfinite(array).all():
            detail = f"On the calibration samples, the model's value {value!r} is not finite."
            raise refusal(detail, "Give samples like those that the model is meant for.")
        if array.size:
            histograms[value].add(array)
        if array.size and value in channels:
            channels[value].add(array)

    factors = {}
    for value, own in readers.items() if dtype != FLOAT8 else ():
        is_alone = own[0].kind == "dense" or len(network.users[value]) == len(own)
        if is_alone and (found := weights.smoothing(own, channels[value])) is not None:
            factors[value], histograms[value] = weights.along_channels(own[0], found), Histogram()
    for value, array in network.watch(factors, calls):
        if array.size:
            histograms[value].add(array * factors[value])

    quantizers = {
        value: _quantizer(value, histogram, factors.get(value), dtype, symmetric)
        for value, histogram in histograms.items()
    }
    result = Calibration()
    for layer in layers:
        role = layer.role
        if layer.kind == "table":
            assert layer.weights is not None
            table = weights.round_rows(layer.weights, "int8")
            result.changes[layer] = Change(layer.dtype, {role.weights: table})
            continue
        value, quantizer = layer.source, quantizers[layer.source]
        evened = factors[value].reshape(-1) if value in factors else None
        is_same_axis = layer.kind == readers[value][0].kind
        means = channels[value].means if is_same_axis else np.zeros(1)
        rounded, shift = weights.round_layer(layer, dtype, evened, means)
        operands: dict[int, Quantizer | Weights] = {role.source: quantizer, role.weights: rounded}
        result.changes[layer] = Change(layer.dtype, operands, shift)
        if layer.kind == "conv" and evened is None:
            result.followers[layer] += _followers(network, quantizer, kept)
    for value, layer in shortcuts.items():
        result.followers[layer] += _followers(network, quantizers[value], kept)
    return result


def _followers(
    network: Network, quantizer: Quantizer, kept: Collection[str]
) -> list[tuple[OutlineNode, int, Quantizer]]:
    """So that an image is stored only as steps. A transformer's residual is too uneven for that."""
    return [
        (node, place, quantizer)
        for node in network.users[quantizer.value]
        for place, value in node.operands.items()
        if value == quantizer.value and node.kind in ("sum", "join") and node.name not in kept
    ]


def _shortcuts(
    network: Network, layers: Collection[OutlineNode], read: Collection[str]
) -> dict[str, OutlineNode]:
    """Where two convolutions are added, the result that waits for the other, and its layer."""
    found = {}
    for node in network.of_kind("sum"):
        values = list(node.operands.values())
        if len(values) == 2 and not any(value in read for value in values):
            earlier = min(values, key=network.depths.__getitem__)
            starts = [network.makers(value)[-1:] for value in (earlier, *values)]
            if all(each and each[0].kind == "conv" and each[0] in layers for each in starts):
                found[earlier] = starts[0][0]
    return found


def _quantizer(
    value: str, histogram: Histogram, factors: np.ndarray | None, dtype: str, symmetric: bool
) -> Quantizer:
    zero = 0
    if dtype == FLOAT8:
        scale = histogram.best_range(_FLOAT8_STEPS, True)[1] * _FLOAT8_ROOM / highest(dtype)
    else:
        low, high = histogram.best_range(255, symmetric)
        if symmetric and low:
            scale = high / highest(dtype)
        else:
            scale, dtype = (high - low) / 255, "uint8"
            zero = round(-low / scale) if scale else 0
    scale = float(np.float32(max(scale, _LEAST_SCALE) if scale else 1))
    factor = np.asarray((1 if factors is None else factors) / scale, np.float32)
    return Quantizer(value, dtype, factor, scale, zero)
