"""Runs the original ONNX model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto

from tensorkiln.contract.report import TensorInfo
from tensorkiln_compiler.frontends.onnx.ends import for_original, from_original
from tensorkiln_compiler.frontends.onnx.file import (
    OnnxFile,
    every_graph,
    every_node,
    every_tensor,
    item_type,
    node_name,
)
from tensorkiln_compiler.frontends.onnx.rounding import (
    INPUTS,
    ONNX_HALVES,
    input_values,
    round_values,
)
from tensorkiln_compiler.frontends.rounding import Rounding
from tensorkiln_compiler.ir.dtypes import HALVES
from tensorkiln_compiler.operators.packed import BlockWeights

_TYPE_ATTRIBUTES = (
    "to",
    "dtype",
    "output_dtype",
    "output_datatype",
    "softmax_precision",
    "precision",
)
# Above this size the reference evaluator, which is plain Python, would take minutes.
_SMALL_MODEL = 8 << 20
Edit = Callable[[onnx.ModelProto], None]


def uses_half_precision(model: onnx.ModelProto) -> bool:
    types = {tensor.data_type for tensor in every_tensor(model)}
    types |= {
        value.type.tensor_type.elem_type for value in (*model.graph.input, *model.graph.output)
    }
    return bool(types.intersection(ONNX_HALVES)) and all(
        n.op_type != "BitCast" for n in every_node(model)
    )


def widen(model: onnx.ModelProto) -> None:
    """Makes single precision of all half precision, which on a CPU is slow and rounds worse
    than the library does."""
    for graph in every_graph(model):
        weights = {tensor.name for tensor in graph.initializer}
        for kind in map(item_type, (*graph.input, *graph.output, *graph.value_info)):
            if kind.tensor_type.elem_type in ONNX_HALVES:
                kind.tensor_type.elem_type = TensorProto.FLOAT
        for place in reversed([i for i, value in enumerate(graph.input) if value.name in weights]):
            del graph.input[place]
        for tensor in graph.initializer:
            if tensor.data_type in ONNX_HALVES:
                # A cast, since the data may be in another file, or double past protobuf's limit.
                name, tensor.name = tensor.name, f"{tensor.name}:stored"
                graph.node.insert(
                    0, onnx.helper.make_node("Cast", [tensor.name], [name], to=TensorProto.FLOAT)
                )
    model.ir_version = max(model.ir_version, 4)
    for node in every_node(model):
        for attribute in node.attribute:
            if attribute.name in _TYPE_ATTRIBUTES and attribute.i in ONNX_HALVES:
                attribute.i = TensorProto.FLOAT
            elif attribute.t.data_type in ONNX_HALVES:
                wide = onnx.numpy_helper.to_array(attribute.t).astype(np.float32)
                attribute.t.CopyFrom(onnx.numpy_helper.from_array(wide))


def forget_shapes(model: onnx.ModelProto) -> None:
    """The spec may have changed the inputs' sizes, and exporters leave stale ones behind."""
    del model.graph.value_info[:]
    for value in (*model.graph.input, *model.graph.output):
        for dim in item_type(value).tensor_type.shape.dim:
            dim.Clear()
    for value in model.graph.output:
        item_type(value).tensor_type.ClearField("shape")


def use_rounded_weights(rounded: Mapping[str, BlockWeights], model: onnx.ModelProto) -> None:
    """Those of a library that was built with `weight_precision`."""
    for graph in every_graph(model) if rounded else ():
        for place, node in reversed(list(enumerate(graph.node))):
            if node.op_type in ("MatMul", "Gemm", "FusedGemm") and node_name(node) in rounded:
                weights, name = rounded[node_name(node)], f"{node.output[0]}:rounded"
                is_transposed = any(each.name == "transB" and each.i for each in node.attribute)
                matrix = weights.widened().T if is_transposed else weights.widened()
                graph.initializer.append(onnx.numpy_helper.from_array(matrix, f"{name}:wide"))
                # `widen` makes this cast do nothing, as the library does not round them again.
                to = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(weights.dtype))
                node.input[1] = name
                graph.node.insert(
                    place, onnx.helper.make_node("Cast", [f"{name}:wide"], [name], to=to)
                )
                model.ir_version = max(model.ir_version, 4)


# For each integer product: the places of its input's zero point, its weights and theirs.
_INTEGER_PRODUCTS = {
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QGemm"), (2, 3, 5)),
    **dict.fromkeys(("ConvInteger", "MatMulInteger"), (2, 1, 3)),
    "MatMulIntegerToFloat": (4, 1, 5),
    "DynamicQuantizeMatMul": (0, 1, 3),
    "DynamicQuantizeLSTM": (0, 1, 9, 2, 11),
}


