"""Chooses the random numbers of a library's next call.

Random operators hash a counter with a key. The library picks a fresh key for each call, unless the
calling thread has just set one.
"""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Callable

# With this key an operator draws the same numbers each time it runs, in a loop too, so that
# verification can give them to the original model.
REFERENCE_KEY = 0x548C9DECBCE65297


class Keys:
    """The keys of one loaded model. With no seed, the library picks its own."""

    def __init__(self, set_key: Callable[[int], None], seed: int | None) -> None:
        self._set, self._calls = set_key, 0
        self._seed = None if seed is None else operator.index(seed)

    def reset(self) -> None:
        self._calls = 0

    def advance(self) -> None:
        """Call it just before `main`, on the same thread."""
        if self._seed is not None:
            digest = hashlib.blake2b(f"{self._seed}/{self._calls}".encode(), digest_size=8).digest()
            self._set(int.from_bytes(digest) >> 1 | 1)  # Odd, as the generator needs, in 63 bits.
            self._calls += 1
