"""Reads a .pt2 file without torch.export.load, which would run whatever the file tells it to.

Only the graph, the tensors and the example inputs are read, from any layout since PyTorch 2.7.
"""

from __future__ import annotations

import io
import json
import pickle
import struct
import zipfile
import zlib
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch._export.serde import schema, serialize
from torch.utils import _pytree as pytree
from torch.utils._sympy import functions

from tensorkiln.contract.problem import KilnError
from tensorkiln_compiler.frontends.files import EXPORT, damaged, wrong_kind
from tensorkiln_compiler.frontends.limits import Limiter
from tensorkiln_compiler.frontends.pytorch.document import (
    FUNCTIONS_THAT_LOADING_LACKS,
    VMAP_CALLS,
    Document,
    clean,
    unsafe,
)

_OLD_GRAPH = "serialized_exported_program.json"
_DAMAGE = (KeyError, ValueError, TypeError, AttributeError, IndexError, RecursionError, EOFError,
           RuntimeError, struct.error, zipfile.BadZipFile, zlib.error)  # fmt: skip


def _load_graph(
    loader: Any, graph: Any, original: Any = serialize.GraphModuleDeserializer.deserialize_graph
) -> Any:
    """The loader makes its table of functions anew, just before it reads the first graph."""
    lacking = {name: getattr(functions, name) for name in FUNCTIONS_THAT_LOADING_LACKS}
    loader.sympy_functions.update(lacking)
    with patch.object(loader, "deserialize_node", partial(_load_node, loader)):
        loaded = original(loader, graph)
    for node in loaded.nodes:  # It would refuse its own node for a region that gives nothing.
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            node.meta.setdefault("val", ())
    return loaded


def _load_node(loader: Any, node: Any, target: Any) -> None:
    """PyTorch 2.11 has the functions that `vmap` calls, but cannot load a call of one."""
    if node.target not in VMAP_CALLS:
        type(loader).deserialize_node(loader, node, target)
        return
    call = loader.graph.call_function(target, *loader.deserialize_hoo_inputs(node.inputs))
    loader.deserialize_outputs(node, call)
    call.meta.update(loader.deserialize_metadata(node.metadata))


class Archive:
    def __init__(self, path: Path, name: str, limiter: Limiter) -> None:
        self.path, self.name, self.limiter = path, name, limiter
        try:
            with zipfile.ZipFile(path) as self._zip:
                self._read()
        except _DAMAGE as error:
            raise damaged(
                name, f"it is a .pt2 archive, but cannot be read ({error!r:.200})"
            ) from error

    def _read(self) -> None:
        members = self._zip.infolist()
        self.limiter.check_members(len(members))
        self.limiter.check_unpacked(sum(member.file_size for member in members))
        is_old = _OLD_GRAPH in self._zip.namelist()
        self._members = {m.filename if is_old else m.filename.partition("/")[2]: m for m in members}
        graphs = [
            n
            for n in self._members
            if n == _OLD_GRAPH or (n.startswith("models/") and n.endswith(".json"))
        ]
        if len(graphs) != 1:
            kind = (
                "several exported programs"
                if graphs
                else "no exported program, as an AOTInductor package has"
            )
            raise wrong_kind(self.name, f"a .pt2 archive with {kind}", EXPORT)
        model = graphs[0].removeprefix("models/").removesuffix(".json")
        self.document: Document = clean(json.loads(self._bytes(graphs[0])), self.limiter)
        if is_old:
            self.tensors = {
                **self._unpickle("serialized_state_dict.pt"),
                **self._unpickle("serialized_constants.pt"),
            }
        else:
            self.tensors = {**self._tensors("weights", model), **self._tensors("constants", model)}
        try:
            example = "serialized_example_inputs.pt" if is_old else f"data/sample_inputs/{model}.pt"
            self.examples = pytree.tree_leaves(self._unpickle(example))
        except (KilnError, *_DAMAGE):
            self.examples = []  # They only help to choose inputs.

    def _bytes(self, member: str) -> bytes:
        return self._zip.read(self._members[member])

    def _unpickle(self, member: str) -> Any:
        data = self._bytes(member) if member in self._members else b""
        if data.startswith(b"PK"):
            with zipfile.ZipFile(io.BytesIO(data)) as inner:
                self.limiter.check_unpacked(sum(entry.file_size for entry in inner.infolist()))
        try:
            return (
                torch.load(io.BytesIO(data), map_location="cpu", weights_only=True) if data else {}
            )
        except pickle.UnpicklingError as error:
            raise unsafe(f"a pickled object that is no plain tensor, in {member}") from error

    def _tensors(self, kind: str, model: str) -> dict[str, torch.Tensor]:
        config = f"data/{kind}/{model}_{kind}_config.json"
        if config not in self._members:
            return self._unpickle(f"data/{kind}/{model}.pt")
        tensors, raw = {}, cache(self._raw)  # Tied weights share a member.
        for name, entry in json.loads(self._bytes(config))["config"].items():
            member, meta = f"data/{kind}/{entry['path_name']}", entry["tensor_meta"]
            if entry["use_pickle"]:
                tensors[name] = self._unpickle(member)
                continue
            dtype = serialize.deserialize_scalar_type(meta["dtype"])
            sizes, strides = (
                [size["as_int"] for size in meta[key]] for key in ("sizes", "strides")
            )
            self.limiter.check_tensor(name, [*sizes, dtype.itemsize], "uint8")
            if 0 in sizes:
                tensors[name] = torch.empty(sizes, dtype=dtype)
            else:
                flat = torch.from_numpy(raw(member)).view(dtype)
                tensors[name] = flat.as_strided(sizes, strides, meta["storage_offset"]["as_int"])
        return tensors

    def _raw(self, member: str) -> np.ndarray:
        """Mapped where it can be, so that large weights are in memory only once."""
        info = self._members[member]
        if info.compress_type == zipfile.ZIP_STORED and info.file_size > 1 << 20:
            with self._zip.open(info) as stream:  # Reading to the end checks the checksum.
                while stream.read(1 << 24):
                    pass
            with self.path.open("rb") as file:
                file.seek(info.header_offset + 26)
                start = info.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
            if start % 16 == 0:
                return np.memmap(self.path, np.uint8, "c", start, (info.file_size,))
        return np.frombuffer(bytearray(self._bytes(member)), np.uint8)

    def program(self) -> torch.export.ExportedProgram:
        content = self.document.content
        try:
            state: dict[str, torch.Tensor] = {}
            constants: dict[str, torch.Tensor] = {}
            for spec in content["graph_module"]["signature"]["input_specs"]:
                ((kind, fields),) = spec.items()
                if kind in ("user_input", "token"):
                    continue
                name = fields[f"{kind}_name"]
                tensor = self.tensors[self.document.stored_names[name]].detach()
                if kind == "parameter":
                    state[name] = torch.nn.Parameter(tensor, requires_grad=False)
                else:
                    (state if fields.get("persistent") else constants)[name] = tensor
            parsed = serialize._dict_to_dataclass(schema.ExportedProgram, content)
            with patch.object(serialize.GraphModuleDeserializer, "deserialize_graph", _load_graph):
                loader = serialize.ExportedProgramDeserializer()
                return loader.deserialize(parsed, state, constants, b"")
        except Exception as error:
            cause = error.__cause__ or error
            raise KilnError(
                "torch_version_mismatch",
                f"{self.name!r} was saved by PyTorch {content.get('torch_version')}, and PyTorch "
                f"{torch.__version__} here cannot read it: {cause!r:.300}.",
                "Export it again with PyTorch 2.7 or later, no newer than the worker's, "
                "or as ONNX.",
            ) from error
