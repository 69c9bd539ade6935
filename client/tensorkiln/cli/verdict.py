"""What a report's verification means for the user, as a diagnostic for the terminal and SARIF."""

from __future__ import annotations

from tensorkiln.contract.problem import Diagnostic
from tensorkiln.contract.report import Report
from tensorkiln.contract.spec import Spec

NOT_VERIFIED = "not_verified"


def unverified(report: Report, spec: Spec) -> Diagnostic | None:
    """A warning for a library that nothing was compared with, though its spec asked for that."""
    if report.error or report.verification.status != "not_run" or spec.verify == "off":
        return None
    told = [note for note in report.diagnostics if note.code == NOT_VERIFIED]
    return (
        told[0]
        if told
        else Diagnostic(
            code=NOT_VERIFIED,
            severity="warning",
            stage="verify",
            message=f"The library was NOT VERIFIED. {report.verification.reason or ''}".strip(),
            fix="Give sample inputs that the original model accepts, with --inputs.",
        )
    )


def diagnostics(report: Report, spec: Spec) -> list[Diagnostic]:
    """The report's own, and whatever qualifies its verdict."""
    check = report.verification
    if warning := unverified(report, spec):
        return [*(note for note in report.diagnostics if note.code != NOT_VERIFIED), warning]
    if check.status not in ("passed", "graph_only") or not check.reason:
        return list(report.diagnostics)
    message = f"Verification: {check.status}. {check.reason}"
    remark = Diagnostic(
        code="verification_limited", severity="info", stage="verify", message=message
    )
    return [*report.diagnostics, remark]
