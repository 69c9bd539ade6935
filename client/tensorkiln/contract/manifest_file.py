"""Where a library keeps its manifest. Reading it here imports no pydantic, which is slow to."""

from __future__ import annotations

import json
import mmap
import struct
from pathlib import Path
from typing import Any

from tensorkiln.contract.late_error import kiln_error

MANIFEST_FORMAT = 1
# TK_ABI_VERSION in tensorkiln.h.
ENTRY_VERSION = 1
HEADER = Path(__file__).with_name("tensorkiln.h")
_MARK = b"\0tensorkiln-manifest\0"
_LENGTH = struct.Struct("<Q")
# Where the text starts in its frame.
TEXT_OFFSET = len(_MARK) + _LENGTH.size


def frame(text: bytes) -> bytes:
    """The bytes to put after the weights, anywhere in a file of any format. C can read the text."""
    return _MARK + _LENGTH.pack(len(text)) + text + b"\0"


def read_fields(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            if data[:4] == b"\x7fELF" and _elf_length(data) > len(data):
                raise ValueError("it is cut off, and loading it would end in a bus error")
            # From the end: the manifest follows the weights, which could hold any bytes.
            start = data.rfind(_MARK) + len(_MARK)
            if start < len(_MARK):
                raise ValueError("it holds no manifest")
            (length,) = _LENGTH.unpack_from(data, start)
            start += _LENGTH.size
            fields: dict[str, Any] = json.loads(data[start : start + length])
        if fields["format"] > MANIFEST_FORMAT:
            raise kiln_error(
                "library_too_new",
                f"{path} was built by a newer TensorKiln (manifest format {fields['format']}).",
                "Upgrade tensorkiln, or load the library with TVM alone.",
            )
        return fields
    except OSError as error:
        raise kiln_error(
            "invalid_library", f"{path} cannot be read: {error.strerror}.", "Check the path."
        ) from error
    except (ValueError, KeyError, TypeError, struct.error) as error:
        raise not_a_library(path) from error


def not_a_library(path: Path) -> Exception:
    return kiln_error(
        "invalid_library",
        f"{path} is not a library built by TensorKiln, or it is cut off.",
        "Give the .so that `tensorkiln compile` wrote, or download it again.",
    )


def _elf_length(data: mmap.mmap) -> int:
    """The section headers are the last thing in the file."""
    start, size, count = struct.unpack_from("<Q10xHH", data, 0x28)
    return int(start + size * count)
