"""ONNX's random operators, and the edit that gives the original model the library's numbers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx

from tensorkiln_compiler.frontends.graph import noise
from tensorkiln_compiler.frontends.graph.elementwise import unary
from tensorkiln_compiler.frontends.graph.movement import unsqueeze
from tensorkiln_compiler.frontends.graph.reductions import arg_extreme
from tensorkiln_compiler.frontends.graph.value import Value
from tensorkiln_compiler.frontends.onnx.file import every_graph
from tensorkiln_compiler.frontends.onnx.table import OnnxNode, converts, dtype_of

_OPERATORS = (
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
    "Bernoulli",
    "Multinomial",
)


def _seed(seed: float | None, output: str) -> str:
    return output if seed is None else repr(seed)


def _shaped(normal: bool, standard: Any, settings: dict[str, Any]) -> Any:
    if normal:
        return standard * settings.get("scale", 1.0) + settings.get("mean", 0.0)
    low = settings.get("low", 0.0)
    return standard * (settings.get("high", 1.0) - low) + low


def _random(normal: bool) -> Callable[..., Value]:
    def convert(
        like: Value | None = None,
        *,
        shape: list[int] | None = None,
        dtype: int | None = None,
        seed: float | None = None,
        node: OnnxNode,
        **rest: float,
    ) -> Value:
        standard = noise.draw(
            normal, like.shape if like else shape or [], _seed(seed, node.outputs[0])
        )
        return _shaped(normal, standard, rest).to(
            dtype_of(dtype) if dtype else like.dtype if like else "float32"
        )

    return convert


converts("RandomNormal", "RandomNormalLike", passes_on=("mean", "scale"))(_random(True))
converts("RandomUniform", "RandomUniformLike", passes_on=("low", "high"))(_random(False))


@converts("Bernoulli")
def _bernoulli(
    chance: Value, *, dtype: int | None = None, seed: float | None = None, node: OnnxNode
) -> Value:
    drawn = noise.draw(False, chance.shape, _seed(seed, node.outputs[0])) < chance.to("float32")
    return drawn.to(dtype_of(dtype) if dtype else chance.dtype)


@converts("Multinomial")
def _multinomial(
    logits: Value,
    *,
    dtype: int = onnx.TensorProto.INT32,
    sample_size: int = 1,
    seed: float | None = None,
    node: OnnxNode,
) -> Value:
    """With Gumbel noise added, each class is the largest with its own chance."""
    shape = [logits.shape[0], sample_size, logits.shape[1]]
    drawn = noise.draw(False, shape, _seed(seed, node.outputs[0]))
    scores = unsqueeze(logits.to("float32"), 1) - unary("log", -unary("log", drawn))
    return arg_extreme("max", scores, 2, False).to(dtype_of(dtype))


def _emitting(operator: str) -> Callable[[_Wire, Any], _Wire]:
    return lambda self, other: self.then(operator, other)


@dataclass
class _Wire:
    """A value in an ONNX graph, on which Python's operators append nodes."""

    name: str
    nodes: list[onnx.NodeProto]
    prefix: str

    __add__, __mul__ = _emitting("Add"), _emitting("Mul")
    __mod__, __floordiv__ = _emitting("Mod"), _emitting("Div")
    __sub__ = _emitting("Sub")

    def node(self, operator: str, *operands: Any, **attributes: Any) -> _Wire:
        names = [x.name if isinstance(x, _Wire) else self.constant(x).name for x in operands]
        output = f"{self.prefix}/noise{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(operator, names, [output], **attributes))
        return _Wire(output, self.nodes, self.prefix)

    def then(self, operator: str, *others: Any, **attributes: Any) -> _Wire:
        return self.node(operator, self, *others, **attributes)

    def constant(self, numbers: Any) -> _Wire:
        array = np.array(numbers, np.float32 if isinstance(numbers, float) else np.int64)
        return self.node("Constant", value=onnx.numpy_helper.from_array(array))


def _apply(name: str, x: _Wire) -> _Wire:
    return x.then("Cast", to=onnx.TensorProto.FLOAT) if name == "float32" else x.then(name.title())


def _replacement(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    settings = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    like = _Wire(next(iter(node.input), ""), [], node.output[0])
    if node.op_type == "Multinomial":
        like = like.then("Unsqueeze", [1]).then("Expand", [settings.get("sample_size", 1), 1])
        settings.setdefault("dtype", onnx.TensorProto.INT32)
    shape = like.then("Shape") if node.input else like.constant(settings["shape"])
    positions = like.node("Range", 0, shape.then("ReduceProd", keepdims=0), 1).then(
        "Reshape", shape
    )
    normal = "Normal" in node.op_type
    stream = _seed(settings.get("seed"), node.output[0])
    result = noise.formula(normal, partial(noise.reference_words, positions), stream, _apply)
    if node.op_type == "Bernoulli":
        result = result.then("Less", _apply("float32", like))
    elif node.op_type == "Multinomial":
        scores = _apply("float32", like).then("Sub", result.then("Log").then("Neg").then("Log"))
        result = scores.then("ArgMax", axis=2, keepdims=0)
    else:
        result = _shaped(normal, result, settings)
    if "dtype" in settings or not node.input:
        result.then("Cast", to=settings.get("dtype", onnx.TensorProto.FLOAT))
    else:
        result.then("CastLike", like)
    like.nodes[-1].output[0] = node.output[0]
    return like.nodes


def use_library_noise(model: onnx.ModelProto) -> None:
    opset = next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    if opset < 15:  # The first with every operator of the replacement.
        model.CopyFrom(onnx.version_converter.convert_version(model, 15))
    for holder in (*every_graph(model), *model.functions):
        for place in reversed(
            [i for i, node in enumerate(holder.node) if node.op_type in _OPERATORS]
        ):
            for node in reversed(_replacement(holder.node.pop(place))):
                holder.node.insert(place, node)
