"""What the classifiers and regressors of ai.onnx.ml do with their raw scores."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorkiln_compiler.frontends.graph.elementwise import unary, where
from tensorkiln_compiler.frontends.graph.indexing import take
from tensorkiln_compiler.frontends.graph.movement import concat, unsqueeze
from tensorkiln_compiler.frontends.graph.reductions import arg_extreme, reduce, softmax
from tensorkiln_compiler.frontends.graph.value import Invalid, Value, constant
from tensorkiln_compiler.frontends.onnx.table import choice


def rows_of(x: Value, dtype: str = "float32") -> Value:
    """A row of features for each item."""
    if x.rank not in (1, 2):
        raise Invalid(f"{x} is no table of features")
    return (x if x.rank == 2 else unsqueeze(x, 0)).to(dtype)


def table_of(numbers: Sequence[Any], rows: int, role: str) -> np.ndarray:
    if not rows or not len(numbers) or len(numbers) % rows:
        raise Invalid(f"its {len(numbers)} {role} do not make {rows} rows")
    return np.array(numbers, "float32").reshape(rows, -1)


def _probit(p: Value) -> Value:
    """By Winitzki's approximation of the inverse of erf, as both of ONNX's runtimes do."""
    x, a = p * 2 - 1, 0.147
    log = unary("log", (1 - x) * (1 + x))
    middle = log / 2 + 2 / (math.pi * a)
    size = unary("sqrt", unary("sqrt", middle * middle - log / a) - middle)
    return where(x < 0, -size, size) * math.sqrt(2)


def _softmax_of_nonzero(x: Value) -> Value:
    peak = reduce("max", x, [1], True)
    terms = where(unary("abs", x) > 1e-7, unary("exp", x - peak), x * unary("exp", -peak))
    return terms / reduce("sum", terms, [1], True)


TRANSFORMS: dict[str, Callable[[Value], Value]] = {
    "NONE": lambda x: x,
    "SOFTMAX": lambda x: softmax(x, 1),
    "LOGISTIC": lambda x: unary("sigmoid", x),
    "SOFTMAX_ZERO": _softmax_of_nonzero,
    "PROBIT": _probit,
}


def transformed(scores: Value, name: str) -> Value:
    return choice("post_transform", name, TRANSFORMS)(scores)


def for_two_classes(score: Value, name: str, is_probability: bool) -> Value:
    """From the score of the second alone."""
    if name == "LOGISTIC" and not is_probability:
        return transformed(concat([-score, score], 1), name)
    return concat([1 - score if is_probability else -score, score], 1)


def labelled(labels: Sequence[int], places: Value) -> Value:
    if not labels:
        raise Invalid("it has no labels")
    return take(constant(labels, "int64"), places.to("int64"), 0, wraps=False)


def best_label(labels: Sequence[int], scores: Value) -> Value:
    return labelled(labels, arg_extreme("max", scores, 1, False))
