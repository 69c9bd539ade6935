"""What happens to a model: the stages, as one list."""

# ruff: noqa: E402
from __future__ import annotations

from tensorkiln_compiler.targets import import_tvm_without_cuda

import_tvm_without_cuda()

import platform
from contextlib import suppress

from tensorkiln.contract.problem import KilnError
from tensorkiln.contract.report import Report
from tensorkiln_compiler import frontends
from tensorkiln_compiler.packaging.entry import runtime
from tensorkiln_compiler.profiling.stage import profile
from tensorkiln_compiler.quantization.assessment import assess
from tensorkiln_compiler.quantization.stage import quantize
from tensorkiln_compiler.request import Listener, Request
from tensorkiln_compiler.stages import building
from tensorkiln_compiler.stages.running import Stage, run_build
from tensorkiln_compiler.verify.stage import verify
from tensorkiln_compiler.versions import toolchain


def stages_for(request: Request) -> list[Stage]:
    if request.inspect:
        return [Stage("import", building.inspect, 1)]
    tunes = request.spec.tuning.mode == "tune"
    # A job that only tunes a share of the kernels has no library to assess.
    assesses = request.measures_accuracy and request.part[1] == 1
    return [
        Stage("import", building.import_model, 0.15),
        *[Stage("quantize", quantize, 0.6)] * request.chooses_layers,
        Stage("normalize", building.normalize, 0.03),
        Stage("optimize", building.optimize, 0.02),
        Stage("legalize", building.legalize, 0.1),
        Stage("tune" if tunes else "schedule", building.schedule, 4 if tunes else 0.05),
        Stage("build", building.build, 0.45),
        Stage("verify", verify, 0.15),
        *[Stage("assess", assess, 0.6)] * assesses,
        Stage("profile", profile, 0.05),
    ]


def compile_model(request: Request, listener: Listener | None = None) -> Report:
    """Writes the library into `request.folder`. A failed build has `error` set in its report."""
    return run_build(stages_for, request, listener)


def preload() -> None:
    """Imports what a job needs without starting CUDA or threads, so that the caller may fork."""
    frontends.preload()
    toolchain()
    # A worker that cannot compile it says so in its first build.
    with suppress(KilnError):
        runtime.prepare(platform.machine())
