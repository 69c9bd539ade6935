"""Sorting and top-k.

A few elements are ranked by counting, or picked by a warp. A short row is sorted in shared memory.
Of a long one, each tile's first few are merged if only those are wanted, and otherwise the whole
is sorted by radix.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import tirx

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cuda.printer import ANY_TYPES
from tensorkiln_compiler.backends.cuda.rule import Replacement, parts_of_rows
from tensorkiln_compiler.backends.cuda.source import multiprocessors, plain_launch, template
from tensorkiln_compiler.backends.cuda.source_kernel import Launch, only_if, workspace
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.extents import Extent
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.operators.serial import Selection

_HELD_BYTES, _THREADS, _WAYS, _SMALL_BLOCK = 32 << 10, 512, 4, 256
_LONGEST = 2**31 - 1
# With so few wanted, a tile may have this many times the items that shared memory holds.
_FEW, _LARGER_TILE = 128, 4
_RADIX_EACH, _MOST_PARTS = 8, 1024
# Each block adds up the counts of so many by itself. For more, a launch of its own does.
_FEW_PARTS = 64
# Up to this length, comparing every pair takes fewer steps than a sorting network.
_RANKED = 48
# A warp holds a row of this length, and picks so many from it sooner than a block sorts it.
_IN_A_WARP, _ROUNDS = 1024, 16


class CudaSelection(Replacement):
    source = "cuda.selection"
    operator = Selection

    def launches(self, kernel: FusedKernel, target: Target) -> list[Launch]:
        source, out, work = kernel.buffers
        rows, length, wanted = map(extents.plain, (*source.shape, out.shape[1]))
        key_bytes = max(4, np.dtype(str(source.dtype)).itemsize)
        # The scratch space has two items of 32-bit keys for each element.
        work = work if key_bytes == 4 else workspace([rows, 4, length], "int64")
        sorter = _Sorter(kernel, target, source, out, work, rows, length, wanted, key_bytes)
        held, most = _HELD_BYTES // (2 * key_bytes), extents.upper_bound(wanted)
        if extents.is_static(length) and length <= _RANKED:
            return [sorter.by_ranks()]
        if extents.is_static(length) and length <= _IN_A_WARP and most <= _ROUNDS:
            return [sorter.by_rounds()]
        if most > _THREADS // 2:
            short = only_if(length <= held, sorter.by_tiles(held, held, merges=False))
            return short + only_if(length > held, sorter.by_radix())
        is_large = kernel.size(rows * length) >= held * _LARGER_TILE * multiprocessors(target)
        return sorter.by_tiles(
            held * _LARGER_TILE if is_large and most <= _FEW else held, held, True
        )


@dataclass(frozen=True)
class _Sorter:
    kernel: FusedKernel
    target: Target
    source: tirx.Var
    out: tirx.Var
    work: tirx.Var
    rows: Extent
    length: Extent
    wanted: Extent
    key_bytes: int

    def by_ranks(self) -> Launch:
        constants = {"LENGTH": self.length, "THREADS": _SMALL_BLOCK}
        arguments = [self.source, self.out, self.rows, self.wanted]
        blocks = extents.ceil_div(self.rows, _SMALL_BLOCK // self.length)
        shared = 2 * self.key_bytes * _SMALL_BLOCK + 16
        return self._launch("rank_short", constants, arguments, blocks, shared)

    def by_rounds(self) -> Launch:
        constants = {"LENGTH": self.length, "THREADS": _SMALL_BLOCK // 2}
        arguments = [self.source, self.out, self.rows, self.wanted]
        blocks = extents.ceil_div(self.rows, constants["THREADS"] // 32)
        return self._launch("select_few", constants, arguments, blocks)

    def by_tiles(self, largest: int, held: int, merges: bool) -> list[Launch]:
        rows, length, wanted = self.rows, self.length, self.wanted
        longest = length if extents.is_static(length) else _LONGEST
        span = min(1 << (longest - 1).bit_length(), largest)
        # A thread has a pair to compare or, if that leaves the card busy and all are sorted, eight.
        is_full = span >= held or 4 * self.kernel.size(rows) * span >= held * multiprocessors(
            self.target
        )
        levels = 3 if is_full and not (merges and span > 2 * _THREADS) else 1
        together = max(1, min(_THREADS << levels, held) // span)
        run, held = span * together, min(span * together, held)
        constants = {"TILE": run, "SPAN": span, "ROWS": together, "HELD": held, "THREADS": _THREADS}
        constants["LEVELS"] = levels
        arguments = [self.source, self.out, self.work, rows, length, wanted]
        blocks = extents.ceil_div(rows, together) * extents.ceil_div(length, run)
        shared = 2 * self.key_bytes * held + 32
        launches, side = [self._launch("sort_tiles", constants, arguments, blocks, shared)], 0
        while merges and run < longest:
            slots = extents.ceil_div(length, run) * tirx.min(extents.as_expression(run), wanted)
            arguments = [self.out, self.work, length, wanted, run, side]
            constants = {"WAYS": _WAYS, "THREADS": _SMALL_BLOCK}
            blocks = rows * extents.ceil_div(slots, _SMALL_BLOCK)
            launches += only_if(
                length > run, [self._launch("merge_runs", constants, arguments, blocks)]
            )
            run, side = run * _WAYS, 1 - side
        return launches

    def by_radix(self) -> list[Launch]:
        tile = _SMALL_BLOCK * _RADIX_EACH
        parts = parts_of_rows(self.target, self.rows, self.length, tile, _MOST_PARTS)
        counts = workspace([self.rows * (parts + 1), 256], "uint32")
        arguments = [self.source, self.out, self.work, counts, self.length, self.wanted, parts]
        sizes = {"THREADS": _SMALL_BLOCK, "EACH": _RADIX_EACH, "FEW_PARTS": _FEW_PARTS}
        shared, launches = 4 * 256 * (_SMALL_BLOCK // 32 + 1) + 16, []
        summing = self._launch("sum_counts", sizes, [counts, parts], self.rows * 32, shared)
        for digit in range(self.key_bytes):
            counting, moving = (
                self._launch(
                    "sort_digit",
                    sizes | {"COUNTS": x},
                    [*arguments, digit],
                    self.rows * parts,
                    shared,
                )
                for x in (True, False)
            )
            launches += [counting, *only_if(parts > _FEW_PARTS, [summing]), moving]
        return launches

    def _launch(
        self,
        name: str,
        constants: Mapping[str, int],
        given: list[Any],
        blocks: Extent,
        shared: int = 0,
    ) -> Launch:
        operator = self.kernel.written_operator
        assert isinstance(operator, Selection)
        header = [
            f"using Element = {ANY_TYPES[str(self.source.dtype)]};",
            template("sort_items.cuh"),
        ]
        constants = {**constants, "DESCENDING": operator.descending}
        return plain_launch(name, self.target, constants, header, given, blocks, shared)
