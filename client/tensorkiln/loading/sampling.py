"""How a language model's next token is picked from its logits."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np

from tensorkiln.contract.late_error import kiln_error

# From a call's inputs, in order, and a uniform number for each text, to each text's next token.
Step = Callable[[Sequence[np.ndarray], Sequence[float]], list[int]]
WIDER_TYPE = "If the model computes in float16, build it in bfloat16 or float32."


class Sampling(NamedTuple):
    """As `TkSampling`, and in transformers' order: the temperature, then `top_k`, then `top_p`."""

    temperature: float
    top_k: int
    top_p: float

    @classmethod
    def checked(cls, temperature: float | None, top_k: int | None, top_p: float | None) -> Sampling:
        if temperature is None:
            temperature = 0 if top_k is None and top_p is None else 1
        if not (_is_number(temperature) and 0 <= temperature < math.inf):
            raise bad_option("temperature", temperature, "a number from 0 up")
        if top_p is not None and not (_is_number(top_p) and 0 < top_p <= 1):
            raise bad_option("top_p", top_p, "a number above 0, and at most 1")
        if top_k is not None:
            check_count("top_k", top_k, 1)
        return cls(float(temperature), min(int(top_k or 0), 2**62), float(top_p or 1))

    def pick(self, logits: np.ndarray, uniform: float) -> int:
        """What `tk_pick` does, for a library that has no C entry."""
        logits = logits.astype(float)
        best = int(logits.argmax())  # The first NaN, if there is one.
        if not math.isfinite(logits[best]):
            raise kiln_error("run_failed", f"The model's logits hold {logits[best]}.", WIDER_TYPE)
        if not self.temperature:
            return best
        with np.errstate(over="ignore"):
            weights = np.exp((logits - logits[best]) / self.temperature)
        if 0 < self.top_k < len(logits):
            weights[logits < np.partition(logits, -self.top_k)[-self.top_k]] = 0
        if self.top_p < 1:
            ranked = np.sort(weights)[::-1]
            sums = ranked.cumsum()
            weights[weights < ranked[sums.searchsorted(self.top_p * sums[-1])]] = 0
        sums = weights.cumsum()
        return int(sums.searchsorted(uniform * sums[-1], "right"))


def _is_number(value: object) -> bool:
    return isinstance(value, Real)


def check_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise bad_option(name, value, f"a whole number from {least} up")


def bad_option(name: str, value: object, wanted: str) -> Exception:
    return kiln_error("invalid_option", f"`{name}` is {value!r:.80}.", f"Give {wanted}.")
