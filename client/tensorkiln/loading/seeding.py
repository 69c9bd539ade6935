"""Chooses the random numbers of a library's next call.

Random operators hash a counter with a key. Without a seed, the library picks a fresh key for each
call.
"""

from __future__ import annotations

import operator

# With this key an operator draws the same numbers each time it runs, in a loop too, so that
# verification can give them to the original model.
REFERENCE_KEY = 0x548C9DECBCE65297
_WORD = 2**64


def whole_seed(seed: int | None) -> int:
    """As the C entry takes it: 64 bits, and 0 only for none."""
    return 0 if seed is None else operator.index(seed) % _WORD or _WORD // 2


class Keys:
    """For TVM's `main`, the keys that the C entry would use."""

    def __init__(self, seed: int | None) -> None:
        self._seed, self._calls = whole_seed(seed), 0

    def reset(self) -> None:
        self._calls = 0

    def advance(self) -> int | None:
        """The next of SplitMix64, made odd, as the generator needs, in 63 bits."""
        if not self._seed:
            return None
        self._calls += 1
        mixed = (self._seed + self._calls * 0x9E3779B97F4A7C15) % _WORD
        mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9 % _WORD
        mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB % _WORD
        return (mixed ^ mixed >> 31) >> 1 | 1
