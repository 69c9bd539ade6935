"""ATen's random operators, for the library and, with the same numbers, for the reference.

Each is one formula, which takes either the library's values or PyTorch's tensors.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from tensorkiln_compiler.frontends.graph import faults, noise, reductions
from tensorkiln_compiler.frontends.graph.builder import current
from tensorkiln_compiler.frontends.graph.elementwise import unary, where
from tensorkiln_compiler.frontends.graph.movement import unsqueeze
from tensorkiln_compiler.frontends.graph.top_k import top_k
from tensorkiln_compiler.frontends.graph.value import Value
from tensorkiln_compiler.frontends.pytorch.table import converts


class _InLibrary:
    def draw(self, normal: bool, shape: Sequence[Any]) -> Any:
        return noise.draw(normal, shape, current().node)

    def words(self, shape: Sequence[Any], part: str) -> Any:
        return noise.draw_words(shape, f"{current().node}/{part}")

    def race(self, chances: Any, shape: Sequence[Any]) -> Any:
        """Scores of which the largest falls on each entry with its chance."""
        is_chance = (chances >= 0) & (chances < math.inf)
        totals = reductions.reduce("sum", where(is_chance, chances.to("float32"), -math.inf), [-1])
        faults.forbid(~(totals > 0), "has chances that are negative, not finite, or all zero")
        return chances.to("float32") / -unary("log", self.draw(False, shape))

    def rows(self, x: Any) -> Any:
        return unsqueeze(x, -2)

    def best(self, x: Any) -> Any:
        return reductions.arg_extreme("max", x, -1, False)

    def ranked(self, x: Any, count: Any) -> Any:
        return top_k(x, count, -1, True)[1]


def _positions(shape: Sequence[int]) -> torch.Tensor:
    return torch.arange(math.prod(shape)).reshape(shape)


class _InPytorch:
    def __init__(self, seed: str) -> None:
        self.seed = seed

    def draw(self, normal: bool, shape: Sequence[Any]) -> Any:
        words = partial(noise.reference_words, _positions(shape))
        return noise.formula(
            normal, words, self.seed, lambda name, x: getattr(x, name.removesuffix("32"))()
        )

    def words(self, shape: Sequence[Any], part: str) -> Any:
        return noise.reference_words(_positions(shape), f"{self.seed}/{part}")

    def race(self, chances: Any, shape: Sequence[Any]) -> Any:
        return chances.float() / -self.draw(False, shape).log()

    def rows(self, x: Any) -> Any:
        return x.unsqueeze(-2)

    def best(self, x: Any) -> Any:
        return x.argmax(-1)

    def ranked(self, x: Any, count: Any) -> Any:
        return x.argsort(dim=-1, descending=True, stable=True)[..., :count]


def _integers(on: _InLibrary | _InPytorch, low: Any, high: Any, shape: Sequence[Any]) -> Any:
    """From 63 bits, so that no remainder is noticeably likelier than another."""
    bits = on.words(shape, "high") // 2 * noise.WORD + on.words(shape, "low")
    return bits % (high - low) + low


def _multinomial(
    on: _InLibrary | _InPytorch, chances: Any, count: Any, replacement: bool = False
) -> Any:
    if not replacement:
        return on.ranked(on.race(chances, chances.shape), count)
    return on.best(on.race(on.rows(chances), [*chances.shape[:-1], count, chances.shape[-1]]))


_FORMULAS: dict[str, Callable[..., Any]] = {
    "rand.default": lambda on, shape: on.draw(False, shape),
    "rand_like.default": lambda on, x: on.draw(False, x.shape),
    "randn.default": lambda on, shape: on.draw(True, shape),
    "randn_like.default": lambda on, x: on.draw(True, x.shape),
    "uniform.default": lambda on, x, low=0, high=1: on.draw(False, x.shape) * (high - low) + low,
    "normal_functional.default": lambda on, x, mean=0, std=1: on.draw(True, x.shape) * std + mean,
    "prims.normal.default": lambda on, shape, *, mean, std: on.draw(True, shape) * std + mean,
    "bernoulli.p": lambda on, x, chance: on.draw(False, x.shape) < chance,
    "randint.default": lambda on, high, shape: _integers(on, 0, high, shape),
    "randint.low": _integers,
    "randint_like.default": lambda on, x, high: _integers(on, 0, high, x.shape),
    "randint_like.low_dtype": lambda on, x, low, high: _integers(on, low, high, x.shape),
    "randperm.default": lambda on, count: on.ranked(on.draw(False, [count]), count),
    "multinomial.default": _multinomial,
}
_OPTIONS = ("mean", "std")


def _converter(formula: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *operands, **options: formula(_InLibrary(), *operands, **_settings(options))


def _settings(options: Any) -> dict[str, Any]:
    """Without those that say where a result is stored, or which generator draws it."""
    return {name: options[name] for name in _OPTIONS if name in options}


for _name, _formula in _FORMULAS.items():
    converts(_name)(_converter(_formula))


def is_random(node: torch.fx.Node) -> bool:
    return str(node.target).removeprefix("aten.") in _FORMULAS


def library_draw(node: torch.fx.Node, args: Any, own: torch.Tensor) -> torch.Tensor:
    """What the library draws in place of the node's own result."""
    formula = _FORMULAS[str(node.target).removeprefix("aten.")]
    return formula(_InPytorch(node.name), *args, **_settings(node.kwargs)).to(own.dtype)
