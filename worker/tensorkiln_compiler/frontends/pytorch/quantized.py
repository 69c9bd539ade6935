"""The operators of PyTorch's export quantization, and of quantization-aware training."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from operator import attrgetter
from typing import Any

import torch

from tensorkiln_compiler.frontends.graph import steps
from tensorkiln_compiler.frontends.graph.elementwise import clip, maximum, minimum, unary
from tensorkiln_compiler.frontends.graph.movement import along, reshape
from tensorkiln_compiler.frontends.graph.reductions import reduce
from tensorkiln_compiler.frontends.graph.value import Value, constant
from tensorkiln_compiler.frontends.pytorch.arithmetic import typed
from tensorkiln_compiler.frontends.pytorch.table import convert_all, converter_for, converts
from tensorkiln_compiler.ir.dtypes import BYTES, EIGHT_BITS, highest, lowest

NAMESPACE = "quantized_decomposed."


def is_available(operator: str) -> bool:
    """PyTorch knows these operators only once the module that defines them is imported."""
    with suppress(ImportError, AttributeError):
        import_module("torch.ao.quantization.fx._decomposed")
        attrgetter(operator)(torch.ops)
        return converter_for(operator) is not None
    return False


def is_quantizer(operator: str) -> bool:
    return operator.startswith((f"{NAMESPACE}quantize_", "aten.fake_quantize_"))


def _spread(parameter: Any, dtype: str, x: Value, axis: int | None) -> Value:
    value = typed(parameter, dtype)
    return reshape(value, []) if axis is None else along(value, x.axis(axis), x.rank)


@converts(f"{NAMESPACE}quantize_per_channel")
def _quantize(
    x: Value, scale: Any, zero: Any, axis: int | None, low: Any, high: Any, dtype: Any = None
) -> Value:
    scaled = x.to("float32") * (1 / _spread(scale, "float64", x, axis)).to("float32")
    centre, stored = _spread(zero, "float32", x, axis), _stored_as(dtype, low, high)
    if (low, high) != (lowest(stored), highest(stored)):
        scaled = clip(scaled, typed(low, "float32") - centre, typed(high, "float32") - centre)
    return steps.quantize(scaled, constant(1, "float32"), centre, stored)


def _stored_as(dtype: Any, low: Any, high: Any) -> str:
    """Fake quantization names no type, so it gets a byte if one holds its range."""
    if (name := str(dtype).removeprefix("torch.")) in EIGHT_BITS:
        return name
    is_known = dtype is None and isinstance(low, int) and isinstance(high, int)
    fitting = (each for each in BYTES if is_known and lowest(each) <= low <= high <= highest(each))
    return next(fitting, "int32")


@converts(f"{NAMESPACE}dequantize_per_channel")
def _dequantize(
    x: Value, scale: Any, zero: Any, axis: int | None, *_: Any, out_dtype: Any = None
) -> Value:
    centre = constant(0, "int32") if zero is None else _spread(zero, "int32", x, axis)
    return steps.dequantize(x, _spread(scale, "float32", x, axis), centre)


@converts("fake_quantize_per_channel_affine")
def _round_to_steps(x: Value, scale: Any, zero: Any, axis: int | None, *limits: int) -> Value:
    return _dequantize(_quantize(x, scale, zero, axis, *limits), scale, zero, axis)


def _per_tensor(per_channel: Callable[..., Value]) -> Callable[..., Value]:
    return lambda x, scale, zero, *rest, **options: per_channel(
        x, scale, zero, None, *rest, **options
    )


convert_all(
    {
        f"{NAMESPACE}quantize_per_tensor": _per_tensor(_quantize),
        f"{NAMESPACE}dequantize_per_tensor": _per_tensor(_dequantize),
        "fake_quantize_per_tensor_affine": _per_tensor(_round_to_steps),
    }
)


@converts(f"{NAMESPACE}choose_qparams.tensor")
def _choose_scale(x: Value, low: int, high: int, least: float, _: Any) -> list[Value]:
    bottom, top = minimum(reduce("min", x, None), 0), maximum(reduce("max", x, None), 0)
    scale = maximum(((top - bottom) / (high - low)).to("float32"), least)
    zero = clip(low - unary("round", bottom.to("float32") / scale), low, high)
    return [reshape(scale, [1]), reshape(zero, [1])]
