"""What `weight_precision` cost. The verdict is against an original with the same rounded weights,
so that it stays strict; this compares with the original as it came."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.contract.problem import Diagnostic
from tensorkiln.contract.spec import WeightPrecision
from tensorkiln_compiler.frontends.model import ImportedModel
from tensorkiln_compiler.frontends.samples import Origin, Sample
from tensorkiln_compiler.verify.compare import is_real

_log = logging.getLogger(__name__)
_NOTABLE = 0.1


@dataclass(frozen=True)
class Loss:
    """Of the output that has moved the most."""

    origin: Origin
    output: str
    relative_l2: float
    # Along its last axis.
    rows: int
    rows_with_same_peak: int

    def outranks(self, sample: Sample) -> bool:
        return self.origin == "given" or sample.origin != "given"

    def describe(self, precision: WeightPrecision) -> Diagnostic:
        inputs = "the given inputs" if self.origin == "given" else "made-up inputs"
        return Diagnostic(
            code="precision_cost",
            severity="warning" if self.relative_l2 > _NOTABLE else "info",
            stage="verify",
            message=f"With {precision} weights, output {self.output!r} differs from the original "
            f"by {self.relative_l2:.1e} (relative L2) on {inputs}. Its largest value is in the "
            f"same place in {self.rows_with_same_peak} of {self.rows} rows.",
            fix='Check the model\'s accuracy on your own data, or raise "weight_precision".',
        )


def measure_loss(model: ImportedModel, sample: Sample, got: Sequence[np.ndarray]) -> Loss | None:
    assert model.unrounded
    try:
        wanted = model.unrounded.run(sample.arrays)
    except Exception as failure:  # Each runtime has error classes of its own.
        _log.info("The original does not run with its own weights: %s", failure)
        return None
    losses = []
    for tensor, ours, theirs in zip(model.signature.outputs, got, wanted, strict=True):
        is_state = tensor.name in model.signature.state.values()
        if is_state or not is_real(theirs) or not theirs.size or ours.shape != theirs.shape:
            continue
        finite = np.isfinite(theirs)
        ours, theirs = (np.atleast_1d(np.where(finite, x.astype(float), 0)) for x in (ours, theirs))
        error = np.linalg.norm(ours - theirs) / (np.linalg.norm(theirs) or 1)
        same = np.asarray(ours.argmax(-1) == theirs.argmax(-1))
        losses.append(Loss(sample.origin, tensor.name, float(error), same.size, int(same.sum())))
    return max(losses, key=lambda loss: loss.relative_l2, default=None)
