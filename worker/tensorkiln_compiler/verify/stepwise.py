"""Compares a model in steps: from one quantizer, or one of a vocoder's phases, to the next.

A value on the edge between two steps may round either way, and each later quantizer spreads the
difference until two right results are far apart. So the original is made to round as the library
does, and is itself asked at each such place whether the library's value there is right.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import tvm

from tensorkiln.contract.report import OutputCheck
from tensorkiln_compiler.frontends.model import Runner, TracedModel
from tensorkiln_compiler.verify.compare import Tolerance
from tensorkiln_compiler.verify.evidence import Judge

_log = logging.getLogger(__name__)

# The share of a quantizer's values that may round to the next step.
_OFF_BY_ONE = 0.02


@dataclass
class Stepwise:
    convert: Callable[[], TracedModel]
    build: Callable[[tvm.IRModule], Runner]
    tolerance: Tolerance
    used: bool = False

    @cached_property
    def _twin(self) -> tuple[TracedModel, Runner]:
        trace = self.convert()
        return trace, self.build(trace.module)

    def judge(
        self, inputs: list[np.ndarray], outputs: list[np.ndarray], plain: list[OutputCheck]
    ) -> list[OutputCheck] | None:
        """`outputs` are the exported library's, and `plain` their failed comparison. None if the
        model cannot be compared in this way.

        The values between the steps come from a second build. If that one rounds unlike the
        library, the library's outputs do not match, so a fault in either is a failure.
        """
        try:
            trace, run = self._twin
            values = run(inputs)[len(outputs) :]
            wanted = trace.references[0].run([*inputs, *values])
        except Exception:
            _log.exception("The model could not be compared in steps")
            return None
        judge = Judge(trace.references[0], inputs, wanted, self.tolerance, values)
        for place, got in enumerate(values, len(outputs)):
            step = judge.check(place, trace.nodes[place], got, off_by_one=_OFF_BY_ONE)
            if not step.passed:
                where = f"the first step to depart ends at {step.name!r}, whose value {step.detail}"
                return [
                    check if check.passed else _amended(check, False, f"{check.detail}; {where}")
                    for check in plain
                ]
        self.used = True
        checks = []
        for place, (check, got) in enumerate(zip(plain, outputs, strict=True)):
            # An output may be a quantizer's own value, which the original computes for itself.
            pairs = zip(values, wanted[len(outputs) :], strict=True)
            given = next((v for v, own in pairs if np.array_equal(own, wanted[place])), None)
            retry = check if check.passed else judge.check(place, check.name, got, given)
            checks.append(_retried(check, retry) if retry.passed and not check.passed else check)
        return checks


def _retried(check: OutputCheck, retry: OutputCheck) -> OutputCheck:
    distance = f", to {retry.relative_l2:.1e}," if retry.relative_l2 is not None else ""
    return _amended(check, True, f"matches{distance} the original when that rounds the same way")


def _amended(check: OutputCheck, passed: bool, detail: str) -> OutputCheck:
    """Its errors stay those against the original as it rounds by itself."""
    return check.model_copy(update={"passed": passed, "detail": detail})
