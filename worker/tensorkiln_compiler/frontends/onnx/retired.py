"""Experimental operators of opsets before 10, and the copies that ONNX Runtime adds for a GPU.

The standard has no schema for them, but old exports use them and ONNX Runtime runs them.
"""

from __future__ import annotations

from tensorkiln_compiler.frontends.graph.elementwise import softplus, unary
from tensorkiln_compiler.frontends.graph.movement import along, narrow
from tensorkiln_compiler.frontends.graph.value import Value, constant
from tensorkiln_compiler.frontends.onnx.table import convert_all, converts


@converts("ImageScaler")
def _image_scaler(x: Value, *, bias: list[float], scale: float = 1.0) -> Value:
    return x * scale + along(constant(bias, x.dtype), 1, x.rank)


@converts("Crop")
def _crop(x: Value, *, border: list[int], scale: list[int] | None = None) -> Value:
    left, top, right, bottom = border
    height, width = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return narrow(narrow(x, 2, top, height), 3, left, width)


convert_all(
    {
        "Affine": lambda x, *, alpha=1.0, beta=0.0: x * alpha + beta,
        "Scale": lambda x, *, scale=1.0: x * scale,
        "ScaledTanh": lambda x, *, alpha, beta: unary("tanh", x * beta) * alpha,
        "ParametricSoftplus": lambda x, *, alpha, beta: softplus(x * beta) * alpha,
        "MemcpyFromHost": lambda x: x,
        "MemcpyToHost": lambda x: x,
    }
)
