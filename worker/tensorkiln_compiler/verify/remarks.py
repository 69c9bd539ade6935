"""What a user must know beside the verdict."""

from __future__ import annotations

from typing import Literal

from tensorkiln.contract.problem import Diagnostic
from tensorkiln.contract.report import Verification
from tensorkiln.contract.spec import Precision
from tensorkiln_compiler.frontends.samples import Sample
from tensorkiln_compiler.verify.comparison import Comparison

_ORIGINS = {"given": "given inputs", "example": "the file's example", "seeded": "seeded inputs"}


def spell(sample: Sample) -> str:
    sizes = ", ".join(f"{name} = {size}" for name, size in sample.dims.items())
    return _ORIGINS[sample.origin] + (sizes and f" with {sizes}")


def remarks(comparison: Comparison, precision: Precision) -> list[str]:
    model, notes = comparison.model, []
    names = [tensor.name for tensor in model.signature.outputs]
    if precision != "model" and all(s.origin == "seeded" for s, _ in comparison.matched):
        notes.append(
            f"Precision is lowered to {precision} and no real input was seen. Real data may "
            "overflow or lose more: give sample inputs."
        )
    # One number from one run cannot be told from a constant.
    is_single = len(comparison.matched) == 1
    shapes = [tensor.shape or [] for tensor in model.signature.outputs]
    constants = [i for i in comparison.constants if not (is_single and set(shapes[i]) <= {1})]
    if constants:
        listed = ", ".join(f"{names[i]!r} ({comparison.constants[i]})" for i in constants[:6])
        notes.append(f"Constant on the inputs tried, so a match says little: output {listed}.")
    if comparison.with_nan:
        listed = ", ".join(repr(names[place]) for place in sorted(comparison.with_nan)[:6])
        notes.append(f"The original itself gives NaN in output {listed}, and so does the library.")
    if comparison.stepwise and comparison.stepwise.used and not comparison.model.traits.quantized:
        notes.append(
            "The model takes phases, which rounding can turn by a whole circle, and its outputs "
            "with them. So the library was compared from each phase to the next."
        )
    elif comparison.stepwise and comparison.stepwise.used:
        notes.append(
            "On some inputs, values on the edge between two integer steps round apart, and the "
            "outputs with them. There the library was compared from each quantizer to the next."
        )
    elif unstable := _unstable(comparison):
        notes.append(
            f"Rounding alone moves the original's output {unstable} so far that only a gross "
            "fault would show."
        )
    if comparison.doubtful:
        mismatch, nodes = comparison.doubtful[0]
        notes.append(
            f"Left out: {spell(mismatch.sample)}, on which the original's node {min(nodes)!r} is "
            "not finite."
        )
    if comparison.refusals:
        first = comparison.refusals[0]
        notes.append(f"On {spell(first.sample)}, the original runs but {first.finding}.")
    if model.traits.random:
        notes.append(
            "The model draws random numbers. The original was given the library's, so everything "
            "but the generator was compared."
        )
    return notes


def _unstable(comparison: Comparison) -> str:
    ceiling = max(comparison.tolerance.ceiling, 0.1)
    names = {
        repr(check.name): None
        for _, record in comparison.matched
        for check in record.outputs
        if max(check.limit or 0, check.relative_l2 or 0) >= ceiling
    }
    return ", ".join(list(names)[:6])


def not_verified(verification: Verification) -> Diagnostic:
    return Diagnostic(
        code="not_verified",
        severity="warning",
        stage="verify",
        message=f"The library was not compared with the original. {verification.reason}",
        fix="Give sample inputs on which the original runs on a CPU, or check the library's "
        "outputs yourself before you use it.",
    )


def precision_cost(verification: Verification, precision: Precision) -> list[Diagnostic]:
    """What verification measured of the error that a lowered precision brought."""
    checks = [c for run in verification.runs for c in run.outputs if c.relative_l2 is not None]
    # The CPU that stands in for an absent GPU has no TF32.
    if (
        precision == "model"
        or not checks
        or (precision, verification.status) == ("tf32", "graph_only")
    ):
        return []
    worst = max(checks, key=lambda check: check.relative_l2 or 0)
    message = (
        f"In {precision}, output {worst.name!r} differs from the original by "
        f"{worst.relative_l2:.1e} (relative L2), and by at most {worst.max_abs_error:.1e}."
    )
    severity: Literal["warning", "info"] = "warning" if (worst.relative_l2 or 0) > 0.1 else "info"
    fix = 'Check the model\'s accuracy on your own data, or set "precision" to "model".'
    return [
        Diagnostic(
            code="precision_cost", severity=severity, stage="verify", message=message, fix=fix
        )
    ]
