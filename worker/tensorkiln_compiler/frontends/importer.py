"""From an upload to an `ImportedModel`."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from tensorkiln.contract.limits import Limits
from tensorkiln.contract.manifest import Metadata
from tensorkiln.contract.problem import Diagnostic, KilnError
from tensorkiln.contract.report import Inspection, ModelInfo, TensorInfo
from tensorkiln.targets.operators import kept_whole
from tensorkiln_compiler.frontends.conversion import Body, Obstacle, convert, refusal
from tensorkiln_compiler.frontends.decoder import Decoder
from tensorkiln_compiler.frontends.files import find_model
from tensorkiln_compiler.frontends.graph.value import Value
from tensorkiln_compiler.frontends.inputs import Inputs
from tensorkiln_compiler.frontends.limits import Limiter
from tensorkiln_compiler.frontends.model import (
    ImportedModel,
    Reference,
    Runner,
    TracedModel,
    Traits,
)
from tensorkiln_compiler.frontends.onnx.source import OnnxSource
from tensorkiln_compiler.frontends.plan import Part, Plan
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

    def watching(self, values: Sequence[str], traits: Traits, part: Part) -> Runner:
        """Gives that part of each of these values of the outline, in float32."""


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
    if precision != "model" and "packed_product" not in kept_whole(request.target):
        detail = f"`weight_precision` is {precision}, which needs a CPU or CUDA from sm_80."
        fix = 'Leave it out. On a GPU, "precision": "bf16" halves the weights of a float32 model.'
        raise KilnError("invalid_spec", detail, fix)
    source = _open(request.model, info, request.folder, request.limits)
    if obstacles := source.survey(info):
        raise refusal(obstacles)
    inputs = source.inputs()
    inputs.apply(request, source.resizable)
    cache = request.spec.kv_cache
    decoder = Decoder(inputs, source.state(), cache) if cache else None
    model = _Conversion(source, inputs, request, decoder).model(None, False)
    if precision != "model" and not model.unrounded:
        model.diagnostics.append(_NOTHING_ROUNDED)
    return model


@dataclass(frozen=True)
class _Conversion:
    source: ModelSource
    inputs: Inputs
    request: Request
    decoder: Decoder | None

    def model(self, plan: Plan | None, for_cpu: bool) -> ImportedModel:
        """Only the first conversion, which has no plan, leaves weights separate."""
        source, inputs, request, decoder = self.source, self.inputs, self.request, self.decoder
        on_gpu = not (request.target.is_cpu or for_cpu)
        separate = request.spec.weights == "separate" and plan is None
        whole = decoder.converting(source.convert) if decoder else source.convert
        converted = convert(inputs, whole, request, on_gpu, separate, plan)
        signature, traits, plan = converted.signature, converted.traits, plan or {}
        signature.state = source.state()
        first, *others = source.references(signature.outputs, traits, False)
        if decoder:
            decoder.describe(converted.module, signature, traits)

        def reference(**changes: Any) -> Reference:
            return source.references(signature.outputs, replace(traits, **changes), False)[0]

        def trace(
            body: Body, references: Callable[..., list[Reference]], for_cpu: bool
        ) -> TracedModel:
            traced = convert(inputs, body, request, on_gpu and not for_cpu, plan=plan)
            outputs = traced.signature.outputs
            return TracedModel(
                traced.module, [o.name for o in outputs], references(outputs, traced.traits)
            )

        model = ImportedModel(
            converted.module,
            signature,
            first,
            self.model,
            lambda other: reference(plan=other).run,
            lambda values, other, part: source.watching(values, replace(traits, plan=other), part),
            converted.diagnostics,
            traits,
            others,
            outline=converted.outline,
            weights=converted.weights,
            metadata=source.metadata(),
        )
        if traits.rounded:
            model.unrounded = reference(rounded={})
        if plan:
            model.original = reference(plan={})
            for each in (first, *others):
                each.name += " with the same quantizers"
        # A cache that is written in place has no values before and after to compare.
        if not decoder:
            model.trace = partial(trace, source.trace, partial(source.references, traced=True))
        if not decoder and (traits.quantized or traits.takes_phase):
            model.trace_pins = partial(trace, source.trace_pins, source.pinned_references)
        if converted.bound_to_threads or separate:
            model.convert_for_cpu = lambda: convert(inputs, whole, request, False, plan=plan).module
        return model
