"""The loop of `Model.generate`: a prompt, and then one token a call."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkiln.contract.late_error import kiln_error
from tensorkiln.loading.sampling import Sampler, bad_option, check_count
from tensorkiln.loading.steps import logits_of, longest_step, step_inputs

if TYPE_CHECKING:
    from tensorkiln.contract.report import Signature

_LONGER = "compile the model again with a larger `kv_cache.max_length`"


def generate(
    signature: Signature,
    run: Callable[[Mapping[str, Any]], Mapping[str, Any]],
    prompt: Any,
    max_new_tokens: int,
    sampler: Sampler,
    stop_tokens: Any,
) -> Iterator[int]:
    """Checks its arguments at once. The model runs only as tokens are asked for."""
    cache, logits = signature.kv_cache, logits_of(signature)
    if cache is None or logits is None:
        fix = 'Compile a language model with "kv_cache": {"max_length": N} in the spec.'
        raise kiln_error("no_kv_cache", "This library has no cache of keys and values.", fix)
    check_count("max_new_tokens", max_new_tokens, 0)
    stops = cache.stop_tokens if stop_tokens is None else _as_tokens(stop_tokens)
    if stops is None:
        raise bad_option("stop_tokens", stop_tokens, "a list of token ids")
    if not (tokens := _as_tokens(prompt)):
        detail = f"The prompt is {prompt!r:.80}, which is not one sequence of token ids."
        raise kiln_error("invalid_input", detail, "Give a list of ints, as a tokenizer makes.")
    if len(tokens) > cache.max_length:
        detail = f"The prompt has {len(tokens)} tokens, and the cache holds {cache.max_length}."
        raise kiln_error("cache_full", detail, f"Shorten the prompt, or {_LONGER}.")

    def steps(pending: list[int]) -> Iterator[int]:
        position, longest = 0, longest_step(signature)
        for count in range(max_new_tokens):
            if position == cache.max_length:
                detail = f"The cache is full: it holds {position} tokens, and {count} were made."
                raise kiln_error("cache_full", detail, f"Ask for fewer tokens, or {_LONGER}.")
            for first in range(0, len(pending), longest):
                part = pending[first : first + longest]
                scores = run(step_inputs(signature, part, position))[logits.name]
                position += len(part)
            pending = [sampler.pick(scores.reshape(-1, scores.shape[-1])[-1])]
            yield pending[0]
            if pending[0] in stops:
                return

    return steps(tokens)


def _as_tokens(given: Any) -> list[int] | None:
    """From a list, a set, an array or a tensor, which may have a batch of one."""
    plain = given.tolist() if hasattr(given, "tolist") else given
    try:
        array = np.asarray(list(plain) if isinstance(plain, set | frozenset) else plain)
    except ValueError:
        return None
    is_one_row = array.ndim < 2 or array.shape[:-1] == (1,)
    is_ids = not array.size or (
        array.dtype.kind in "iu" and 0 <= array.min() <= array.max() < 2**31
    )
    return array.ravel().tolist() if is_one_row and is_ids else None
