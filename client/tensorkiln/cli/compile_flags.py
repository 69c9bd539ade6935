"""The flags of `tensorkiln compile`, and the specs that they stand for."""

from __future__ import annotations

import argparse
import json
import math
from pathlib import Path
from typing import Any, get_args

from tensorkiln.cli.service import talks_to_service
from tensorkiln.cli.spec_file import parse_shape, read_spec
from tensorkiln.contract.problem import KilnError, validated
from tensorkiln.contract.spec import Precision, Spec, WeightPrecision

_PLAIN_FIELDS = (
    "precision",
    "keep_precision",
    "accuracy",
    "weight_precision",
    "verify",
    "weights",
    "libraries",
    "cache",
    "dump_ir",
)


def configure(parser: argparse.ArgumentParser) -> None:
    """Compile a model into a verified library."""
    parser.add_argument("model", metavar="MODEL", help="an ONNX or .pt2 file, or its URL")
    many: dict[str, Any] = {"action": "append", "default": []}
    switch: dict[str, Any] = {"action": "store_true", "default": None}

    add = parser.add_argument_group("what to build (a flag overrides the spec file)").add_argument
    add("--target", type=_target, **many, help="such as native, h100 or sm_89; may be repeated")
    add("--spec", type=Path, metavar="FILE", help="a spec in JSON, TOML or YAML")
    add("--shape", type=_shape, **many, metavar="NAME=1x3x224x224", help="a word stays symbolic")
    add("--dim", type=_dim, **many, metavar="SYMBOL=MIN:TYPICAL:MAX", help="a part may be empty")
    add("--precision", choices=get_args(Precision))
    add("--calibration", type=Path, metavar="FILE.npz", help="real samples, for int8 and fp8")
    add("--accuracy", type=_accuracy, metavar="METRIC=LIMIT", help="cosine, top1 or relative_l2")
    add("--keep-precision", **many, metavar="PATTERN", help="nodes not to lower; may be repeated")
    add("--weight-precision", choices=get_args(WeightPrecision), help="round and pack the weights")
    add("--kv-cache", type=int, metavar="MAX_LENGTH", help="keep a language model's cache as state")
    add("--kv-batch", type=int, metavar="TEXTS", help="how many texts that cache holds (1)")
    add("--kv-precision", choices=("model", "fp16"), help="round that cache's keys and values")
    add("--tune", type=float, metavar="SECONDS", help="search this long for faster kernels")
    add("--trials", type=int, metavar="N", help="search for this many trials")
    add("--tuning-workers", type=int, metavar="N", help="share the search among up to this many")
    add("--no-records", **switch, help="use no stored tuning records")
    add("--verify", choices=["auto", "require", "off"])
    add("--weights", choices=["embedded", "separate"])
    add("--libraries", **switch, help="allow calls to cuBLASLt and cuDNN")
    add("--cache", choices=["use", "refresh"], help="refresh builds and measures again")
    add("--dump-ir", **switch, help="keep the IR after each stage")
    add(
        "--inputs",
        type=Path,
        **many,
        metavar="FILE.npz",
        help="to verify and time with; may be repeated",
    )
    add("--label", type=_label, **many, metavar="KEY=VALUE", help="to find the job by")
    add("--webhook", metavar="URL", help="is told when the job ends")

    add = parser.add_argument_group("what to write").add_argument
    add("-o", "--output", type=Path, metavar="FILE", help="(model.so)")
    add("--report", type=Path, **many, metavar="FILE", help=".html, or else JSON; also on failure")
    add("--sarif", type=Path, metavar="FILE", help="the diagnostics, for code scanning")
    add("--depfile", type=Path, metavar="FILE", help="a Make rule that names the files read")
    add("--stamp", type=Path, metavar="FILE", help="touched on success; that rule's target")
    add("-q", "--quiet", action="store_true", help="print only errors")

    add = parser.add_argument_group(
        "gates (a miss exits with 3 and leaves no library)"
    ).add_argument
    add("--max-latency-ms", type=_limit, metavar="MS")
    add("--min-speedup", type=_limit, metavar="FACTOR", help="over the original runtime")
    add("--baseline", metavar="JOB_OR_REPORT", help="an earlier build, not to be slower than")
    add("--max-slowdown", type=_limit, metavar="FACTOR", help="over the baseline's time (1.1)")
    add("--max-size-mb", type=_limit, metavar="MB")
    add("--require-verified", action="store_true", help="on the target's own hardware")
    add("--fail-on-warning", action="store_true")

    parser.add_argument("--timeout", type=_limit, metavar="SECONDS", help="then stop waiting")
    talks_to_service(parser, _run)


