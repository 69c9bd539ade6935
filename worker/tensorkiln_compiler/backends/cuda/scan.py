"""Running sums, products and extremes, by `kernels/scan.cu`."""

from __future__ import annotations

import math

import numpy as np

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cuda.printer import ANY_TYPES, literal
from tensorkiln_compiler.backends.cuda.rule import Replacement, parts_of_rows
from tensorkiln_compiler.backends.cuda.source import plain_launch, template
from tensorkiln_compiler.backends.cuda.source_kernel import Launch, only_if, workspace
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.dtypes import highest, is_float, lowest
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.operators.serial import Scan

_THREADS, _MOST_THREADS, _EACH, _MOST_PARTS = 256, 1024, 8, 1024
_COMBINATIONS = {
    "sum": "a + b",
    "prod": "a * b",
    "max": "a > b || a != a ? a : b",
    "min": "a < b || a != a ? a : b",
    # Equal operands may be infinite, and then have no difference.
    "logsumexp": "(a > b ? a : b) + log1p(exp(a == b ? 0 : -fabs(a - b)))",
}


class CudaScan(Replacement):
    source = "cuda.scan"
    operator = Scan

    def suits(self, kernel: FusedKernel) -> bool:
        dtype = str(kernel.buffers[0].dtype)
        return is_float(dtype) if kernel.written_operator == Scan("logsumexp") else dtype != "bool"

    def launches(self, kernel: FusedKernel, target: Target) -> list[Launch]:
        operator, (source, result) = kernel.written_operator, kernel.buffers
        assert isinstance(operator, Scan)
        (rows, length), dtype = map(extents.plain, source.shape), str(source.dtype)
        lanes, each = _tile(kernel, length)
        widest = min(each, 16 // np.dtype(dtype).itemsize)
        threads = lanes if lanes > 32 else _THREADS
        parts = parts_of_rows(target, rows, length, lanes * each, _MOST_PARTS)
        is_whole = extents.is_one(parts)
        totals = result if is_whole else workspace([rows * parts], dtype)
        header = [
            f"using Element = {ANY_TYPES[dtype]};",
            "INLINE Element combine(Element a, Element b) {",
            f"  return {_COMBINATIONS[operator.kind]};",
            "}",
            f"#define NEUTRAL Element({_neutral(operator.kind, dtype)})",
            template("lanes.cuh"),
        ]
        arguments = [source, result, totals, rows, length, parts]
        blocks = extents.ceil_div(rows, threads // lanes) * parts

        def in_vectors(vector: int) -> list[Launch]:
            sizes = {"THREADS": threads, "LANES": lanes, "EACH": each, "VECTOR": vector}
            sizes["ONE_TILE"] = (
                length if extents.is_static(length) and length <= lanes * each else 0
            )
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


def _tile(kernel: FusedKernel, length: extents.Extent) -> tuple[int, int]:
    """The threads of a row, and the elements of each. One tile has a whole row if it can."""
    usual = max(kernel.size(length), 1 if extents.is_static(length) else _THREADS * _EACH)
    each = _EACH // 2 if usual <= 32 else _EACH if usual <= _THREADS * _EACH else 2 * _EACH
    lanes = 1 << ((usual - 1) // each).bit_length()
    return lanes if lanes <= _MOST_THREADS else _THREADS, each


def _neutral(kind: str, dtype: str) -> str:
    if kind in ("sum", "prod"):
        return "1" if kind == "prod" else "-0.0"
    limit = highest(dtype) if kind == "min" else lowest(dtype)
    return literal(float(limit) if is_float(dtype) else int(limit))
