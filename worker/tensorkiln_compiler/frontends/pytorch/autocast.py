"""Writes out the casts that autocast makes, which an exported graph leaves implicit.

PyTorch makes them only on the device that the region names. But the file has each result's type,
and autocast casts an operator's operands to just that type.
"""

from __future__ import annotations

import torch
from torch import fx

from tensorkiln_compiler.frontends.pytorch.rounding import is_product

_REGION = torch.ops.higher_order.wrap_with_autocast
_KEYS = ("AutocastCPU", "AutocastCUDA")


def write_casts(module: fx.GraphModule, is_on: bool = False) -> None:
    """Each region becomes a plain call of its body."""
    for node in list(module.graph.nodes):
        inside = is_on
        if node.target is _REGION:
            inside = bool(node.args[2])
            node.target = torch.ops.higher_order.wrap_with_set_grad_enabled
            node.args = (False, *node.args[4:])
        # A product has mixed types outside a region if the export itself ran under autocast.
        elif _has_rule(node) and (is_on or is_product(node)):
            _cast_operands(node)
        for operand in node.all_input_nodes:
            body = getattr(module, operand.target, None) if operand.op == "get_attr" else None
            if isinstance(body, fx.GraphModule):
                write_casts(body, inside)
    module.recompile()


def _has_rule(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and any(
        torch._C._dispatch_has_kernel_for_dispatch_key(node.target.name(), key) for key in _KEYS
    )


def _is_cast(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.itemsize <= 4


def _cast_operands(node: fx.Node) -> None:
    result = node.meta.get("val")
    result = result[0] if isinstance(result, list | tuple) else result
    for operand in node.all_input_nodes if _is_cast(result) else ():
        example = operand.meta.get("val")
        if _is_cast(example) and example.dtype != result.dtype:
            with node.graph.inserting_before(node), example.fake_mode:
                cast = node.graph.call_function(torch.ops.aten.to.dtype, (operand, result.dtype))
                cast.meta["val"] = example.to(result.dtype)
            node.replace_input_with(operand, cast)
