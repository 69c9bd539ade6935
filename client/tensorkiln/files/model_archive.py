"""A model and its weights files as one tar archive, which is how a job holds them.

The same files always give the same bytes, whoever packs them, so the build cache knows them again.
"""

from __future__ import annotations

import io
import os
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from tensorkiln.files.reading import open_source

File = TypeVar("File")


def layout(model: tuple[File, int], data: Mapping[str, tuple[File, int]]) -> Iterator[bytes | File]:
    """The archive's pieces in order, each bytes or a file. Each file is given with its size."""
    return _pieces([("model.onnx", model), *sorted(data.items())])


def layout_of_sets(sets: Sequence[tuple[File, int]]) -> Iterator[bytes | File]:
    """The same, for several files of sample inputs."""
    return _pieces([(f"inputs-{number}", each) for number, each in enumerate(sets, 1)])


def _pieces(files: Sequence[tuple[str, tuple[File, int]]]) -> Iterator[bytes | File]:
    for name, (file, size) in files:
        header = tarfile.TarInfo(name)
        header.size = size
        yield header.tobuf(tarfile.PAX_FORMAT, "utf-8")
        yield file
        yield bytes(-size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)


def open_archive(model: Path, data: Mapping[str, Path]) -> BinaryIO:
    """It is read straight from the files, as a copy of them could take gigabytes."""
    sized = {name: (path, path.stat().st_size) for name, path in data.items()}
    return io.BufferedReader(_Joined(list(layout((model, model.stat().st_size), sized))))


class _Joined(io.RawIOBase):
    """Opens one file at a time: a model may have a file for each of thousands of tensors."""

    def __init__(self, pieces: list[bytes | Path]) -> None:
        self._pieces = pieces
        self._sizes = [len(p) if isinstance(p, bytes) else p.stat().st_size for p in pieces]
        self._place = 0
        # The piece that was read last, and the place at which it starts.
        self._index = self._start = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = sum(self._sizes) if whence == os.SEEK_END else self._place * bool(whence)
        self._place = origin + offset
        if self._place < self._start:
            self._index = self._start = 0
        return self._place

    def readinto(self, buffer: Any) -> int:
        while self._index < len(self._pieces):
            left = self._start + self._sizes[self._index] - self._place
            if left > 0:
                with open_source(self._pieces[self._index]) as file:
                    file.seek(self._place - self._start)
                    data = file.read(min(left, len(buffer)))
                buffer[: len(data)] = data
                self._place += len(data)
                return len(data)
            self._start += self._sizes[self._index]
            self._index += 1
        return 0
