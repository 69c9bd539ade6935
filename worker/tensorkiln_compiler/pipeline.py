"""What happens to a model: the stages, as one flat list."""

# ruff: noqa: E402
from __future__ import annotations

from tensorkiln_compiler.targets import import_tvm_without_cuda

import_tvm_without_cuda()

import gc
import hashlib
import logging
import resource
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path

import tvm

from tensorkiln.contract.problem import Diagnostic, KilnError
from tensorkiln.contract.recipe import Recipe
from tensorkiln.contract.records import TuningRecord
from tensorkiln.contract.report import (
    Artifact,
    ModelInfo,
    Report,
    Signature,
    StageTime,
    Verification,
)
from tensorkiln.contract.spec import Tuning
from tensorkiln.targets import can_run, device_name, resolve
from tensorkiln_compiler import cpu_lock, frontends
from tensorkiln_compiler.backends.cuda.stage_inputs import stage_inputs
from tensorkiln_compiler.frontends.model import ImportedModel, Runner, SeparateWeights
from tensorkiln_compiler.frontends.samples import Sample, given_sample
from tensorkiln_compiler.ir.kernel import Kernel, find_kernels
from tensorkiln_compiler.ir.replaceable import Replaceable
from tensorkiln_compiler.packaging.assemble import Assembly
from tensorkiln_compiler.packaging.lower_to_vm import allows_cuda_graph
from tensorkiln_compiler.passes import sequence
from tensorkiln_compiler.passes.fuse_kernels import fuse_kernels
from tensorkiln_compiler.passes.lower_precision import precision_cost
from tensorkiln_compiler.passes.program import Program
from tensorkiln_compiler.passes.separate_weights import store_weights
from tensorkiln_compiler.profiling import kernels as profiling
from tensorkiln_compiler.request import FILES_FOLDER, LIBRARY_NAME, Listener, Request
from tensorkiln_compiler.schedules.choice import Choice, Option, summary
from tensorkiln_compiler.schedules.describe import describe_kernels
from tensorkiln_compiler.stages import listings
from tensorkiln_compiler.targets import to_tvm
from tensorkiln_compiler.tuning.blame import records_dropped, tuned_choices
from tensorkiln_compiler.tuning.plan import choose_schedules, note_records_used
from tensorkiln_compiler.tuning.starting import with_starting_records
from tensorkiln_compiler.verify import typical_inputs
from tensorkiln_compiler.verify.compare import tolerance_for
from tensorkiln_compiler.verify.departure import first_departure
from tensorkiln_compiler.verify.library import load_runner, read_weights, verify_runner
from tensorkiln_compiler.verify.remarks import not_verified
from tensorkiln_compiler.verify.stepwise import Stepwise
from tensorkiln_compiler.versions import toolchain

_log = logging.getLogger(__name__)


class Build:
    """What one stage leaves for the next."""

    model: ImportedModel
    program: Program
    module: tvm.IRModule
    kernels: list[Kernel]
    choices: list[Choice]
    stored: dict[str, Option]

    def __init__(self, request: Request, listener: Listener) -> None:
        self.request, self.listener = request, listener
        self.library = request.folder / LIBRARY_NAME
        self.cuda_graph = False
        self.weights: SeparateWeights | None = None
        self.recipe = Recipe()
        self.records = list(request.records)
        self.mismatches: list[Sample] = []
        self.suspects: list[Choice] = []
        """After a failure that tuning records may have caused, the choices that they made."""
        self.advance: Callable[[float, str], None] = lambda fraction, message: None
        """Tells how far the current stage has come."""
        size = request.model.stat().st_size
        self.report = Report(
            model=ModelInfo(name=request.model_name, sha256=_digest(request.model), size=size),
            target=request.target,
            diagnostics=list(request.target.repairs),
            toolchain=toolchain(),
        )

    @property
    def device(self) -> tvm.runtime.Device | None:
        """Where the library can run on this machine."""
        if not can_run(self.request.target, self.request.hardware):
            return None
        kind = self.request.target.kind
        return tvm.device("cpu" if kind == "llvm" else kind)

    @property
    def device_name(self) -> str:
        return device_name(self.request.target, self.request.hardware)


