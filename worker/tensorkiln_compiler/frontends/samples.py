"""The sample inputs that came with a model."""

from __future__ import annotations

import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from tensorkiln.contract.job import MOST_SETS
from tensorkiln.contract.problem import KilnError
from tensorkiln.contract.report import Signature, TensorInfo
from tensorkiln.contract.spec import DimRange
from tensorkiln.loading.samples import read_samples
from tensorkiln.loading.steps import TOKENS
from tensorkiln_compiler.frontends.limits import Limiter
from tensorkiln_compiler.request import Request

Origin = Literal["given", "example", "seeded"]
_FIRST_NAME = b"inputs-1\0"


@dataclass
class Sample:
    arrays: list[np.ndarray]
    dims: dict[str, int]
    origin: Origin


def given_samples(signature: Signature, request: Request) -> Iterator[Sample]:
    """One for each set, read as it is asked for. That of a language model is only its prompt."""
    paths = given_files(request)
    if signature.kv_cache:
        prompt = TensorInfo(name=TOKENS, dtype="int64", shape=[1, "tokens"])
        sizes = {"tokens": DimRange(max=signature.kv_cache.max_length)}
        signature = Signature(inputs=[prompt], outputs=[], dims=sizes)
    for number, path in enumerate(paths, 1):
        try:
            yield _read(path, signature, Limiter(request.limits))
        except KilnError as error:
            if len(paths) > 1:
                error.problem.detail = f"In set {number}: {error.problem.detail}"
            raise


def given_files(request: Request) -> list[Path]:
    """Several sets come as a tar file: see `files/model_archive.py`."""
    if request.inputs is None:
        return []
    with request.inputs.open("rb") as file:
        if file.read(len(_FIRST_NAME)) != _FIRST_NAME:
            return [request.inputs]
    paths: list[Path] = []
    try:
        with tarfile.open(request.inputs, "r:") as archive:
            for member in archive:
                if member.type != tarfile.REGTYPE or member.issparse() or len(paths) == MOST_SETS:
                    raise tarfile.ReadError(f"it is not up to {MOST_SETS} plain files")
                paths.append(request.folder / f"inputs-{len(paths) + 1}")
                if not paths[-1].exists():
                    archive.makefile(member, str(paths[-1]))
    except tarfile.TarError as error:
        detail = f"The archive of sample inputs cannot be read: {error}."
        raise KilnError("inputs_unreadable", detail, "Send each set as a file.") from None
    return paths


def _read(path: Path, signature: Signature, limiter: Limiter) -> Sample:
    def admit(members: int, size: int) -> None:
        limiter.check_members(members)
        limiter.check_unpacked(size)

    arrays, dims = read_samples(path, signature, admit=admit)
    for tensor in signature.inputs:
        if tensor.name in signature.optional:
            given = arrays.get(tensor.name)
            absent = np.empty(signature.absent_shape(tensor, dims), tensor.dtype)
            arrays[tensor.name] = array = absent if given is None else given[None]
            sizes = zip(tensor.shape or [], array.shape, strict=True)
            dims |= {symbol: size for symbol, size in sizes if isinstance(symbol, str)}
    return Sample([arrays[tensor.name] for tensor in signature.inputs], dims, "given")
