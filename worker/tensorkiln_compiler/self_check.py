"""Builds and runs a tiny model, to show that a job can work where this process is."""

from __future__ import annotations

from pathlib import Path

from tensorkiln_compiler.pipeline import compile_model  # isort: skip  It chooses how TVM loads.

import onnx.parser

from tensorkiln.contract.hardware import Hardware
from tensorkiln.contract.spec import Spec
from tensorkiln.targets import resolve
from tensorkiln.targets.probe.cpu import probe_cpu
from tensorkiln_compiler.request import Request

_MODEL = '<ir_version: 8, opset_import: ["" : 13]> check (float[4] x) => (float[4] y) {y = Neg(x)}'


def build_tiny_model(temporary: Path, output: Path) -> None:
    """Raises unless a library for this machine's CPU is built in `output`, and is right."""
    model, hardware = temporary / "check.onnx", Hardware(cpu=probe_cpu())
    model.write_bytes(onnx.parser.parse_model(_MODEL).SerializeToString())
    spec, target = Spec(target="native"), resolve("native", [hardware])
    report = compile_model(
        Request(
            model=model,
            model_name=model.name,
            spec=spec,
            target=target,
            hardware=hardware,
            folder=output,
        )
    )
    if report.error or report.verification.status != "passed":
        cause = report.error.detail if report.error else report.verification.reason
        raise RuntimeError(f"a test build failed: {' '.join(str(cause).split())}")
