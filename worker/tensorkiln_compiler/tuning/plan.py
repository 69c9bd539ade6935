"""Decides which kernels take a stored record, which are tuned, and which keep the rule's pick."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

from tensorkiln.contract.hardware import SOFTWARE
from tensorkiln.contract.problem import Diagnostic
from tensorkiln.contract.records import RECORD_FORMAT, TuningRecord
from tensorkiln.contract.report import Report
from tensorkiln.targets import can_run, device_name
from tensorkiln_compiler.backends.registry import backend_for
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.request import Request
from tensorkiln_compiler.schedules.choice import Choice, Option, spaces
from tensorkiln_compiler.schedules.describe import unusable_record
from tensorkiln_compiler.tuning.search import Search
from tensorkiln_compiler.tuning.tuner import Tuner
from tensorkiln_compiler.tuning.usable import why_unusable
from tensorkiln_compiler.versions import tuning_toolchain


def choose_schedules(
    kernels: Sequence[FusedKernel],
    request: Request,
    report: Report,
    save: Callable[[TuningRecord], None],
    progress: Callable[[float, str], None],
) -> tuple[list[Choice], dict[str, Option]]:
    """A choice for each kernel, and by key the options that stored records gave."""
    target, tuning = request.target, request.spec.tuning
    backend, report.tuning.mode = backend_for(target), tuning.mode
    runs_here = can_run(target, request.hardware)
    device = device_name(target, request.hardware) if runs_here else target.name
    if request.spec.libraries:
        _allow_libraries(kernels, request, report)
    records = {} if tuning.mode == "off" else _best_records(kernels, request, report, device)
    stored = {key: Option(record.source, record.settings) for key, record in records.items()}
    preferred = dict(stored)
    if tuning.mode == "tune" and not runs_here:
        message = (
            f"No {target.name} is connected to this worker, so nothing was measured. The library "
            "was built from stored tuning records and default schedules."
        )
        _warn(report, "tuning_needs_hardware", message, "Start a worker on that hardware.")
    elif tuning.mode == "tune":
        own = {key: record for key, record in records.items() if record.device == device}
        searches = []
        for kernel in _tunable(kernels, request):
            record = own.get(kernel.key)
            # What an equal or larger budget has settled is not searched again.
            settled = record is not None and record.budget >= tuning.effort
            if not (record and settled and record.kernel == kernel.key):
                default = Choice(kernel, backend).option
                searches.append(Search.start(kernel, target, default, record, settled))
        if searches:
            Tuner(request, searches, report.tuning, save, progress).run()
            _check_outcome(report)
        elif not any(kernel.key in own for kernel in kernels):
            message = "This model has no kernel that can be tuned."
            _warn(report, "tuning_measured_nothing", message, "Leave the tuning budget out.")
        for search in (search for search in searches if search.is_measured):
            preferred[search.kernel.key] = search.best
            if stored.get(search.kernel.key) != search.best:
                stored.pop(search.kernel.key, None)
    choices = [
        Choice(kernel, backend, [preferred[kernel.key]] if kernel.key in preferred else [])
        for kernel in kernels
    ]
    return choices, stored


def note_records_used(report: Report, records: Sequence[TuningRecord], request: Request) -> None:
    """Puts in the report the records that would build the same library again. Later ones win."""
    chosen = {kernel.key: (kernel.source, kernel.settings) for kernel in report.kernels}
    chosen = {key.removesuffix("-libraries"): option for key, option in chosen.items()} | chosen
    scope = (request.target.key, tuning_toolchain())
    used = {
        record.kernel: record
        for record in records
        if (record.target, record.toolchain) == scope
        and chosen.get(record.kernel) == (record.source, record.settings)
    }
    report.tuning.records = list(used.values())
    if request.spec.tuning.records_from and len(used) < len(records):
        message = (
            f"{len(records) - len(used)} of the {len(records)} records of job "
            f"{request.spec.tuning.records_from} do not apply, so this is not the same library."
        )
        _warn(report, "records_not_applied", message, "Use that job's model, spec and toolchain.")


def _allow_libraries(kernels: Sequence[FusedKernel], request: Request, report: Report) -> None:
    backend = backend_for(request.target)
    if refusal := backend.without_libraries(request.hardware):
        _warn(report, "libraries_unused", *refusal)
        return
    for kernel in kernels:
        kernel.libraries = True
        kernel.libraries = any(space[0].is_vendor for space in spaces(kernel, backend))


def _best_records(
    kernels: Sequence[FusedKernel], request: Request, report: Report, device: str
) -> dict[str, TuningRecord]:
    """One record for each kernel: this device's, or else the most searched of its architecture."""
    scope = (RECORD_FORMAT, request.target.key, tuning_toolchain())
    by_key: dict[str, list[TuningRecord]] = defaultdict(list)
    for record in sorted(
        request.records, key=lambda r: (r.device == device, r.trials, -r.seconds, r.device)
    ):
        is_telling = record.device == device or not record.device.endswith(SOFTWARE)
        if (record.format, record.target, record.toolchain) == scope and is_telling:
            by_key[record.kernel].insert(0, record)
    best = {}
    for key, kernel in {kernel.key: kernel for kernel in kernels}.items():
        for record in (r for name in kernel.keys(kernel.libraries) for r in by_key[name]):
            reason = why_unusable(kernel, request.target, Option(record.source, record.settings))
            if reason is None:
                best[key] = record
                break
            report.diagnostics.append(unusable_record(kernel, record.kernel, reason))
    return best


def is_tunable(kernel: FusedKernel) -> bool:
    has_sizes = all(symbol.name in kernel.sizes for symbol in kernel.symbols)
    return bool(kernel.flops) and not kernel.is_scheduled and has_sizes


def _tunable(kernels: Sequence[FusedKernel], request: Request) -> list[FusedKernel]:
    """This job's part of the kernels, each once."""
    distinct = {kernel.key: kernel for kernel in kernels if is_tunable(kernel)}
    index, parts = request.part
    return sorted(distinct.values(), key=lambda kernel: (-kernel.flops, kernel.key))[index::parts]


def _check_outcome(report: Report) -> None:
    summary = report.tuning
    reasons = "; ".join(f"{count} x {reason}" for reason, count in summary.failures.items())
    if summary.trials == summary.failed:
        cause = f"all {summary.trials} trials failed ({reasons})" if reasons else "no trial ran"
        message = f"Tuning measured nothing: {cause}. The library has the untuned schedules."
        fix = "Give a larger budget, and see the job's log for what each trial did."
        _warn(report, "tuning_measured_nothing", message, fix)
    elif summary.failed > 0.1 * summary.trials:
        message = f"{summary.failed} of {summary.trials} trials gave no measurement: {reasons}."
        _warn(report, "tuning_trials_failed", message, "Check that the worker is not overloaded.")


def _warn(report: Report, code: str, message: str, fix: str) -> None:
    report.diagnostics.append(
        Diagnostic(code=code, severity="warning", stage="tune", message=message, fix=fix)
    )
