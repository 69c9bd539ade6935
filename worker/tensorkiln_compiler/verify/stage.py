"""The stage that fails a build whose library does not match the original model."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from tensorkiln.contract.problem import Diagnostic, KilnError
from tensorkiln.contract.report import Verification
from tensorkiln.loading.c_entry import EntryError, Status
from tensorkiln.targets.levels import older_levels
from tensorkiln_compiler.execution.executor import Executor
from tensorkiln_compiler.frontends.samples import Sample
from tensorkiln_compiler.stages.context import Context
from tensorkiln_compiler.stages.values import Built
from tensorkiln_compiler.stages.variants import variant, variant_runner
from tensorkiln_compiler.tuning.blame import tuned_choices
from tensorkiln_compiler.verify.compare import tolerance_for
from tensorkiln_compiler.verify.comparison import Comparison
from tensorkiln_compiler.verify.decoding import verify_steps
from tensorkiln_compiler.verify.departure import first_departure
from tensorkiln_compiler.verify.host_check import write_check
from tensorkiln_compiler.verify.library import verify_runner
from tensorkiln_compiler.verify.remarks import not_verified, precision_cost
from tensorkiln_compiler.verify.stepwise import Stepwise

OnFailure = Callable[[Sample], None]


def verify(context: Context, built: Built) -> Built:
    request, report = context.request, context.report
    absent = f"This worker has no {request.target.name}"
    absent += " that suits the model" * context.runs_here
    mismatches: list[Sample] = []
    if request.spec.verify == "off":
        report.verification = Verification(reason='The spec has "verify": "off".')
    elif library := _open_here(context):
        report.verification = _on_device(context, built, library, False, mismatches.append, context)
    elif request.spec.verify == "require":
        fix = 'Start a worker on that hardware, or set "verify" to "auto".'
        raise KilnError("verification_needs_hardware", f"{absent} to verify on.", fix)
    else:
        report.verification = _graph_only(context, built, absent, mismatches.append)
    if report.verification.status == "failed":
        context.listener.snapshot(report)
        found = _locate_fault(context, built, mismatches[-1]) if built.model.trace else []
        findings = " ".join([str(report.verification.reason), *[each.message for each in found]])
        raise KilnError(
            "verification_failed",
            f"The library does not match the original model. {findings}",
            'If "precision" is lowered, set `accuracy`, which keeps the layers at fault in float, '
            "or build without it. Otherwise this is a fault in "
            "TensorKiln: report it with this job's report.",
            diagnostics=found,
        )
    if report.verification.status == "not_run" and request.spec.verify != "off":
        report.diagnostics.append(not_verified(report.verification))
    if not request.measures_accuracy:
        report.diagnostics += precision_cost(report.verification, request.spec.precision)
    return built


def _open_here(context: Context) -> Executor | None:
    """None if it cannot run here. Only the library knows what it needs of a device."""
    try:
        return Executor(context.library) if context.runs_here else None
    except EntryError as error:
        if error.status != Status.WRONG_HARDWARE:
            raise
        context.report.diagnostics.append(_beyond_device(str(error)))
        context.runs_here = False
        return None


def _beyond_device(message: str) -> Diagnostic:
    fix = "Check the library on a device that can run it, with `tensorkiln verify`."
    code = "beyond_device"
    return Diagnostic(code=code, severity="warning", stage="verify", message=message, fix=fix)


def _on_device(
    context: Context,
    built: Built,
    library: Executor,
    for_cpu: bool,
    on_failure: OnFailure,
    job: Context,
) -> Verification:
    """`job` is the build that gets the check for hosts."""
    model, request = built.model, context.request
    stepwise = None
    if model.trace_pins:
        stepwise = Stepwise(
            partial(model.trace_pins, for_cpu),
            partial(variant_runner, context, built, for_cpu, True),
            tolerance_for(model.traits, request.spec.precision),
        )

    def compare(executor: Executor, on_success: Callable[[Comparison], None]) -> Verification:
        if model.signature.kv_cache:
            return verify_steps(executor, model, request, on_success)
        run, kernels = executor.run, built.kernels
        return verify_runner(run, model, request, kernels, stepwise, on_failure, on_success)

    def keep(comparison: Comparison) -> None:
        write_check(job, comparison)
        if comparison.loss:
            job.report.diagnostics.append(comparison.loss.describe(request.spec.weight_precision))

    result = compare(library, keep)
    for number, level in enumerate(older_levels(request.target), 1):
        if result.status == "passed":
            other = compare(Executor(context.library, number), lambda comparison: None)
            if other.status != "passed":
                result, other.reason = other, f"With the kernels for {level.name}: {other.reason}"
    result.device = context.device_name
    return result


def _graph_only(context: Context, built: Built, absent: str, on_failure: OnFailure) -> Verification:
    """Builds the same model for this machine's CPU, and verifies that."""
    with variant(context, built, built.model.module_for_cpu(), for_cpu=True) as twin:
        result = _on_device(*twin, Executor(twin[0].library), True, on_failure, context)
    if result.status == "passed":
        note = f"{absent}, so the library was not run. The same graph matched on the CPU."
        result.status, result.reason = "graph_only", " ".join(filter(None, [note, result.reason]))
    return result


def _locate_fault(context: Context, built: Built, sample: Sample) -> list[Diagnostic]:
    # A build without the records comes first, and looks for the node if it fails too.
    if context.runs_here and tuned_choices(built.choices, context.request):
        return []
    for_cpu = not context.runs_here
    runner = partial(variant_runner, context, built, for_cpu, False)
    found = first_departure(built.model, context.request, sample, runner, for_cpu)
    return [found] if found else []
