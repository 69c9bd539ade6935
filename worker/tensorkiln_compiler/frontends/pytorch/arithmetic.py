"""ATen's elementwise operators and reductions, with PyTorch's type promotion."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import torch

from tensorkiln_compiler.frontends.graph import elementwise, ordering, reductions
from tensorkiln_compiler.frontends.graph.broadcasting import c_function
from tensorkiln_compiler.frontends.graph.constraints import require
from tensorkiln_compiler.frontends.graph.elementwise import binary, clip, hard_sigmoid, unary, where
from tensorkiln_compiler.frontends.graph.indexing import require_elements, take
from tensorkiln_compiler.frontends.graph.movement import (
    along,
    flatten,
    iota,
    narrow,
    positions,
    reshape,
    squeeze,
    swap_axes,
    unsqueeze,
)
from tensorkiln_compiler.frontends.graph.packed import weight_product
from tensorkiln_compiler.frontends.graph.reductions import reduce
from tensorkiln_compiler.frontends.graph.top_k import top_k
from tensorkiln_compiler.frontends.graph.value import Value, as_value, constant
from tensorkiln_compiler.frontends.pytorch.table import convert_all, converts
from tensorkiln_compiler.ir.dtypes import HALVES
from tensorkiln_compiler.ir.host_calls import NUMBER


def typed(operand: Any, dtype: str) -> Value:
    if isinstance(operand, float) and dtype in HALVES:
        operand = np.float32(operand)
    elif type(operand) is int:
        operand = np.int64(operand)
    return as_value(operand, dtype).to(dtype)


def _fits(number: Any, dtype: str) -> bool:
    limits = ml_dtypes.finfo(dtype)
    return (
        not isinstance(number, int | float)
        or abs(number) in (0, math.inf)
        or float(limits.tiny) <= abs(number) <= float(limits.max)
    )


def _pointwise(function: Callable[..., Value]) -> Callable[..., Value]:
    """Computes in the result's type; in single precision if a number would not fit in half."""

    def convert(*operands: Any, out: str, **options: Any) -> Value:
        dtype = "float32" if out in HALVES and not all(_fits(x, out) for x in operands) else out
        return function(*[x if x is None else typed(x, dtype) for x in operands], **options)

    return convert


def _comparison(name: str) -> Callable[[Any, Any], Value]:
    def stand_in(x: Any) -> Any:
        if isinstance(x, Value):
            return torch.empty([1] * min(x.rank, 1), dtype=getattr(torch, x.dtype))
        return x if isinstance(x, int | float) else 1

    def convert(a: Any, b: Any) -> Value:
        dtype = str(torch.result_type(stand_in(a), stand_in(b))).removeprefix("torch.")
        return binary(name, typed(a, dtype), typed(b, dtype))

    return convert


def _unary(name: str) -> Callable[..., Value]:
    return lambda x, *, out: unary(name, x.to(out))


def _binary(name: str) -> Callable[..., Value]:
    return _pointwise(lambda a, b: binary(name, a, b))


def _divide(a: Value, b: Value, rounding_mode: str | None = None) -> Value:
    return a // b if rounding_mode == "floor" else unary("trunc", a / b) if rounding_mode else a / b


def _softplus(x: Value, beta: float, threshold: float) -> Value:
    wide = x.widened()
    return where(wide * beta > threshold, wide, elementwise.softplus(wide * beta) / beta)


