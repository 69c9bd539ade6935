"""Compares every output of a library with the original's, on each set of inputs in turn."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from tensorkiln.contract.report import Verification
from tensorkiln_compiler.frontends.model import ImportedModel, Runner
from tensorkiln_compiler.frontends.samples import Sample, given_samples
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.request import Request
from tensorkiln_compiler.verify.compare import tolerance_for
from tensorkiln_compiler.verify.comparison import Comparison, Mismatch, holds_nan
from tensorkiln_compiler.verify.inputs import example_sample, seeded_sample, typical_sizes
from tensorkiln_compiler.verify.remarks import remarks, spell
from tensorkiln_compiler.verify.sizes import Ranges, Survey
from tensorkiln_compiler.verify.stepwise import Stepwise

# Further seeded inputs, while an output has had one value only.
_FURTHER_SEEDS = 2


def verify_runner(
    run: Runner,
    model: ImportedModel,
    request: Request,
    kernels: Sequence[FusedKernel] = (),
    stepwise: Stepwise | None = None,
    on_failure: Callable[[Sample], None] = lambda sample: None,
    on_success: Callable[[Comparison], None] = lambda comparison: None,
) -> Verification:
    """`kernels` tell what other sizes would cost. `on_failure` gets the inputs of a mismatch."""
    tolerance = tolerance_for(model.traits, request.spec.precision)
    comparison = Comparison(model, run, tolerance, stepwise)
    result = Verification(status="passed")
    try:
        notes = _compare_all(comparison, list(given_samples(model.signature, request)), kernels)
    except Mismatch as mismatch:
        on_failure(mismatch.sample)
        result.status, result.runs = "failed", [mismatch.record]
        result.reason = f"On {spell(mismatch.sample)}, {mismatch.finding}."
    else:
        if not comparison.matched:
            return Verification(status="not_run", reason=_why_not_run(comparison, request))
        result.reason = " ".join([*remarks(comparison, request.spec.precision), *notes]) or None
        on_success(comparison)
    result.runs[:0] = [record for _, record in comparison.matched]
    result.reference = " and ".join(reference.name for reference in comparison.references)
    return result


def _compare_all(
    comparison: Comparison, given: list[Sample], kernels: Sequence[FusedKernel]
) -> list[str]:
    """Gives a note for each thing that could not be compared."""
    model, notes = comparison.model, []
    ranges, typical = Ranges(model), typical_sizes(model.signature)
    if not given:
        _compare_seeded(comparison, ranges, typical)
    for number, sample in enumerate(given, 1):
        known = len(comparison.rejections)
        if not comparison.on(sample):
            which = f"set {number} of " * (len(given) > 1)
            why = comparison.rejections[known]
            notes.append(f"The original does not run on {which}the given inputs: {why}")
    if example := example_sample(model):
        if not ranges.takes(example.dims):  # The spec has narrowed the sizes.
            example = example_sample(model, typical)
        if example and not _is_same(example, given) and not comparison.on(example):
            notes.append("The original does not run on the example in its file.")
    for sample, _ in list(comparison.matched):
        if holds_nan(sample):
            arrays = [np.where(x == x, x, x.dtype.type(0)) for x in sample.arrays]
            comparison.on(replace(sample, arrays=arrays))
    if comparison.matched and model.signature.dims:
        seen = [sample.dims for sample, _ in comparison.matched]
        survey = Survey(model, kernels, seen, comparison.at)
        survey.run()
        notes += survey.gaps()
    for seed in range(1, _FURTHER_SEEDS + 1):
        if comparison.constants and not given and model.signature.inputs:
            comparison.on(seeded_sample(model, comparison.matched[0][0].dims, seed=seed))
    comparison.settle()
    return notes


def _compare_seeded(comparison: Comparison, ranges: Ranges, typical: dict[str, int]) -> None:
    """At the first sizes that suit the original. Failing that, where it at least runs."""
    if any(comparison.at(sizes) for sizes in chain([typical], ranges.others(typical))):
        return
    comparison.settle()
    for sizes in chain([typical], ranges.others(typical)):
        if any(map(comparison.against, comparison.expectations(sizes))):
            return


def _is_same(example: Sample, given: list[Sample]) -> bool:
    return any(all(map(np.array_equal, example.arrays, each.arrays)) for each in given)


def _why_not_run(comparison: Comparison, request: Request) -> str:
    inputs = "the given inputs" if request.inputs else "seeded inputs"
    rejection, advice = comparison.rejections[0], "Give sample inputs that it accepts."
    if "NOT_IMPLEMENTED" in rejection:
        advice = "If it was prepared for a GPU, upload the model from before it was optimized."
    return f"The original model does not run on {inputs}: {rejection} {advice}"
