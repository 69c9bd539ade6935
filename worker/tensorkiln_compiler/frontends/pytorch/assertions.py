"""The model's own assertions, and those that export adds for sizes that depend on the data."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

import torch

from tensorkiln_compiler.frontends.graph import faults
from tensorkiln_compiler.frontends.graph.constraints import require
from tensorkiln_compiler.frontends.graph.dims import Dim
from tensorkiln_compiler.frontends.graph.requirements import quoted
from tensorkiln_compiler.frontends.pytorch.arithmetic import typed
from tensorkiln_compiler.frontends.pytorch.table import converts
from tensorkiln_compiler.ir.host_calls import NUMBER


def _bodies(node: torch.fx.Node) -> list[torch.fx.GraphModule]:
    names = (operand.target for operand in node.all_input_nodes if operand.op == "get_attr")
    held = (attrgetter(name)(node.graph.owning_module) for name in names)
    return [each for each in held if isinstance(each, torch.fx.GraphModule)]


def runs_for_effect(node: torch.fx.Node) -> bool:
    """An operator that gives nothing and changes nothing is there to raise an error."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return any(runs_for_effect(inner) for body in _bodies(node) for inner in body.graph.nodes)
    schema = node.target._schema
    # That one is about types and layouts, which a library cannot get wrong.
    return not (schema.returns or schema.is_mutable or "_assert_tensor_metadata" in schema.name)


@converts("_assert_async _assert_scalar")
def _assert(condition: Any, message: str = "") -> None:
    holds = typed(condition, "bool")
    problem = "fails its assertion" + f": {quoted(message)}" * bool(message)
    if holds.data is None or holds.is_constant:
        faults.forbid(~holds, problem)
    else:
        require(1, holds.data.item(), problem)


@converts("sym_constrain_range")
def _constrain(size: Dim, *, min: int | None = None, max: int | None = None) -> None:
    problem = f"has the value {NUMBER}, outside the range that the model promises"
    if min is not None:
        require(min, size, problem, size)
    if max is not None:
        require(size, max, problem, size)


@converts("sym_constrain_range_for_size")
def _constrain_size(size: Dim, *, min: int | None = None, max: int | None = None) -> None:
    _constrain(size, min=min or 0, max=max)