_SAME_NAME = (
    "abs acos acosh asin asinh atan atanh ceil cos cosh erf exp expm1 floor log log1p relu rsqrt "
    "sigmoid sign silu sin sinh sqrt tan tanh trunc"
)
_BINARY = {
    "mul multiply": "multiply", "floor_divide": "floor_divide", "remainder": "floor_mod",
    "fmod": "mod", "pow": "power", "atan2": "atan2",
    "maximum max.other clamp_min": "maximum", "minimum min.other clamp_max": "minimum",
    "bitwise_and __and__ logical_and": "bitwise_and", "bitwise_or __or__ logical_or": "bitwise_or",
    "bitwise_xor __xor__ logical_xor": "bitwise_xor",
    "bitwise_left_shift __lshift__": "left_shift", "bitwise_right_shift __rshift__": "right_shift",
}  # fmt: skip
_COMPARISONS = {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}
convert_all({name: _unary(name) for name in _SAME_NAME.split()})
convert_all({names: _binary(operator) for names, operator in _BINARY.items()})
convert_all({name: _comparison(operator) for name, operator in _COMPARISONS.items()})
convert_all(
    {
        "add.Tensor": _pointwise(lambda a, b, alpha=1: a + b * alpha),
        "add.Scalar": _pointwise(lambda a, b, alpha: a + b * alpha),
        "sub": _pointwise(lambda a, b, alpha=1: a - b * alpha),
        "rsub": _pointwise(lambda a, b, alpha=1: b - a * alpha),
        "neg": lambda x: -x,
    },
    by_parts=True,
)
convert_all(
    {
        "div true_divide": _pointwise(_divide),
        "clamp clip hardtanh": _pointwise(clip),
        "reciprocal": lambda x, *, out: 1 / x.to(out),
        "square": lambda x, *, out: x.to(out) * x.to(out),
        "round.default": lambda x: unary("round", x),
        "round.decimals": lambda x, *, decimals: (
            unary("round", x.widened() * 10.0**decimals) / 10.0**decimals
        ),
        "log2": lambda x, *, out: unary("log", x.to(out).widened()) / math.log(2),
        "log10": lambda x, *, out: unary("log", x.to(out).widened()) / math.log(10),
        "exp2": lambda x, *, out: binary("power", 2, x.to(out)),
        "erfc": lambda x, *, out: c_function("erfc", x.to(out)),
        "lgamma": lambda x, *, out: c_function("lgamma", x.to(out)),
        "hypot": _pointwise(lambda a, b: c_function("hypot", a, b)),
        "copysign": _pointwise(lambda a, b: c_function("copysign", a, b)),
        "signbit": lambda x: c_function("copysign", constant(1, "float32"), x.to("float32")) < 0,
        "fmax": _pointwise(lambda a, b: where((a > b) | unary("isnan", b), a, b)),
        "fmin": _pointwise(lambda a, b: where((a < b) | unary("isnan", b), a, b)),
        "isnan": lambda x: unary("isnan", x),
        "isinf": elementwise.is_infinite,
        "logical_not": lambda x: ~x.to("bool"),
        "bitwise_not": lambda x: ~x,
        "where.self where.ScalarSelf where.ScalarOther where.Scalar": lambda test, a, b, *, out: (
            where(test, typed(a, out), typed(b, out))
        ),
        "masked_fill": lambda x, mask, fill: where(mask, typed(fill, x.dtype), x),
        "relu6": lambda x: clip(x, 0, 6),
        "gelu": lambda x, *, approximate="none": unary(
            "gelu_tanh" if approximate == "tanh" else "gelu", x
        ),
        "leaky_relu": elementwise.leaky_relu,
        "prelu": lambda x, slope: elementwise.leaky_relu(x, along(slope, 1, x.rank)),
        "elu": lambda x, alpha, scale, input_scale: elementwise.elu(x, alpha, input_scale) * scale,
        "hardsigmoid": lambda x: hard_sigmoid(x),
        "hardswish": lambda x: x * hard_sigmoid(x),
        "softplus": _softplus,
        "mm.default bmm.default matmul mv dot": weight_product,
        "einsum": lambda equation, operands, *, path=None: reductions.einsum(equation, operands),
    }
)


@converts("linear")
def _linear(x: Value, weight: Value, bias: Value | None) -> Value:
    product = weight_product(x, swap_axes(weight))
    return product if bias is None else product + bias


@converts("addmm.default baddbmm.default")
def _add_product(bias: Value, a: Value, b: Value, *, beta: float = 1, alpha: float = 1) -> Value:
    product = weight_product(a, b) * alpha
    return product + bias * beta if beta else product


def _axes(axes: Any) -> list[int] | None:
    """An empty list means all."""
    return [axes] if isinstance(axes, int) else axes or None


def _extreme(name: str, x: Value, axes: Any, keep: bool) -> Value:
    require_elements(x, axes)
    return reduce(name, x, axes, keep)


def _reduction(name: str) -> Callable[..., Value]:
    function = _extreme if name in ("min", "max") else reduce
    return lambda x, axes=None, keep=False, *, out: function(name, x.to(out), _axes(axes), keep)


def _truth(name: str) -> Callable[..., Value]:
    return lambda x, axes=None, keep=False: reduce(
        name, x.to("bool"), [axes] if isinstance(axes, int) else axes, keep
    )


def _arg(name: str) -> Callable[..., Value]:
    def convert(x: Value, axis: int | None, keep: bool) -> Value:
        require_elements(x, None if axis is None else [axis])
        if axis is None:
            return reshape(reductions.arg_extreme(name, flatten(x), 0, False), [1] * x.rank * keep)
        return reductions.arg_extreme(name, x, axis, keep)

    return convert


def _with_index(name: str) -> Callable[..., tuple[Value, Value]]:
    return lambda x, axis, keep: (
        _extreme(name, x, [axis], keep),
        reductions.arg_extreme(name, x, axis, keep),
    )