def import_model(build: Build) -> None:
    build.model = frontends.import_model(build.request, build.report.model)
    build.report.signature = build.model.signature
    build.report.diagnostics += build.model.diagnostics
    build.report.memory.weight_bytes = build.report.model.weight_bytes
    given_sample(build.model.signature, build.request)  # Refuses unfit inputs before the long work.
    build.module = build.model.module
    if build.model.weights:  # The model would hold a copy of the weights to the end.
        build.weights, build.model.weights = build.model.weights, None
        build.model.module = tvm.IRModule()


def inspect(build: Build) -> None:
    request, report = build.request, build.report
    found = frontends.inspect_model(request.model, report.model, request.folder, request.limits)
    report.signature = Signature(inputs=found.inputs, outputs=found.outputs)
    report.diagnostics += found.unsupported


def normalize(build: Build) -> None:
    named = build.weights.params.values() if build.weights else ()
    build.program = Program(build.module, [Replaceable.weight(*each) for each in named])
    sequence.normalize(build.program)


def optimize(build: Build) -> None:
    sequence.optimize(build.program, build.request.target, build.request.spec.precision)


def legalize(build: Build) -> None:
    target, dims = build.request.target, build.model.signature.dims
    module, nodes = fuse_kernels(build.program.to_module(), to_tvm(target), build.program.origins)
    weights, separate = build.program.weights, build.weights
    del build.program
    if separate:
        files = build.request.folder / FILES_FOLDER
        module, stored, build.recipe = store_weights(module, weights, separate, files)
        build.model.signature.weights, build.weights = stored, None
    # A graph would replay the addresses of the first call's weights, whatever later calls pass.
    build.cuda_graph = target.kind == "cuda" and not separate and allows_cuda_graph(module, dims)
    build.module = stage_inputs(module) if build.cuda_graph else module
    sizes = {name: size.typical for name, size in dims.items() if size.typical}
    build.kernels = find_kernels(build.module, sizes, nodes)
    if target.kind == "cuda" and (unbounded := [n for n, size in dims.items() if not size.max]):
        build.report.diagnostics.append(
            Diagnostic(
                code="no_cuda_graph",
                severity="info",
                stage="legalize",
                message=f"Kernels are launched one by one, as {', '.join(unbounded)} has no bound.",
                fix='Give each symbol a "max" under "dims", and one CUDA graph runs the call.',
            )
        )


def schedule(build: Build) -> None:
    def save(record: TuningRecord) -> None:
        build.records.append(record)
        build.listener.record(record)

    build.choices, build.stored = choose_schedules(
        build.kernels, build.request, build.report, save, build.advance
    )
    describe_kernels(build.choices, build.stored, build.report)


def generate_code(build: Build) -> None:
    request, report = build.request, build.report
    signature = build.model.signature
    lowered, needs = Assembly(
        build.module,
        signature,
        request.target,
        build.library,
        request.cache,
        build.cuda_graph,
        build.model.traits.examples,
        build.recipe,
    ).build(build.choices)
    describe_kernels(build.choices, build.stored, report)
    note_records_used(report, build.records, request)
    report.memory.workspace_bytes = lowered.workspace_bytes
    report.artifact = Artifact(
        sha256=_digest(build.library),
        size=build.library.stat().st_size,
        needs=needs,
        cuda_graph=lowered.cuda_graph,
    )
    del build.module