def _run(options: argparse.Namespace) -> int:
    from tensorkiln.cli.builds import run_builds

    return run_builds(options, specs_of(options))


def specs_of(options: argparse.Namespace) -> list[Spec]:
    """One for each target."""
    fields = read_spec(options.spec) if options.spec else {}
    named = [fields.pop(key) for key in ("target", "targets") if key in fields]
    targets = options.target or [
        target for each in named for target in (each if isinstance(each, list) else [each])
    ]
    fields |= {name: value for name in _PLAIN_FIELDS if (value := getattr(options, name))}
    tuning: dict[str, Any] = {}
    if options.tune is not None or options.trials is not None:
        tuning = {"mode": "tune", "seconds": options.tune, "trials": options.trials}
    if options.no_records:
        if tuning:
            fix = "Leave out --no-records, or the budget."
            raise KilnError("invalid_spec", "A search cannot run without tuning records.", fix)
        tuning = {"mode": "off", "seconds": None, "trials": None}
    if options.tuning_workers is not None:
        tuning["workers"] = options.tuning_workers
    flags = {
        "max_length": options.kv_cache,
        "batch": options.kv_batch,
        "precision": options.kv_precision,
    }
    cache = {name: value for name, value in flags.items() if value is not None}
    nested = {"shapes": options.shape, "dims": options.dim, "tuning": tuning, "kv_cache": cache}
    for name, given in nested.items():
        if given and isinstance(fields.get(name, {}), dict | None):
            fields[name] = (fields.get(name) or {}) | dict(given)
    if not targets:
        validated(
            Spec, fields | {"target": ""}, "spec"
        )  # A misspelt `target` is the likelier fault.
        fix = "Give --target native for this machine; `tensorkiln targets` lists the others."
        raise KilnError("invalid_spec", "No target is named.", fix)
    distinct = [target for index, target in enumerate(targets) if target not in targets[:index]]
    return [validated(Spec, fields | {"target": target}, "spec") for target in distinct]


def _target(text: str) -> str | dict[str, Any]:
    try:
        return json.loads(text) if text.lstrip().startswith("{") else text
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"it starts like JSON, but is not: {error}") from None


def _shape(text: str) -> tuple[str, list[int | str]]:
    name, _, sizes = text.rpartition("=")
    try:
        if name:
            return name, parse_shape(sizes)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not like x=1x3x224x224 or x=batch,max_len")


def _dim(text: str) -> tuple[str, dict[str, int]]:
    name, _, bounds = text.rpartition("=")
    sizes = bounds.split(":")
    if not name or len(sizes) != 3 or not all(size.isdecimal() for size in sizes if size):
        raise argparse.ArgumentTypeError(f"{text!r} is not like batch=1:8:32 or batch=::32")
    named = zip(("min", "typical", "max"), sizes, strict=True)
    return name, {bound: int(size) for bound, size in named if size}


def _accuracy(text: str) -> dict[str, str | float]:
    metric, _, limit = text.partition("=")
    try:
        return {"metric": metric.strip(), "limit": float(limit)}
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not like cosine=0.99") from None


def _label(text: str) -> tuple[str, str]:
    key, _, value = text.partition("=")
    return key, value


def _limit(text: str) -> float:
    """Against NaN every gate would pass."""
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
