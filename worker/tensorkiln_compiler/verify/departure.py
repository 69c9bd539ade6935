"""Finds where in the model a failed verification starts."""

from __future__ import annotations

import logging
from collections.abc import Callable

import tvm

from tensorkiln.contract.problem import Diagnostic
from tensorkiln_compiler.frontends.model import ImportedModel, Runner
from tensorkiln_compiler.frontends.samples import Sample
from tensorkiln_compiler.request import Request
from tensorkiln_compiler.verify.compare import tolerance_for
from tensorkiln_compiler.verify.comparison import traced_reference
from tensorkiln_compiler.verify.evidence import Judge

_log = logging.getLogger(__name__)


def first_departure(
    model: ImportedModel,
    request: Request,
    sample: Sample,
    build: Callable[[tvm.IRModule], Runner],
    for_cpu: bool,
) -> Diagnostic | None:
    """Builds the model again with every node's value as an output, and compares them in order.

    None if that cannot be done: the failure itself has been reported by then.
    """
    assert model.trace is not None
    try:
        trace = model.trace(for_cpu)
        outputs = build(trace.module)(sample.arrays)
        reference, wanted = traced_reference(trace, sample)
    except Exception:
        _log.exception("The model's nodes could not be compared one by one")
        return None
    tolerance = tolerance_for(model.traits, request.spec.precision)
    judge = Judge(reference, sample.arrays, wanted, tolerance)
    for place, (node, got) in enumerate(zip(trace.nodes, outputs, strict=True)):
        check = judge.check(place, node, got)
        if not check.passed:
            return Diagnostic(
                code="first_wrong_node",
                severity="info",
                stage="verify",
                message=f"The first value to depart from the original is that of node {node!r}: "
                f"it {check.detail}.",
                fix="Look at that node and its inputs; rewriting it may avoid the fault.",
                nodes=[node],
            )
    return Diagnostic(
        code="first_wrong_node",
        severity="info",
        stage="verify",
        message="Built again with every node's value kept, the model "
        "matches: the fault lies in a fused kernel.",
        fix="Report it with this job's report.",
    )
