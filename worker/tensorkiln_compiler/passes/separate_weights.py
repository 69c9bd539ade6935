"""Writes the tensors that `main` takes after its inputs to a safetensors file."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import tvm
from tvm import relax

from tensorkiln.manifest import WEIGHTS_FILE
from tensorkiln.report import TensorInfo
from tensorkiln_compiler.passes.graph import as_array, is_tensor_constant
from tensorkiln_compiler.passes.replaceable import Array, Formula, Replaceable, values

# Smaller constants stay in the library.
_LEAST_BYTES = 4 << 10


@relax.expr_functor.mutator
class _Lifter(relax.PyExprMutator):
    """For what the importer left constant, such as masks and quantized weights."""

    def __init__(self, module: tvm.IRModule) -> None:
        super().__init__(module)
        self.params: dict[Any, relax.Var] = {}

    def visit_generic_const_(self, constant: Any) -> relax.Expr:
        if not is_tensor_constant(constant) or as_array(constant.value).nbytes < _LEAST_BYTES:
            return constant
        if constant not in self.params:
            self.params[constant] = relax.Var(f"constant_{len(self.params)}", constant.ty)
        return self.params[constant]


def separate_weights(
    module: tvm.IRModule, weights: list[Replaceable], folder: Path
) -> tuple[tvm.IRModule, list[TensorInfo], Mapping[str, Formula]]:
    """`weights` are the last parameters of `main` already; its large constants follow them."""
    main, lifter = module["main"], _Lifter(module)
    body = lifter.visit_expr(main.body)
    params = [*main.params, *lifter.params.values()]
    module = module.clone()
    module["main"] = relax.Function(params, body, main.ret_ty, main.is_pure, main.attrs)
    stored = [*weights, *(as_array(constant.value) for constant in lifter.params)]
    tensors = {_name(array, number): array for number, array in enumerate(stored)}
    arrays = {name: np.asarray(values(array), order="C") for name, array in tensors.items()}
    folder.mkdir(exist_ok=True)
    safetensors.numpy.save_file(arrays, folder / WEIGHTS_FILE)
    infos = [TensorInfo(name=n, dtype=a.dtype.name, shape=list(a.shape)) for n, a in arrays.items()]
    formulas = {name: a.formula for name, a in tensors.items() if isinstance(a, Replaceable)}
    return module, infos, formulas


def _name(array: Array, number: int) -> str:
    """A weight keeps its name only if it is stored as the model has it."""
    if not isinstance(array, Replaceable):
        return f"constant@{number}"
    source = array.formula.first_weight or ""
    # safetensors keeps the name __metadata__ for itself, and names go into generated examples.
    plain = re.sub(r"[^\w./:-]|^_", "?", source, flags=re.ASCII)
    return plain if array.formula.step.weight and plain == source else f"{plain}@{number}"
