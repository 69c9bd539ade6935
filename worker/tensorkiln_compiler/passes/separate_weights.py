"""Writes the tensors that `main` takes after its inputs to a safetensors file."""

from __future__ import annotations

import hashlib
import re
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import relax

from tensorkiln.contract.manifest import WEIGHTS_FILE
from tensorkiln.contract.recipe import Recipe
from tensorkiln.contract.report import TensorInfo
from tensorkiln.contract.weights_file import Stamp, digest_of_tensors, write_stamped
from tensorkiln_compiler.frontends.model import SeparateWeights
from tensorkiln_compiler.ir.arrays import as_array
from tensorkiln_compiler.ir.relax_code import is_tensor_constant
from tensorkiln_compiler.ir.replaceable import Array, Replaceable, values, write_recipe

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


def store_weights(
    module: tvm.IRModule, weights: list[Replaceable], named: SeparateWeights, folder: Path
) -> tuple[tvm.IRModule, list[TensorInfo], Recipe]:
    """`weights` are the last parameters of `main` already; its large constants follow them."""
    main, lifter = module["main"], _Lifter(module)
    body = lifter.visit_expr(main.body)
    params = [*main.params, *lifter.params.values()]
    module = module.clone()
    module["main"] = relax.Function(params, body, main.ret_ty, main.is_pure, main.attrs)
    stored = [*weights, *(as_array(constant.value) for constant in lifter.params)]
    tensors = {_name(array, number): array for number, array in enumerate(stored)}
    arrays = {name: np.asarray(values(array), order="C") for name, array in tensors.items()}
    infos = [TensorInfo(name=n, dtype=a.dtype.name, shape=list(a.shape)) for n, a in arrays.items()]
    formulas = {name: a.formula for name, a in tensors.items() if isinstance(a, Replaceable)}
    recipe = write_recipe(formulas, named.fixed, named.names)
    recipe.graph, recipe.stand_ins = named.graph, named.stand_ins
    digest = digest_of_tensors(arrays.values())
    recipe.library_id = _library_id(recipe, infos, digest)
    folder.mkdir(exist_ok=True)
    write_stamped(arrays, Stamp(library=recipe.library_id, sha256=digest), folder / WEIGHTS_FILE)
    return module, infos, recipe


def _library_id(recipe: Recipe, infos: list[TensorInfo], digest: str) -> str:
    """Follows from the build alone, so the same build gives the same bytes again.

    The values count: two checkpoints of one model would otherwise give the same library, and a copy
    that is kept for rollback would run the newer one's weights.
    """
    facts = [recipe.model_dump_json(), *(each.model_dump_json() for each in infos), digest]
    return hashlib.sha256("".join(facts).encode()).hexdigest()[:32]


def _name(array: Array, number: int) -> str:
    """A weight keeps its name only if it is stored as the model has it."""
    if not isinstance(array, Replaceable):
        return f"constant@{number}"
    source = array.formula.first_weight or ""
    # safetensors keeps the name __metadata__ for itself, and names go into generated examples.
    plain = re.sub(r"[^\w./:-]|^_", "?", source, flags=re.ASCII)
    return plain if array.formula.step.weight and plain == source else f"{plain}@{number}"
