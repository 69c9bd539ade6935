"""Converts a node as a plan says, and notes it in the outline that a plan is made from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorkiln_compiler.frontends.graph import steps
from tensorkiln_compiler.frontends.graph.builder import current
from tensorkiln_compiler.frontends.graph.value import Value, constant
from tensorkiln_compiler.frontends.outline import WEIGHTED, OutlineNode, Role
from tensorkiln_compiler.frontends.plan import Quantizer, Weights, quantizers_of
from tensorkiln_compiler.ir.dtypes import FLOAT8, SINGLE_AND_HALVES

_RANKS = {"conv": (3, 4), "dense": (2,), "table": (2,)}


def convert_planned(
    result: str,
    role: Callable[[], Role],
    names: Sequence[str],
    operands: Sequence[Any],
    convert: Callable[[list[Any]], Any],
) -> Any:
    """For a node of the main graph. `convert` gives its result, or a list that starts with it."""
    graph, given = current(), list(operands)
    change = graph.traits.plan.get(result)
    for place, how in change.operands.items() if change else ():
        rounded = _weights(how) if isinstance(how, Weights) else _rounded(given[place], how)
        given[place] = rounded.to(given[place].dtype)
    results = convert(given)
    is_list = isinstance(results, list | tuple)
    first: Any = next(iter(results), None) if is_list else results
    if change and change.shift is not None:
        first = first + constant(change.shift, change.dtype)
        return [first, *results[1:]] if is_list else first
    if graph.outline is not None and graph.is_outermost and _is_computed(first):
        graph.outline[result] = _outlined(result, role(), names, operands, first)
    return results


def pinned_steps() -> dict[str, tuple[str, Value]]:
    """After a conversion: by their names, each quantizer's steps and the value that it rounds."""
    graph = current()
    return {
        each.name: (each.value, as_pin(graph.memo[each]))
        for each in quantizers_of(graph.traits.plan)
    }


def as_pin(codes: Value) -> Value:
    """No library returns float8."""
    if codes.dtype != FLOAT8:
        return codes
    return steps.dequantize(codes, constant(1, "float32"), constant(0))


def _weights(weights: Weights) -> Value:
    return steps.dequantize(constant(weights.codes), constant(weights.scales), constant(0))


def _rounded(x: Value, how: Quantizer) -> Value:
    memo, zero = current().memo, constant(how.zero, "int32")
    if how not in memo:
        scaled = x.to("float32") * constant(how.factor)
        memo[how] = steps.quantize(scaled, constant(1, "float32"), zero, how.dtype)
    return steps.dequantize(memo[how], constant(how.scale, "float32"), zero)


def _is_computed(value: Any) -> bool:
    return isinstance(value, Value) and value.data is None and value.dtype in SINGLE_AND_HALVES


def _outlined(
    result: str, role: Role, names: Sequence[str], operands: Sequence[Any], value: Value
) -> OutlineNode:
    computed = {place: x for place, x in enumerate(operands) if _is_computed(x) and names[place]}
    weights = _weights_of(role, operands) if role.kind in WEIGHTED else None
    has_source = role.source in computed and computed[role.source].rank > 1
    if role.kind == "table" and weights is None:
        role = Role("other")
    elif role.kind in ("conv", "dense") and (weights is None or not has_source):
        role, weights = Role("product"), None
    return OutlineNode(
        current().node,
        result,
        role,
        value.dtype,
        value.shape,
        {place: names[place] for place in computed},
        {place: x.shape for place, x in computed.items()},
        weights,
    )


def _weights_of(role: Role, operands: Sequence[Any]) -> np.ndarray | None:
    """Unless they are quantized already, or could not be."""
    weights = operands[role.weights] if role.weights < len(operands) else None
    if not (isinstance(weights, Value) and weights.is_constant) or steps.steps_of(weights):
        return None
    array = weights.array()
    is_fit = array.size and array.ndim in _RANKS[role.kind]
    return array if is_fit and np.isfinite(array).all() else None
