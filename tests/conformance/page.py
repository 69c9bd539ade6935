"""Writes the page that lists the operators, from the latest run on each kind of device."""

import json
import re
import textwrap
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import onnx
from onnx.backend.test.case.node import collect_testcases

from tensorkiln_compiler.frontends.onnx.interpreter import has_body
from tensorkiln_compiler.frontends.onnx.table import CONVERTERS

_RUNS = Path(__file__).with_name("runs")
# The first pattern that a test's name matches says why it is not among the cases.
_LEFT_OUT = {
    "_expanded": "Repeats of other tests, with the operator replaced by its function body",
    "training|adam|adagrad|momentum": "Training",
    "bernoulli|dropout_random": "Random operators",
    "random": "Further tests of reductions, `ArgMax` and `ArgMin`, on random inputs",
    "image_decoder": "Image decoding",
    "": "Inputs or outputs that are strings, an input sequence that cannot be stacked, or a type "
    "that NumPy lacks, such as bfloat16, 8-bit floats and 4-bit integers",
}


def keep_run(kind, device, cases, results):
    failures = {
        case.name: [outcome, re.sub(r" \(nodes? '.*", "", reason)[:240]]
        for case in cases
        for outcome, reason in [results[case.name]]
        if outcome != "passed"
    }
    run = {"device": device, "onnx": onnx.__version__, "tests": len(cases), "failures": failures}
    _RUNS.mkdir(exist_ok=True)
    (_RUNS / f"{kind}.json").write_text(json.dumps(run, indent=1) + "\n")


def _runs():
    """Another version of onnx has other tests."""
    runs = [json.loads(path.read_text()) for path in sorted(_RUNS.glob("*.json"))]
    return [run for run in runs if run["onnx"] == onnx.__version__]


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(str(c).replace('|', '/') for c in line)} |" for line in lines)


def _totals(runs):
    rows = []
    for run in runs:
        tally = Counter(outcome for outcome, _ in run["failures"].values())
        counts = [run["tests"], run["tests"] - tally.total()]
        counts += [tally[outcome] for outcome in ("refused", "wrong", "crashed")]
        rows.append([run["device"], *(f"{count:,}" for count in counts)])
    return _table(["Device", "Run", "Passed", "Refused", "Wrong", "Crashed"], rows)


def _left_out(cases):
    """The number of ONNX's tests that are not among the cases, for each reason."""
    with warnings.catch_warnings(action="ignore"):
        names = [test.name.removeprefix("test_") for test in collect_testcases()]
    chosen = {case.name for case in cases}
    return Counter(
        next(reason for pattern, reason in _LEFT_OUT.items() if re.search(pattern, name))
        for name in names
        if name not in chosen
    )


def _failures(runs):
    devices, tests = defaultdict(list), defaultdict(list)
    for run in runs:
        for name, (outcome, reason) in run["failures"].items():
            devices[name, outcome, reason].append(run["device"])
    for (name, outcome, reason), where in devices.items():
        tests["all" if len(where) == len(runs) else ", ".join(where), outcome, reason].append(name)
    rows = [[", ".join(names), *finding] for finding, names in tests.items()]
    return _table(["Tests", "Devices", "Outcome", "Reason"], rows)


def _operators(names, cases, runs):
    failed, passes = {name for run in runs for name in run["failures"]}, defaultdict(list)
    for case in cases:
        for operator in case.operators:
            passes[operator].append(case.name not in failed)
    rows = [
        [
            name,
            "converter" if name in CONVERTERS else "function body",
            f"{sum(passes[name])} of {len(passes[name])}" if passes[name] else "none run",
        ]
        for name in sorted(names)
    ]
    return _table(["Operator", "Compiled by", "Tests passed on each device that ran them"], rows)


def _paragraph(text):
    return textwrap.fill(text, 100, break_on_hyphens=False)


def _listing(names):
    return _paragraph(", ".join(f"`{name}`" for name in sorted(names)))


def _torch_operators():
    from tensorkiln_compiler.frontends.pytorch import source, table  # noqa: F401
    from tensorkiln_compiler.frontends.pytorch.vision_reference import NAMESPACE

    names = [name.replace(NAMESPACE, "torchvision").split(".") for name in table.CONVERTERS]
    names = [["_grouped_mm"] if name[-1] == "grouped_mm" else name for name in names]
    libraries = ("torchvision", "quantized_decomposed")
    return {"::".join(name[: 1 + (name[0] in libraries)]) for name in names if name[0] != "prims"}


def write_page(path, cases):
    runs, left_out = _runs(), _left_out(cases)
    schemas = {
        s.name if not s.domain else f"{s.domain}::{s.name}": s for s in onnx.defs.get_all_schemas()
    }
    supported = {name for name, schema in schemas.items() if name in CONVERTERS or has_body(schema)}
    sections = [
        "# Operators",
        _paragraph(
            '`make conformance` writes this page, and with `ARGS="--target cuda"` its row for a '
            f"GPU. Through the HTTP API, it compiles {len(cases):,} of the "
            f"{len(cases) + left_out.total():,} operator tests of onnx {onnx.__version__}, with "
            "small settings such as axes made constants, and compares each library's outputs with "
            "the test's (relative tolerance 1e-3, or 1e-2 in half precision)."
        ),
        _totals(runs),
        "## Tests that are left out",
        _table(["Tests", "What they cover"], [[n, why] for why, n in left_out.most_common()]),
        "## Tests that do not pass",
        _failures(runs),
        "## ONNX operators",
        "An operator with no converter is compiled from the definition that the standard "
        "gives for it.",
        _operators(supported, cases, runs),
        "Not supported, besides the training domain:",
        _listing(name for name in schemas.keys() - supported if "preview" not in name),
        "## ONNX Runtime's operators",
        _listing(
            name.removeprefix("com.microsoft::") for name in CONVERTERS.keys() - schemas.keys()
        ),
        "## PyTorch's operators",
        "These have a converter. PyTorch's own decompositions reduce most others to them.",
        _listing(_torch_operators()),
    ]
    path.write_text("\n\n".join(sections) + "\n")
