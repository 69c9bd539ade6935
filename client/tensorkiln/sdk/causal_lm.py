"""Exports a causal language model of transformers as one step over a cache of fixed length.

The program takes `input_ids`, the `position` of the first, and each layer's keys and values. It
gives the last token's `logits`, and those keys and values with the new rows written in.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tensorkiln.contract.problem import KilnError
from tensorkiln.sdk.exporting import failure

_OWN_EXPORT = "Export it yourself in a form that docs/generation.md lists, or leave out `kv_cache`."
_PLAIN_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")
_EXAMPLE_TOKENS = 2


def is_of_transformers(model: Any) -> bool:
    transformers = sys.modules.get("transformers")
    return transformers is not None and isinstance(model, transformers.PreTrainedModel)


def stop_tokens_of(model: Any) -> list[int]:
    ends = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    return [ends] if isinstance(ends, int) else list(ends or ())


def export_step(torch: Any, model: Any, max_length: int) -> Any:
    name = type(model).__name__
    if not model.can_generate() or model.config.is_encoder_decoder:
        fix = "Load a decoder with AutoModelForCausalLM, or leave out `kv_cache`."
        raise KilnError("export_failed", f"{name} is not a causal language model.", fix)
    _check_positions(torch, model, max_length)
    ids = torch.zeros(1, _EXAMPLE_TOKENS, dtype=torch.int64, device=model.device)
    tokens = torch.export.Dim.DYNAMIC if max_length > _EXAMPLE_TOKENS else None
    try:
        with _evaluating(model), torch.no_grad():
            cache = _empty_cache(model, ids, max_length)
            shapes = [{1: tokens}, None, [dict.fromkeys(layer) for layer in cache]]
            examples = ids if tokens else ids[:, :1], ids.new_zeros(1), cache
            program = torch.export.export(_step(torch, model), examples, dynamic_shapes=shapes)
    except KilnError:
        raise
    except Exception as error:
        raise failure(f"export {name}", error, _OWN_EXPORT) from error
    program.example_inputs = None  # They would put a whole cache of zeros into the file.
    return program


def _check_positions(torch: Any, model: Any, max_length: int) -> None:
    """Rotary embeddings go on beyond the length that was trained, but a table does not."""
    most = getattr(model.config, "max_position_embeddings", None) or max_length
    tables = {each for each in model.modules() if isinstance(each, torch.nn.Embedding)}
    tables.discard(model.get_input_embeddings())
    if most < max_length and any(most <= each.num_embeddings < max_length for each in tables):
        detail = f"`kv_cache.max_length` is {max_length}, but the model has {most} positions."
        raise KilnError("invalid_spec", detail, f"Lower it to {most}.")


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    """Without dropout, which a model that was just constructed has on."""
    training = [each for each in model.modules() if each.training]
    model.eval()
    try:
        yield
    finally:
        for each in training:
            each.training = True


def _cache_argument(model: Any) -> str:
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def _empty_cache(model: Any, ids: Any, max_length: int) -> list[dict[str, Any]]:
    """Its shapes come from a call, as each family names its sizes in its own way."""
    cache = sys.modules["transformers"].DynamicCache(config=model.config)
    if all(type(layer).__name__ in _PLAIN_LAYERS for layer in cache.layers):
        model(input_ids=ids, use_cache=True, **{_cache_argument(model): cache})
    if not cache.layers or any(getattr(layer, "keys", None) is None for layer in cache.layers):
        detail = (
            f"{type(model).__name__} has layers that keep something other than keys and values."
        )
        raise KilnError("export_failed", detail, _OWN_EXPORT)
    return [
        {
            name: rows.new_empty(1, rows.shape[1], max_length, rows.shape[3])
            for name, rows in (("key", layer.keys), ("value", layer.values))
        }
        for layer in cache.layers
    ]


def _step(torch: Any, model: Any) -> Any:
    transformers = sys.modules["transformers"]
    takes = inspect.signature(model.forward).parameters

    class Layer(transformers.cache_utils.StaticLayer):  # type: ignore[name-defined]
        """It writes out of place, which spares the compiler tracing the model a second time."""

        def __init__(self, tensors: dict[str, Any], places: Any, start: Any) -> None:
            super().__init__(tensors["key"].shape[2])
            self.keys, self.values, self.is_initialized = tensors["key"], tensors["value"], True
            self.places, self.start = places, start

        def get_seq_length(self) -> Any:
            return self.start

        def update(self, keys: Any, values: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
            self.keys = self.keys.index_copy(2, self.places, keys)
            self.values = self.values.index_copy(2, self.places, values)
            return self.keys, self.values

    class Step(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            # Not the model itself, so that its weights keep their names.
            for name, part in model.named_children():
                self.add_module(name, part)

        def forward(self, input_ids: Any, position: Any, past: Any) -> dict[str, Any]:
            start = position[0]
            places = torch.arange(input_ids.shape[1], device=input_ids.device) + start
            layers = [Layer(tensors, places, start) for tensors in past]
            wishes = {"position_ids": places[None], "cache_position": places, "logits_to_keep": 1}
            options = {name: value for name, value in wishes.items() if name in takes}
            options[_cache_argument(model)] = transformers.Cache(layers=layers)
            result = model.forward(input_ids=input_ids, use_cache=True, return_dict=True, **options)
            present = [{"key": layer.keys, "value": layer.values} for layer in layers]
            return {"logits": result.logits[:, -1].float(), "present": present}

    return Step()
