"""Exports a causal language model of transformers as one step over a cache of fixed length.

The program takes `input_ids`, the `position` of each text's first, and each layer's keys and
values. It gives each text's last `logits`, and those keys and values with the new rows in. A model
with recurrent layers also takes their `memory` and gives `next_memory`, one token at a time.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tensorkiln.contract.problem import KilnError
from tensorkiln.sdk.causal_cache import (
    Cache,
    Tensors,
    cache_argument,
    contents,
    empty_cache,
    layer_of,
)
from tensorkiln.sdk.exporting import failure

_OWN_EXPORT = "Export it yourself in a form that docs/generation.md lists, or leave out `kv_cache`."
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
    try:
        with _evaluating(model), _masks_for_each_text(model), torch.no_grad():
            step, cache = _step(torch, model), _checked_cache(model, ids, max_length)
            _check_step(torch, model, step, cache)
            _check_windows(torch, model, step, cache, max_length)
            takes_many = max_length > _EXAMPLE_TOKENS and not any(cache.memory)
            given = ids if takes_many else ids[:, :1]
            examples = given, ids.new_zeros(batch), cache.past, cache.memory
            shapes = torch.export.ShapesCollection()
            shapes[given] = {1: torch.export.Dim.DYNAMIC if takes_many else torch.export.Dim.STATIC}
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


def _checked_cache(model: Any, ids: Any, max_length: int) -> Cache:
    name, cache = type(model).__name__, empty_cache(model, ids, max_length)
    if cache is None or not any(cache.past + cache.memory):
        detail = f"{name} keeps something other than keys, values and recurrent state."
        raise KilnError("export_failed", detail, _OWN_EXPORT)
    if len(ids) > 1 and any(cache.memory):
        detail = f"{name} has recurrent layers, so its texts cannot be at different positions."
        raise KilnError("export_failed", detail, "Leave out `kv_cache.batch`.")
    return cache


def _zeros(torch: Any, past: list[Tensors], length: int) -> list[Tensors]:
    """For two texts at most."""
    return [{n: torch.zeros_like(rows[:2, :, :length]) for n, rows in x.items()} for x in past]


def _differ(model: Any, got: Any, wanted: Any) -> bool:
    largest = _LARGEST_ERROR if model.dtype.itemsize > 2 else _LARGEST_HALF_ERROR
    return bool((got - wanted).std() > largest * wanted.std())


def _check_step(torch: Any, model: Any, step: Any, cache: Cache) -> None:
    """Verification compares a library with the export, so it cannot see a fault of the export."""
    past, memory = _zeros(torch, cache.past, _CHECKED_LENGTH), cache.memory
    first = next(tensor for layer in past + memory for tensor in layer.values())
    count = min(_CHECKED_TOKENS, first.shape[2]) if any(past) else _CHECKED_TOKENS
    texts, places = (torch.arange(n, device=first.device) for n in (len(first), count))
    ids = (texts[:, None] + 3 * places + 10) % model.get_input_embeddings().weight.shape[0]
    parts = ids[:, :-1].split(1 if any(memory) else count, 1)
    for start, part in enumerate(parts):
        left = step(part, 0 * texts + start, past, memory)
        past, memory = left["present"], left["next_memory"]
    places = count - 1 - texts
    got = step(ids[texts, places][:, None], places, past, memory)["logits"]
    wanted = model(input_ids=ids, use_cache=False, return_dict=True).logits[texts, places].float()
    if _differ(model, got, wanted):
        detail = f"{type(model).__name__} gives other logits when its cache has a fixed length."
        raise KilnError("export_failed", detail, _OWN_EXPORT)


def _check_windows(torch: Any, model: Any, step: Any, cache: Cache, max_length: int) -> None:
    """transformers' own cache drops the rows before a window. Here the model's mask must."""
    for window in {each for each in cache.windows if each and each < max_length}:
        past = _zeros(torch, cache.past, window + 1)
        first = next(layer["key"] for layer in past if layer)
        start = first.new_full([len(first)], window, dtype=torch.int64)
        usual = step(0 * start[:, None], start, past, cache.memory)["logits"]
        for layer, own in zip(past, cache.windows, strict=True):
            if own == window:
                layer["value"][:, :, 0] = window
        if _differ(model, step(0 * start[:, None], start, past, cache.memory)["logits"], usual):
            detail = f"{type(model).__name__} has a window of {window} that its mask leaves out."
            raise KilnError("export_failed", detail, f"Lower `kv_cache.max_length` to {window}.")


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


@contextmanager
def _mask_tables_at(model: Any, places: Any) -> Iterator[None]:
    """GPT-Neo slices its mask from a table, as if the queries were the cache's last rows."""

    class Rows:
        def __init__(self, table: Any) -> None:
            self.table = table

        def __getitem__(self, index: tuple[slice, ...]) -> Any:
            return self.table[0, 0, :, index[3]][places][:, None]

    holders = [each for each in model.modules() if getattr(each, "attention_type", "") == "local"]
    holders = [each for each in holders if "bias" in dict(each.named_buffers(recurse=False))]
    for each in holders:
        vars(each)["bias"] = Rows(each.bias)
    try:
        yield
    finally:
        for each in holders:
            del vars(each)["bias"]


def _step(torch: Any, model: Any) -> Any:
    transformers = sys.modules["transformers"]
    takes = inspect.signature(model.forward).parameters

    class Step(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            # Not the model itself, so that its weights keep their names.
            for name, part in model.named_children():
                self.add_module(name, part)

        def forward(self, input_ids: Any, position: Any, past: Any, memory: Any) -> Tensors:
            is_one = len(position) == 1
            start = position[0] if is_one else position[:, None]
            places = torch.arange(input_ids.shape[1], device=input_ids.device) + start
            index = places if is_one else places[:, None, :, None]
            layers = [layer_of(*each, index, start) for each in zip(past, memory, strict=True)]
            wishes = {"position_ids": places[None] if is_one else places, "logits_to_keep": 1}
            wishes |= {"cache_position": places} if is_one else {}
            options = {name: value for name, value in wishes.items() if name in takes}
            options[cache_argument(model)] = transformers.Cache(layers=layers)
            with _mask_tables_at(model, wishes["position_ids"]):
                result = model.forward(
                    input_ids=input_ids, use_cache=True, return_dict=True, **options
                )
            present, left = contents(layers)
            return {"logits": result.logits[:, -1].float(), "present": present, "next_memory": left}

    return Step()
