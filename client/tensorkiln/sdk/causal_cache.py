"""Stands in for the cache of a transformers model, with tensors that are inputs of the export.

A layer's `past` is its keys and values. Its `memory` is what a convolution or a recurrence keeps of
all earlier tokens, as in Mamba.
"""

from __future__ import annotations

import inspect
import sys
from typing import Any, NamedTuple

Tensors = dict[str, Any]
_ATTENDING = ("DynamicLayer", "DynamicSlidingWindowLayer")
_REMEMBERING = (
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
)
_EMPTY = "DummyLayer"
_KINDS = ("conv", "recurrent")


class Cache(NamedTuple):
    """Each list has an entry for each layer."""

    past: list[Tensors]
    memory: list[Tensors]
    windows: list[int | None]


def cache_argument(model: Any) -> str:
    takes = inspect.signature(model.forward).parameters
    return next((name for name in ("cache", "cache_params") if name in takes), "past_key_values")


def empty_cache(model: Any, ids: Any, max_length: int) -> Cache | None:
    """None if a layer keeps anything else. Its shapes come from a call, as each family names its
    sizes in its own way."""
    cache = sys.modules["transformers"].DynamicCache(config=model.config)
    if any(
        type(layer).__name__ not in (*_ATTENDING, *_REMEMBERING, _EMPTY) for layer in cache.layers
    ):
        return None
    model(input_ids=ids, use_cache=True, **{cache_argument(model): cache})
    past = [
        {
            name: rows.new_empty(len(ids), rows.shape[1], max_length, rows.shape[3])
            for name, rows in _rows_of(layer).items()
        }
        for layer in cache.layers
    ]
    memory = [
        {name: each.new_zeros(each.shape) for name, each in _memory_of(layer).items()}
        for layer in cache.layers
    ]
    return Cache(past, memory, [getattr(layer, "sliding_window", None) for layer in cache.layers])


def _rows_of(layer: Any) -> Tensors:
    has_rows = getattr(layer, "keys", None) is not None
    return {"key": layer.keys, "value": layer.values} if has_rows else {}


def _memory_of(layer: Any) -> Tensors:
    return {
        f"{kind}_{number}": tensor
        for kind in _KINDS
        for number, tensor in getattr(layer, f"{kind}_states", {}).items()
        if tensor is not None
    }


def contents(layers: list[Any]) -> tuple[list[Tensors], list[Tensors]]:
    """The past and the memory that a step has left."""
    return list(map(_rows_of, layers)), list(map(_memory_of, layers))


def layer_of(past: Tensors, memory: Tensors, places: Any, start: Any) -> Any:
    """`places` indexes the rows that the step writes, the first of which is `start`."""
    kinds = sys.modules["transformers"].cache_utils

    class Attending(kinds.StaticLayer):  # type: ignore[name-defined]
        """It writes out of place, which spares the compiler tracing the model a second time."""

        def get_seq_length(self) -> Any:
            return start

        def update(self, keys: Any, values: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
            self.keys, self.values = written(self.keys, keys), written(self.values, values)  # type: ignore[has-type]
            return self.keys, self.values

    def written(cache: Any, rows: Any) -> Any:
        if len(cache) == 1:
            return cache.index_copy(2, places, rows)
        return cache.scatter(2, places.expand_as(rows), rows)

    if not (past or memory):
        return getattr(kinds, _EMPTY)()
    bases = [Attending] * bool(past) + ([kinds.LinearAttentionLayer] if memory else [])
    layer: Any = object.__new__(type("Layer", tuple(bases), {}))
    if past:
        kinds.StaticLayer.__init__(layer, past["key"].shape[2])
        layer.keys, layer.values, layer.is_initialized = past["key"], past["value"], True
    if memory:
        count = 1 + max(int(name.split("_")[1]) for name in memory)
        kinds.LinearAttentionLayer.__init__(layer, number_of_states=count)
        _recall(layer, memory, start)
    return layer


def _recall(layer: Any, memory: Tensors, start: Any) -> None:
    """A text's first token finds zeros, whatever an earlier text has left."""
    layer.cumulative_length_linear = start.clone()
    for name, tensor in memory.items():
        kind, number = name.split("_")[0], int(name.split("_")[1])
        getattr(layer, f"{kind}_states")[number] = tensor.masked_fill(start == 0, 0)
        getattr(layer, f"is_{kind}_states_initialized")[number] = True
        layer.has_previous_state[number] = True
        layer.dtype, layer.device = tensor.dtype, tensor.device
        if kind == "conv":
            layer.conv_kernel_size[number] = tensor.shape[-1]
