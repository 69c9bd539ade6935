"""The stage that times a verified library, whole and kernel by kernel, beside the original."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

import numpy as np
import tvm

from tensorkiln.contract.problem import Diagnostic
from tensorkiln.contract.report import Kernel, Latency
from tensorkiln_compiler.backends.lift_workspaces import SUFFIX
from tensorkiln_compiler.execution.executor import Executor
from tensorkiln_compiler.execution.libraries import LoadedLibrary
from tensorkiln_compiler.execution.timing import time_calls
from tensorkiln_compiler.frontends.model import Reference
from tensorkiln_compiler.profiling.advice import assess
from tensorkiln_compiler.schedules.choice import summary
from tensorkiln_compiler.stages.context import Context
from tensorkiln_compiler.stages.values import Built
from tensorkiln_compiler.verify.inputs import typical_inputs

_MODEL_SECONDS = 0.3
# The original runtime is timed on the CPU, where more work than this takes seconds.
_REFERENCE_FLOPS = 1e11


def profile(context: Context, built: Built) -> Built:
    request, report = context.request, context.report
    if not context.runs_here or report.verification.status != "passed":
        return built
    inputs, dims = typical_inputs(built.model, request)
    try:
        with request.measuring():
            library = Executor(request.target).load(context.library)
            times = library.time_calls(inputs, _MODEL_SECONDS)
            _time_kernels(library, inputs, report.kernels)
            del library  # Its weights need not lie beside the original's.
            report.latency = _latency(times, context.device_name, dims)
            report.latency.reference_ms = _time_reference(
                built.model.reference, inputs, report.kernels
            )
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


def _time_kernels(
    library: LoadedLibrary, inputs: Sequence[np.ndarray], kernels: Sequence[Kernel]
) -> None:
    by_name = {kernel.name + end: kernel for kernel in kernels for end in ("", SUFFIX)}
    for name, seconds in library.time_kernels(inputs, by_name.__contains__).items():
        by_name[name].time_us = round(seconds * 1e6, 3)
    total = sum((kernel.time_us or 0) * kernel.calls for kernel in kernels)
    for kernel in kernels:
        if kernel.time_us:
            kernel.share = round(kernel.time_us * kernel.calls / total, 4)


def _latency(times: Sequence[float], device: str, dims: dict[str, int]) -> Latency:
    median, least = (round(f(times) * 1e3, 4) for f in (statistics.median, min))
    return Latency(median_ms=median, min_ms=least, runs=len(times), device=device, dims=dims)


def _time_reference(
    reference: Reference, inputs: Sequence[np.ndarray], kernels: Sequence[Kernel]
) -> float | None:
    """Milliseconds in the model's original runtime."""
    if sum((kernel.flops or 0) * kernel.calls for kernel in kernels) > _REFERENCE_FLOPS:
        return None
    reference = reference.for_timing()
    reference.run(inputs)
    times = time_calls(lambda: reference.run(inputs), tvm.cpu(), _MODEL_SECONDS)
    # Its best time: its threads suffer most from a busy worker, which would flatter the library.
    return round(min(times) * 1e3, 4)
