"""Reductions, matrix products and normalizations."""

from __future__ import annotations

import string
from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import relax, te, tirx

from tensorkiln_compiler.frontends.graph import dims
from tensorkiln_compiler.frontends.graph.broadcasting import broadcast_shape, fit
from tensorkiln_compiler.frontends.graph.builder import current
from tensorkiln_compiler.frontends.graph.calls import conform, emit
from tensorkiln_compiler.frontends.graph.constraints import unify
from tensorkiln_compiler.frontends.graph.dims import Dim
from tensorkiln_compiler.frontends.graph.elementwise import binary, is_infinite, unary, where
from tensorkiln_compiler.frontends.graph.kernels import compute
from tensorkiln_compiler.frontends.graph.movement import (
    along,
    expand,
    full,
    permute,
    positions,
    replaced,
    reshape,
    select,
    swap_axes,
)
from tensorkiln_compiler.frontends.graph.steps import eight_bit_operands
from tensorkiln_compiler.frontends.graph.value import Invalid, Value, constant, may_fold
from tensorkiln_compiler.ir.dtypes import TYPES, accumulator, highest, lowest

Axes = Sequence[int] | None
_POSITION_BITS, _INFINITY_BITS = 32, 0x7F800000
_POSITIONS = 2**_POSITION_BITS - 1
_PAIRWISE = {"sum": "add", "prod": "multiply", "min": "minimum", "max": "maximum"}


def axes_of(x: Value, axes: Axes) -> list[int]:
    return list(range(x.rank)) if axes is None or not x.rank else sorted({x.axis(a) for a in axes})


def count(x: Value, axes: Axes) -> Dim:
    return dims.product(x.shape[axis] for axis in axes_of(x, axes))


def reduce(name: str, x: Value, axes: Axes, keep: bool = False) -> Value:
    """`name` is sum, mean, prod, min or max. Half precision is accumulated in single."""
    axes = axes_of(x, axes)
    shape = [1 if a in axes else size for a, size in enumerate(x.shape) if keep or a not in axes]
    if count(x, axes) == 1:
        return reshape(x, shape)
    if count(x, axes) == 0:
        empty = {"sum": 0, "prod": 1, "mean": np.nan if x.is_float else 0}
        return full(
            shape, {**empty, "max": lowest(x.dtype), "min": highest(x.dtype)}[name], x.dtype
        )
    if x.dtype == "bool" or "int8" in x.dtype or "int16" in x.dtype:
        return reduce(name, x.to("int32"), axes, keep).to(x.dtype)
    if x.is_constant:
        with np.errstate(all="ignore"):
            return constant(
                getattr(np, name)(x.widened().data, tuple(axes), keepdims=keep), x.dtype
            )
    if x.data is not None and x.rank == 1 and name in _PAIRWISE:
        total = select(x, 0, 0)
        for index in range(1, len(x.data)):
            total = binary(_PAIRWISE[name], total, select(x, 0, index))
        return reshape(total, shape)
    if name == "mean" and not x.is_float:
        return reduce("sum", x, axes, keep) / count(x, axes)
    source = x if name in ("min", "max") and x.dtype != "bfloat16" else x.widened()
    result = emit(getattr(relax.op, name), source, axes, keep).to(x.dtype)
    result.origin = (name, x, axes, keep)
    return result


def arg_extreme(name: str, x: Value, axis: int, keep: bool, last: bool = False) -> Value:
    """The index of the first, or the last, min or max."""
    if x.rank == 0:
        return constant(0, "int64")
    if "packed_extreme" in current().whole and x.data is None and TYPES[x.dtype].bits <= 32:
        return _arg_extreme_in_one_pass(name, x, x.axis(axis), keep, last)
    best = reduce(name, x, [axis], True)
    found = (x >= best if name == "max" else x <= best) | unary("isnan", x)
    size = x.shape[axis]
    if last:
        return reduce("max", where(found, positions(x, axis), 0), [axis], keep)
    return reduce("min", where(found, positions(x, axis), size), [axis], keep)


