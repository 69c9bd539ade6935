"""ATen's random operators, for the library and, with the same numbers, for the reference."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from tensorkiln_compiler.frontends.graph import noise
from tensorkiln_compiler.frontends.graph.builder import current
from tensorkiln_compiler.frontends.graph.value import Value
from tensorkiln_compiler.frontends.pytorch.table import converts

# For each operator: whether it starts from normal numbers, and what it makes of them and its
# arguments. The first argument is the result's shape, or a tensor of that shape.
_DRAWS: dict[str, tuple[bool, Callable[..., Any]]] = {
    "rand.default": (False, lambda drawn, _: drawn),
    "rand_like.default": (False, lambda drawn, _: drawn),
    "randn.default": (True, lambda drawn, _: drawn),
    "randn_like.default": (True, lambda drawn, _: drawn),
    "uniform.default": (False, lambda drawn, _, low=0, high=1: drawn * (high - low) + low),
    "normal_functional.default": (True, lambda drawn, _, mean=0, spread=1: drawn * spread + mean),
    "bernoulli.p": (False, lambda drawn, _, chance: drawn < chance),
}


def _converter(normal: bool, finish: Callable[..., Value]) -> Callable[..., Value]:
    def convert(like: Any, *rest: Any, generator: None = None) -> Value:
        return finish(noise.draw(normal, getattr(like, "shape", like), current().node), like, *rest)

    return convert


for _name, _draw in _DRAWS.items():
    converts(_name)(_converter(*_draw))


def with_library_noise(node: torch.fx.Node, args: Any, result: Any) -> Any:
    """The node's result, or what the library draws in its place."""
    entry = _DRAWS.get(str(node.target).removeprefix("aten."))
    if entry is None:
        return result
    positions = torch.arange(math.prod(result.shape)).reshape(result.shape)
    drawn = noise.formula(
        entry[0], positions, node.name, lambda name, x: getattr(x, name.removesuffix("32"))()
    )
    return entry[1](drawn, *args).to(result.dtype)
