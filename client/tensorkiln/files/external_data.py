"""Finds the files in which an ONNX model keeps its weights. The client has no ONNX package."""

from __future__ import annotations

import mmap
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from tensorkiln.contract.problem import KilnError

# An ONNX file opens with its IR version, which one of a few other fields follows.
ONNX_START = re.compile(rb"\x08[\x01-\x3f]([\x12\x1a\x22\x28\x32\x3a\x42\x72]|\Z)")
# The messages of onnx.proto that can hold a tensor: by field number, the message that is there.
_HOLDERS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}
_EXTERNAL_DATA, _DATA_LOCATION, _EXTERNAL = 13, 14, 1
_KEY, _VALUE = 1, 2
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}


def data_files(model: Path) -> dict[str, Path]:
    """By the name that the model gives each. Empty for any other kind of file.

    A model from elsewhere could name any file of this machine, so only its own folder is read.
    """
    # A model in a download cache or a build's sandbox is a link, and so are its weights.
    homes = (model.parent.resolve(), model.resolve().parent)
    files = {}
    for name in sorted(_locations(model)):
        path = model.parent / name
        if not is_plain_name(name) or not any(map(path.resolve().is_relative_to, homes)):
            detail = f"{model} keeps weights at {name!r}, which is outside its own folder."
            fix = "Save the model again with its weights in a file beside it."
            raise KilnError("unsafe_path", detail, fix)
        if not path.is_file():
            detail = f"{model} keeps its weights in {name!r}, and there is no file {path}."
            fix = "Keep the model and its weights files together, under their first names."
            raise KilnError("weights_missing", detail, fix)
        files[name] = path
    return files


def is_plain_name(name: str) -> bool:
    """Whether it stays inside the folder that it is relative to."""
    path = PurePosixPath(name)
    return bool(path.parts) and not (path.is_absolute() or ".." in path.parts or "\0" in name)


def _locations(model: Path) -> set[str]:
    if not model.is_file():  # A pipe has no folder, and can be read only once.
        return set()
    with model.open("rb") as file:
        if not ONNX_START.match(file.read(3)):
            return set()
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                names = {os.fsdecode(name).replace("\\", "/") for name in _walk(data)}
            except (IndexError, KeyError, TypeError):  # The compiler says how it is damaged.
                return set()
    return {str(PurePosixPath(name)) for name in names}


def _walk(data: mmap.mmap) -> Iterator[bytes]:
    pending = [("model", slice(0, len(data)))]
    while pending:
        kind, span = pending.pop()
        if kind in _HOLDERS:
            inner = _HOLDERS[kind]
            pending += [
                (inner[number], value)
                for number, value in _fields(data, span)
                if number in inner and isinstance(value, slice)
            ]
        elif (_DATA_LOCATION, _EXTERNAL) in _fields(data, span):
            for number, value in _fields(data, span):
                if number == _EXTERNAL_DATA and isinstance(value, slice):
                    entry = {n: data[v] for n, v in _fields(data, value) if isinstance(v, slice)}
                    if entry.get(_KEY) == b"location":
                        yield entry[_VALUE]


def _fields(data: mmap.mmap, span: slice) -> Iterator[tuple[int, int | slice]]:
    """Each field's number, with its integer or the place of its bytes."""
    at = span.start
    while at < span.stop:
        tag, at = _varint(data, at)
        if tag & 7 == _VARINT:
            value, at = _varint(data, at)
            yield tag >> 3, value
        elif tag & 7 == _DELIMITED:
            size, at = _varint(data, at)
            yield tag >> 3, slice(at, at + size)
            at += size
        else:
            at += _FIXED_BYTES[tag & 7]
    if at > span.stop:
        raise IndexError


def _varint(data: mmap.mmap, start: int) -> tuple[int, int]:
    value = 0
    for count in range(10):
        value |= (data[start + count] & 0x7F) << 7 * count
        if data[start + count] < 0x80:
            return value, start + count + 1
    raise IndexError