def _arg_extreme_in_one_pass(name: str, x: Value, axis: int, keep: bool, last: bool) -> Value:
    """The maximum of integers that hold each element's rank above its position."""

    def packed(index: list[Any], data: te.Tensor) -> tirx.Expr:
        rank, place = rank_of(data(*index), name == "min"), index[axis].astype("int64")
        return (rank.astype("int64") << _POSITION_BITS) | (place if last else _POSITIONS - place)

    found = (
        reduce("max", compute("ranked", x.shape, packed, x.widened()), [axis], keep) & _POSITIONS
    )
    return found if last else _POSITIONS - found


def rank_of(value: tirx.Expr, reverse: bool) -> tirx.Expr:
    """An int32 in the values' order. The two zeros are equal, and NaN is on top either way."""
    dtype = str(value.ty.dtype)
    if dtype != "float32":
        key = (value ^ tirx.const(2**31, dtype) if dtype == "uint32" else value).astype("int32")
        return ~key if reverse else key
    bits = tirx.reinterpret("int32", value)
    size = bits & (2**31 - 1)
    key = tirx.Select(bits >= 0 if reverse else bits < 0, 0 - size, size)
    return tirx.Select(size > _INFINITY_BITS, 2**31 - 1, key)


def log_sum_exp(x: Value, axes: Axes, keep: bool) -> Value:
    wide = x.widened() if x.is_float else x.to("float64")
    peak = reduce("max", wide, axes, True)
    peak = where(is_infinite(peak), 0, peak)
    total = unary("log", reduce("sum", unary("exp", wide - peak), axes, keep))
    return (total + reshape(peak, total.shape)).to(x.dtype)


def norm(x: Value, order: float, axes: Axes, keep: bool) -> Value:
    wide = x.widened() if x.is_float else x.to("float64")
    if order == 0:
        return reduce("sum", x.differs(0).to(x.dtype), axes, keep)
    if np.isinf(order):
        return reduce("max" if order > 0 else "min", unary("abs", x), axes, keep)
    powers = binary("power", wide if order == 2 else unary("abs", wide), order)
    return binary("power", reduce("sum", powers, axes, keep), 1 / order).to(x.dtype)


def variance(x: Value, axes: Axes, keep: bool, correction: float = 0) -> Value:
    centred = x.widened() - reduce("mean", x.widened(), axes, True)
    total = reduce("sum", centred * centred, axes, keep)
    return (total / (constant(count(x, axes), total.dtype) - correction)).to(x.dtype)


def softmax(x: Value, axis: int, log: bool = False) -> Value:
    if x.rank == 0:
        return reshape(softmax(reshape(x, [1]), 0, log), [])
    if log and x.axis(axis) == x.rank - 1 > 0 and _is_plain(x) and "log_softmax" in current().whole:
        return emit(relax.op.nn.log_softmax, x, x.rank - 1)
    if log or x.is_constant:
        shifted = x.widened() - reduce("max", x.widened(), [axis], True)
        logs = shifted - unary("log", reduce("sum", unary("exp", shifted), [axis], True))
        return (logs if log else unary("exp", logs)).to(x.dtype)
    return emit(relax.op.nn.softmax, x, x.axis(axis))


