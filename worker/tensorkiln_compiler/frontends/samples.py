"""The sample inputs that came with a model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from tensorkiln.contract.report import Signature
from tensorkiln.loading.samples import read_samples
from tensorkiln_compiler.frontends.limits import Limiter
from tensorkiln_compiler.request import Request


@dataclass
class Sample:
    arrays: list[np.ndarray]
    dims: dict[str, int]
    origin: Literal["given", "example", "seeded"]


def given_sample(signature: Signature, request: Request) -> Sample | None:
    if request.inputs is None:
        return None
    limiter = Limiter(request.limits)

    def admit(members: int, size: int) -> None:
        limiter.check_members(members)
        limiter.check_unpacked(size)

    arrays, dims = read_samples(request.inputs, signature, admit=admit)
    for tensor in signature.inputs:
        if tensor.name in signature.optional:
            given = arrays.get(tensor.name)
            absent = np.empty(signature.absent_shape(tensor, dims), tensor.dtype)
            arrays[tensor.name] = array = absent if given is None else given[None]
            sizes = zip(tensor.shape or [], array.shape, strict=True)
            dims |= {symbol: size for symbol, size in sizes if isinstance(symbol, str)}
    return Sample([arrays[tensor.name] for tensor in signature.inputs], dims, "given")
