"""An array that remembers how it follows from the model's weights, for `weights: separate`.

It stands in for a NumPy array in the passes, so a build has the same kernels with separate weights
as with embedded ones. Only what a `Recipe` can repeat is allowed, and anything else raises. A pass
may look at `values` to see whether a change is safe, but never to drop a weight: the next
checkpoint will not have zeros in the same places.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tensorkiln.contract.recipe import UFUNCS, Recipe, RecipeStep, perform
from tensorkiln.contract.report import TensorInfo
from tensorkiln.contract.stored_array import StoredArray

Array: TypeAlias = Any
"""A NumPy array or a `Replaceable`."""


class Formula:
    """Apart from the values, so that those of intermediate steps are freed."""

    def __init__(self, step: RecipeStep, operands: Sequence[Formula] = ()) -> None:
        self.step, self.operands = step, operands

    @property
    def first_weight(self) -> str | None:
        if self.step.weight:
            return self.step.weight.name
        return next(filter(None, (each.first_weight for each in self.operands)), None)


class Replaceable(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, values: np.ndarray, formula: Formula) -> None:
        self.values, self.formula = values, formula
        self.shape, self.dtype = values.shape, values.dtype
        self.ndim, self.size = values.ndim, values.size

    @classmethod
    def weight(cls, names: Sequence[str], values: np.ndarray) -> Replaceable:
        info = TensorInfo(name=names[0], dtype=values.dtype.name, shape=list(values.shape))
        return cls(values, Formula(RecipeStep(weight=info, aliases=list(names[1:]))))

    def astype(self, dtype: Any, copy: bool = False) -> Array:
        return self if self.dtype == dtype else derive("astype", [self], np.dtype(dtype).name)

    def reshape(self, *shape: Any) -> Array:
        return (
            self if _listed(shape) == [*self.shape] else derive("reshape", [self], _listed(shape))
        )

    def transpose(self, *axes: Any) -> Array:
        return derive("transpose", [self], _listed(axes))

    def swapaxes(self, first: int, second: int) -> Array:
        axes = list(range(self.ndim))
        axes[first], axes[second] = axes[second], axes[first]
        return self.transpose(axes)

    def __array__(self, *arguments: Any, **options: Any) -> np.ndarray:
        raise TypeError("a replaceable weight would lose its recipe")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" or options or ufunc.__name__ not in UFUNCS:
            return NotImplemented
        operands = [np.asarray(x, self.dtype) if isinstance(x, int | float) else x for x in inputs]
        return derive(ufunc.__name__, operands)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        known = _FUNCTIONS.get(function)
        return known(*arguments, **options) if known else NotImplemented


def values(array: Array) -> np.ndarray:
    """As they are in the model that is being compiled."""
    return array.values if isinstance(array, Replaceable) else np.asarray(array)


def is_uniform(array: Array, number: float) -> bool:
    """Whether each element is `number`, now and in every later checkpoint."""
    if isinstance(array, Replaceable) or not array.size:
        return False
    return bool(array.flat[0] == number and np.all(array == number))


def take_rows(array: Array, start: int, count: int) -> Array:
    if isinstance(array, Replaceable):
        return derive("slice", [array], [[start, start + count]])
    return array[start : start + count]


def derive(operation: str, operands: Sequence[Array], *options: Any) -> Replaceable:
    result = perform(operation, [values(each) for each in operands], list(options))
    formulas = [
        each.formula
        if isinstance(each, Replaceable)
        else Formula(RecipeStep(constant=StoredArray.pack(np.asarray(each))))
        for each in operands
    ]
    return Replaceable(
        result, Formula(RecipeStep(operation=operation, options=list(options)), formulas)
    )


def write_recipe(results: Mapping[str, Formula], fixed: dict[str, str], names: list[str]) -> Recipe:
    recipe = Recipe(fixed=fixed, names=names)
    numbers: dict[Formula, int] = {}

    def number(formula: Formula) -> int:
        if formula not in numbers:
            operands = [number(each) for each in formula.operands]
            numbers[formula] = len(recipe.steps)
            recipe.steps.append(formula.step.model_copy(update={"operands": operands}))
        return numbers[formula]

    recipe.results = {name: number(formula) for name, formula in results.items()}
    return recipe


def _listed(sizes: Sequence[Any]) -> list[int]:
    """NumPy's methods take both `(2, 3)` and `([2, 3])`."""
    return [int(size) for size in np.ravel(sizes)]


def _move_axis(array: Replaceable, source: int, place: int) -> Array:
    axes = list(range(array.ndim))
    axes.insert(place % array.ndim, axes.pop(source))
    return array.transpose(axes)


def _split(array: Replaceable, parts: int, axis: int) -> list[Array]:
    size, before = array.shape[axis] // parts, [[None]] * (axis % array.ndim)
    starts = range(0, array.shape[axis], size)
    return [derive("slice", [array], [*before, [at, at + size]]) for at in starts]


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.broadcast_to: lambda x, shape: derive("broadcast_to", [x], _listed(shape)),
    np.concatenate: lambda xs, axis=0: derive("concatenate", xs, axis),
    np.moveaxis: _move_axis,
    np.pad: lambda x, widths: derive("pad", [x], [_listed(pair) for pair in widths]),
    np.split: _split,
    np.stack: lambda xs: np.concatenate([x.reshape(1, *x.shape) for x in xs]),
}
