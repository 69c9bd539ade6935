"""Reads an ONNX file and its weights."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from tensorkiln.contract.problem import KilnError
from tensorkiln.contract.recipe import StandIn
from tensorkiln.contract.report import TensorInfo
from tensorkiln.loading.onnx_graph import graph_digest
from tensorkiln.loading.onnx_parameters import restore_parameters
from tensorkiln_compiler.frontends.files import ModelFile, damaged
from tensorkiln_compiler.frontends.limits import Limiter
from tensorkiln_compiler.frontends.onnx.old_opsets import OLDEST_OPSET, upgrade
from tensorkiln_compiler.frontends.onnx.table import dtype_of


def operator_name(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}::{node.op_type}"


def node_name(node: onnx.NodeProto) -> str:
    return node.name or next(filter(None, node.output), node.op_type)


def reads(node: onnx.NodeProto) -> Iterator[str]:
    """The names that it or its subgraphs read."""
    yield from node.input
    for graph in subgraphs(node):
        yield from (output.name for output in graph.output)
        yield from itertools.chain.from_iterable(map(reads, graph.node))


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def every_node(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    for holder in (model.graph, *model.functions):
        yield from all_nodes(holder.node)


def every_graph(model: onnx.ModelProto) -> list[onnx.GraphProto]:
    return [model.graph, *(graph for node in every_node(model) for graph in subgraphs(node))]


def every_tensor(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    sparse = []
    for graph in every_graph(model):
        yield from graph.initializer
        sparse += list(graph.sparse_initializer)
    defaults = [attribute for function in model.functions for attribute in function.attribute_proto]
    for attribute in (*defaults, *(a for node in every_node(model) for a in node.attribute)):
        yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
        sparse += (
            [attribute.sparse_tensor]
            if attribute.HasField("sparse_tensor")
            else attribute.sparse_tensors
        )
    for tensor in sparse:
        yield from (tensor.values, tensor.indices)


def opsets_of(holder: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {"" if o.domain == "ai.onnx" else o.domain: o.version for o in holder.opset_import}


class OnnxFile:
    def __init__(self, source: ModelFile, name: str, limiter: Limiter) -> None:
        self.source, self.name, self.limiter = source, name, limiter
        self.folder = source.path.parent
        self.model = self._as_given = self._parse()
        self.weight_bytes = 0
        self._stand_ins: dict[str, StandIn] = {}
        self.data_files: set[str] = set()
        missing = set()
        for tensor in every_tensor(self.model):
            if (
                tensor.data_type not in onnx.helper.get_all_tensor_dtypes()
                or min(tensor.dims, default=0) < 0
            ):
                raise damaged(name, f"tensor {tensor.name!r} has no valid type and shape")
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
            limiter.check_tensor(tensor.name, list(tensor.dims), dtype)
            self.weight_bytes += math.prod(tensor.dims) * dtype.itemsize
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                missing |= self._locate(tensor)
        if missing:
            raise KilnError(
                "weights_missing",
                f"{name!r} keeps its weights in {', '.join(map(repr, sorted(missing)[:5]))}"
                f"{' and other files' * (len(missing) > 5)}, which the upload does not have.",
                "Send those files together with the model.",
            )
        self._upgrade()

    def _parse(self) -> onnx.ModelProto:
        try:
            model = onnx.load_model_from_string(self.source.path.read_bytes())
        except DecodeError as error:
            size = self.source.path.stat().st_size
            raise damaged(
                self.name, f"it starts as ONNX, but its {size:,} bytes do not parse"
            ) from error
        if not model.graph.output or (model.ir_version > 2 and not model.opset_import):
            raise damaged(
                self.name, "it starts as ONNX, but has no graph with outputs, or no opset"
            )
        return model

    def _upgrade(self) -> None:
        if not self.model.opset_import:  # The first versions of the format had only opset 1.
            self.model.opset_import.add(version=1)
        holders: list[onnx.ModelProto | onnx.FunctionProto] = [self.model, *self.model.functions]
        opsets = [opsets_of(holder).get("", OLDEST_OPSET) for holder in holders]
        opset, newest = min(opsets), onnx.defs.onnx_opset_version()
        fix = f"Export the model with an opset from {OLDEST_OPSET} to {newest}."
        if max(opsets) > newest:
            raise KilnError("unsupported_opset", f"{self.name!r} uses opset {max(opsets)}.", fix)
        if opset < OLDEST_OPSET:
            try:
                self.model = upgrade(self.model)
            except ValueError as error:
                detail = f"{self.name!r} uses opset {opset} and could not be upgraded: {error}"
                raise KilnError("unsupported_opset", detail, fix) from error

    def _locate(self, tensor: onnx.TensorProto) -> set[str]:
        """Points the tensor at its file within the upload. Gives the name if there is none."""
        entries = [entry for entry in tensor.external_data if entry.key == "location"]
        location = PurePosixPath(entries[-1].value.replace("\\", "/") if entries else "")
        if location.is_absolute() or ".." in location.parts or "\0" in str(location):
            raise KilnError(
                "unsafe_path",
                f"Tensor {tensor.name!r} is kept at {str(location)!r}, outside the model's folder.",
                "Save the model again with its weights in a file beside it.",
            )
        self.data_files.add(str(location))
        if self.source.root is None:
            return {str(location)}
        path = self.folder / location
        if not path.is_file():  # File systems that ignore case, and uploads that lose folders.
            alike = (p for p in self.folder.rglob("*") if p.name.lower() == location.name.lower())
            path = next(alike, path)
        for entry in entries:
            entry.value = str(path.relative_to(self.folder))
        return set() if path.is_file() else {str(location)}

    def array(self, tensor: onnx.TensorProto | onnx.SparseTensorProto) -> np.ndarray:
        if isinstance(tensor, onnx.SparseTensorProto):
            values, places = self.array(tensor.values), self.array(tensor.indices)
            self.limiter.check_tensor(tensor.values.name, list(tensor.dims), values.dtype)
            dense = np.zeros(tuple(tensor.dims), values.dtype)
            dense.flat[
                places if places.ndim == 1 else np.ravel_multi_index(places.T, dense.shape)
            ] = values
            return dense
        try:
            if tensor.data_location != onnx.TensorProto.EXTERNAL:
                return onnx.numpy_helper.to_array(tensor)
            return self._map(tensor)
        except (ValueError, TypeError) as error:
            raise damaged(self.name, f"tensor {tensor.name!r} lacks data ({error})") from error

    def _map(self, tensor: onnx.TensorProto) -> np.ndarray:
        place = {entry.key: entry.value for entry in tensor.external_data}
        path: Path = self.folder / place["location"]
        offset, dtype = (
            int(place.get("offset", 0)),
            onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type),
        )
        if dtype.kind in "biuf" or dtype.name == "bfloat16":
            shape = tuple(tensor.dims)
            return (
                np.asarray(np.memmap(path, dtype, "r", offset, shape or (1,))).reshape(shape)
                if math.prod(shape)
                else np.empty(shape, dtype)
            )
        packed = np.fromfile(path, np.uint8, int(place.get("length", -1)), offset=offset).tobytes()
        return onnx.numpy_helper.to_array(
            onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=packed)
        )

    def restore_parameters(self) -> dict[str, StandIn]:
        """For separate weights, so that a checkpoint can replace every one that the module has."""
        self._stand_ins |= restore_parameters(self._as_given)
        return self._stand_ins

    def graph_digest(self) -> str:
        """Of the graph before any upgrade, as `load` will see a checkpoint's."""
        return graph_digest(self._as_given, self.array)

    def input_values(self) -> list[onnx.ValueInfoProto]:
        """An initializer that is also listed as an input is a weight."""
        graph = self.model.graph
        weights = {t.name for t in graph.initializer} | {
            t.values.name for t in graph.sparse_initializer
        }
        return [value for value in graph.input if value.name not in weights]


