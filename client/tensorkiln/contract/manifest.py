"""What a library says about itself. It is stored inside the file, and read without loading it."""

from __future__ import annotations

import json
import mmap
import struct
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from tensorkiln.contract.hardware import Target
from tensorkiln.contract.problem import KilnError
from tensorkiln.contract.recipe import Recipe
from tensorkiln.contract.report import Signature
from tensorkiln.contract.stored_array import StoredArray

MANIFEST_FORMAT = 1
WEIGHTS_FILE = "weights.safetensors"
_MARK = b"\0tensorkiln-manifest\0"
_LENGTH = struct.Struct("<Q")


class CudaCode(BaseModel):
    architectures: list[str] = Field(description="Those with machine code")
    ptx: str | None = Field(None, description="The driver compiles for this and any newer card")
    shared_bytes: int = Field(0, description="The most dynamic shared memory that a block uses")
    driver_cuda: str = Field(description="The oldest CUDA version whose driver loads the code")
    compiler_cuda: str = Field(description="PTX needs a driver of at least this version")


class Manifest(BaseModel):
    format: int = MANIFEST_FORMAT
    signature: Signature | None = None
    target: Target
    toolchain: dict[str, str] = Field(default_factory=dict)
    needs: list[str] = Field(default_factory=list, description="At run time, in words")
    cuda: CudaCode | None = None
    libraries: list[str] = Field(default_factory=list, description="Vendor libraries, by file")
    initial_state: dict[str, StoredArray] = Field(default_factory=dict)
    recipe: Recipe = Field(default_factory=Recipe, description="With `weights: separate`")

    def read_initial_state(self) -> dict[str, Any]:
        return {name: stored.unpack() for name, stored in self.initial_state.items()}

    def framed(self) -> bytes:
        """The bytes to put after the weights, anywhere in a file of any format."""
        text = self.model_dump_json().encode()
        return _MARK + _LENGTH.pack(len(text)) + text


def read_manifest(path: Path) -> Manifest:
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
            fields = json.loads(data[start : start + length])
        if fields["format"] > MANIFEST_FORMAT:
            raise KilnError(
                "library_too_new",
                f"{path} was built by a newer TensorKiln (manifest format {fields['format']}).",
                "Upgrade tensorkiln, or load the library with TVM alone.",
            )
        return Manifest.model_validate(fields)
    except OSError as error:
        raise KilnError(
            "invalid_library", f"{path} cannot be read: {error.strerror}.", "Check the path."
        ) from error
    except (ValueError, KeyError, TypeError, struct.error) as error:
        raise KilnError(
            "invalid_library",
            f"{path} is not a library built by TensorKiln, or it is cut off.",
            "Give the .so that `tensorkiln compile` wrote, or download it again.",
        ) from error


def _elf_length(data: mmap.mmap) -> int:
    """The section headers are the last thing in the file."""
    start, size, count = struct.unpack_from("<Q10xHH", data, 0x28)
    return int(start + size * count)
