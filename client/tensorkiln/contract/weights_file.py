"""The safetensors file that goes with a library, and the stamp that ties the two.

The stamp is JSON in the file's metadata. Reading it needs neither NumPy nor safetensors, which the
client alone does not have.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from tensorkiln.contract.problem import KilnError

# One key only: safetensors writes several in a random order, and builds must repeat to the byte.
_KEY = "tensorkiln"
_MOST_HEADER_BYTES = 100_000_000  # The format's own limit.


class Stamp(BaseModel):
    library: str = Field(description="The `library_id` in the recipe of the library it is for")
    sha256: str = Field(description="Of the tensors' bytes, in the order of `signature.weights`")


def is_prepared_name(name: str) -> bool:
    """Whether it names a tensor that is stored as one library's kernels read it."""
    return re.search(r"@\d+$", name) is not None


def bytes_of(array: Any) -> memoryview:
    data: memoryview = array.reshape(-1).view("uint8").data
    return data


def digest_of_tensors(arrays: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(bytes_of(array))
    return digest.hexdigest()


def write_stamped(arrays: Mapping[str, Any], stamp: Stamp, path: Path) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    try:
        # By path: its other form first copies every tensor.
        save_file(dict(arrays), path, {_KEY: stamp.model_dump_json()})
    except SafetensorError as error:
        raise OSError(None, str(error)) from error


def read_header(path: Path) -> dict[str, Any]:
    """Empty for what is no readable safetensors file."""
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length)) if length <= _MOST_HEADER_BYTES else {}
    except (OSError, ValueError, RecursionError):
        return {}
    return header if isinstance(header, dict) else {}


def read_stamp(path: Path) -> Stamp | None:
    metadata = read_header(path).get("__metadata__")
    if not isinstance(metadata, dict) or _KEY not in metadata:
        return None
    try:
        return Stamp.model_validate_json(metadata[_KEY])
    except ValidationError:
        raise damaged(path) from None


def was_prepared(path: Path) -> bool:
    """Whether TensorKiln wrote it. A file from before stamps is known by its tensors' names."""
    header = read_header(path)
    metadata = header.get("__metadata__")
    return (isinstance(metadata, dict) and _KEY in metadata) or any(map(is_prepared_name, header))


def damaged(path: Path) -> KilnError:
    return KilnError(
        "invalid_weights",
        f"{path} is damaged: it does not match the digest that it was written with.",
        "Download it again, or write it again with `tensorkiln weights`.",
    )
