"""What each ATen operator is to a quantizer, and how PyTorch itself rounds as a plan says."""

from __future__ import annotations

import torch
from torch import fx

from tensorkiln_compiler.frontends.outline import Kind, Role
from tensorkiln_compiler.frontends.plan import Quantizer
from tensorkiln_compiler.ir.dtypes import BYTES

_LISTS: dict[Kind, str] = {
    "conv": "conv1d conv2d",
    "dense": "linear",
    "product": "addmm baddbmm bmm conv3d conv_transpose1d conv_transpose2d convolution einsum "
    "scaled_dot_product_attention",
    "sum": "add",
    "join": "_adaptive_avg_pool2d adaptive_avg_pool2d avg_pool2d cat max_pool2d mean mul",
    "elementwise": "_native_batch_norm_legit_no_training _to_copy batch_norm getitem",
    "view": "_unsafe_view clone dropout flatten permute reshape squeeze transpose unsqueeze view",
}
_KINDS = {operator: kind for kind, names in _LISTS.items() for operator in names.split()}
_TRANSPOSED = 6


def role_of(node: fx.Node) -> Role:
    name = getattr(node.target, "overloadpacket", node.target).__name__.removesuffix("_")
    if name in ("mm", "matmul"):
        return Role("dense", axis=1)
    if name == "addmm" and node.kwargs.get("alpha", 1) == 1:
        return Role("dense", source=1, weights=2, axis=1)
    if name == "embedding":
        return Role("table", source=1, weights=0)
    if name == "convolution" and not node.args[_TRANSPOSED]:
        return Role("conv")
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return Role(_KINDS.get(name, "elementwise" if is_pointwise else "other"))


def steps_of(value: torch.Tensor, how: Quantizer) -> torch.Tensor:
    """Those of a float type are given in float32."""
    scaled, dtype = value.float() * torch.from_numpy(how.factor), getattr(torch, how.dtype)
    if how.dtype in BYTES:
        return (scaled.round() + how.zero).clamp(*how.limits).to(dtype)
    return scaled.clamp(*how.limits).to(dtype).float()
