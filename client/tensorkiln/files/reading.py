"""Opens a file that the user names, and reads its digest or its text."""

from __future__ import annotations

import hashlib
import io
import os
from pathlib import Path
from typing import BinaryIO

from tensorkiln.contract.problem import KilnError

Source = str | os.PathLike[str] | bytes


def open_source(source: Source) -> BinaryIO:
    if isinstance(source, bytes):
        return io.BytesIO(source)
    try:
        file = Path(source).open("rb")  # noqa: SIM115
    except OSError as error:
        detail = f"Cannot read {error.filename}: {error.strerror}."
        raise KilnError("file_unreadable", detail, "Check the path.") from None
    if file.seekable():
        return file
    with file:  # A pipe, which could not be read a second time after its digest.
        return io.BytesIO(file.read())


def digest_of_file(file: BinaryIO) -> str:
    file.seek(0)
    digest = hashlib.file_digest(file, "sha256")  # type: ignore[arg-type]
    return f"sha256:{digest.hexdigest()}"
