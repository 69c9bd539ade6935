"""Where results go, and what they may replace: never an input, and unasked only our own files."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path

from tensorkiln.contract.manifest import WEIGHTS_FILE, read_manifest
from tensorkiln.contract.problem import KilnError
from tensorkiln.contract.protocol import LIBRARY
from tensorkiln.contract.sources import IR_PREFIX
from tensorkiln.contract.spec import Spec
from tensorkiln.contract.weights_file import was_prepared

_CODE = "file_unwritable"
# By the start of its name, what TVM puts near the top of each listing that a job can have.
_LISTING_MARKS = {
    IR_PREFIX: rb"\A# (from tvm\.script |TVM cannot print)",
    "kernels.": rb"(?m)^// Function: \w+$|^union __TVMArgUnion ",
}
_TOP_BYTES = 64 << 10


def beside(library: Path, name: str) -> Path:
    """The place of a job's file. Libraries in one folder, such as a.so.1 and a.so.2, share none."""
    prefix = "" if library.name == LIBRARY else f"{library.name.removesuffix('.so')}."
    return library.with_name(prefix + name)


def claim_places(library: Path, spec: Spec) -> list[Path]:
    """The library and its weights file, so that a build is refused before its long work."""
    if spec.weights != "separate":
        return [library]
    check_ours(beside(library, WEIGHTS_FILE), WEIGHTS_FILE)
    return [library, beside(library, WEIGHTS_FILE)]


def check_writable(path: Path) -> None:
    # /dev/stdout can lead to a plain file, but the link itself would be replaced.
    is_special = os.path.exists(path) and (
        not path.is_file() or path.absolute().parent == Path("/dev")
    )
    if is_special or not (os.path.isdir(path.parent) and os.access(path.parent, os.W_OK)):
        fix = "Name a plain file in a folder that exists and is writable."
        raise KilnError(_CODE, f"Cannot write {path}.", fix)


def check_apart(outputs: Iterable[Path], inputs: Iterable[str | os.PathLike[str] | None]) -> None:
    """Refuses an output that is an input or another output, under whatever name."""
    taken = {_identity(path): f"the input {path}" for path in inputs if path is not None}
    for path in outputs:
        if other := taken.get(_identity(path)):
            detail = f"Writing {path} would overwrite {other}."
            raise KilnError(_CODE, detail, "Give each output a name of its own.")
        taken[_identity(path)] = f"the output {path}"


def check_ours(path: Path, name: str) -> None:
    """For a path that nobody named. `name` is that of the job's file that would go there."""
    if os.path.lexists(path) and not (path.is_file() and _is_ours(path, name)):
        raise KilnError(
            _CODE,
            f"The build's {name} would replace {path}, which TensorKiln did not write.",
            "Move that file, or give the library another name or folder.",
        )


def remove_library(path: Path) -> None:
    """Only if it is one that TensorKiln built."""
    if path.is_file() and _is_ours(path, LIBRARY):
        try:
            path.unlink()
        except OSError as error:
            detail = f"Cannot remove the earlier library {path}: {error.strerror}."
            raise KilnError(_CODE, detail, "Remove it: it is not this build's.") from None


def _is_ours(path: Path, name: str) -> bool:
    if name == WEIGHTS_FILE:
        return was_prepared(path)
    try:
        if name == LIBRARY:
            return bool(read_manifest(path))
        with path.open("rb") as file:
            top = file.read(_TOP_BYTES)
    except (OSError, KilnError):
        return False
    marks = (mark for start, mark in _LISTING_MARKS.items() if name.startswith(start))
    return not top or any(re.search(mark, top) for mark in marks)


def _identity(path: str | os.PathLike[str]) -> object:
    try:
        status = os.stat(path)
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino
