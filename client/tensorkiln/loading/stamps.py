"""Finds the weights file that was prepared for a library, and refuses any other."""

from __future__ import annotations

import filecmp
import hashlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tensorkiln.contract.manifest import WEIGHTS_FILE, Manifest, read_manifest
from tensorkiln.contract.problem import KilnError
from tensorkiln.contract.protocol import LIBRARY
from tensorkiln.contract.report import TensorInfo
from tensorkiln.contract.weights_file import bytes_of, damaged, read_stamp, was_prepared
from tensorkiln.files.destinations import beside
from tensorkiln.loading.tensors import read_arrays

_CODE = "invalid_weights"


def library_id(library: Path, manifest: Manifest) -> str:
    """A library from before stamps goes by its own digest."""
    if manifest.recipe.library_id:
        return manifest.recipe.library_id
    with library.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def is_for(library: Path, manifest: Manifest, path: Path) -> bool:
    if stamp := read_stamp(path):
        return stamp.library == library_id(library, manifest)
    return not manifest.recipe.library_id


def file_beside(library: Path) -> Path:
    manifest = read_manifest(library)
    found = [path for path in places_beside(library) if path.is_file()]
    fitting = [path for path in found if is_for(library, manifest, path)]
    if not found:
        raise KilnError(
            _CODE,
            f"{library} has separate weights, and {beside(library, WEIGHTS_FILE)} is not there.",
            "Keep the library and its weights file together, or name the file with `weights`.",
        )
    if not fitting:
        raise not_for(library, found[0])
    # Only for model.so is each of the two names its own.
    rivals = [path for path in fitting if library.name == LIBRARY and path.parent == library.parent]
    if len(rivals) > 1 and not filecmp.cmp(rivals[0], rivals[1], shallow=False):
        raise KilnError(
            _CODE,
            f"Both {rivals[0]} and {rivals[1]} are weights for {library}, and they differ.",
            "Remove the stale one, or name the right one with `weights`.",
        )
    return fitting[0]


def places_beside(library: Path) -> list[Path]:
    """A link, such as libnet.so to libnet.so.2, also has those of the file that it leads to."""
    places = [
        beside(library, WEIGHTS_FILE),
        library.with_name(f"{library.stem}.{WEIGHTS_FILE}"),
        library.with_name(WEIGHTS_FILE),
    ]
    further = places_beside(library.resolve()) if library.is_symlink() else []
    return list(dict.fromkeys(places + further))


def not_for(library: Path, path: Path) -> KilnError:
    if was_prepared(path):
        return KilnError(
            _CODE,
            f"{path} was prepared for another library than {library}.",
            "Use the weights file that was saved with this library, or make one from a checkpoint "
            "with `tensorkiln weights`.",
        )
    return KilnError(
        _CODE,
        f"{path} is not a weights file that was prepared for {library}, or it is damaged.",
        "If it is a checkpoint, name it with `weights`. Otherwise download the weights again.",
    )


def read_prepared(path: Path, wanted: list[TensorInfo]) -> Iterator[tuple[TensorInfo, np.ndarray]]:
    """One tensor at a time, so a wrong digest is raised only after the last."""
    stamp, arrays, digest = read_stamp(path), read_arrays(path, _CODE), hashlib.sha256()
    for info in wanted:
        if (array := arrays.get(info.name)) is None:
            raise damaged(path)
        digest.update(bytes_of(array))
        yield info, array
    if stamp and stamp.sha256 != digest.hexdigest():
        raise damaged(path)
