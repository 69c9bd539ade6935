"""The loop of `Model.generate` and `generate_batch`: the prompts, and then one token a call."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkiln.contract.late_error import kiln_error
from tensorkiln.loading.sampling import Step, bad_option, check_count
from tensorkiln.loading.steps import SHORTEST_PART, StepInputs, logits_of, longest_step

if TYPE_CHECKING:
    from tensorkiln.contract.report import Signature

_LONGER = "compile the model again with a larger `kv_cache.max_length`"


@dataclass
class _Text:
    number: int
    prompt: list[int]
    draw: Callable[[], float]


class Generation:
    """Checks its arguments at once. The model runs only as tokens are asked for."""

    def __init__(
        self, signature: Signature, steps: Callable[[int], Step], most: int, stop_tokens: Any
    ) -> None:
        """`steps` prepares the model for calls with that many texts."""
        cache = signature.kv_cache
        if cache is None or logits_of(signature) is None:
            fix = 'Compile a language model with "kv_cache": {"max_length": N} in the spec.'
            raise kiln_error("no_kv_cache", "This library has no cache of keys and values.", fix)
        check_count("max_new_tokens", most, 0)
        stops = cache.stop_tokens if stop_tokens is None else _as_tokens(stop_tokens)
        if stops is None:
            raise bad_option("stop_tokens", stop_tokens, "a list of token ids")
        self._room, self._batch, self._most, self._stops = (
            cache.max_length,
            cache.batch,
            most,
            set(stops),
        )
        self._inputs, self._longest = StepInputs(signature), longest_step(signature)
        self._step = steps(cache.batch)

    def of_one(self, prompt: Any, seed: int | None) -> Iterator[int]:
        text = _Text(0, self._checked(prompt, "The prompt"), _draws(seed))
        return (token for _, token in self._tokens([text]))

    def of_many(self, prompts: Any, seed: Any) -> Iterator[tuple[int, int]]:
        rows = _as_list(prompts)
        if rows is None or not all(_as_list(row) is not None for row in rows):
            detail = f"The prompts are {prompts!r:.80}, which is not a list of lists of token ids."
            raise kiln_error(
                "invalid_input", detail, "Give a list of ints for each, with no padding."
            )
        seeds = _as_list(seed)
        if seeds is not None and len(seeds) != len(rows):
            raise bad_option(
                "seed", seed, f"one whole number, or one for each of {len(rows)} prompts"
            )
        texts = [
            _Text(
                number,
                self._checked(row, f"Prompt {number}"),
                _draws(seeds[number] if seeds else seed),
            )
            for number, row in enumerate(rows)
        ]
        return self._tokens(texts)

    def _checked(self, prompt: Any, called: str) -> list[int]:
        if not (tokens := _as_tokens(prompt)):
            detail = f"{called} is {prompt!r:.80}, which is not one sequence of token ids."
            fix = "Give a list of ints, as a tokenizer makes. `generate_batch` takes several."
            raise kiln_error("invalid_input", detail, fix)
        if len(tokens) > self._room:
            detail = f"{called} has {len(tokens)} tokens, and the cache holds {self._room}."
            raise kiln_error("cache_full", detail, f"Shorten the prompt, or {_LONGER}.")
        return tokens

    def _tokens(self, texts: Sequence[_Text]) -> Iterator[tuple[int, int]]:
        """A text that fills the cache does not cut the others short."""
        full: list[_Text] = []
        for first in range(0, len(texts) if self._most else 0, self._batch):
            yield from self._together(texts[first : first + self._batch], full)
        if full:
            whose = f" for prompt {full[0].number}" if len(texts) > 1 else ""
            made = self._room + 1 - len(full[0].prompt)
            detail = (
                f"The cache is full: it holds {self._room} tokens, and {made} were made{whose}."
            )
            raise kiln_error("cache_full", detail, f"Ask for fewer tokens, or {_LONGER}.")

    def _together(self, texts: Sequence[_Text], full: list[_Text]) -> Iterator[tuple[int, int]]:
        """A place of the batch with no text repeats a prompt's first token, which costs least."""
        step, inputs, going = self._step, self._inputs, dict(enumerate(texts))
        prompts = [text.prompt for text in texts]
        prompts += [prompts[0][:1]] * (self._batch - len(texts))
        starts, uniforms = self._take_prompts(prompts), [0.0] * self._batch
        rows = [prompt[start:] for prompt, start in zip(prompts, starts, strict=True)]
        for left in reversed(range(self._most)):
            for place, text in going.items():
                uniforms[place] = text.draw()
            picked = step(inputs(rows, starts), uniforms)
            for place, text in list(going.items()):
                token, end = picked[place], starts[place] + len(rows[place])
                yield text.number, token
                is_finished = token in self._stops or not left
                if is_finished or end == self._room:
                    full += [] if is_finished else [text]
                    del going[place]
                    token, end = text.prompt[0], 0
                rows[place], starts[place] = [token], end
            if not going:
                return

    def _take_prompts(self, prompts: Sequence[list[int]]) -> list[int]:
        """Writes all that the first step does not take into the cache. Gives where that starts.

        In a batch, it takes each last token. The rest goes in parts that are padded at the end
        and depend on no prompt's length, so that no text's rounding depends on another text.
        """
        starts, start, batch = [len(prompt) - 1 for prompt in prompts], 0, self._batch
        if batch == 1:
            starts[0] -= starts[0] % self._longest
        while start < max(starts):
            count = self._longest if batch == 1 else max(start, SHORTEST_PART)
            count = min(count, self._longest, self._room - start)
            rows = [(each[start:] + each[-1:] * count)[:count] for each in prompts]
            self._step(self._inputs(rows, [start] * batch), [0.0] * batch)
            start += count
        return starts


def _draws(seed: Any) -> Callable[[], float]:
    if seed is None:
        return random.Random().random
    check_count("seed", seed, 0)
    return random.Random(int(seed)).random


def _as_list(given: Any) -> list[Any] | None:
    plain = given.tolist() if hasattr(given, "tolist") else given
    return (
        list(plain) if isinstance(plain, Iterable) and not isinstance(plain, str | bytes) else None
    )


def _as_tokens(given: Any) -> list[int] | None:
    """From a list, a set, an array or a tensor, which may have a batch of one."""
    plain = _as_list(given)
    try:
        array = np.asarray(given if plain is None else plain)
    except ValueError:
        return None
    is_one_row = array.ndim < 2 or array.shape[:-1] == (1,)
    is_ids = not array.size or (
        array.dtype.kind in "iu" and 0 <= array.min() <= array.max() < 2**31
    )
    return array.ravel().tolist() if is_one_row and is_ids else None
