"""Runs a list of stages, and turns whatever stops one into the report's error."""

from __future__ import annotations

import gc
import logging
import resource
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tensorkiln.contract.problem import Diagnostic, KilnError, Problem
from tensorkiln.contract.report import Report, StageTime
from tensorkiln.contract.spec import Tuning
from tensorkiln_compiler import cpu_lock
from tensorkiln_compiler.request import FILES_FOLDER, LIBRARY_NAME, Listener, Request
from tensorkiln_compiler.schedules.choice import Choice, summary
from tensorkiln_compiler.stages import listings
from tensorkiln_compiler.stages.context import Context
from tensorkiln_compiler.stages.values import StageValue
from tensorkiln_compiler.tuning.blame import records_dropped, tuned_choices
from tensorkiln_compiler.tuning.starting import with_starting_records

_log = logging.getLogger(__name__)


class Stage(NamedTuple):
    name: str
    # Takes what the stage before it gave.
    run: Callable[[Context, Any], StageValue]
    # Its usual share of an untuned build's time.
    share: float


def run_build(
    stages_for: Callable[[Request], Sequence[Stage]], request: Request, listener: Listener | None
) -> Report:
    context = Context(with_starting_records(request), listener)
    done, suspects = _run_stages(stages_for(context.request), context, 0)
    if suspects:
        context = _without_records(stages_for, context, suspects, done)
    context.report.memory.build_peak_bytes = (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    )
    return context.report


def _without_records(
    stages_for: Callable[[Request], Sequence[Stage]],
    failed: Context,
    suspects: Sequence[Choice],
    start: float,
) -> Context:
    """Builds again from the rules alone. If that fails too, the records were not at fault."""
    request, failure = failed.request, failed.report.error
    assert failure is not None
    spec = request.spec.model_copy(update={"tuning": Tuning(mode="off")})
    with tempfile.TemporaryDirectory(dir=request.folder) as folder:
        changes = {"spec": spec, "folder": Path(folder), "records": []}
        context = Context(request.model_copy(update=changes), failed.listener)
        _run_stages(stages_for(context.request), context, start)
        shutil.rmtree(request.folder / FILES_FOLDER, ignore_errors=True)
        for name in (LIBRARY_NAME, FILES_FOLDER):
            if Path(folder, name).exists():
                # Landlock before Linux 5.19 refuses a rename across folders, and this then copies.
                shutil.move(Path(folder, name), request.folder / name)
    if not context.report.error:
        context.report.diagnostics.append(records_dropped(suspects, request, failure))
    return context


def _run_stages(
    stages: Sequence[Stage], context: Context, start: float
) -> tuple[float, list[Choice]]:
    """Progress goes from `start` to 1. Gives how far it came and, after a failure that tuning
    records may have caused, the choices that they made."""
    request, report, value, suspects = context.request, context.report, StageValue(), []
    unit, done = (1 - start) / sum(stage.share for stage in stages), start
    for stage in stages:
        value = _run_stage(stage, context, value, done, stage.share * unit)
        done += stage.share * unit
        if report.error:
            if _may_be_the_records(report.error, context):
                suspects = tuned_choices(value.chosen(), request)
            context.library.unlink(missing_ok=True)
            report.artifact = None
            break
        if request.spec.weights == "separate":
            gc.collect()  # Cycles among a stage's objects would keep their copy of the weights.
        if request.spec.dump_ir:
            listings.write_ir(request, len(report.stages), stage.name, value.listing())
    if value.chosen():
        listings.write_sources(context, value.chosen())
    return done, suspects


def _may_be_the_records(error: Problem, context: Context) -> bool:
    if error.stage == "verify" and error.code == "verification_failed":
        return context.runs_here
    return error.stage == "build" or (error.stage, error.code) == ("verify", "compiler_error")


def _run_stage(
    stage: Stage, context: Context, value: StageValue, start: float, width: float
) -> StageValue:
    """Gives the value that it got, if the stage fails."""
    name, began, report = stage.name, time.perf_counter(), context.report
    context.advance = lambda part, text: context.listener.progress(name, start + width * part, text)
    context.advance(0, "")
    try:
        # These take the lock themselves, for each build and each measurement.
        has_own_lock = name in ("tune", "assess", "profile")
        with cpu_lock.compiling(None if has_own_lock else context.request.cpu_lock):
            value = stage.run(context, value)
    except KilnError as error:
        report.error = error.problem
        report.diagnostics += error.diagnostics
    except Exception as error:
        _log.exception("The %s stage failed", name)
        report.error = KilnError(
            "compiler_error",
            f"The compiler failed in the {name} stage: {summary(error)}",
            "This is a fault in TensorKiln or TVM. Report it with this job's log; other "
            '"shapes" or another exporter may avoid it meanwhile.',
            status=500,
        ).problem
    seconds = round(time.perf_counter() - began, 4)
    report.stages.append(
        StageTime(name=name, seconds=seconds, status="failed" if report.error else "ok")
    )
    if problem := report.error:
        problem.stage = name
        if not any(item.severity == "error" for item in report.diagnostics):
            report.diagnostics.append(
                Diagnostic(
                    code=problem.code,
                    severity="error",
                    stage=name,
                    message=problem.detail,
                    fix=problem.fix,
                )
            )
    context.listener.snapshot(report)
    return value
