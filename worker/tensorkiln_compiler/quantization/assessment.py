"""The stage that measures a finished library against the float model: accuracy, size and time."""

from __future__ import annotations

import statistics
from dataclasses import replace
from functools import partial

from tensorkiln.contract.problem import Diagnostic
from tensorkiln.contract.report import Baseline, Quantization
from tensorkiln.contract.spec import EIGHT_BIT_PRECISIONS, Precision
from tensorkiln_compiler import cpu_lock
from tensorkiln_compiler.execution.executor import Executor
from tensorkiln_compiler.profiling.turns import time_in_turns
from tensorkiln_compiler.quantization.accuracy import HeldOut, achieved
from tensorkiln_compiler.quantization.samples import samples_for
from tensorkiln_compiler.quantization.search import not_met
from tensorkiln_compiler.stages.context import Context
from tensorkiln_compiler.stages.values import Built
from tensorkiln_compiler.stages.variants import rebuilt, variant
from tensorkiln_compiler.verify.inputs import typical_inputs

_NOTABLE_ERROR, _NOTABLY_SLOWER = 0.1, 1.05
_QUIET_PATIENCE_SECONDS = 2


def assess(context: Context, built: Built) -> Built:
    request, summary, model = context.request, context.report.quantization, built.model
    assert summary is not None
    is_eight = summary.precision in EIGHT_BIT_PRECISIONS
    held_out = HeldOut(model, samples_for(model.signature, request, is_eight))
    with cpu_lock.compiling(request.cpu_lock):
        if context.runs_here:
            summary.outputs = held_out.measure(Executor(context.library).run)
        else:
            with variant(context, built, model.module_for_cpu(), for_cpu=True) as (twin, _):
                summary.outputs = held_out.measure(Executor(twin.library).run)
    summary.on_target = context.runs_here
    if guard := summary.guard:
        summary.achieved = achieved(summary.outputs, guard)
        if not guard.holds(summary.achieved):
            raise not_met(guard, summary.achieved, "in the finished library")
    context.report.diagnostics += _cost(summary)
    if summary.precision != "model" and request.spec.weights == "embedded":
        rest = context.backend.eight_bits(summary.precision).rest if is_eight else "model"
        summary.baseline = _baseline(context, built, rest)
        context.report.diagnostics += _slowness(summary)
    return built


def _baseline(context: Context, built: Built, precision: Precision) -> Baseline:
    """What the user would build otherwise."""
    request = context.request
    with cpu_lock.compiling(request.cpu_lock):
        model = replace(built.model.planned({}, False), kept=built.model.kept)
        with rebuilt(context, model, records=built.records, precision=precision) as (twin, _):
            baseline = Baseline(precision=precision, size=twin.library.stat().st_size)
            libraries = [context.library, twin.library] if context.runs_here else []
            executors = list(map(Executor, libraries))
    if executors:
        inputs, _ = typical_inputs(built.model, request)
        with cpu_lock.alone(request.cpu_lock, _QUIET_PATIENCE_SECONDS), request.measuring():
            timings = time_in_turns([partial(each.time_calls, inputs) for each in executors])
        baseline.library_ms, baseline.ms = (1e3 * statistics.median(x.times) for x in timings)
        baseline.unreliable = any(each.is_disturbed for each in timings)
    return baseline


def _cost(summary: Quantization) -> list[Diagnostic]:
    worst = summary.worst_output
    if worst is None:
        return []
    is_notable = worst.relative_l2 > _NOTABLE_ERROR and summary.guard is None
    return [
        Diagnostic(
            code="precision_cost",
            severity="warning" if is_notable else "info",
            stage="assess",
            message=f"On {summary.held_out_samples} held-out samples, output {worst.name!r} "
            f"differs from the float model by {worst.relative_l2:.1e} (relative L2), with a "
            f"cosine of {worst.cosine:.5f} and the same top entry in {worst.top1:.1%} of its rows.",
            fix=f"{'Tighten' if summary.guard else 'Set'} `accuracy` to keep more layers in float.",
        )
    ]


def _slowness(summary: Quantization) -> list[Diagnostic]:
    other = summary.baseline
    if not (other and other.ms and other.library_ms) or other.unreliable:
        return []
    if other.library_ms <= _NOTABLY_SLOWER * other.ms:
        return []
    return [
        Diagnostic(
            code="slower_than_float",
            severity="warning",
            stage="assess",
            message=f"In {summary.precision} a call takes {other.library_ms:.4g} ms, and "
            f"{other.spell()} only {other.ms:.4g} ms.",
            fix=f'Set "precision" to "{other.precision}", unless the smaller file matters more.',
        )
    ]
