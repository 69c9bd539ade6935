"""Opens a file that the user names, and reads its digest or its text."""

from __future__ import annotations

import hashlib
import io
import os
import re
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


def name_of(path: str | os.PathLike[str]) -> str:
    """As text, which a file's name need not be: one from an old system may be in Latin-1."""
    return os.fsencode(Path(path).name).decode(errors="replace")


def digest_of_file(file: BinaryIO) -> str:
    file.seek(0)
    digest = hashlib.file_digest(file, "sha256")  # type: ignore[call-overload]
    return f"sha256:{digest.hexdigest()}"


def decode_text(data: bytes, name: str) -> str:
    """In the encoding that it was saved in, with each line's end as a line feed."""
    import chardet  # Here, as `tensorkiln --help` imports this module.

    # Left to choose among DOS's and old Macs' code pages too, it misreads short Windows files.
    era = chardet.EncodingEra.MODERN_WEB
    encoding = chardet.detect(data, encoding_era=era, max_bytes=len(data) + 1)["encoding"]
    fix = "Give a text file, saved as UTF-8."
    if encoding is None:
        detail = f"{name} is not text: it holds control characters or binary data."
        raise KilnError("file_unreadable", detail, fix)
    try:
        return re.sub(r"\r+\n?", "\n", data.decode(encoding))
    except UnicodeDecodeError as error:
        detail = f"{name} looks like {encoding} text, but byte {error.start} is not."
        raise KilnError("file_unreadable", detail, fix) from None
