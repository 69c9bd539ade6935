"""Writes files whole or not at all."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from tensorkiln.contract.problem import KilnError
from tensorkiln.files.destinations import check_writable


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only if the block ends well."""
    with replacing_all([path]) as (file,):
        yield file


@contextmanager
def replacing_all(paths: Sequence[Path]) -> Iterator[list[BinaryIO]]:
    """Files that take the places of `paths`, in that order, once all of them are on the disk."""
    for path in paths:
        check_writable(path)
    drafts = [path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}.part") for path in paths]
    try:
        with ExitStack() as opened:
            files: list[BinaryIO] = [opened.enter_context(draft.open("wb")) for draft in drafts]
            yield files
            for file in files:
                file.flush()
                os.fsync(file.fileno())  # Some file systems tell of a full disk only now.
        for draft, path in zip(drafts, paths, strict=True):
            draft.replace(path)
    except OSError as error:
        detail = f"Cannot write {' and '.join(map(str, paths))}: {error.strerror}."
        fix = "Name a file in a folder that exists, is writable and has room."
        raise KilnError("file_unwritable", detail, fix) from None
    finally:
        for draft in drafts:
            draft.unlink(missing_ok=True)
