"""Writes a file whole or not at all."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from tensorkiln.problem import KilnError


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only if the block ends well."""
    draft = path.with_name(f".{path.name[:200]}.{secrets.token_hex(4)}.part")
    try:
        with draft.open("wb") as file:
            yield file
        draft.replace(path)
    except OSError as error:
        fix = "Name a file in a folder that exists, is writable and has room."
        raise KilnError("file_unwritable", f"Cannot write {path}: {error.strerror}.", fix) from None
    finally:
        draft.unlink(missing_ok=True)
