"""Writes the page that lists the operators."""

import re
import textwrap
from collections import Counter, defaultdict

import onnx

from tensorkiln_compiler.frontends.onnx.interpreter import has_body
from tensorkiln_compiler.frontends.onnx.table import CONVERTERS


def _paragraph(text):
    return textwrap.fill(text, 100, break_on_hyphens=False)


def _listing(names):
    return _paragraph(", ".join(f"`{name}`" for name in sorted(names)))


def _torch_operators():
    from tensorkiln_compiler.frontends.pytorch import source, table  # noqa: F401

    return {name.partition(".")[0] for name in table.CONVERTERS if not name.startswith("prims.")}


def write_page(path, cases, results, device):
    total, cases = len(cases), [case for case in cases if case.name in results]
    tally, by_operator = Counter(results[case.name][0] for case in cases), defaultdict(list)
    for case in cases:
        for operator in case.operators:
            by_operator[operator].append(results[case.name][0] == "passed")
    schemas = {
        s.name if not s.domain else f"{s.domain}::{s.name}": s for s in onnx.defs.get_all_schemas()
    }
    supported = {name for name, schema in schemas.items() if name in CONVERTERS or has_body(schema)}
    rows = [
        f"| {name} | {'converter' if name in CONVERTERS else 'function body'} | "
        + (
            f"{sum(by_operator[name])} of {len(by_operator[name])} |"
            if by_operator[name]
            else "none run |"
        )
        for name in sorted(supported)
    ]
    failures = defaultdict(list)
    for case in cases:
        outcome, reason = results[case.name]
        if outcome != "passed":
            failures[outcome, re.sub(r" \(nodes? '.*", "", reason).replace("|", "/")[:240]].append(
                case.name
            )
    sections = [
        "# Operators",
        _paragraph(
            f"`make conformance` writes this page. Through the HTTP API, it compiles the {total:,} "
            "operator tests of "
            f"onnx {onnx.__version__} that are deterministic inference on numeric tensors, with "
            "small settings such as axes made constants, and compares each library's outputs with "
            "the test's (relative tolerance 1e-3, or 1e-2 in half precision)."
        ),
        "| Device | Passed | Refused | Wrong | Crashed | Not run |\n| --- | --- | --- | --- | "
        "--- | --- |\n"
        f"| {device} | {tally['passed']:,} | {tally['refused']} | {tally['wrong']} | "
        f"{tally['crashed']} | {total - len(cases)} |",
        "## Tests that do not pass",
        "| Tests | Outcome | Reason |\n| --- | --- | --- |\n"
        + "\n".join(
            f"| {', '.join(names)} | {outcome} | {reason} |"
            for (outcome, reason), names in failures.items()
        ),
        "## ONNX operators",
        "An operator with no converter is compiled from the definition that the standard "
        "gives for it.",
        "| Operator | Compiled by | Tests passed |\n| --- | --- | --- |\n" + "\n".join(rows),
        "Not supported, besides the `ai.onnx.ml` and training domains:",
        _listing(name for name in schemas.keys() - supported if "::" not in name),
        "## ONNX Runtime's operators",
        _listing(
            name.removeprefix("com.microsoft::") for name in CONVERTERS.keys() - schemas.keys()
        ),
        "## ATen operators",
        "These have a converter. PyTorch's own decompositions reduce most others to them.",
        _listing(_torch_operators()),
    ]
    path.write_text("\n\n".join(sections) + "\n")
