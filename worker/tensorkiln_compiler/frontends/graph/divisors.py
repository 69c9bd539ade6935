"""Finds the integer divisors that are an error, or that the processor would trap on."""

from __future__ import annotations

import numpy as np
from tvm import tirx

from tensorkiln_compiler.frontends.graph import dims, faults
from tensorkiln_compiler.frontends.graph.constraints import require
from tensorkiln_compiler.frontends.graph.dims import Dim
from tensorkiln_compiler.frontends.graph.spans import span
from tensorkiln_compiler.frontends.graph.value import Value


def check_divisor(divisor: Value, count: Dim) -> None:
    """`count` is the number of quotients: with none, nothing is divided."""
    problem = "divides an integer by zero"
    if divisor.is_constant:
        require(dims.minimum(count, int(not divisor.array().all())), 0, problem)
    elif divisor.data is not None:
        for size in divisor.data.flat:
            require(dims.minimum(count, 1), dims.maximum(size, -size), problem)
    elif not dims.at_most(1, span(divisor).low):
        faults.check(divisor, lambda entry, n: tirx.all(entry == 0, n > 0), problem, count)


def may_trap(divisor: Value) -> bool:
    if divisor.is_constant:
        return bool(np.isin(divisor.array(), (0, -1)).any())
    return not dims.at_most(1 if divisor.data is None else 0, span(divisor).low)
