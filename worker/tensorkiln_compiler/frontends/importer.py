"""From an upload to an `ImportedModel`."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Protocol

from tensorkiln.contract.limits import Limits
from tensorkiln.contract.manifest import Metadata
from tensorkiln.contract.problem import Diagnostic, KilnError
from tensorkiln.contract.report import Inspection, ModelInfo, TensorInfo
from tensorkiln_compiler.frontends.conversion import Body, Obstacle, convert, refusal
from tensorkiln_compiler.frontends.decoder import Decoder
from tensorkiln_compiler.frontends.files import find_model
from tensorkiln_compiler.frontends.graph.value import Value
from tensorkiln_compiler.frontends.inputs import Inputs
from tensorkiln_compiler.frontends.limits import Limiter
from tensorkiln_compiler.frontends.model import ImportedModel, Reference, TracedModel, Traits
from tensorkiln_compiler.frontends.onnx.source import OnnxSource
from tensorkiln_compiler.request import Request

_UNPACKED = "unpacked"
_NOTHING_ROUNDED = Diagnostic(
    code="no_weights_rounded",
    severity="warning",
    stage="import",
    message="`weight_precision` changed nothing: no matrix product has real weights to round.",
    fix="Leave it out.",
)


class ModelSource(Protocol):
    """A model file of one format."""

    # Whether the spec may change a size that the file fixes.
    resizable: bool

    def survey(self, info: ModelInfo) -> list[Obstacle]:
        """Fills in `info`, and finds the operators that are not supported."""

    def metadata(self) -> Metadata: ...

    def state(self) -> dict[str, str]:
        """For each input that the model changes in place, the output with its new value."""

    def inputs(self) -> Inputs: ...

    def outputs(self) -> list[TensorInfo]:
        """As the file declares them."""

    def convert(self, inputs: list[Value]) -> list[tuple[str, Value]]: ...

    def trace(self, inputs: list[Value]) -> list[tuple[str, Value]]:
        """Converts, and gives every node's name and value instead of the outputs."""

    def references(
        self, outputs: Sequence[TensorInfo], traits: Traits, traced: bool
    ) -> list[Reference]:
        """The original's runtimes, the most trusted first. With `traced`, they give the values
        that the last `trace` did."""

    def trace_pins(self, inputs: list[Value]) -> list[tuple[str, Value]]:
        """Converts, and gives the outputs and then the value at each quantizer and phase."""

    def pinned_references(self, outputs: Sequence[TensorInfo], traits: Traits) -> list[Reference]:
        """Runtimes that give what the last `trace_pins` did. After the inputs they take a
        value for each of those places, and go on from that in place of their own."""


def _open(path: Path, info: ModelInfo, folder: Path, limits: Limits) -> ModelSource:
    limiter = Limiter(limits)
    found = find_model(path, info.name, folder / _UNPACKED, limiter)
    info.format = found.format
    if found.format == "onnx":
        return OnnxSource(found, info.name, limiter)
    if importlib.util.find_spec("torch") is None:
        raise KilnError(
            "torch_not_installed",
            f"{info.name!r} is a torch.export archive, and this worker has no PyTorch to read it.",
            "Install TensorKiln with its `torch` extra on the worker, or upload the model as ONNX.",
        )
    from tensorkiln_compiler.frontends.pytorch.source import TorchSource

    return TorchSource(found.path, info.name, limiter)


def inspect_model(
    path: Path, info: ModelInfo, folder: Path, limits: Limits | None = None
) -> Inspection:
    """Reads the file without converting it. `folder` is scratch space for an archive."""
    source = _open(path, info, folder, limits or Limits())
    obstacles, inputs = source.survey(info), source.inputs()
    return Inspection(
        model=info,
        inputs=inputs.tensors,
        outputs=source.outputs(),
        dims=inputs.ranges,
        unsupported=refusal(obstacles).diagnostics,
    )


def import_model(request: Request, info: ModelInfo) -> ImportedModel:
    """Fills in `info`, as far as the file could be read. Raises KilnError."""
    precision = request.spec.weight_precision
    if precision != "model" and not request.target.is_cpu:
        detail = f"`weight_precision` is {precision}, but only CPUs have kernels for such weights."
        fix = 'Leave it out. On a GPU, "precision": "bf16" halves the weights of a float32 model.'
        raise KilnError("invalid_spec", detail, fix)
    source = _open(request.model, info, request.folder, request.limits)
    if obstacles := source.survey(info):
        raise refusal(obstacles)
    inputs = source.inputs()
    inputs.apply(request, source.resizable)
    on_gpu = not request.target.is_cpu
    separate = request.spec.weights == "separate"
    cache = request.spec.kv_cache
    decoder = Decoder(inputs, source.state(), cache) if cache else None
    whole = decoder.converting(source.convert) if decoder else source.convert
    converted = convert(inputs, whole, request, on_gpu, separate)
    converted.signature.state = source.state()
    first, *others = source.references(converted.signature.outputs, converted.traits, False)

    if decoder:
        decoder.describe(converted.module, converted.signature, converted.traits)

    def trace(body: Body, references: Callable[..., list[Reference]], for_cpu: bool) -> TracedModel:
        traced = convert(inputs, body, request, on_gpu and not for_cpu)
        outputs = traced.signature.outputs
        return TracedModel(
            traced.module, [o.name for o in outputs], references(outputs, traced.traits)
        )

    model = ImportedModel(
        converted.module,
        converted.signature,
        first,
        converted.diagnostics,
        converted.traits,
        others,
        weights=converted.weights,
        metadata=source.metadata(),
    )
    if converted.traits.rounded:
        exact = replace(converted.traits, rounded={})
        model.unrounded = source.references(converted.signature.outputs, exact, False)[0]
    elif precision != "model":
        model.diagnostics.append(_NOTHING_ROUNDED)
    # A cache that is written in place has no values before and after to compare.
    if not decoder:
        model.trace = partial(trace, source.trace, partial(source.references, traced=True))
    if not decoder and (converted.traits.quantized or converted.traits.takes_phase):
        model.trace_pins = partial(trace, source.trace_pins, source.pinned_references)
    if converted.bound_to_threads or separate:
        model.convert_for_cpu = lambda: convert(inputs, whole, request, False).module
    return model
