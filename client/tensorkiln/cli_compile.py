"""`tensorkiln compile`."""

from __future__ import annotations

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any, get_args

from tensorkiln.client import Client
from tensorkiln.embedded import embedded_service
from tensorkiln.job import Job
from tensorkiln.problem import KilnError
from tensorkiln.protocol import LIBRARY
from tensorkiln.report import Report
from tensorkiln.spec import Precision


def configure(parser: argparse.ArgumentParser) -> None:
    """Compile a model into a verified library."""
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="an ONNX or .pt2 file")
    add("--target", required=True, type=_target, help="such as native, cuda, h100 or sm_89")
    add("-o", "--output", type=Path, default=Path(LIBRARY), help="the library (model.so)")
    add("--report", type=Path, metavar="FILE", help="save the report as JSON, also of a failure")
    add("--server", metavar="URL", help="without one, a service runs for this call")
    add("--shape", type=_shape, action="append", default=[], metavar="NAME=1x3x224x224")
    add("--precision", choices=get_args(Precision), default="model")
    add("--tune", type=float, metavar="SECONDS", help="search this long for faster kernels")
    add("--inputs", type=Path, metavar="FILE.npz", help="sample inputs, to verify and time with")
    parser.set_defaults(run=_run)


def _target(text: str) -> str | dict[str, Any]:
    return json.loads(text) if text.lstrip().startswith("{") else text


def _shape(text: str) -> tuple[str, list[int | str]]:
    name, equals, sizes = text.rpartition("=")
    dimensions = sizes.split("," if "," in sizes else "x") if sizes else []
    if not equals or not name or not all(dimensions):
        raise argparse.ArgumentTypeError(f"{text!r} is not like x=1x3x224x224 or x=batch,max_len")
    return name, [int(size) if size.isdecimal() else size for size in dimensions]


def _run(options: argparse.Namespace) -> int:
    spec = {"target": options.target, "shapes": dict(options.shape), "precision": options.precision}
    if options.tune is not None:
        spec["tuning"] = {"seconds": options.tune}
    for path in filter(None, (options.output, options.report)):
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            fix = "Name a file in a folder that exists and is writable."
            raise KilnError("file_unwritable", f"Cannot write {path}.", fix)
    server = options.server or os.environ.get("TENSORKILN_SERVER")
    with Client(server) if server else embedded_service() as client:
        job = _follow(client, client.submit(options.model, spec, inputs=options.inputs))
        report = client.report(job)
        if options.report:
            options.report.write_text(report.model_dump_json(indent=2) + "\n")
        print(summary(report), file=sys.stderr if job.error else sys.stdout)
        if job.error:
            return 1
        for file in client.files(job):
            path = options.output if file.name == LIBRARY else options.output.parent / file.name
            print(f"Wrote {client.download(job, path, file=file.name)} ({file.size:,} bytes)")
    return 0


def _follow(client: Client, job: Job) -> Job:
    if job.waiting:
        print(f"{job.waiting.detail} {job.waiting.fix}", file=sys.stderr)
    try:
        stage = None
        for event in client.events(job):
            if event.status == "running" and event.stage not in (stage, None):
                stage = event.stage
                print(f"{event.progress:4.0%} {stage}", file=sys.stderr)
        return client.wait(job)
    except KeyboardInterrupt:
        client.cancel(job)
        raise


def summary(report: Report) -> str:
    """A few lines on what was built, or on why not."""
    lines = [f"{report.model.name} for {report.target.name}"]
    for note in report.diagnostics:
        if note.severity != "info":
            lines.append(f"{note.severity} [{note.code}]: {note.message} {note.fix}")
    if error := report.error:
        lines.append(f"error [{error.code}]: {error.detail}\n{error.fix}")
    else:
        check, tuning = report.verification, report.tuning
        seconds = sum(stage.seconds for stage in report.stages)
        lines.append(f"Built {len(report.kernels)} kernels in {seconds:.1f} s")
        if tuning.trials or tuning.reused:
            lines.append(f"Tuning: {tuning.trials} trials, {tuning.reused} kernels from records")
        lines.append(f"Verification: {check.status} ({check.reason or check.reference})")
        if report.latency:
            lines.append(f"Latency: {report.latency.median_ms:.3g} ms on {report.latency.device}")
    # Names from a model must not steer the terminal.
    return "".join(c if c.isprintable() or c == "\n" else "?" for c in "\n".join(lines))
