"""How the tensors that a library reads follow from the model's own weights.

Kernels read weights folded, merged and packed. The compiler makes them with `OPERATIONS` and notes
each step, so the same steps turn any later checkpoint into what the same library needs.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, Field

from tensorkiln.contract.report import TensorInfo
from tensorkiln.contract.stored_array import StoredArray


class RecipeStep(BaseModel):
    """A weight of the model, a constant, or an operation on earlier steps."""

    weight: TensorInfo | None = None
    aliases: list[str] = Field(default_factory=list, description="Other names of a tied weight")
    constant: StoredArray | None = None
    operation: str | None = None
    operands: list[int] = Field(default_factory=list)
    options: list[Any] = Field(default_factory=list)


class StandIn(BaseModel):
    """Another tensor of a checkpoint, or with no name zeros."""

    name: str = ""
    transposed: bool = False


class Recipe(BaseModel):
    steps: list[RecipeStep] = Field(default_factory=list)
    results: dict[str, int] = Field(
        default_factory=dict, description="For a tensor of `signature.weights`, its last step"
    )
    fixed: dict[str, str] = Field(
        default_factory=dict, description="Digests of the model's tensors that cannot be replaced"
    )
    names: list[str] = Field(default_factory=list, description="Of all the model's tensors")
    graph: str = Field("", description="For an ONNX model, the digest of its graph")
    stand_ins: dict[str, StandIn] = Field(
        default_factory=dict, description="For a weight, what serves if a checkpoint lacks it"
    )
    library_id: str = Field(
        "", description="What a weights file for this library is stamped with; empty if none was"
    )

    def follow(self, result: str, read: Callable[[RecipeStep], Any]) -> Any:
        """Computes one tensor. `read` gives the array of a step that is a weight."""
        known: dict[int, Any] = {}

        def value(number: int) -> Any:
            if number not in known:
                step = self.steps[number]
                if step.operation:
                    operands = [value(each) for each in step.operands]
                    known[number] = perform(step.operation, operands, step.options)
                else:
                    known[number] = step.constant.unpack() if step.constant else read(step)
            return known[number]

        try:
            return value(self.results[result])
        finally:
            known.clear()  # `value` refers to itself, so this would wait for the collector.


def digest(array: Any) -> str:
    import numpy as np

    return hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view("uint8").data).hexdigest()[
        :16
    ]


def perform(operation: str, operands: list[Any], options: list[Any]) -> Any:
    import numpy as np

    with np.errstate(all="ignore"):
        if operation in UFUNCS:
            return np.asarray(getattr(np, operation)(*operands))
        return np.asarray(OPERATIONS[operation](np, operands, *options))


UFUNCS = ("add", "subtract", "multiply", "divide", "negative", "sqrt", "exp", "matmul")
OPERATIONS: dict[str, Callable[..., Any]] = {
    "astype": lambda np, x, dtype: x[0].astype(dtype, copy=False),
    "broadcast_to": lambda np, x, shape: np.broadcast_to(x[0], shape),
    "concatenate": lambda np, x, axis: np.concatenate(x, axis),
    "pad": lambda np, x, widths: np.pad(x[0], widths),
    "reshape": lambda np, x, shape: x[0].reshape(shape),
    "slice": lambda np, x, ranges: x[0][tuple(slice(*each) for each in ranges)],
    "sum": lambda np, x, axes: x[0].sum(tuple(axes), keepdims=True),
    "transpose": lambda np, x, axes: x[0].transpose(axes),
}
