"""Builds a model with knobs, and has the verifier judge it against the model without them."""

import functools

import numpy as np

from tensorkiln_compiler import pipeline
from tensorkiln_compiler.stages.context import Context
from tensorkiln_compiler.stages.variants import variant_runner
from tensorkiln_compiler.verify.compare import tolerance_for
from tensorkiln_compiler.verify.library import verify_runner
from tensorkiln_compiler.verify.stepwise import Stepwise
from tests.compiler.building import request_for, runner_of
from tests.compiler.frontends.models import imported
from tests.detector.models import FAULTS, KNOBS, save

# The model's own type, and the spec's `precision`.
PRECISIONS = {
    "float32": ("float32", "model"),
    "tf32": ("float32", "tf32"),
    "fp16": ("float32", "fp16"),
    "float16": ("float16", "model"),
    "bf16": ("float32", "bf16"),
}


class Planted:
    def __init__(self, folder, name, precision, target="native"):
        self.dtype, lowered = PRECISIONS[precision]
        self.path, _ = save(folder / "original", name, self.dtype, has_knobs=False)
        self.request = request_for(self.path, target, precision=lowered)
        self.original = imported(self.path, target=target, precision=lowered)
        path, self.knobs = save(folder / "faulty", name, self.dtype, has_knobs=True)
        self.context, self.built = Context(request_for(path, target, precision=lowered)), None
        for stage in pipeline.stages_for(self.context.request):
            if stage.name not in ("verify", "profile"):
                self.built = stage.run(self.context, self.built)
        self.library = runner_of(self.context.request)
        self.faults = {name: fault for name, fault in FAULTS.items() if {*fault} <= {*self.knobs}}

    @functools.cached_property
    def twin(self):
        """The second build, which shows the values at the quantizers and has the fault too."""
        module = self.built.model.trace_pins(False).module
        return variant_runner(self.context, self.built, False, True, module)

    def verify(self, fault):
        values = [fault.get(knob, KNOBS[knob][1]) for knob in self.knobs]
        values = [
            value.astype("int64" if knob == "order" else self.dtype)
            for knob, value in zip(self.knobs, values, strict=True)
        ]
        model, stepwise = self.original, None
        if model.trace_pins:
            stepwise = Stepwise(
                functools.partial(model.trace_pins, False),
                lambda _: lambda inputs: self.twin([*inputs, *values]),
                tolerance_for(model.traits, self.request.spec.precision),
            )
        return verify_runner(
            lambda inputs: self.library([*inputs, *values]), model, self.request, (), stepwise
        )

    def smallest_scaling_caught(self):
        """The least share by which a too small output fails, to within a tenth of itself."""
        passed, caught = 1e-5, 0.5
        while caught > 1.1 * passed:
            share = (passed * caught) ** 0.5
            if self.verify({"gain": np.full(1, 1 - share)}).status == "failed":
                caught = share
            else:
                passed = share
        return caught
