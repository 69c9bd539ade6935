"""ONNX's elementwise operators and reductions."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce as fold_left
from typing import Any

import numpy as np

from tensorkiln_compiler.frontends.graph import matrices, ordering, reductions
from tensorkiln_compiler.frontends.graph.elementwise import (
    binary,
    bit_cast,
    clip,
    elu,
    hard_sigmoid,
    is_infinite,
    leaky_relu,
    mish,
    softplus,
    unary,
    where,
)
from tensorkiln_compiler.frontends.graph.indexing import require_elements
from tensorkiln_compiler.frontends.graph.movement import swap_axes
from tensorkiln_compiler.frontends.graph.packed import weight_product
from tensorkiln_compiler.frontends.graph.reductions import Axes, reduce
from tensorkiln_compiler.frontends.graph.value import Unsupported, Value, constant
from tensorkiln_compiler.frontends.onnx.table import choice, convert_all, converts, dtype_of
from tensorkiln_compiler.ir.dtypes import DTYPES


def _unary(name: str) -> Callable[[Value], Value]:
    return lambda x: unary(name, x)


def _variadic(name: str) -> Callable[..., Value]:
    return lambda *operands: fold_left(lambda a, b: binary(name, a, b), operands)


_SAME_NAME = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor IsNaN Log Log1p Relu "
    "Round Sigmoid Sign Sin Sinh Sqrt Tan Tanh"
)
_BINARY = {
    "Add": "add", "Sum": "add", "Sub": "subtract", "Mul": "multiply", "Div": "divide",
    "Max": "maximum", "Min": "minimum", "Equal": "equal", "Less": "less", "Greater": "greater",
    "LessOrEqual": "less_equal", "GreaterOrEqual": "greater_equal",
    "And": "bitwise_and", "Or": "bitwise_or", "Xor": "bitwise_xor",
    "BitwiseAnd": "bitwise_and", "BitwiseOr": "bitwise_or", "BitwiseXor": "bitwise_xor",
}  # fmt: skip
convert_all({name: _unary(name.lower()) for name in _SAME_NAME.split()})
convert_all({name: _variadic(operator) for name, operator in _BINARY.items()})
convert_all(
    {
        "Neg": lambda x: -x,
        "Not": lambda x: ~x,
        "BitwiseNot": lambda x: ~x,
        "Reciprocal": lambda x: 1 / x,
        "Mean": lambda *xs: _variadic("add")(*xs) / len(xs),
        "Mod": lambda a, b, *, fmod=0: binary("mod" if fmod else "floor_mod", a, b),
        "BitShift": lambda a, b, *, direction: binary(
            choice("direction", direction, {"LEFT": "left_shift", "RIGHT": "right_shift"}), a, b
        ),
        "BitCast": lambda x, *, to: bit_cast(x, dtype_of(to)),
        "Where": lambda condition, a, b: where(condition, a, b),
        "Clip": lambda x, low=None, high=None, *, min=None, max=None: clip(
            x, low or min, high or max
        ),
        "LeakyRelu": lambda x, *, alpha=0.01: leaky_relu(x, alpha),
        "PRelu": lambda x, slope: leaky_relu(x, slope),
        "ThresholdedRelu": lambda x, *, alpha=1.0: where(x > alpha, x, 0),
        "Elu": lambda x, *, alpha=1.0: elu(x, alpha),
        "Celu": lambda x, *, alpha=1.0: elu(x, alpha, 1 / alpha),
        "Selu": lambda x, *, alpha=1.6732631921768188, gamma=1.0507010221481323: (
            elu(x, alpha) * gamma
        ),
        "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: hard_sigmoid(x, alpha, beta),
        "HardSwish": lambda x: x * hard_sigmoid(x),
        "Softplus": lambda x: softplus(x),
        "Softsign": lambda x: x / (unary("abs", x) + 1),
        "Mish": lambda x: mish(x),
        "Gelu": lambda x, *, approximate="none": unary(
            choice("approximate", approximate, {"none": "gelu", "tanh": "gelu_tanh"}), x
        ),
        "MatMul": lambda a, b: weight_product(a, b),
        "Einsum": lambda *operands, equation: reductions.einsum(equation, operands),
        "Det": lambda x: matrices.determinant(x),
        "com.microsoft::Inverse": lambda x: matrices.inverse(x, strict=False),
    }
)


@converts("Pow")
def _pow(x: Value, exponent: Value) -> Value:
    if exponent.is_float and not x.is_float:
        return binary("power", x.to("float64"), exponent.to("float64")).to(x.dtype)
    return binary("power", x, exponent.to(x.dtype))


@converts("IsInf")
def _is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    return is_infinite(x) & where(x > 0, detect_positive, detect_negative, "bool")


@converts("Cast")
def _cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    # The other two attributes concern only the 8-bit floats, which are refused here.
    if dtype_of(to) not in DTYPES:
        raise Unsupported(f"casts to {dtype_of(to)}, which is supported only for stored weights")
    return x.to(dtype_of(to))


@converts("CastLike")
def _cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    if like.dtype not in DTYPES:
        raise Unsupported(f"casts to {like.dtype}, which is supported only for stored weights")
    return x.to(like.dtype)


@converts("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    def scaled(x: Value, factor: float) -> Value:
        return (
            x * factor if x.is_float or factor % 1 == 0 else (x.to("float64") * factor).to(x.dtype)
        )

    a, b = swap_axes(a) if transA else a, swap_axes(b) if transB else b
    product = scaled(weight_product(a, b), alpha)
    return product if c is None or beta == 0 else product + scaled(c, beta)


def _real(function: Callable[[Value], Value], x: Value) -> Value:
    return function(x.widened() if x.is_float else x.to("float64")).to(x.dtype)


_REDUCTIONS: dict[str, Callable[[Value, Axes, bool], Value]] = {
    "Sum": lambda x, axes, keep: reduce("sum", x, axes, keep),
    "Mean": lambda x, axes, keep: reduce("mean", x, axes, keep),
    "Prod": lambda x, axes, keep: reduce("prod", x, axes, keep),
    "Max": lambda x, axes, keep: reduce("max", x, axes, keep),
    "Min": lambda x, axes, keep: reduce("min", x, axes, keep),
    "L1": lambda x, axes, keep: reduce("sum", unary("abs", x), axes, keep),
    "L2": lambda x, axes, keep: reductions.norm(x, 2, axes, keep),
    "SumSquare": lambda x, axes, keep: reduce("sum", x.widened() * x.widened(), axes, keep).to(
        x.dtype
    ),
    "LogSum": lambda x, axes, keep: _real(lambda y: unary("log", reduce("sum", y, axes, keep)), x),
    "LogSumExp": reductions.log_sum_exp,
}


def _reduction(function: Callable[[Value, Axes, bool], Value]) -> Callable[..., Value]:
    def convert(
        x: Value,
        given: Value | None = None,
        *,
        axes: list[int] | None = None,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Value:
        axes = given.ints("its axes") if given else axes
        return function(x, axes or ([] if noop_with_empty_axes else None), bool(keepdims))

    return convert


def _arg(name: str) -> Callable[..., Value]:
    def convert(x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
        require_elements(x, [axis])
        return reductions.arg_extreme(name, x, axis, bool(keepdims), bool(select_last_index))

    return convert


def _running(name: str) -> Callable[..., Value]:
    return lambda x, axis, *, exclusive=0, reverse=0: ordering.cumulate(
        name, x, axis.ints("its axis")[0], bool(exclusive), bool(reverse)
    )


convert_all({f"Reduce{name}": _reduction(function) for name, function in _REDUCTIONS.items()})
convert_all(
    {
        "ArgMax": _arg("max"),
        "ArgMin": _arg("min"),
        "CumSum": _running("sum"),
        "CumProd": _running("prod"),
    }
)


@converts("Constant")
def _constant(
    *,
    value: Any = None,
    sparse_value: Any = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Value:
    for numbers, dtype in (
        (value_float, "float32"),
        (value_floats, "float32"),
        (value_int, "int64"),
        (value_ints, "int64"),
    ):
        if numbers is not None:
            return constant(np.array(numbers, dtype))
    return value or sparse_value
