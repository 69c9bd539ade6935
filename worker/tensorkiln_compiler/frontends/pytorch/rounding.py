"""Rounds the values of a PyTorch graph to fewer bits while it runs."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from tensorkiln_compiler.frontends.rounding import LARGEST_ROUNDED, Rounding
from tensorkiln_compiler.ir.dtypes import HALVES

TORCH_HALVES = tuple(getattr(torch, name) for name in HALVES)
_PRODUCTS = (
    *("mm", "matmul", "mv", "dot", "linear", "einsum", "attention"),
    *("conv1d", "conv2d", "conv3d", "conv_transpose", "convolution", "lstm", "gru", "rnn_"),
)


class Rounder:
    """Follows one run of one graph."""

    def __init__(self, rounding: Rounding) -> None:
        self.rounding = rounding
        self._from_products: set[fx.Node] = set()

    def operands(self, node: fx.Node, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if not (is_product(node) and self._is_rounded(node, True)):
            return args
        factors = iter([1.0])
        return pytree.tree_map_only(
            torch.Tensor, lambda x: self._rounded(x, next(factors, self.rounding.factor)), args
        )

    def result(self, node: fx.Node, args: tuple[Any, ...], result: Any) -> Any:
        tensors = _tensors(result)
        follows = is_product(node) or not self._from_products.isdisjoint(node.all_input_nodes)
        if follows and any(tensor.is_floating_point() for tensor in tensors):
            self._from_products.add(node)
        if not isinstance(node.target, torch._ops.OpOverload):
            return result
        if not self._is_rounded(node, node in self._from_products):
            return result
        # A view of an operand is left alone, since that operand may be a weight.
        shared = {x.untyped_storage().data_ptr() for x in _tensors(args)}
        for tensor in tensors:
            is_new = tensor.untyped_storage().data_ptr() not in shared and all(tensor.stride())
            if is_new or node.target._schema.is_mutable:
                tensor.copy_(self._rounded(tensor, 1))
        return result

    def _is_rounded(self, node: fx.Node, is_of_product: bool) -> bool:
        scope = self.rounding.scope
        if scope == "all" or (scope == "products" and is_of_product):
            return True
        return any(value.dtype in TORCH_HALVES for value in _tensors(node.meta.get("val")))

    def _rounded(self, tensor: torch.Tensor, factor: float) -> torch.Tensor:
        if tensor.dtype != torch.float32:
            return tensor
        value = tensor.clamp(-LARGEST_ROUNDED, LARGEST_ROUNDED).mul_(factor)
        large = value * self.rounding.splitter
        return tensor - value.sub_(large.sub_(large - value)).div_(factor)


def is_product(node: fx.Node) -> bool:
    if not isinstance(node.target, torch._ops.OpOverload):
        return False
    name = node.target.overloadpacket.__name__
    if name in ("mm", "bmm", "matmul"):
        depth = node.all_input_nodes[0].meta["val"].shape[-1]
        return not (isinstance(depth, int) and depth == 1)  # No build lowers an outer product.
    return name.endswith(_PRODUCTS) or name.startswith(_PRODUCTS)


def _tensors(values: Any) -> list[torch.Tensor]:
    return [value for value in pytree.tree_leaves(values) if isinstance(value, torch.Tensor)]
