"""What a front end hands to the rest of the compiler."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import tvm

from tensorkiln.problem import Diagnostic
from tensorkiln.report import Signature


class Reference(Protocol):
    """The original model in its own runtime."""

    name: str

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]: ...


@dataclass
class ImportedModel:
    """A model as Relax.

    `main` takes the signature's tensors and returns a tensor or a flat tuple. Weights are
    constants, and each call's span has the name of the model's node as its source name.
    A symbolic dimension's variable is named as in the signature, whose `dims` has every symbol
    of the inputs with `typical` set.
    """

    module: tvm.IRModule
    signature: Signature
    reference: Reference
    diagnostics: list[Diagnostic] = field(default_factory=list)
