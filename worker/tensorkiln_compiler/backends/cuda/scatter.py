"""Adds many updates to a tensor at once, by `kernels/scatter_add.cu`."""

from __future__ import annotations

import math

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cuda.printer import STORAGE_TYPES
from tensorkiln_compiler.backends.cuda.rule import Replacement
from tensorkiln_compiler.backends.cuda.source import plain_launch
from tensorkiln_compiler.backends.cuda.source_kernel import Launch
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.operators.serial import ScatterAdd

_THREADS = 256


class CudaScatterAdd(Replacement):
    source = "cuda.scatter_add"
    operator = ScatterAdd

    def launches(self, kernel: FusedKernel, target: Target) -> list[Launch]:
        source, places, updates, result = kernel.buffers
        outer, size, inner = map(extents.plain, source.shape)
        by_row = extents.is_one(places.shape[2])
        in_vectors = by_row and str(source.dtype) == "float32" and extents.is_static(inner)
        vector = math.gcd(inner, 4) if in_vectors else 1
        sizes = [extents.upper_bound(extents.product(each.shape)) for each in (source, updates)]
        header = [
            f"using Element = {STORAGE_TYPES[str(source.dtype)]};",
            f"using Index = {'unsigned' if max(sizes) < 2**31 else 'uint64_t'};",
        ]
        launches = []
        for read, copies in ((source, True), (updates, False)):
            count = extents.product([outer, read.shape[1], inner // vector])
            constants = {"THREADS": _THREADS, "VECTOR": vector, "BY_ROW": by_row, "COPIES": copies}
            given = [read, places, result, count, size, read.shape[1], inner // vector]
            blocks = extents.ceil_div(count, _THREADS)
            launches.append(plain_launch("scatter_add", target, constants, header, given, blocks))
        return launches