def _variance(
    x: Value, axes: Any = None, *, correction: float | None = None, keepdim: bool = False
) -> Value:
    return reductions.variance(x, _axes(axes), keepdim, 1 if correction is None else correction)


def _median(x: Value, axis: int, keep: bool) -> list[Value]:
    middle, place = _kth_value(x, (x.shape[axis] + 1) // 2, axis, keep)
    if not x.is_float:
        return [middle, place]
    # The maximum is NaN if any element is, and then so is the median.
    peak, first = _with_index("max")(x, axis, keep)
    return [where(unary("isnan", peak), *pair) for pair in ((peak, middle), (first, place))]


@converts("topk.default")
def _top_k(x: Value, k: Any, axis: int, largest: bool, _sorted: bool = True) -> list[Value]:
    size = x.shape[axis] if x.rank else 1
    require(k, size, f"wants the top {NUMBER} of only {NUMBER}", k, size)
    return top_k(x, k, axis, largest)


@converts("kthvalue.default")
def _kth_value(x: Value, k: Any, axis: int, keep: bool) -> list[Value]:
    require(1, k, f"wants number {NUMBER} in order, but they count from 1", k)
    found = [narrow(part, axis, k - 1, 1) for part in _top_k(x, k, axis, False)]
    return found if keep else [squeeze(part, axis) for part in found]


def _running_extreme(name: str) -> Callable[[Value, int], tuple[Value, Value]]:
    def convert(x: Value, axis: int) -> tuple[Value, Value]:
        best = ordering.cumulate(name, x, axis)
        is_best = x.equals(best) | unary("isnan", x)
        return best, ordering.cumulate("max", where(is_best, positions(x, axis), 0), axis)

    return convert


def _search(
    table: Value, x: Any, *, out_int32: bool = False, right: bool = False, side: str | None = None
) -> Value:
    x = as_value(x, table.dtype)
    dtype = "float64" if x.dtype != table.dtype else x.dtype
    return ordering.search_sorted(table.to(dtype), x.to(dtype), right or side == "right")


@converts("pdist _pdist_forward")
def _pairwise_distances(x: Value, order: float) -> Value:
    rows = iota(x.shape[0])
    a, b = ordering.nonzero(unsqueeze(rows, 1) < rows)
    return reductions.norm(take(x, a, 0) - take(x, b, 0), order, [-1], False)


convert_all({"sum": _reduction("sum"), "mean": _reduction("mean")}, by_parts=True)
convert_all(
    {
        "prod": _reduction("prod"),
        "amax max.default": _reduction("max"),
        "amin min.default": _reduction("min"),
        "any _is_any_true": _truth("max"),
        "all _is_all_true": _truth("min"),
        "argmax": _arg("max"),
        "argmin": _arg("min"),
        "max.dim": _with_index("max"),
        "min.dim": _with_index("min"),
        "var.correction": _variance,
        "var_mean.correction": lambda x, axes=None, **options: (
            _variance(x, axes, **options),
            reduce("mean", x, _axes(axes), options.get("keepdim", False)),
        ),
        "logsumexp": lambda x, axes, keep, *, out: reductions.log_sum_exp(
            x.to(out), _axes(axes), keep
        ),
        "linalg_vector_norm": lambda x, order, axes, keep, *, out: reductions.norm(
            x.to(out), order, _axes(axes), keep
        ),
        "_cdist_forward": lambda a, b, order, _: reductions.norm(
            unsqueeze(a, -2) - unsqueeze(b, -3), order, [-1], False
        ),
        "softmax _softmax": lambda x, axis, _=None, *, out: reductions.softmax(x.to(out), axis),
        "log_softmax _log_softmax": lambda x, axis, _=None, *, out: reductions.softmax(
            x.to(out), axis, log=True
        ),
        "cumsum": lambda x, axis, *, out: ordering.cumulate("sum", x.to(out), axis),
        "cumprod": lambda x, axis, *, out: ordering.cumulate("prod", x.to(out), axis),
        "logcumsumexp": lambda x, axis: ordering.cumulate("logsumexp", x, axis),
        "cummax": _running_extreme("max"),
        "cummin": _running_extreme("min"),
        "sort.default sort.stable": lambda x, dim=-1, descending=False, *, stable=None: top_k(
            x, x.shape[dim] if x.rank else 1, dim, descending
        ),
        "median.dim": _median,
        "median.default": lambda x: _median(flatten(x), 0, False)[0],
        "searchsorted": _search,
        "bucketize": lambda x, table, **options: _search(table, x, **options),
    }
)
