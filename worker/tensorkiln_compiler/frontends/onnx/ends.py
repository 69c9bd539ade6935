"""The inputs and outputs of a model that are no plain tensors, as the tensors of a library.

An optional has a first axis of size 0 or 1. A sequence is stacked, unless it is an output of known
length: then each item is an output of its own.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx

from tensorkiln.contract.problem import KilnError
from tensorkiln.contract.report import TensorInfo
from tensorkiln_compiler.frontends.graph.builder import current
from tensorkiln_compiler.frontends.graph.sequences import Pieces
from tensorkiln_compiler.frontends.graph.value import Value
from tensorkiln_compiler.frontends.onnx.file import containers_of
from tensorkiln_compiler.frontends.onnx.sequences import Maybe
from tensorkiln_compiler.frontends.onnx.squeezing import Squeezed


def as_operand(declared: onnx.ValueInfoProto, value: Value) -> Any:
    containers = containers_of(declared)
    if containers == ["optional"]:
        return Maybe(Pieces(value))
    if not containers:
        return value
    pieces = Pieces(value)
    return list(map(pieces.item, range(pieces.count))) if isinstance(pieces.count, int) else pieces


def as_outputs(declared: onnx.ValueInfoProto, result: Any) -> list[tuple[str, Value]]:
    """An optional that never holds anything is left out."""
    graph, name = current(), declared.name
    if isinstance(result, Squeezed):
        graph.squeezed[name], result = list(result.axes), result.value
    if isinstance(result, Maybe):
        graph.optional_outputs += [name] * isinstance(result.items, Pieces)
        result = result.items
    if isinstance(result, list):
        return [(f"{name}.{place}", item) for place, item in enumerate(result)]
    if (
        isinstance(result, Pieces)
        and result.axis is not None
        and name not in graph.optional_outputs
    ):
        raise KilnError(
            "unsupported_type",
            f"Output {name!r} is a sequence whose tensors may differ in shape, and whose length "
            "depends on the call.",
            "Join the tensors in the model, and return their sizes as another output.",
        )
    return [(name, result.stacked() if isinstance(result, Pieces) else result)]


def for_original(declared: onnx.ValueInfoProto, array: np.ndarray) -> Any:
    """A library's input as ONNX Runtime takes it."""
    containers = containers_of(declared)
    items = [np.asarray(item) for item in array] if containers else array
    return next(iter(items), None) if containers == ["optional"] else items


def from_original(
    names: Sequence[str], results: Sequence[Any], outputs: Sequence[TensorInfo]
) -> Iterator[np.ndarray]:
    """ONNX Runtime's results as a library's `outputs`. What holds nothing is an empty vector."""
    dtypes = {output.name: output.dtype for output in outputs}
    for name, result in zip(names, results, strict=True):
        if result is not None and not isinstance(result, list):
            yield np.asarray(result)
        elif name not in dtypes:
            yield from map(np.asarray, result or ())
        else:
            yield np.stack(result) if result else np.empty(0, dtypes[name])
