"""Picks the next token from a language model's logits."""

from __future__ import annotations

import math
from numbers import Integral, Real

import numpy as np

from tensorkiln.contract.late_error import kiln_error


class Sampler:
    """As transformers does it: the temperature, then `top_k`, then `top_p`."""

    def __init__(
        self, temperature: float | None, top_k: int | None, top_p: float | None, seed: int | None
    ) -> None:
        if temperature is None:
            temperature = 0 if top_k is None and top_p is None else 1
        if not (_is_number(temperature) and 0 <= temperature < math.inf):
            raise bad_option("temperature", temperature, "a number from 0 up")
        if top_p is not None and not (_is_number(top_p) and 0 < top_p <= 1):
            raise bad_option("top_p", top_p, "a number above 0, and at most 1")
        for name, value, least in (("top_k", top_k, 1), ("seed", seed, 0)):
            if value is not None:
                check_count(name, value, least)
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p or 1
        self._random = np.random.default_rng(seed)

    def pick(self, logits: np.ndarray) -> int:
        logits = logits.astype(np.float32, copy=False)
        best = int(logits.argmax())  # The first NaN, if there is one.
        if not math.isfinite(logits[best]):
            fix = "If the model computes in float16, build it in bfloat16 or float32."
            raise kiln_error("run_failed", f"The model's logits hold {logits[best]}.", fix)
        if not self._temperature:
            return best
        tokens = np.arange(len(logits))
        if self._top_k and self._top_k < len(logits):
            tokens = np.sort(np.argpartition(logits, -self._top_k)[-self._top_k :])
        with np.errstate(over="ignore"):
            weights = np.exp((logits[tokens].astype(float) - logits[best]) / self._temperature)
        if self._top_p < 1:
            kept = _nucleus(weights, self._top_p)
            tokens, weights = tokens[kept], weights[kept]
        sums = weights.cumsum()
        return int(tokens[sums.searchsorted(self._random.random() * sums[-1], "right")])


def _nucleus(weights: np.ndarray, share: float) -> np.ndarray:
    """The places of the fewest weights that make up this share of all."""
    total = weights.sum()
    # The lighter ones come to less than the share that is left out, so they need no sorting.
    heavy = np.flatnonzero(weights >= (1 - share) * total / len(weights) / 2)
    heavy = heavy[np.argsort(-weights[heavy], kind="stable")]
    return heavy[: weights[heavy].cumsum().searchsorted(share * total) + 1]


def _is_number(value: object) -> bool:
    return isinstance(value, Real)


def check_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise bad_option(name, value, f"a whole number from {least} up")


def bad_option(name: str, value: object, wanted: str) -> Exception:
    return kiln_error("invalid_option", f"`{name}` is {value!r:.80}.", f"Give {wanted}.")
