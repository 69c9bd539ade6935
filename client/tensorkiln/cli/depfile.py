"""Tells Make, Ninja and CMake which files a build read, as a C compiler's -MD does."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from tensorkiln.contract.problem import KilnError

# Make has no escape for these that Ninja reads too, and would run what follows a semicolon.
_UNSPEAKABLE = re.compile(r"[\x00-\x1f;=|\\]|\)$")


def depfile(targets: Sequence[Path], sources: Sequence[Path]) -> bytes:
    """Each source also gets an empty rule, so that one which is gone causes a new build."""
    needed = list(map(_spell, sources))
    rules = [f"{' '.join(map(_spell, targets))}: {' '.join(needed)}", *(f"{n}:" for n in needed)]
    return os.fsencode("".join(f"{rule}\n" for rule in rules))


def _spell(path: Path) -> str:
    if found := _UNSPEAKABLE.search(str(path)):
        detail = f"A dependency file cannot name {str(path)!r}, because of its {found[0]!r}."
        raise KilnError("file_unwritable", detail, "Rename that file, or leave out --depfile.")
    return re.sub(r"[ #:]", r"\\\g<0>", str(path)).replace("$", "$$")
