"""Turns the weights into parameters of `main`, and writes them to a safetensors file."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import tvm
from tvm import relax

from tensorkiln.manifest import WEIGHTS_FILE
from tensorkiln.report import TensorInfo
from tensorkiln_compiler.passes.graph import as_array, is_tensor_constant

# Scalars, and tables of indices smaller than this, belong to the graph and stay in the library.
_SMALLEST_TABLE = 256


def _is_weight(array: np.ndarray) -> bool:
    return array.ndim > 0 and ("float" in array.dtype.name or array.nbytes >= _SMALLEST_TABLE)


@relax.expr_functor.mutator
class _Lifter(relax.PyExprMutator):
    def __init__(self, module: tvm.IRModule) -> None:
        super().__init__(module)
        self.params: dict[Any, relax.Var] = {}

    def visit_generic_const_(self, constant: Any) -> relax.Expr:
        if not is_tensor_constant(constant) or not _is_weight(as_array(constant.value)):
            return constant
        if constant not in self.params:
            self.params[constant] = relax.Var(f"weight_{len(self.params)}", constant.ty)
        return self.params[constant]


def separate_weights(module: tvm.IRModule, folder: Path) -> tuple[tvm.IRModule, list[TensorInfo]]:
    """They are stored as the kernels read them, after folding and packing."""
    main, lifter = module["main"], _Lifter(module)
    body = lifter.visit_expr(main.body)
    params = [*main.params, *lifter.params.values()]
    module = module.clone()
    module["main"] = relax.Function(params, body, main.ret_ty, main.is_pure, main.attrs)
    arrays = {param.name: as_array(constant.value) for constant, param in lifter.params.items()}
    folder.mkdir(exist_ok=True)
    safetensors.numpy.save_file(arrays, folder / WEIGHTS_FILE)
    return module, [
        TensorInfo(name=name, dtype=array.dtype.name, shape=list(array.shape))
        for name, array in arrays.items()
    ]
