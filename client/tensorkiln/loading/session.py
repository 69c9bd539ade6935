"""`InferenceSession`, for a program that was written for ONNX Runtime."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from tensorkiln.contract.manifest import Metadata
from tensorkiln.contract.manifest_file import read_fields
from tensorkiln.contract.problem import KilnError
from tensorkiln.contract.report import TensorInfo
from tensorkiln.files.external_data import data_files
from tensorkiln.files.model_archive import open_archive
from tensorkiln.files.reading import digest_of_file, open_source
from tensorkiln.loading.c_model import CModel
from tensorkiln.loading.model import Model
from tensorkiln.loading.opening import load

_TYPE_NAMES = {"float32": "float", "float64": "double"}


class NodeArg(NamedTuple):
    name: str
    type: str
    shape: list[int | str] | None


class ModelMetadata(NamedTuple):
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """Takes a library, or an ONNX file whose library lies beside it: `NAME.so` for `NAME.onnx`.

    Of the options only `intra_op_num_threads` counts. The library decides the device, whatever the
    providers. As with ONNX Runtime, several threads may call `run` at once.
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str],
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | os.PathLike):
            fix = "Give the path of the library, or of the ONNX file that it lies beside."
            raise KilnError("invalid_library", "A model in memory is not a library.", fix)
        path, self._options = Path(path_or_bytes), sess_options
        is_onnx = path.suffix.lower() == ".onnx"
        library = _library_beside(path) if is_onnx else path
        threads = max(getattr(sess_options, "intra_op_num_threads", 0), 0)
        has_own_threads = read_fields(library).get("entry")
        self._model = load(library, threads=threads if threads and has_own_threads else None)
        if is_onnx:
            _check_source(path, library, self._model)
        self._idle = [self._model]

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """The named outputs, or all of them."""
        known = [each.name for each in self._model.outputs]
        if unknown := [name for name in output_names or () if name not in known]:
            detail = f"There is no output called {unknown[0]!r}."
            raise KilnError("invalid_output", detail, f"The model returns {', '.join(known)}.")
        with self._free_model() as model:
            outputs = model.run(input_feed)
        return [outputs[name] for name in output_names or known]

    def get_inputs(self) -> list[NodeArg]:
        return list(map(self._describe, self._model.inputs))

    def get_outputs(self) -> list[NodeArg]:
        return list(map(self._describe, self._model.outputs))

    def get_modelmeta(self) -> ModelMetadata:
        origin = self._model.manifest.origin
        return ModelMetadata(**(origin.metadata if origin else Metadata()).model_dump())

    def get_providers(self) -> list[str]:
        """Those that ONNX Runtime would name on this device, as programs check for them."""
        on_cuda = self._model.manifest.cuda is not None
        return ["CUDAExecutionProvider"] * on_cuda + ["CPUExecutionProvider"]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: {} for name in self.get_providers()}

    def get_session_options(self) -> Any:
        return self._options

    def _describe(self, tensor: TensorInfo) -> NodeArg:
        kind = f"tensor({_TYPE_NAMES.get(tensor.dtype, tensor.dtype)})"
        is_optional = tensor.name in self._model.signature.optional
        shape = None if tensor.shape is None else list(tensor.shape)
        return NodeArg(tensor.name, f"optional({kind})" if is_optional else kind, shape)

    @contextmanager
    def _free_model(self) -> Iterator[Model]:
        """One for each caller, but callers take turns with state, and with TVM's machine."""
        first = self._model
        if not isinstance(first, CModel) or first.signature.state:
            yield first
            return
        try:
            model = self._idle.pop()
        except IndexError:
            model = first.sibling()
        try:
            yield model
        finally:
            self._idle.append(model)


def _library_beside(source: Path) -> Path:
    if not (library := source.with_suffix(".so")).exists():
        raise KilnError("invalid_library", f"No library lies beside {source}.", _build(source))
    return library


def _check_source(source: Path, library: Path, model: Model) -> None:
    """A library of an earlier model would answer wrongly, with no error."""
    with open_source(source) as plain:
        data = data_files(source)
        digest = digest_of_file(open_archive(source, data) if data else plain)
    origin = model.manifest.origin
    if origin is None or f"sha256:{origin.sha256}" != digest:
        detail = f"{library} does not name {source} as the model that it was built from."
        raise KilnError("stale_library", detail, _build(source))


def _build(source: Path) -> str:
    words = ["compile", source, "--target", "native", "-o", source.with_suffix(".so")]
    return f"Build it: tensorkiln {shlex.join(map(str, words))}"
