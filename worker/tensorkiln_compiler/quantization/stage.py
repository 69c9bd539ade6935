"""The stage that decides each layer's precision, before the model is compiled."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tensorkiln.contract.problem import Diagnostic
from tensorkiln.contract.report import LayerPrecision, OutputAccuracy, Quantization, Reason
from tensorkiln.contract.spec import EIGHT_BIT_PRECISIONS, Precision, check_samples
from tensorkiln.files.arrays import write_arrays
from tensorkiln_compiler.execution.executor import Executor
from tensorkiln_compiler.frontends.model import ImportedModel
from tensorkiln_compiler.frontends.outline import OutlineNode
from tensorkiln_compiler.ir.dtypes import EIGHT_BITS_OF, HALF_OF
from tensorkiln_compiler.quantization.accuracy import HeldOut, achieved
from tensorkiln_compiler.quantization.calibration import Calibration, in_eight_bits, in_halves
from tensorkiln_compiler.quantization.network import Network
from tensorkiln_compiler.quantization.samples import Samples, samples_for
from tensorkiln_compiler.quantization.search import Search
from tensorkiln_compiler.stages.context import Context
from tensorkiln_compiler.stages.values import Imported
from tensorkiln_compiler.stages.variants import rebuilt

# Other inputs may give larger values than the samples did.
_FLOAT16_LIMIT = float(np.finfo(np.float16).max) / 4
_LEAST_TABLE = 1 << 14
# The calls that each layer's own error and sensitivity are measured on.
_CALLS_FOR_A_LAYER = 4
_NAMES = {"float32": "fp32", **{dtype: name for name, dtype in HALF_OF.items()}}
Layers = Sequence[OutlineNode]


def quantize(context: Context, imported: Imported) -> Imported:
    request, spec = context.request, context.request.spec
    check_samples(spec, request.calibration is not None, request.inputs is not None)
    network = Network(imported.model)
    kept = network.matching(spec.keep_precision)
    if not request.measures_accuracy:
        model = replace(imported.model, kept=frozenset(kept), outline=None)
        return replace(imported, model=model)
    lowering = _Lowering(context, network, kept)
    model = lowering.decide()
    if request.inputs is None:
        _verify_on_held_out(context, model, lowering.samples)
    return replace(
        imported, model=model, module=model.module if lowering.eight_bits else imported.module
    )


def _verify_on_held_out(context: Context, model: ImportedModel, samples: Samples) -> None:
    """Noise would drive the quantizers to their ends, where a fault cannot show."""
    path, signature = context.request.folder / "held-out.npz", model.signature
    pairs = zip(signature.inputs, next(samples.held_out()).arrays, strict=True)
    with path.open("wb") as file:
        write_arrays(file, {t.name: x[0] if t.name in signature.optional else x for t, x in pairs})
    context.request = context.request.model_copy(update={"inputs": path})


class _Lowering:
    def __init__(self, context: Context, network: Network, kept: set[str]) -> None:
        self.context, self.network, self.kept = context, network, kept
        self.precision = precision = context.request.spec.precision
        is_eight = precision in EIGHT_BIT_PRECISIONS
        self.eight_bits = context.backend.eight_bits(precision) if is_eight else None
        self.samples = samples_for(network.model.signature, context.request, is_eight)
        self.held_out = HeldOut(network.model, self.samples)
        # That of the layers which are neither in eight bits nor kept.
        self.rest: Precision = self.eight_bits.rest if self.eight_bits else precision
        self.reasons: dict[OutlineNode, Reason] = {}
        self.calibration = Calibration()

    def decide(self) -> ImportedModel:
        context, layers = self.context, self._layers()
        context.report.quantization = summary = Quantization(
            precision=self.precision,
            calibration_samples=self.samples.calibration_count if self.eight_bits else 0,
            held_out_samples=self.samples.held_out_count,
            guard=context.request.spec.accuracy,
        )
        self.reasons = {layer: "asked" for layer in layers if layer.name in self.kept}
        if self.rest == "fp16":
            self._keep_overflows(layers)
        if self.eight_bits:
            pays = {layer: self._pays(layer) for layer in layers if layer not in self.reasons}
            self.reasons |= {layer: "no_gain" for layer in pays if not pays[layer]}
        lowered = [layer for layer in layers if layer not in self.reasons]
        context.advance(0.1, f"Calibrating {len(lowered)} layers")
        self._calibrate(lowered)
        sensitivities = self._guard(lowered)
        lowered = [layer for layer in lowered if layer not in self.reasons]
        calls = itertools.islice(self.samples.held_out(), _CALLS_FOR_A_LAYER)
        results = [layer.result for layer in layers]
        errors = self.network.errors(results, calls, self.calibration.plan(set(lowered)))
        summary.layers = [
            LayerPrecision(
                name=layer.name,
                precision=self._precision_of(layer),
                reason=self.reasons.get(layer),
                error=errors.get(layer.result),
                sensitivity=sensitivities.get(layer),
            )
            for layer in layers
        ]
        context.report.diagnostics += self._remarks(lowered)
        return self._model(lowered, for_cpu=False)

    def _layers(self) -> Layers:
        if self.eight_bits:
            layers = self.network.of_kind("conv", "dense", "table")
            return [x for x in layers if x.kind != "table" or x.weight_count >= _LEAST_TABLE]
        layers = self.network.of_kind("conv", "dense", "product")
        return [each for each in layers if each.dtype == "float32" and self.precision in HALF_OF]

    def _pays(self, layer: OutlineNode) -> bool:
        assert self.eight_bits
        return layer.kind == "table" or self.eight_bits.pays(self.network.size_of(layer))

    def _keep_overflows(self, layers: Layers) -> None:
        """A node whose result is too large for fp16, and a product that would round such a one."""
        peaks = self.network.peaks(self.samples.calibration)
        large = {value for value, peak in peaks.items() if peak > _FLOAT16_LIMIT}
        wide = [self.network.nodes[value] for value in large if value in self.network.nodes]
        for product in self.network.of_kind("conv", "dense", "product"):
            wide += [product] * any(x in large for x in list(product.operands.values())[:3])
        self.kept |= {node.name for node in wide}
        if not self.eight_bits:  # Whose products have scales, and sum in 32 bits.
            for layer in (each for each in layers if each.name in self.kept):
                self.reasons.setdefault(layer, "overflow")

    def _calibrate(self, layers: Layers) -> None:
        if self.eight_bits:
            dtype, symmetric = EIGHT_BITS_OF[self.precision], self.eight_bits.symmetric
            self.calibration = in_eight_bits(
                self.network, layers, self.kept, self.samples.calibration, dtype, symmetric
            )
        elif layers:
            self.calibration = in_halves(layers, HALF_OF[self.precision])

    def _guard(self, layers: Layers) -> dict[OutlineNode, float]:
        """Sends layers back to float until the limit holds. Gives any sensitivities."""
        context, guard = self.context, self.context.request.spec.accuracy
        if guard is None or not layers:
            return {}
        trials = itertools.count(1)

        def simulated(lowered: Layers, calls: int | None = None) -> list[OutputAccuracy]:
            context.advance(0.5, f"Measuring accuracy, trial {next(trials)}")
            run = self.network.model.following(self.calibration.plan(set(lowered)))
            return self.held_out.measure(run, calls)

        def distance(lowered: Layers) -> float:
            return sum(each.relative_l2 for each in simulated(lowered, _CALLS_FOR_A_LAYER))

        def measure(lowered: Layers) -> float:
            context.advance(0.8, f"Building with {len(lowered)} layers lowered")
            model = self._model(lowered, for_cpu=not context.runs_here, embedded=True)
            with rebuilt(context, model, for_cpu=not context.runs_here) as (twin, _):
                return achieved(self.held_out.measure(Executor(twin.library).run), guard)

        search = Search(
            layers,
            guard,
            distance,
            lambda lowered: achieved(simulated(lowered), guard),
            measure,
            trusts_estimates=self.eight_bits is not None,
        )
        self.reasons |= dict.fromkeys(search.run(), "accuracy")
        return search.sensitivities

    def _model(self, lowered: Layers, for_cpu: bool, embedded: bool = False) -> ImportedModel:
        model, chosen = self.network.model, set(lowered)
        returned = [layer for layer in self.calibration.changes if layer not in chosen]
        asked = [layer for layer, reason in self.reasons.items() if reason == "asked"]
        kept = frozenset(self.kept | self.network.with_makers([*returned, *asked]))
        if self.eight_bits or embedded:
            model = model.planned(self.calibration.plan(chosen) if self.eight_bits else {}, for_cpu)
        if self.eight_bits and self.rest in HALF_OF:
            model.traits.float_types.add(HALF_OF[self.rest])
        return replace(model, kept=kept, outline=None)

    def _precision_of(self, layer: OutlineNode) -> str:
        reason = self.reasons.get(layer)
        if reason is None:
            return "int8" if layer.kind == "table" else self.precision
        is_lowered = reason == "no_gain" and self.rest in HALF_OF and layer.name not in self.kept
        return self.rest if is_lowered and layer.dtype == "float32" else _NAMES[layer.dtype]

    def _remarks(self, lowered: Layers) -> list[Diagnostic]:
        if not self.eight_bits or any(layer.kind != "table" for layer in lowered):
            return []
        return [
            Diagnostic(
                code="nothing_quantized",
                severity="warning",
                stage="quantize",
                message=f"No product runs in {self.precision}. Each is kept, is quantized already, "
                "has no constant weights, or would not be faster on this target.",
                fix="Leave `precision` out. Larger batches, as `typical` in `dims`, may gain.",
            )
        ]
