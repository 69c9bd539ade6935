"""Upgrades a model from before opset 7, in which an operand could line up with any axis.

ONNX's converter misplaces such operands, and the reference would run the same faulty copy. So each
first gets trailing axes of size 1, after which old and new broadcasting agree.
"""

from __future__ import annotations

from collections import ChainMap

import onnx

OLDEST_OPSET = 7

Shape = list[int | None]


def upgrade(model: onnx.ModelProto) -> onnx.ModelProto:
    """Raises ValueError, with the reason, if the model's meaning might change."""
    if model.functions:
        raise ValueError("it has functions")
    try:
        model = onnx.shape_inference.infer_shapes(model)
        _align_operands(model.graph, ChainMap())
        return onnx.version_converter.convert_version(model, OLDEST_OPSET)
    except (
        RuntimeError,
        onnx.shape_inference.InferenceError,
        onnx.version_converter.ConvertError,
    ) as error:
        raise ValueError(str(error)) from error


def _align_operands(graph: onnx.GraphProto, outer: ChainMap[str, Shape]) -> None:
    shapes = outer.new_child({tensor.name: list(tensor.dims) for tensor in graph.initializer})
    for value in (*graph.input, *graph.value_info, *graph.output):
        if value.type.tensor_type.HasField("shape"):
            shapes[value.name] = [dim.dim_value or None for dim in value.type.tensor_type.shape.dim]
    for position in reversed(range(len(graph.node))):
        node = graph.node[position]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _align_operands(attribute.g, shapes)
        if axes := _missing_axes(node, shapes):
            operand, node.input[1] = node.input[1], f"{node.output[0]}/aligned operand"
            unsqueeze = onnx.helper.make_node("Unsqueeze", [operand], [node.input[1]], axes=axes)
            graph.node.insert(position, unsqueeze)


def _missing_axes(node: onnx.NodeProto, shapes: ChainMap[str, Shape]) -> list[int]:
    """Those that the second operand lacks at its end. Takes away the node's `axis`."""
    attributes = {attribute.name: attribute for attribute in node.attribute}
    has_axis = "broadcast" in attributes and "axis" in attributes
    if node.domain not in ("", "ai.onnx") or not (has_axis or node.op_type == "PRelu"):
        return []
    name = f"{node.op_type} node {node.name or node.output[0]!r}"
    if len(node.input) != 2 or not all(operand in shapes for operand in node.input):
        raise ValueError(f"the ranks of the operands of the {name} are not known")
    first, second = (shapes[operand] for operand in node.input)
    if has_axis:
        axis = attributes["axis"].i + len(first) * (attributes["axis"].i < 0)
        node.attribute.remove(attributes["axis"])
    else:
        axis = _axis_of_slopes(first, second)
    if all(size == 1 for size in second) or (has_axis and not attributes["broadcast"].i):
        return []
    if not 0 <= axis <= len(first) - len(second):
        raise ValueError(f"the second operand of the {name} does not fit at axis {axis}")
    return list(range(len(second), len(first) - axis))


def _axis_of_slopes(image: Shape, slopes: Shape) -> int:
    """A vector has a slope for each channel, unless its length rules that out."""
    if len(slopes) == 1 < len(image) and (None in (image[1], *slopes) or [image[1]] == slopes):
        return 1
    return len(image) - len(slopes)