def _unwrap(kind: onnx.TypeProto) -> tuple[list[str], onnx.TypeProto]:
    for container in ("optional", "sequence"):
        if kind.HasField(f"{container}_type"):
            others, innermost = _unwrap(getattr(kind, f"{container}_type").elem_type)
            return [container, *others], innermost
    return [], kind


def containers_of(value: onnx.ValueInfoProto) -> list[str]:
    """Each of "optional" and "sequence" that is around its tensors, the outermost first."""
    return _unwrap(value.type)[0]


def item_type(value: onnx.ValueInfoProto) -> onnx.TypeProto:
    return _unwrap(value.type)[1]


def describe(value: onnx.ValueInfoProto) -> TensorInfo:
    """A sequence has a first axis for its items."""
    containers, item = _unwrap(value.type)
    kind, tensor = item.WhichOneof("value"), item.tensor_type
    if kind != "tensor_type" or tensor.elem_type not in onnx.helper.get_all_tensor_dtypes():
        return TensorInfo(
            name=value.name, dtype=(kind or "unknown").removesuffix("_type"), shape=[]
        )
    count = [onnx.TensorShapeProto.Dimension()] * containers.count("sequence")
    shape: list[int | str] = [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else dim.dim_param
        if dim.dim_param not in ("", "?", "-1", "None", "*")
        else f"{value.name}_{axis}"
        for axis, dim in enumerate([*count, *tensor.shape.dim])
    ]
    return TensorInfo(
        name=value.name,
        dtype=dtype_of(tensor.elem_type),
        shape=shape if tensor.HasField("shape") else None,
    )