def matmul(a: Value, b: Value, dtype: str | None = None) -> Value:
    """`dtype` is that of the result, if wider than the operands'."""
    if a.dtype != b.dtype or not a.rank or not b.rank:
        raise Invalid(f"{a} and {b} cannot be multiplied as matrices")
    if b.rank == 1:
        product = matmul(a, reshape(b, [b.size, 1]), dtype)
        return reshape(product, product.shape[:-1])
    if a.rank == 1:
        product = matmul(reshape(a, [1, a.size]), b, dtype)
        return reshape(product, replaced(product.shape, product.rank - 2))
    if b.rank == 2 and (in_steps := eight_bit_operands(a, b, -1)):
        rows, columns, factor = in_steps
        return (matmul(rows, columns, accumulator(rows.dtype)).to("float32") * factor).to(a.dtype)
    inner = unify(a.shape[-1], b.shape[-2])
    batch = broadcast_shape([a.shape[:-2], b.shape[:-2]])
    shape = [*batch, a.shape[-2], b.shape[-1]]
    if inner == 0 or 0 in shape:
        return full(shape, 0, dtype or a.dtype)
    if may_fold(shape, a, b) and a.is_constant and b.is_constant:
        left, right = (x.widened().to(dtype or x.widened().dtype).array() for x in (a, b))
        return constant(left @ right, dtype or a.dtype)
    a = fit(conform(a, [*a.shape[:-1], inner]), [*batch, a.shape[-2], inner])
    b = fit(conform(b, [*b.shape[:-2], inner, b.shape[-1]]), [*batch, inner, b.shape[-1]])
    return emit(relax.op.matmul, a, b, out_dtype=dtype)


def linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    """The weight has one row for each output."""
    product = matmul(x, swap_axes(weight))
    return product if bias is None else product + bias


def _affine(x: Value, scale: Value | None, bias: Value | None) -> Value:
    x = x if scale is None else x * scale.to(x.dtype)
    return x if bias is None else x + bias.to(x.dtype)


def _per_feature(x: Value, axis: int, parameter: Value | None, default: int) -> Value | None:
    """The parameter in the shape of the normalized axes, if it varies along no others."""
    features = x.shape[axis:]
    if parameter is None:
        return full(features, default, x.dtype)
    if any(size != 1 for size in parameter.shape[: -len(features)]):
        return None
    return expand(reshape(parameter, parameter.shape[-len(features) :]), features).to(x.dtype)


def _is_plain(x: Value) -> bool:
    # TVM's normalizations compute in single precision whatever they are given.
    return x.dtype != "float64" and not x.is_constant


def layer_norm(
    x: Value, axis: int, scale: Value | None, bias: Value | None, epsilon: float
) -> Value:
    """Over the axes from `axis` on."""
    axes = list(range(x.axis(axis), x.rank))
    gamma, beta = _per_feature(x, axes[0], scale, 1), _per_feature(x, axes[0], bias, 0)
    if gamma is None or beta is None or not _is_plain(x):
        return _affine(standardize(x, axes, epsilon), scale, bias).to(x.dtype)
    result = emit(relax.op.nn.layer_norm, x, gamma, beta, axes, epsilon)
    result.origin = ("layer_norm", x, axes[0], scale, bias, epsilon)
    return result


def rms_norm(x: Value, axis: int, scale: Value | None, epsilon: float) -> Value:
    axes = list(range(x.axis(axis), x.rank))
    gamma = _per_feature(x, axes[0], scale, 1)
    # TVM's operator cannot be built over all the axes.
    if gamma is None or not _is_plain(x) or len(axes) == x.rank:
        wide = x.widened()
        wide = wide * unary("rsqrt", reduce("mean", wide * wide, axes, True) + epsilon)
        return _affine(wide, scale, None).to(x.dtype)
    result = emit(relax.op.nn.rms_norm, x, gamma, axes, epsilon)
    result.origin = ("rms_norm", x, axes[0], scale, epsilon)
    return result


def standardize(x: Value, axes: Axes, epsilon: float) -> Value:
    """Zero mean and unit variance, in at least single precision."""
    centred = x.widened() - reduce("mean", x.widened(), axes, True)
    return centred * unary("rsqrt", reduce("mean", centred * centred, axes, True) + epsilon)


def group_norm(
    x: Value, groups: Dim, scale: Value | None, bias: Value | None, epsilon: float
) -> Value:
    grouped = reshape(x, [x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]])
    normal = reshape(standardize(grouped, range(2, grouped.rank), epsilon), x.shape)
    scale, bias = (p and along(p, 1, x.rank) for p in (scale, bias))
    return _affine(normal, scale, bias).to(x.dtype)


