"""Running sums, products and extremes, by `kernels/scan.cu`."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from tvm import tirx

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cuda.printer import ANY_TYPES
from tensorkiln_compiler.backends.cuda.rule import parts_of_rows
from tensorkiln_compiler.backends.cuda.source import plain_launch
from tensorkiln_compiler.backends.cuda.source_kernel import Launch, launcher, only_if, workspace
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.dtypes import is_float
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.operators.serial import Scan
from tensorkiln_compiler.schedules.candidate import Settings

_THREADS, _EACH = 256, 8
_COMBINATIONS = {
    "sum": "a + b",
    "prod": "a * b",
    "max": "a > b || a != a ? a : b",
    "min": "a < b || a != a ? a : b",
    # Equal operands may be infinite, and then have no difference.
    "logsumexp": "(a > b ? a : b) + log1p(exp(a == b ? 0 : -fabs(a - b)))",
}


class CudaScan:
    source = "cuda.scan"

    def space(self, kernel: FusedKernel, target: Target) -> Sequence[Settings]:
        operator = kernel.written_operator
        if not isinstance(operator, Scan) or str(kernel.buffers[0].dtype) == "bool":
            return []
        return [{}] if operator.kind != "logsumexp" or is_float(kernel.buffers[0].dtype) else []

    def apply(self, kernel: FusedKernel, target: Target, settings: Settings) -> tirx.PrimFunc:
        return launcher(kernel.func, self.launches(kernel, target))

    def launches(self, kernel: FusedKernel, target: Target) -> list[Launch]:
        operator, (source, result) = kernel.written_operator, kernel.buffers
        assert isinstance(operator, Scan)
        (rows, length), dtype = map(extents.plain, source.shape), str(source.dtype)
        lanes, widest = _THREADS, min(_EACH, 16 // np.dtype(dtype).itemsize)
        if extents.is_static(length) and length <= 32 * _EACH * 2:
            lanes = min(32, 1 << (max(length - 1, 0) // _EACH).bit_length())
        parts = parts_of_rows(target, rows, length, _THREADS * _EACH, _THREADS - 1)
        is_whole = extents.is_one(parts)
        totals = result if is_whole else workspace([rows * parts], dtype)
        header = [
            f"using Element = {ANY_TYPES[dtype]};",
            "INLINE Element combine(Element a, Element b) {",
            f"  return {_COMBINATIONS[operator.kind]};",
            "}",
        ]
        arguments = [source, result, totals, rows, length, parts]
        blocks = extents.ceil_div(rows, _THREADS // lanes) * parts

        def in_vectors(vector: int) -> list[Launch]:
            sizes = {"THREADS": _THREADS, "LANES": lanes, "EACH": _EACH, "VECTOR": vector}
            first, last = (
                plain_launch("scan", target, sizes | {"TOTALS": x}, header, arguments, blocks, 288)
                for x in (True, False)
            )
            return [*only_if(parts > 1, [first]), last]

        if extents.is_static(length):
            return in_vectors(math.gcd(length, widest))
        return only_if(length % widest < 1, in_vectors(widest)) + only_if(
            length % widest > 0, in_vectors(1)
        )
