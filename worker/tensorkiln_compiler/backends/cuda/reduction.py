"""Sums, products and extremes over any axes, with the elementwise work before and after them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tvm import s_tir, tirx

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cuda.printer import Printer, literal
from tensorkiln_compiler.backends.cuda.source import CudaSource, multiprocessors
from tensorkiln_compiler.backends.cuda.source_kernel import Launch, launcher, workspace
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.anchor import find_anchor
from tensorkiln_compiler.ir.dtypes import SINGLE_AND_HALVES
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.ir.tir_code import is_spatial, loads
from tensorkiln_compiler.schedules.candidate import Settings
from tensorkiln_compiler.schedules.reductions import (
    Reduction,
    has_fixed_domains,
    reduction_of,
    sizes_of,
)

_INTEGERS = ("int32", "int64", "uint32", "uint64")
# For floats, and then for integers.
_COMBINATIONS = {
    tirx.Add: ("a + b", "a + b"),
    tirx.Mul: ("a * b", "a * b"),
    tirx.Min: ("min_nan(a, b)", "smaller(a, b)"),
    tirx.Max: ("max_nan(a, b)", "larger(a, b)"),
}
_LEAST_THREADS, _MOST_THREADS, _MOST_PARTS = 256, 1024, 1024
# The terms that a thread has in flight, and those it may take before a second launch pays.
_IN_FLIGHT, _LONG_SHARE = 8, 32
# So many adjacent floats fill a sector of memory.
_SECTOR = 8
# A symbolic length may be far above its typical one.
_LEAST_SYMBOLIC = 64


class CudaReduction:
    source = "cuda.reduction"

    def space(self, kernel: FusedKernel, target: Target) -> Sequence[Settings]:
        if (found := _find(kernel)) is None:
            return []
        first = _settings(kernel, found[1], multiprocessors(target))
        lanes, most = first["lanes"], _MOST_THREADS // first["across"]
        others = [{"lanes": n} for n in (lanes // 4, lanes * 4) if 1 <= n <= most]
        others += [{"parts": 1}] * (first["parts"] > 1)
        return [first, *(first | change for change in others)]

    def apply(self, kernel: FusedKernel, target: Target, settings: Settings) -> tirx.PrimFunc:
        return launcher(kernel.func, self.launches(kernel, None, target, settings))

    def launches(
        self, kernel: FusedKernel, anchor: None, target: Target, settings: Settings
    ) -> list[Launch]:
        found, parts = _find(kernel), settings["parts"]
        assert found is not None
        totals, each = found
        results = extents.product(sizes_of(each.kept))
        dtype = str(totals.dtype) if str(totals.dtype) in _INTEGERS else "float32"
        shared = [workspace([results * parts], dtype)] * (parts > 1)

        def launch(source: CudaSource, lanes: int, across: int, parts: int) -> Launch:
            threads = max(_LEAST_THREADS, lanes * across)
            source.sizes(rows=source.rows)
            source.constants(THREADS=threads, LANES=lanes, ACROSS=across)
            combination = _COMBINATIONS[each.kind][dtype in _INTEGERS]
            source.macros(PARTS=parts, COMBINATION=combination, NEUTRAL=_neutral(each))
            blocks = extents.ceil_div(results, threads // lanes) * parts
            scratch = threads // 32 * across * 8 + 16
            return source.launch("reduce", target, blocks, threads, scratch, headers=["lanes.cuh"])

        first = CudaSource(kernel, [totals], 1, workspace=shared)
        first.members(*_terms(first, each))
        if not shared:
            return [launch(first, **settings)]
        last = CudaSource(kernel, [totals], 1, workspace=shared)
        for source in (first, last):
            source.pointers(partial=shared[0])
        last.members(
            f"INLINE unsigned steps() const {{ return {parts}; }}",
            "INLINE Sum term(UnsignedIndex result, unsigned step) const {",
            f"  return partial()[result * {parts} + step];",
            "}",
        )
        return [launch(first, **settings), launch(last, min(extents.power_below(parts), 32), 1, 1)]


def _find(kernel: FusedKernel) -> tuple[tirx.Var, Reduction] | None:
    """The kernel's one reduction, and its buffer. A term of two loads is a matrix product's."""
    blocks = [block for block in kernel.blocks if not is_spatial(block)]
    if len(blocks) != 1 or find_anchor(kernel) or not has_fixed_domains(kernel):
        return None
    each = reduction_of(blocks[0])
    if each is None or len(loads(each.term)) != 1 or not _stores_in_order(blocks[0], each):
        return None
    totals = blocks[0].body.buffer
    return (totals, each) if str(totals.dtype) in (*SINGLE_AND_HALVES, *_INTEGERS) else None


def _stores_in_order(block: s_tir.SBlock, each: Reduction) -> bool:
    stored = zip(block.body.indices, block.body.buffer.shape, strict=True)
    places = [(index, size) for index, size in stored if not extents.is_one(size)]
    axes = [axis for axis in each.kept if not extents.is_one(axis.dom.extent)]
    return len(places) == len(axes) and all(
        index.same_as(axis.var) and extents.equal(size, axis.dom.extent)
        for (index, size), axis in zip(places, axes, strict=True)
    )


def _settings(kernel: FusedKernel, each: Reduction, multiprocessors: int) -> dict[str, int]:
    results = max(kernel.size(extents.product(sizes_of(each.kept))), 1)
    steps = extents.product(sizes_of(each.reduced))
    length = max(kernel.size(steps), 1 if extents.is_static(steps) else _LEAST_SYMBOLIC)
    across = min(32, extents.power_below(2 * _adjacent_results(kernel, each) - 1))
    if results < across * multiprocessors:
        across = min(across, _SECTOR)
    busy = _MOST_THREADS * multiprocessors
    for_whole_reads = min(32 // across, length // _IN_FLIGHT)
    for_the_card = min(busy // results, length // (_IN_FLIGHT // 2), _MOST_THREADS // across)
    lanes = extents.power_below(max(for_whole_reads, for_the_card))
    parts = min(busy // (results * lanes), length // (lanes * _IN_FLIGHT), _MOST_PARTS)
    is_long = length > lanes * _LONG_SHARE
    return {"lanes": lanes, "across": across, "parts": max(parts, 1) if is_long else 1}


def _adjacent_results(kernel: FusedKernel, each: Reduction) -> int:
    """How many elements lie between two terms of one result."""
    (read,), reduced = loads(each.term), {axis.var for axis in each.reduced}
    count = 1
    for index, size in reversed(list(zip(read.indices, read.source.shape, strict=True))):
        if reduced.intersection(extents.symbols(index)):
            break
        count *= kernel.size(size)
    return count


def _neutral(each: Reduction) -> str:
    # TVM starts an extreme of floats from the largest finite one.
    infinities = {tirx.Min: math.inf, tirx.Max: -math.inf}
    is_float = isinstance(each.start, tirx.FloatImm)
    return literal(infinities.get(each.kind, each.start.value) if is_float else each.start.value)


def _terms(source: CudaSource, each: Reduction) -> list[str]:
    """The members `steps` and `term` of the template's `Arguments`."""
    places = {axis.var: f"k{number}" for number, axis in enumerate([*each.kept, *each.reduced])}
    printer = Printer(source.kernel, source.names | places, lambda *_: None)
    coordinates = []
    for position, axes in (("result", each.kept), ("step", each.reduced)):
        for axis in reversed(axes):
            size = printer.index(extents.plain(axis.dom.extent))
            place = position if axis is axes[0] else f"{position} % {size}; {position} /= {size}"
            coordinates.append(f"  const int {places[axis.var]} = {place};")
    sizes, value = sizes_of(each.reduced), printer.value(each.term)
    is_narrow = len(sizes) == 1 or extents.upper_bound(extents.product(sizes)) < 2**31
    step = "unsigned" if is_narrow else "uint64_t"
    count = " * ".join(f"{step}({printer.index(size)})" for size in sizes)
    return [
        f"INLINE {step} steps() const {{ return {count}; }}",
        f"INLINE Sum term(UnsignedIndex result, {step} step) const {{",
        *coordinates,
        *(f"  {statement}" for statement in printer.statements),
        f"  return {value};",
        "}",
    ]
