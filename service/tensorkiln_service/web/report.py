"""The HTML report: one file with no script, which leads with the verdict."""

from __future__ import annotations

import json
import keyword
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from pydantic import ValidationError

from tensorkiln.contract.manifest import WEIGHTS_FILE
from tensorkiln.contract.report import Report, Signature
from tensorkiln.contract.sources import IR_PREFIX, SOURCES, Sources
from tensorkiln.contract.spec import Spec
from tensorkiln_service.blobs import Blobs
from tensorkiln_service.tables import FileRow
from tensorkiln_service.web.templating import render

# A job's files come from a confined process that may have run a hostile model.
_MAX_SOURCES_BYTES = 32 << 20
_MAX_IR_BYTES = 2 << 20
_SEVERITIES = ("error", "warning", "info")


@dataclass(frozen=True)
class Banner:
    tone: str
    headline: str
    detail: str
    # What limits the worth of a pass.
    remarks: str = ""


def render_report(
    report: Report,
    blobs: Blobs,
    files: Mapping[str, FileRow],
    spec: Spec,
    *,
    has_inputs: bool = False,
) -> str:
    sources = Sources()
    if SOURCES in files:
        with suppress(ValidationError):
            sources = Sources.model_validate_json(_head(blobs, files[SOURCES], _MAX_SOURCES_BYTES))
    dumps = {
        name: _head(blobs, file, _MAX_IR_BYTES)
        for name, file in files.items()
        if name.startswith(IR_PREFIX)
    }
    checks = [output for run in report.verification.runs for output in run.outputs]
    errors = [check.max_abs_error for check in checks if check.max_abs_error is not None]
    return render(
        "report.html",
        report=report,
        verdict=_verdict(report, spec.verify == "off"),
        asked=_asked(spec, has_inputs),
        steps=_next_steps(report),
        largest_error=max(errors, default=None),
        notes=sorted(report.diagnostics, key=lambda note: _SEVERITIES.index(note.severity)),
        kernels=sorted(report.kernels, key=lambda k: (-(k.share or 0), -(k.flops or 0) * k.calls)),
        listings=sources.kernels,
        dumps=dumps,
        curve=_curve(report.tuning.curve, report.tuning.seconds),
        loading=_loading(report.signature) if report.signature and report.artifact else None,
        resolved=json.dumps(report.target.resolved, indent=2),
    )


def _head(blobs: Blobs, file: FileRow, most: int) -> str:
    if not blobs.is_intact(file.project, file.digest):
        return f"[The stored {file.name} is damaged or gone.]"
    text = bytearray()
    for chunk in blobs.read(file):
        text += chunk
        if len(text) > most:
            return text[:most].decode(errors="replace") + f"\n[The rest is in {file.name}.]"
    return text.decode(errors="replace")


def _verdict(report: Report, verify_off: bool) -> Banner:
    check, error = report.verification, report.error
    if error and error.code == "cancelled":
        return Banner("warning", "Cancelled", "The job ended before it had a library.")
    if error and check.status == "failed":
        return Banner("error", "The library gave wrong results", error.detail)
    if error:
        headline = f"Failed in the {error.stage} stage" if error.stage else "Failed"
        return Banner("error", headline, error.detail)
    if check.status == "passed":
        detail = f"The library ran on {check.device}, and every output matched {check.reference}."
        return Banner("ok", "Built and verified", detail, check.reason or "")
    if check.status == "graph_only":
        return Banner("warning", "Built, but not run on its target", check.reason or "")
    if verify_off:
        return Banner("warning", "Built, but not verified", check.reason or "")
    detail = "Nothing has checked this library's results, though verification was not turned off."
    return Banner("error", "Built, but it could not be verified", detail, check.reason or "")


