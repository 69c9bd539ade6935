"""Chooses the random numbers of a library's next call.

Random operators hash a counter with a key. The library picks a fresh key for each call, unless the
calling thread has just set one.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Any

# With this key an operator draws the same numbers each time it runs, in a loop too, so that
# verification can give them to the original model.
REFERENCE_KEY = 0x548C9DECBCE65297
_SETTER = "tensorkiln_set_key"


def key_setter(module: Any) -> Callable[[int], object]:
    """A library with no random operator has no key to set."""
    return module[_SETTER] if module.implements_function(_SETTER) else lambda key: None


def key_of(seed: int, call: int) -> int:
    """Odd, as the generator needs, and within 63 bits."""
    digest = hashlib.blake2b(f"{seed}/{call}".encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1 | 1
