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
    return Sample(list(arrays.values()), dims, "given")