def _asked(spec: Spec, has_inputs: bool) -> dict[str, str]:
    """The spec, for people to read. What was left empty is left out."""
    tuning, verify = spec.tuning, {"auto": "Where possible", "require": "On the target's hardware"}
    budget = [
        f"{n:g} {unit}" for n, unit in ((tuning.seconds, "s"), (tuning.trials, "trials")) if n
    ]
    modes = {
        "tune": f"For up to {' or '.join(budget)}"
        + f", on {tuning.workers} workers" * (tuning.workers > 1),
        "reuse": f"The records of job {tuning.records_from}"
        if tuning.records_from
        else "Stored results",
        "off": "Off",
    }
    limits = (
        f"{name}: {', '.join(f'{bound} {size}' for bound, size in bounds if size is not None)}"
        for name, bounds in spec.dims.items()
    )
    facts = {
        "Target": spec.target if isinstance(spec.target, str) else json.dumps(spec.target),
        "Precision": "As in the model" if spec.precision == "model" else spec.precision,
        "Accuracy": spec.accuracy.spell().removeprefix("a ") if spec.accuracy else "",
        "Nodes that keep their precision": ", ".join(spec.keep_precision),
        "Weight precision": spec.weight_precision * (spec.weight_precision != "model"),
        "Cache": f"{spec.kv_cache.max_length} tokens" if spec.kv_cache else "",
        "Cache precision": "fp16" if spec.kv_cache and spec.kv_cache.precision == "fp16" else "",
        "Texts in the cache": str(spec.kv_cache.batch) if spec.kv_cache else "",
        "Shapes": "; ".join(f"{name}: {', '.join(map(str, s))}" for name, s in spec.shapes.items()),
        "Size limits": "; ".join(limits),
        "Tuning": modes[tuning.mode],
        "Verification": verify.get(spec.verify, "Off") + ", with sample inputs" * has_inputs,
        "Weights": "In a file beside the library"
        if spec.weights == "separate"
        else "Inside the library",
        "Vendor libraries": "Allowed" * spec.libraries,
    }
    return {title: fact for title, fact in facts.items() if fact}


def _next_steps(report: Report) -> list[str]:
    if report.error:
        return [report.error.fix]
    steps = ["Download `model.so`, and load it with the code below."]
    if report.signature and report.signature.weights:
        steps.append(
            f"Download `{WEIGHTS_FILE}` too. It must lie in the same folder as the library."
        )
    if report.verification.status == "graph_only":
        steps.append(
            f"Start a worker on {report.target.name} to verify, time and tune the library."
        )
    elif report.verification.status != "passed":
        steps.append("Compare the library's outputs with the original's before you rely on it.")
    # The profile's notes are its advice on speed, and the others' fixes need their context.
    advice = [n for n in report.diagnostics if n.severity == "warning" or n.stage == "profile"]
    advice.sort(key=lambda note: _SEVERITIES.index(note.severity))
    return steps + list({note.code: f"{note.message} {note.fix}" for note in advice}.values())[:3]


def _curve(points: list[tuple[float, float]], seconds: float) -> dict[str, object] | None:
    """A staircase in a box of 100 by 100, with zero at its foot."""
    if not points:
        return None
    points = [*points, (max(seconds, points[-1][0]), points[-1][1])]
    end, top = max(x for x, _ in points) or 1, max(y for _, y in points) or 1
    heights = [100 - 95 * y / top for _, y in points]
    steps = "".join(
        f"H{100 * x / end:.1f}V{y:.1f}" for (x, _), y in zip(points, heights, strict=True)
    )
    return {"path": f"M0 {heights[0]:.1f}{steps}", "seconds": end, "top": top * 1e-6}


def _loading(signature: Signature) -> str:
    arguments = []
    for tensor in map(signature.as_called, signature.inputs):
        if tensor.name not in signature.state:
            array = f"np.zeros({signature.typical_shape(tensor)}, {json.dumps(tensor.dtype)})"
            is_word = tensor.name.isidentifier() and not keyword.iskeyword(tensor.name)
            named = f"**{{{json.dumps(tensor.name)}: {array}}}"
            arguments.append(f"    {tensor.name}={array},\n" if is_word else f"    {named},\n")
    return (
        'import numpy as np\nimport tensorkiln\n\nmodel = tensorkiln.load("model.so")\n'
        f"outputs = model(\n{''.join(arguments)})"
    )
