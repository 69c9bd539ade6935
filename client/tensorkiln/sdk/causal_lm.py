"""Exports a causal language model of transformers as one step over a cache of fixed length.

The program takes `input_ids`, the `position` of each text's first, and each layer's keys and
values. It gives each text's last `logits`, and those keys and values with the new rows in.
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
_CHECKED_TOKENS, _CHECKED_LENGTH = 4, 2048
# Of the logits' spread, in 16 bits and in more. Rounding does far less.
_LARGEST_HALF_ERROR, _LARGEST_ERROR = 0.25, 0.02


def is_of_transformers(model: Any) -> bool:
    transformers = sys.modules.get("transformers")
    return transformers is not None and isinstance(model, transformers.PreTrainedModel)


def stop_tokens_of(model: Any) -> list[int]:
    ends = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    return [ends] if isinstance(ends, int) else list(ends or ())


def export_step(torch: Any, model: Any, max_length: int, batch: int = 1) -> Any:
    name = type(model).__name__
    if not model.can_generate() or model.config.is_encoder_decoder:
        fix = "Load a decoder with AutoModelForCausalLM, or leave out `kv_cache`."
        raise KilnError("export_failed", f"{name} is not a causal language model.", fix)
    _check_positions(torch, model, max_length)
    if batch > 1 and "position_ids" not in inspect.signature(model.forward).parameters:
        detail = f"{name} takes no `position_ids`, so its texts cannot be at different positions."
        raise KilnError("export_failed", detail, "Leave out `kv_cache.batch`.")
    ids = torch.zeros(batch, _EXAMPLE_TOKENS, dtype=torch.int64, device=model.device)
    tokens = torch.export.Dim.DYNAMIC if max_length > _EXAMPLE_TOKENS else None
    try:
        with _evaluating(model), _masks_for_each_text(model), torch.no_grad():
            step, cache = _step(torch, model), _empty_cache(model, ids, max_length)
            _check_step(torch, model, step, cache)
            shapes = [{1: tokens}, None, [dict.fromkeys(layer) for layer in cache]]
            examples = ids if tokens else ids[:, :1], ids.new_zeros(batch), cache
            program = torch.export.export(step, examples, dynamic_shapes=shapes)
    except KilnError:
        raise
    except Exception as error:
        fix = (
            _OWN_EXPORT if batch == 1 else f"It may export with no `kv_cache.batch`. {_OWN_EXPORT}"
        )
        raise failure(f"export {name}", error, fix) from error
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


def _check_step(torch: Any, model: Any, step: Any, cache: list[dict[str, Any]]) -> None:
    """Verification compares a library with the export, so it cannot see a fault of the export."""
    first = cache[0]["key"]
    texts, count = (
        torch.arange(min(len(first), 2), device=first.device),
        min(_CHECKED_TOKENS, first.shape[2]),
    )
    ids = (
        texts[:, None] + 3 * torch.arange(count, device=first.device) + 10
    ) % model.get_input_embeddings().weight.shape[0]
    empty = [
        {name: torch.zeros_like(rows[:2, :, :_CHECKED_LENGTH]) for name, rows in layer.items()}
        for layer in cache
    ]
    prompted, places = step(ids[:, :-1], 0 * texts, empty)["present"], count - 1 - texts
    got = step(ids[texts, places][:, None], places, prompted)["logits"]
    wanted = model(input_ids=ids, use_cache=False, return_dict=True).logits[texts, places].float()
    largest = _LARGEST_ERROR if first.element_size() > 2 else _LARGEST_HALF_ERROR
    if (got - wanted).std() > largest * wanted.std():
        detail = f"{type(model).__name__} gives other logits when its cache has a fixed length."
        raise KilnError("export_failed", detail, _OWN_EXPORT)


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


@contextmanager
def _masks_for_each_text(model: Any) -> Iterator[None]:
    """transformers starts all texts' queries at one offset. This lets each have its own."""
    makers = sys.modules["transformers"].masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
    kind = model.config.get_text_config()._attn_implementation
    if (usual := makers.get(kind)) is None:
        yield
        return

    def make(**options: Any) -> Any:
        if getattr(options.get("q_offset"), "ndim", 0) == 2:
            starts, sees = options["q_offset"][:, 0], options["mask_function"]
            options |= {"q_offset": 0, "allow_is_causal_skip": False}
            options["mask_function"] = lambda text, head, query, key: sees(
                text, head, query + starts[text], key
            )
        return usual(**options)

    makers[kind] = make
    try:
        yield
    finally:
        del makers[kind]
        if makers.get(kind) is not usual:
            makers[kind] = usual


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
            name: rows.new_empty(len(ids), rows.shape[1], max_length, rows.shape[3])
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
            self.keys, self.values = (
                self.written(self.keys, keys),
                self.written(self.values, values),
            )
            return self.keys, self.values

        def written(self, cache: Any, rows: Any) -> Any:
            if len(cache) == 1:
                return cache.index_copy(2, self.places, rows)
            return cache.scatter(2, self.places.expand_as(rows), rows)

    class Step(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            # Not the model itself, so that its weights keep their names.
            for name, part in model.named_children():
                self.add_module(name, part)

        def forward(self, input_ids: Any, position: Any, past: Any) -> dict[str, Any]:
            is_one = len(position) == 1
            start = position[0] if is_one else position[:, None]
            places = torch.arange(input_ids.shape[1], device=input_ids.device) + start
            index = places if is_one else places[:, None, :, None]
            layers = [Layer(tensors, index, start) for tensors in past]
            wishes = {"position_ids": places[None] if is_one else places, "logits_to_keep": 1}
            wishes |= {"cache_position": places} if is_one else {}
            options = {name: value for name, value in wishes.items() if name in takes}
            options[_cache_argument(model)] = transformers.Cache(layers=layers)
            result = model.forward(input_ids=input_ids, use_cache=True, return_dict=True, **options)
            present = [{"key": layer.keys, "value": layer.values} for layer in layers]
            return {"logits": result.logits[:, -1].float(), "present": present}

    return Step()