def _make_weights_unsigned(model: onnx.ModelProto, file: OnnxFile) -> None:
    """Without VNNI, ONNX Runtime's products of unsigned and signed bytes saturate, and are then
    tens of steps off. Adding 128 to the weights and their zero point changes nothing else."""
    signed = {t.name: t for t in model.graph.initializer if t.data_type == TensorProto.INT8}
    added = set()
    for node in model.graph.node:
        names = [*node.input, *[""] * 6]
        own_zero, *places = _INTEGER_PRODUCTS.get(node.op_type, (-1, -1))
        if names[own_zero] in signed or not all(names[place] in signed for place in places):
            continue
        for place in places:
            node.input[place] = name = f"{names[place]}:unsigned"
            if name not in added:
                added.add(name)
                shifted = np.asarray(file.array(signed[names[place]]).view(np.uint8) ^ 128)
                model.graph.initializer.append(onnx.numpy_helper.from_array(shifted, name))


def _demand_accuracy(model: onnx.ModelProto) -> None:
    """MatMulNBits may permit a runtime to round its input to bytes, which a library never does."""
    for node in every_node(model):
        for attribute in node.attribute:
            if node.op_type == "MatMulNBits" and attribute.name == "accuracy_level":
                attribute.i = 0


class _Original:
    def __init__(
        self,
        name: str,
        file: OnnxFile,
        edits: Sequence[Edit],
        outputs: Sequence[TensorInfo],
        inputs: Sequence[str],
        exact: bool = True,
    ) -> None:
        self.inputs, self.exact = inputs, exact
        self.name, self.file, self.edits, self.outputs = name, file, edits, outputs
        self._rounded: dict[str, _Original] = {}
        self._returned: list[str] = []

    def for_timing(self) -> _Original:
        # Each session holds a copy of the weights.
        self.__dict__.pop("_session", None)
        self._rounded.clear()
        return _Runtime(self.name, self.file, self.edits, self.outputs, self.inputs, exact=False)

    def run_rounded(self, inputs: Sequence[np.ndarray], rounding: Rounding) -> list[np.ndarray]:
        if rounding.scope not in self._rounded:
            edits = [edit for edit in self.edits if edit is not widen]
            edits += [partial(round_values, rounding.scope), widen]
            self._rounded[rounding.scope] = type(self)(
                self.name, self.file, edits, self.outputs, [*self.inputs, *INPUTS]
            )
        return self._rounded[rounding.scope].run([*inputs, *input_values(rounding)])

    def _edited(self) -> onnx.ModelProto:
        model = onnx.ModelProto()
        model.CopyFrom(self.file.model)
        for edit in self.edits:
            edit(model)
        self._returned = [value.name for value in model.graph.output]
        return model

    def _load(self) -> Any:
        raise NotImplementedError

    @cached_property
    def _session(self) -> Any:
        """The runtime's session, or the error that it gave, which is not worth getting twice."""
        try:
            return self._load()
        except Exception as error:
            return error

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        if isinstance(self._session, Exception):
            raise self._session
        if widen in self.edits:
            inputs = [x.astype(np.float32) if x.dtype.name in HALVES else x for x in inputs]
        feed = dict(zip(self.inputs, inputs, strict=True))
        feed |= {
            each.name: for_original(each, feed[each.name]) for each in self.file.input_values()
        }
        with np.errstate(all="ignore"):
            arrays = from_original(self._returned, self._session.run(None, feed), self.outputs)
            return [
                array.astype(out.dtype)
                if out.dtype in HALVES and array.dtype == "float32"
                else array
                for array, out in zip(arrays, self.outputs, strict=True)
            ]


class _Runtime(_Original):
    def _load(self) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(self.file.folder)
        )
        model = self._edited()
        if self.exact:
            # Idle threads that spin would slow the library, which runs in turns with this.
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
            _make_weights_unsigned(model, self.file)
            _demand_accuracy(model)
        # Its fused integer kernels round, and on some CPUs saturate, unlike the standard.
        is_quantized = self.exact and any("Quant" in node.op_type for node in every_node(model))
        # A rounded model has nothing left to fuse, and many nodes to search.
        if is_quantized or INPUTS[0] in self.inputs:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # The onnx package stamps its own newest IR version on files that use nothing of it.
        model.ir_version = min(model.ir_version, 11)
        return onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )


class _Evaluator(_Original):
    def _load(self) -> Any:
        from onnx.reference import ReferenceEvaluator

        model = self._edited()
        for tensor in every_tensor(model):
            if tensor.data_location == TensorProto.EXTERNAL:
                tensor.CopyFrom(onnx.numpy_helper.from_array(self.file.array(tensor), tensor.name))
        return ReferenceEvaluator(model)


def references(
    file: OnnxFile,
    edits: list[Edit],
    outputs: Sequence[TensorInfo],
    added_inputs: Sequence[str] = (),
) -> list[_Original]:
    """The runtimes to compare with, the most trusted first."""
    inputs = [*(value.name for value in file.input_values()), *added_inputs]
    runtimes = [(_Runtime, f"ONNX Runtime {onnxruntime.__version__}")]
    if file.weight_bytes <= _SMALL_MODEL:
        runtimes.append((_Evaluator, f"ONNX {onnx.__version__} reference evaluator"))  # type: ignore[arg-type]
    variants = [("", edits)]
    if uses_half_precision(file.model):
        variants.insert(0, (" in float32", [*edits, widen]))
    return [
        kind(name + note, file, steps, outputs, inputs)
        for kind, name in runtimes
        for note, steps in variants
    ]