def batch_norm(
    x: Value, scale: Value | None, bias: Value | None, mean: Value, var: Value, epsilon: float
) -> Value:
    wide = "float64" if x.dtype == "float64" else "float32"
    factor = _affine(unary("rsqrt", var.to(wide) + epsilon), scale, None)
    offset = _affine(-mean.to(wide) * factor, None, bias)
    if factor.rank == 1:
        factor, offset = along(factor, 1, x.rank), along(offset, 1, x.rank)
    return _affine(x, factor, offset)


def einsum(equation: str, operands: Sequence[Value]) -> Value:
    """Contracts from left to right, by matrix products."""
    terms, output = _einsum_labels(equation, operands)
    diagonals = [_diagonal(x, labels) for x, labels in zip(operands, terms, strict=True)]
    x, labels = diagonals[0]
    for position, (y, others) in enumerate(diagonals[1:], 2):
        needed = output + "".join(term for _, term in diagonals[position:])
        x, labels = _sum_out(x, labels, needed + others)
        y, others = _sum_out(y, others, needed + labels)
        # The one whose own axes come first in the result gives the rows, which saves a transpose.
        # Weights stay on the right, where they are packed.
        own = [c for c in needed if (c in labels) != (c in others)]
        if y.data is None and own and own[0] in others and own[-1] in labels:
            x, labels, y, others = y, others, x, labels
        batch = [c for c in labels if c in others and c in needed]
        inner = [c for c in labels if c in others and c not in needed]
        rows, columns = (
            [c for c in labels if c not in others],
            [c for c in others if c not in labels],
        )
        x = permute(x, [labels.index(c) for c in batch + rows + inner])
        y = permute(y, [others.index(c) for c in batch + inner + columns])
        b, r, k = len(batch), len(batch) + len(rows), len(batch) + len(inner)
        summed = broadcast_shape([x.shape[r:], y.shape[b:k]])
        x, y = expand(x, [*x.shape[:r], *summed]), expand(y, [*y.shape[:b], *summed, *y.shape[k:]])
        product = matmul(
            reshape(x, [*x.shape[:b], dims.product(x.shape[b:r]), dims.product(summed)]),
            reshape(y, [*y.shape[:b], dims.product(summed), dims.product(y.shape[k:])]),
        )
        x = reshape(product, [*product.shape[:b], *x.shape[b:r], *y.shape[k:]])
        labels = "".join(batch + rows + columns)
    x, labels = _sum_out(x, labels, output)
    return permute(x, [labels.index(c) for c in output])


def _einsum_labels(equation: str, operands: Sequence[Value]) -> tuple[list[str], str]:
    left, arrow, output = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(operands):
        raise Invalid(f"the equation {equation!r} does not have {len(operands)} operands")
    hidden = [
        x.rank - len(t) + 3 if "..." in t else 0 for x, t in zip(operands, terms, strict=True)
    ]
    spare = string.digits[: max(hidden)]
    if not arrow:
        output = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    terms = [t.replace("...", spare[len(spare) - n :]) for t, n in zip(terms, hidden, strict=True)]
    return terms, output.replace("...", spare)


def _diagonal(x: Value, labels: str) -> tuple[Value, str]:
    distinct = "".join(dict.fromkeys(labels))
    if len(labels) != x.rank:
        raise Invalid(f"the subscripts {labels!r} do not fit {x}")
    if distinct == labels:
        return x, labels
    shape = [x.shape[labels.index(c)] for c in distinct]
    picked = compute("diagonal", shape, lambda i, t: t(*[i[distinct.index(c)] for c in labels]), x)
    return picked, distinct


def _sum_out(x: Value, labels: str, needed: str) -> tuple[Value, str]:
    axes = [axis for axis, c in enumerate(labels) if c not in needed]
    return reduce("sum", x, axes) if axes else x, "".join(c for c in labels if c in needed)
