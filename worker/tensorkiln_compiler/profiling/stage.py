"""The stage that times a verified library, whole and kernel by kernel, beside the original."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np

from tensorkiln.contract.problem import Diagnostic
from tensorkiln.contract.report import Kernel, Latency
from tensorkiln.contract.speed import latency_of
from tensorkiln_compiler import cpu_lock
from tensorkiln_compiler.backends.lift_workspaces import SUFFIX
from tensorkiln_compiler.execution.executor import Executor
from tensorkiln_compiler.execution.timing import time_calls
from tensorkiln_compiler.frontends.model import Reference
from tensorkiln_compiler.frontends.samples import given_files, given_samples
from tensorkiln_compiler.ir.anchor import find_anchor
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.operators import CachedAttention
from tensorkiln_compiler.profiling.advice import assess
from tensorkiln_compiler.profiling.turns import Side, time_in_turns, wait_for_own_threads
from tensorkiln_compiler.schedules.choice import summary
from tensorkiln_compiler.stages.context import Context, digest
from tensorkiln_compiler.stages.values import Built
from tensorkiln_compiler.verify.inputs import typical_inputs

_QUIET_PATIENCE_SECONDS = 2
# With more bytes of weights, the library is unloaded before the original is timed.
_WEIGHTS_HELD_TWICE = 256 << 20
# The original runtime is timed on the CPU, where more work than this takes seconds.
_REFERENCE_FLOPS = 1e11
_WHOLE_CACHE = Diagnostic(
    code="attention_not_fused",
    severity="warning",
    stage="profile",
    message="No kernel for a cache fits this model's attention on this target, so each token "
    "may read and copy the whole cache. The results are not affected.",
    fix="Keep `kv_cache.max_length` no larger than you need.",
)


def profile(context: Context, built: Built) -> Built:
    request, report = context.request, context.report
    cache = built.model.signature.kv_cache
    if cache and cache.tensors and not any(map(_reads_cache_in_place, built.kernels)):
        report.diagnostics.append(_WHOLE_CACHE)
    if not context.runs_here or report.verification.status != "passed":
        return built
    signature = built.model.signature
    samples = [(each.arrays, each.dims) for each in given_samples(signature, request)]
    names = [f"sha256:{digest(path)}" for path in given_files(request)]
    if signature.kv_cache or not samples:  # What is timed of a language model is its usual step.
        samples, names = [], ["seeded"]
    try:
        for (inputs, dims), name in zip(
            samples or [typical_inputs(built.model, request)], names, strict=True
        ):
            with cpu_lock.alone(request.cpu_lock, _QUIET_PATIENCE_SECONDS), request.measuring():
                latency = _measure(context, built.model.float_reference, inputs)
            latency.dims, latency.inputs = dims, name
            latency.input_values = sum(array.size for array in inputs)
            latency.depends_on_data = report.depends_on_data()
            report.latency = report.latency or latency
            report.latencies += [latency] * (len(samples) > 1)
    except Exception as error:  # The library is verified; a timing is not worth failing it for.
        message = f"Timing stopped with an error: {summary(error)}"
        fix = "Give sample inputs that the model accepts."
        report.diagnostics.append(
            Diagnostic(
                code="not_timed", severity="warning", stage="profile", message=message, fix=fix
            )
        )
    assess(report, request.spec, built.kernels)
    return built


def _reads_cache_in_place(kernel: FusedKernel) -> bool:
    anchor = find_anchor(kernel)
    return anchor is not None and isinstance(anchor.operator, CachedAttention)


def _measure(context: Context, reference: Reference, inputs: Sequence[np.ndarray]) -> Latency:
    report, library = context.report, Executor(context.library)
    flops = sum((kernel.flops or 0) * kernel.calls for kernel in report.kernels)
    # As it is run here, the original would copy its whole cache, and flatter the library.
    is_timed = flops <= _REFERENCE_FLOPS and not context.request.spec.kv_cache
    originals = [_timer(reference, inputs)] if is_timed else []
    together = (report.memory.weight_bytes or 0) <= _WEIGHTS_HELD_TWICE
    sides = [partial(library.time_calls, inputs), *(originals if together else ())]
    ours, *theirs = time_in_turns(sides)
    latency = latency_of(ours.times, context.device_name)
    latency.unreliable = ours.is_disturbed
    if report.latency is None:
        wait_for_own_threads()
        _time_kernels(library, inputs, report.kernels, 1e3 * latency.median_ms)
    del library, sides
    for timing in theirs or (time_in_turns(originals) if originals else ()):
        original = latency_of(timing.times, "")
        # Its best time: its threads suffer most from a busy worker, which would flatter ours.
        latency.reference_ms, latency.reference_spread_ms = original.min_ms, original.spread_ms
    return latency


def _timer(reference: Reference, inputs: Sequence[np.ndarray]) -> Side:
    """For the model's original runtime, which is set up in its first turn."""

    @cache
    def warmed() -> Callable[[], object]:
        call = partial(reference.for_timing().run, inputs)
        call()
        return call

    return lambda seconds: time_calls(warmed(), seconds)


def _time_kernels(
    library: Executor, inputs: Sequence[np.ndarray], kernels: Sequence[Kernel], call_us: float
) -> None:
    """If they add up to more than a call, as when the load has changed, they get their shares."""
    by_name = {kernel.name + end: kernel for kernel in kernels for end in ("", SUFFIX)}
    timed = library.time_kernels(inputs, by_name.__contains__)
    total_us = 1e6 * sum(seconds * by_name[name].calls for name, seconds in timed.items())
    for name, seconds in timed.items():
        kernel, share = by_name[name], 1e6 * seconds / (total_us or 1)
        kernel.time_us = round(share * min(total_us, call_us), 3)
        kernel.share = round(share * kernel.calls, 4)
