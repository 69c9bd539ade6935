"""Sorting and top-k: tiles are sorted in shared memory, and merged in a launch for each round."""

from __future__ import annotations

from collections.abc import Sequence

from tvm import tirx

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cuda.printer import STORAGE_TYPES
from tensorkiln_compiler.backends.cuda.source import plain_launch
from tensorkiln_compiler.backends.cuda.source_kernel import Launch, launcher
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.operators.serial import Selection
from tensorkiln_compiler.schedules.candidate import Settings

_TILE, _THREADS, _WAYS, _MERGING_THREADS = 4096, 512, 4, 256
_LONGEST = 2**31 - 1
# A key and a place share 64 bits.
_TYPES = ("float32", "int32", "uint32", "int16", "uint16", "int8", "uint8")


class CudaSelection:
    source = "cuda.selection"

    def space(self, kernel: FusedKernel, target: Target) -> Sequence[Settings]:
        is_selection = isinstance(kernel.written_operator, Selection)
        return [{}] if is_selection and str(kernel.buffers[0].dtype) in _TYPES else []

    def apply(self, kernel: FusedKernel, target: Target, settings: Settings) -> tirx.PrimFunc:
        return launcher(kernel.func, self.launches(kernel, target))

    def launches(self, kernel: FusedKernel, target: Target) -> list[Launch]:
        operator, (source, out, work) = kernel.written_operator, kernel.buffers
        assert isinstance(operator, Selection)
        rows, length, wanted = map(extents.plain, (*source.shape, out.shape[1]))
        longest = length if extents.is_static(length) else _LONGEST
        span = min(1 << (longest - 1).bit_length(), _TILE)
        # Enough short rows for each thread to have a pair to compare.
        together = max(1, 2 * _THREADS // span)
        tile = span * together
        constants = {"TILE": tile, "SPAN": span, "ROWS": together, "THREADS": _THREADS}
        launches = [
            plain_launch(
                "sort_tiles",
                target,
                constants | {"DESCENDING": operator.descending},
                [f"using Element = {STORAGE_TYPES[str(source.dtype)]};"],
                [source, out, work, rows, length, wanted],
                extents.ceil_div(rows, together) * extents.ceil_div(length, tile),
                shared_bytes=8 * tile + 32,
            )
        ]
        run, constants = tile, {"WAYS": _WAYS, "THREADS": _MERGING_THREADS}
        while run < longest:
            slots = extents.ceil_div(length, run) * tirx.min(extents.as_expression(run), wanted)
            blocks = rows * extents.ceil_div(slots, _MERGING_THREADS)
            if not extents.is_static(length):
                blocks = tirx.Select(length > run, blocks, extents.as_expression(0))
            arguments = [out, work, length, wanted, run, (len(launches) - 1) % 2]
            launches.append(plain_launch("merge_runs", target, constants, [], arguments, blocks))
            run *= _WAYS
        return launches
