"""Sums, products and extremes over any axes, with the elementwise work before and after them."""

from __future__ import annotations

from collections.abc import Sequence

from tvm import tirx

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cuda.reduction_terms import Chain, Terms, total_type
from tensorkiln_compiler.backends.cuda.source import CudaSource, multiprocessors
from tensorkiln_compiler.backends.cuda.source_kernel import Launch, launcher, workspace
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.anchor import find_anchor
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.ir.tir_code import loads
from tensorkiln_compiler.operators import Pool
from tensorkiln_compiler.schedules.candidate import Settings

_LEAST_THREADS, _MOST_THREADS, _MOST_PARTS = 256, 1024, 1024
# The terms that a thread has in flight, those that it may keep for later passes, and those it may
# take before a second launch pays.
_IN_FLIGHT, _MOST_HELD, _LONG_SHARE = 8, 16, 32
# So many adjacent floats fill a sector of memory.
_SECTOR = 8
# The terms of a short row that a thread reads at once.
_RUN = 4
# A symbolic length may be far above its typical one.
_LEAST_SYMBOLIC = 64


class CudaReduction:
    source = "cuda.reduction"

    def space(self, kernel: FusedKernel, target: Target) -> Sequence[Settings]:
        anchor = find_anchor(kernel)
        if (anchor and not isinstance(anchor.operator, Pool)) or not (chain := Chain.of(kernel)):
            return []
        least = 1 if extents.is_static(chain.steps) else _LEAST_SYMBOLIC
        sizes = max(kernel.size(chain.results), 1), max(kernel.size(chain.steps), least)
        first = _settings(*sizes, _adjacent_results(kernel, chain), target, chain.passes)
        lanes, most = first["lanes"], _MOST_THREADS // first["across"]
        others = [{"lanes": n} for n in (lanes // 4, lanes * 4) if 1 <= n <= most]
        others += [{"parts": 1}] * (first["parts"] > 1)
        return [first, *(first | change for change in others)]

    def apply(self, kernel: FusedKernel, target: Target, settings: Settings) -> tirx.PrimFunc:
        return launcher(kernel.func, self.launches(kernel, None, target, settings))

    def launches(
        self, kernel: FusedKernel, anchor: object, target: Target, settings: Settings
    ) -> list[Launch]:
        chain, parts = Chain.of(kernel), settings["parts"]
        assert chain is not None
        dtype = total_type(next(iter(chain.reductions)))
        shared = [workspace([chain.results * parts], dtype)] * (parts > 1)

        def launch(lanes: int, across: int, parts: int, left: int | None = None) -> Launch:
            source = CudaSource(kernel, None, 1, workspace=shared)
            if shared:
                source.pointers(partial=shared[0])
            source.members(*Terms(source, chain).members(left))
            each = extents.ceil_div(left or chain.steps, lanes * parts)
            held = extents.is_static(each) and each <= _MOST_HELD
            threads, items = max(_LEAST_THREADS, lanes * across), each if held else _IN_FLIGHT
            source.constants(THREADS=threads, LANES=lanes, ACROSS=across)
            steps, items = left or chain.steps, max(items, 1)
            has_runs = held and across == 1 and lanes < 32 and not (steps % _RUN or items % _RUN)
            source.constants(HELD=held, ITEMS=items, RUN=_RUN if has_runs else 1)
            source.macros(PARTS=parts, SPREADS=int(chain.spreads))
            blocks = extents.ceil_div(chain.results, threads // lanes) * parts
            scratch = 2 * threads // 32 * across * 8 + 16
            return source.launch("reduce", target, blocks, threads, scratch, headers=["lanes.cuh"])

        first = launch(**settings)
        if not shared:
            return [first]
        return [first, launch(min(extents.power_below(parts), 32), 1, 1, left=parts)]


def takes_one_launch(target: Target, results: int, length: int, adjacent: int) -> bool:
    """Whether the card is busy enough with no result shared among blocks."""
    return _settings(results, length, adjacent, target)["parts"] == 1


def _settings(
    results: int, length: int, adjacent: int, target: Target, passes: int = 1
) -> dict[str, int]:
    across = min(32, extents.power_below(2 * adjacent - 1))
    if results < across * multiprocessors(target):
        across = min(across, _SECTOR)
    busy = _MOST_THREADS * multiprocessors(target)
    has_runs = across == 1 and length >= _RUN * _MOST_HELD and length.bit_count() == 1
    for_whole_reads = min(32 // across, length // (_MOST_HELD if has_runs else _IN_FLIGHT))
    for_the_card = min(busy // results, length // (_IN_FLIGHT // 2), _MOST_THREADS // across)
    lanes = extents.power_below(max(for_whole_reads, for_the_card))
    if passes > 1:
        to_hold = extents.power_below(2 * -(-length // _MOST_HELD) - 1)
        lanes = max(lanes, min(to_hold, _MOST_THREADS // across))
    parts = min(busy // (results * lanes), length // (lanes * _IN_FLIGHT), _MOST_PARTS)
    is_long = passes == 1 and length > lanes * _LONG_SHARE
    return {"lanes": lanes, "across": across, "parts": max(parts, 1) if is_long else 1}


def _adjacent_results(kernel: FusedKernel, chain: Chain) -> int:
    """How many elements lie between two terms of one result."""
    (read,) = loads(next(iter(chain.reductions.values())).term)
    count, reduced = 1, {axis.var for axis in chain.reduced}
    for index, size in reversed(list(zip(read.indices, read.source.shape, strict=True))):
        if reduced.intersection(extents.symbols(index)):
            break
        count *= kernel.size(size)
    return count