def verify(build: Build) -> None:
    request, report = build.request, build.report
    absent = f"This worker has no {request.target.name}"
    if request.spec.verify == "off":
        report.verification = Verification(reason='The spec has "verify": "off".')
    elif build.device is not None:
        report.verification = _verify_on_device(build, for_cpu=False)
        report.verification.device = build.device_name
    elif request.spec.verify == "require":
        fix = 'Start a worker on that hardware, or set "verify" to "auto".'
        raise KilnError("verification_needs_hardware", f"{absent} to verify on.", fix)
    else:
        report.verification = _verify_graph(build, absent)
    if report.verification.status == "failed":
        build.listener.snapshot(report)
        # A build without the records comes first, and looks for the node if it fails too.
        build.suspects = tuned_choices(build.choices, request) if build.device is not None else []
        found = [fault] if not build.suspects and (fault := _locate_fault(build)) else []
        findings = " ".join([str(report.verification.reason), *[each.message for each in found]])
        raise KilnError(
            "verification_failed",
            f"The library does not match the original model. {findings}",
            'If "precision" is lowered, build without it. Otherwise this is a fault in '
            "TensorKiln: report it with this job's report.",
            diagnostics=found,
        )
    if report.verification.status == "not_run" and request.spec.verify != "off":
        report.diagnostics.append(not_verified(report.verification))
    report.diagnostics += precision_cost(report.verification, request.spec.precision)


def profile(build: Build) -> None:
    report, device = build.report, build.device
    if device is None or report.verification.status != "passed":
        return
    inputs, dims = typical_inputs(build.model, build.request)
    try:
        with build.request.measuring():
            times = profiling.profile_library(
                build.library, device, chain(inputs, read_weights(build.library)), report.kernels
            )
            report.latency = profiling.latency(times, build.device_name, dims)
            report.latency.reference_ms = profiling.time_reference(
                build.model.reference, inputs, report.kernels
            )
    except Exception as error:  # The library is verified; a timing is not worth failing it for.
        message = f"Timing stopped with an error: {summary(error)}"
        fix = "Give sample inputs that the model accepts."
        report.diagnostics.append(
            Diagnostic(
                code="not_timed", severity="warning", stage="profile", message=message, fix=fix
            )
        )
    profiling.assess(report, build.request.spec, build.kernels)


Stage = tuple[str, Callable[[Build], None], float]

# Each with its usual share of an untuned build's time.
STAGES: list[Stage] = [
    ("import", import_model, 0.15),
    ("normalize", normalize, 0.03),
    ("optimize", optimize, 0.02),
    ("legalize", legalize, 0.1),
    ("schedule", schedule, 0.05),
    ("build", generate_code, 0.45),
    ("verify", verify, 0.15),
    ("profile", profile, 0.05),
]
_TUNE: Stage = ("tune", schedule, 4.0)


def compile_model(request: Request, listener: Listener | None = None) -> Report:
    """Writes the library into `request.folder`. A failed build has `error` set in its report."""
    build = Build(with_starting_records(request), listener or Listener())
    done = _run_stages(build, 0)
    if build.suspects:
        build = _without_records(build, done)
    build.report.memory.build_peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    return build.report


def _without_records(failed: Build, start: float) -> Build:
    """Builds again from the rules alone. If that fails too, the records were not at fault."""
    request, failure = failed.request, failed.report.error
    assert failure is not None
    del failed.model  # Its references hold the weights.
    spec = request.spec.model_copy(update={"tuning": Tuning(mode="off")})
    # Under another path, as a process does not load a second library from the same one.
    with tempfile.TemporaryDirectory(dir=request.folder) as folder:
        changes = {"spec": spec, "folder": Path(folder), "records": []}
        build = Build(request.model_copy(update=changes), failed.listener)
        _run_stages(build, start)
        shutil.rmtree(request.folder / FILES_FOLDER, ignore_errors=True)
        for name in (LIBRARY_NAME, FILES_FOLDER):
            if Path(folder, name).exists():
                Path(folder, name).rename(request.folder / name)
    if not build.report.error:
        build.report.diagnostics.append(records_dropped(failed.suspects, request, failure))
    return build


