"""Where a mask is true, by `kernels/true_positions.cu`."""

from __future__ import annotations

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cuda.printer import STORAGE_TYPES
from tensorkiln_compiler.backends.cuda.rule import Replacement, parts_of_rows
from tensorkiln_compiler.backends.cuda.source import plain_launch, template
from tensorkiln_compiler.backends.cuda.source_kernel import Launch, workspace
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.operators.serial import TruePositions

_WARPS, _TILE, _MOST_BLOCKS = 8, 2048, 1024


class CudaTruePositions(Replacement):
    source = "cuda.true_positions"
    operator = TruePositions

    def launches(self, kernel: FusedKernel, target: Target) -> list[Launch]:
        flags, positions, total = kernel.buffers
        length, dtype = extents.plain(flags.shape[0]), str(positions.dtype)
        blocks = parts_of_rows(target, 1, length, _TILE, _MOST_BLOCKS)
        counts = workspace([blocks * (_WARPS + 1)], dtype)
        header = [f"using Position = {STORAGE_TYPES[dtype]};", template("lanes.cuh")]
        given = [flags, positions, total, counts, length, blocks]
        sizes = {"THREADS": 32 * _WARPS, "TILE": _TILE}
        return [
            plain_launch(
                "true_positions", target, sizes | {"COUNTS": x}, header, given, blocks, 128
            )
            for x in (True, False)
        ]
