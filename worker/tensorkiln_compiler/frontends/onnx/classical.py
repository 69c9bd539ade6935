"""The scalers, encoders and linear models of ai.onnx.ml."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx

from tensorkiln_compiler.frontends.graph import faults
from tensorkiln_compiler.frontends.graph.elementwise import unary, where
from tensorkiln_compiler.frontends.graph.indexing import checked, take
from tensorkiln_compiler.frontends.graph.movement import concat, flatten, pad, unsqueeze
from tensorkiln_compiler.frontends.graph.reductions import linear, norm, reduce
from tensorkiln_compiler.frontends.graph.value import Invalid, Value, constant
from tensorkiln_compiler.frontends.onnx.scores import (
    best_label,
    for_two_classes,
    labelled,
    rows_of,
    table_of,
    transformed,
)
from tensorkiln_compiler.frontends.onnx.table import choice, convert_all

Ints = Sequence[int]
Floats = Sequence[float]


def _scaler(x: Value, *, offset: Floats = (0,), scale: Floats = (1,)) -> Value:
    x = x if x.dtype == "float64" else x.to("float32")
    return ((x - constant(offset, x.dtype)) * constant(scale, x.dtype)).to("float32")


def _normalizer(x: Value, *, norm: str = "MAX") -> Value:
    x = x.to("float32")
    size = choice("norm", norm, _NORMS)(x)
    return where(size.equals(0), x, x / size)


_NORMS = {
    "MAX": lambda x: reduce("max", x, [-1], True),
    "L1": lambda x: norm(x, 1, [-1], True),
    "L2": lambda x: norm(x, 2, [-1], True),
}


def _matches(x: Value, keys: Value) -> Value:
    """NaN matches NaN."""
    return x.equals(keys) | (unary("isnan", x) & unary("isnan", keys))


def _imputer(
    x: Value,
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Ints = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    missing = constant(replaced_value_float if x.is_float else replaced_value_int64, x.dtype)
    fill = constant(imputed_value_floats if x.is_float else imputed_value_int64s, x.dtype)
    return where(_matches(x, missing), fill, x)


def _extract(x: Value, indices: Value) -> Value:
    x = unsqueeze(x, 0) if x.rank == 1 else x
    return take(x, checked(x, flatten(indices), -1, wraps=False), -1)


def _vectorize(*parts: Value, inputdimensions: Ints) -> Value:
    """Each part is cut or padded to its width."""
    tables = (flatten(unsqueeze(x, 0) if x.rank == 1 else x, 1).to("float32") for x in parts)
    pairs = zip(tables, inputdimensions, strict=True)
    return concat([pad(x, [(0, width - x.shape[1])]) for x, width in pairs], 1)


def _one_hot(x: Value, *, cats_int64s: Ints, zeros: int = 1) -> Value:
    hot = unsqueeze(x.to("int64"), -1).equals(constant(cats_int64s, "int64"))
    if not zeros:
        faults.forbid(~reduce("max", hot, [-1]), "is given a category that it does not know")
    return hot.to("float32")


def _encode(
    x: Value,
    *,
    keys_floats: Floats = (),
    keys_int64s: Ints = (),
    keys_tensor: Value | None = None,
    values_floats: Floats = (),
    values_int64s: Ints = (),
    values_tensor: Value | None = None,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "",
    default_tensor: Value | None = None,
) -> Value:
    keys = keys_tensor or constant(keys_floats or keys_int64s, x.dtype)
    dtype = "float32" if values_floats else "int64"
    values = values_tensor or constant(values_floats or values_int64s, dtype)
    if keys.shape != values.shape or not keys.size:
        raise Invalid(f"its keys {keys} and its values {values} do not pair up")
    default = default_tensor or constant([default_float if values.is_float else default_int64])
    numbers = constant(np.arange(1, len(keys.array()) + 1))
    found = reduce("max", where(_matches(unsqueeze(x, -1), keys), numbers, 0), [-1])
    return take(concat([flatten(default).to(values.dtype), values], 0), found, 0, wraps=False)


def _linear_scores(x: Value, coefficients: Floats, intercepts: Floats, count: int) -> Value:
    weights = constant(table_of(coefficients, count, "coefficients"))
    return linear(rows_of(x), weights, constant(intercepts, "float32") if intercepts else None)


def _linear_regressor(
    x: Value,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Value:
    return transformed(_linear_scores(x, coefficients, intercepts, targets), post_transform)


def _linear_classifier(
    x: Value,
    *,
    coefficients: Floats,
    classlabels_ints: Ints = (),
    intercepts: Floats = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> tuple[Value, Value]:
    labels = classlabels_ints
    scores = _linear_scores(x, coefficients, intercepts, len(intercepts) or len(labels))
    if scores.shape[1] != 1:
        return best_label(labels, scores), transformed(scores, post_transform)
    if len(labels) != 2:
        return flatten(scores > 0).to("int64"), scores
    return labelled(labels, flatten(scores > 0)), for_two_classes(scores, post_transform, True)


def keep_scores_as_tensors(model: onnx.ModelProto) -> None:
    """Edits the original to give what a library does in place of ZipMap's maps."""
    outputs = {value.name: value for value in model.graph.output}
    for node in model.graph.node:
        if (node.domain, node.op_type) == ("ai.onnx.ml", "ZipMap"):
            node.CopyFrom(onnx.helper.make_node("Identity", node.input, node.output, node.name))
            if node.output[0] in outputs:
                kind = onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None)
                outputs[node.output[0]].type.CopyFrom(kind)
            if not any(opset.domain in ("", "ai.onnx") for opset in model.opset_import):
                model.opset_import.add(version=13)


convert_all(
    {
        "ArrayFeatureExtractor": _extract,
        "Binarizer": lambda x, *, threshold=0.0: (x > threshold).to(x.dtype),
        "FeatureVectorizer": _vectorize,
        "Imputer": _imputer,
        "LabelEncoder": _encode,
        "LinearClassifier": _linear_classifier,
        "LinearRegressor": _linear_regressor,
        "Normalizer": _normalizer,
        "OneHotEncoder": _one_hot,
        "Scaler": _scaler,
        "ZipMap": lambda x, *, classlabels_int64s=(), classlabels_strings=(): x,
    },
    "ai.onnx.ml",
)