def _run_stages(build: Build, start: float) -> float:
    """Progress goes from `start` to 1. Gives how far it came."""
    request = build.request
    tunes = request.spec.tuning.mode == "tune"
    stages = [_TUNE if tunes and stage[0] == "schedule" else stage for stage in STAGES]
    stages = [("import", inspect, 1.0)] if request.inspect else stages
    unit, done = (1 - start) / sum(weight for _, _, weight in stages), start
    for name, run, weight in stages:
        _run_stage(build, name, run, done, weight * unit)
        done += weight * unit
        if error := build.report.error:
            if name == "build" or (name == "verify" and error.code == "compiler_error"):
                build.suspects = tuned_choices(build.choices, request)
            build.library.unlink(missing_ok=True)
            build.report.artifact = None
            break
        if request.spec.weights == "separate":
            gc.collect()  # Cycles among a stage's objects would keep their copy of the weights.
        if request.spec.dump_ir:
            _dump_ir(build, name)
    if hasattr(build, "choices"):
        listings.write_sources(request, build.choices, build.report.kernels)
    return done


def preload() -> None:
    """Imports what a job needs without starting CUDA or threads, so that the caller may fork."""
    frontends.preload()
    toolchain()


def _run_stage(
    build: Build, name: str, run: Callable[[Build], None], start: float, width: float
) -> None:
    build.advance = lambda part, text: build.listener.progress(name, start + width * part, text)
    build.advance(0, "")
    began, report = time.perf_counter(), build.report
    try:
        # The tuner takes the lock itself, for each build and each measurement.
        with cpu_lock.compiling(None if name == "tune" else build.request.cpu_lock):
            run(build)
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
    build.listener.snapshot(report)


@contextmanager
def _rebuilt(
    build: Build, module: tvm.IRModule, for_cpu: bool, tuned: bool = False
) -> Iterator[Build]:
    """A build of another form of the model, in a scratch folder. `tuned` uses the same records."""
    request = build.request
    tuning = Tuning(mode="reuse" if tuned and request.spec.tuning.mode != "off" else "off")
    spec = request.spec.model_copy(update={"tuning": tuning, "weights": "embedded"})
    target = resolve("native", [request.hardware]) if for_cpu else request.target
    with tempfile.TemporaryDirectory(dir=request.folder) as folder:
        changes = {"target": target, "spec": spec, "folder": Path(folder), "records": build.records}
        twin = Build(request.model_copy(update=changes), Listener())
        twin.model, twin.module = build.model, module
        for stage in (normalize, optimize, legalize, schedule, generate_code):
            stage(twin)
        yield twin


def _runner(build: Build, for_cpu: bool, tuned: bool, module: tvm.IRModule) -> Runner:
    with _rebuilt(build, module, for_cpu, tuned) as twin:
        return load_runner(twin.library, twin.device)


def _verify_on_device(build: Build, for_cpu: bool) -> Verification:
    model, request = build.model, build.request
    stepwise = None
    if model.trace_quantizers:
        stepwise = Stepwise(
            partial(model.trace_quantizers, for_cpu),
            partial(_runner, build, for_cpu, True),
            tolerance_for(model.traits, request.spec.precision),
        )
    run = load_runner(build.library, build.device)
    return verify_runner(run, model, request, build.kernels, stepwise, build.mismatches.append)


def _locate_fault(build: Build) -> Diagnostic | None:
    for_cpu = build.device is None
    runner = partial(_runner, build, for_cpu, False)
    return first_departure(build.model, build.request, build.mismatches[-1], runner, for_cpu)


def _dump_ir(build: Build, stage: str) -> None:
    if hasattr(build, "module"):  # It goes once the library is built.
        module = build.program.to_module() if hasattr(build, "program") else build.module
        number, choices = len(build.report.stages), getattr(build, "choices", ())
        listings.write_ir(build.request, number, stage, module, choices)


def _verify_graph(build: Build, absent: str) -> Verification:
    """Builds the same model for this machine's CPU, and verifies that."""
    with _rebuilt(build, build.model.module_for_cpu(), for_cpu=True) as twin:
        result = _verify_on_device(twin, for_cpu=True)
    build.mismatches += twin.mismatches
    result.device = twin.device_name
    if result.status == "passed":
        note = f"{absent}, so the library was not run. The same graph matched on the CPU."
        result.status, result.reason = "graph_only", " ".join(filter(None, [note, result.reason]))
    return result


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
