"""Writes a kernel's reductions, and the elementwise work around them, as members of `Arguments`.

struct Read, Totals;  // What a step reads from memory; one value of each reduction.
void read(Read&, result, step);
void reduce(Totals&, result, pass);  // Calls pass(neutral, combine, term) for each reduction.
void store(const Totals&, result);  // Or, if the kernel's result has an element for each step:
void store(const Totals&, result, const Read&, step);
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import s_tir, tirx

from tensorkiln_compiler.backends.cuda.printer import (
    NARROW_FLOATS,
    STORAGE_TYPES,
    Printer,
    Unprintable,
    literal,
)
from tensorkiln_compiler.backends.cuda.source import CudaSource, result_of
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.dtypes import SINGLE_AND_HALVES
from tensorkiln_compiler.ir.extents import Extent
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.ir.reductions import (
    Reduction,
    has_fixed_domains,
    reduction_of,
    sizes_of,
)
from tensorkiln_compiler.ir.tir_code import is_spatial, loads

_INTEGERS = ("int32", "int64", "uint32", "uint64")
TOTALS = (*SINGLE_AND_HALVES, *_INTEGERS)
# For floats, and then for integers.
_COMBINATIONS = {
    tirx.Add: ("a + b", "a + b"),
    tirx.Mul: ("a * b", "a * b"),
    tirx.Min: ("min_nan(a, b)", "smaller(a, b)"),
    tirx.Max: ("max_nan(a, b)", "larger(a, b)"),
}
_RESULT, _STEP = "UnsignedIndex result", "const Read& read, Step step"


@dataclass(frozen=True)
class Chain:
    """Reductions over the same steps, by their buffers. They share the first one's variables."""

    reductions: dict[tirx.Var, Reduction]
    kept: list[tirx.IterVar]
    reduced: list[tirx.IterVar]
    place: list[Any]
    """Of an element of the kernel's result."""
    spreads: bool
    """Whether that has an element for each step."""

    @classmethod
    def of(cls, kernel: FusedKernel) -> Chain | None:
        blocks = [block for block in kernel.blocks if not is_spatial(block)]
        found = {block.body.buffer: each for block in blocks if (each := _plain(block))}
        if not found or len(found) < len(blocks) or not has_fixed_domains(kernel):
            return None
        first = next(iter(found.values()))
        kept, reduced = _long(first.kept), _long(first.reduced)
        for buffer, each in found.items():
            places = dict.fromkeys((axis.var for axis in [*each.kept, *each.reduced]), 0)
            for own, shared in ((_long(each.kept), kept), (_long(each.reduced), reduced)):
                if not extents.same_shape(sizes_of(own), sizes_of(shared)):
                    return None
                places |= {a.var: b.var for a, b in zip(own, shared, strict=True)}
            found[buffer] = each._replace(term=extents.substitute(each.term, places))
        shape = result_of(kernel).shape
        if (place := _place_in(shape, kept)) is not None:
            return cls(found, kept, reduced, place, False)
        by_var = {axis.var: axis for axis in [*kept, *reduced]}
        order = [by_var[i] for i in loads(first.term)[0].indices if i in by_var]
        place = _place_in(shape, order) if len({a.var for a in order}) == len(by_var) else None
        return None if place is None else cls(found, kept, reduced, place, True)

    @property
    def results(self) -> Extent:
        return extents.product(sizes_of(self.kept))

    @property
    def steps(self) -> Extent:
        return extents.product(sizes_of(self.reduced))

    @property
    def passes(self) -> int:
        """Over the steps."""
        return len(self.reductions) + self.spreads


def total_type(buffer: tirx.Var) -> str:
    return str(buffer.dtype) if str(buffer.dtype) in _INTEGERS else "float32"


def _long(axes: Sequence[tirx.IterVar]) -> list[tirx.IterVar]:
    return [axis for axis in axes if not extents.is_one(axis.dom.extent)]


def _place_in(shape: Sequence[Extent], axes: Sequence[tirx.IterVar]) -> list[Any] | None:
    """The indices into a tensor that has these axes in order, and any others of one element."""
    if not extents.same_shape([n for n in shape if not extents.is_one(n)], sizes_of(axes)):
        return None
    rest = iter(axes)
    return [0 if extents.is_one(size) else next(rest).var for size in shape]


def _is_at(indices: Sequence[Any], shape: Sequence[Extent], axes: Sequence[tirx.IterVar]) -> bool:
    place, analyzer = _place_in(shape, axes), tvm.sym.Analyzer()
    for axis in axes:
        analyzer.bind(axis.var, axis.dom)
    return place is not None and all(
        isinstance(wanted, int) or analyzer.can_prove_equal(extents.as_expression(index), wanted)
        for index, wanted in zip(indices, place, strict=True)
    )


def _plain(block: s_tir.SBlock) -> Reduction | None:
    """A term of two loads is a matrix product's."""
    each = reduction_of(block)
    if each is None or len(loads(each.term)) != 1 or str(block.body.buffer.dtype) not in TOTALS:
        return None
    return each if _is_at(block.body.indices, block.body.buffer.shape, _long(each.kept)) else None


class Terms:
    def __init__(self, source: CudaSource, chain: Chain) -> None:
        self._source, self._chain = source, chain
        axes = [*chain.kept, *chain.reduced]
        self._sizes = {axis.var: axis.dom.extent for axis in axes}
        self._names = source.names | {axis.var: f"k{number}" for number, axis in enumerate(axes)}
        self._early = Printer(source.kernel, self._names, lambda *_: None, self._sizes)
        self._totals = {buffer: f"t{number}" for number, buffer in enumerate(chain.reductions)}
        self._reads: dict[tuple[tirx.Var, str], str] = {}

    def members(self, parts: int | None = None) -> list[str]:
        """With `parts`, of the launch that finishes what so many blocks have left for a result."""
        chain, passes = self._chain, []
        for buffer, each in chain.reductions.items():
            printer, kind = self._printer(per_step=True), STORAGE_TYPES[total_type(buffer)]
            value = "read.partial" if parts else printer.value(each.term)
            combination = _COMBINATIONS[each.kind][str(buffer.dtype) in _INTEGERS]
            passes += [
                f"totals.{self._totals[buffer]} = pass({kind}({_neutral(each)}),",
                f"  []({kind} a, {kind} b) -> {kind} {{ return {combination}; }},",
                f"  [&]({_STEP}) -> {kind} {{",
                *(f"    {line}" for line in [*self._step(), *printer.statements]),
                f"    return {value};",
                "  });",
            ]
        store, sizes = self._store(), sizes_of(chain.reduced)
        fields = [f"{STORAGE_TYPES[str(b.dtype)]} {name};" for (b, _), name in self._reads.items()]
        reads = [
            f"read.{name} = aligned({self._names[b]})[{at}];"
            for (b, at), name in self._reads.items()
        ]
        reads = [*self._result(), *self._step(), *self._early.statements, *reads]
        steps = " * ".join([*(f"Step({self._early.index(size)})" for size in sizes), "1"])
        if parts:
            fields, steps = [f"{kind} partial;"], str(parts)
            reads = [f"read.partial = partial()[result * {parts} + step];"]
        is_narrow = len(sizes) == 1 or extents.upper_bound(chain.steps) < 2**31
        totals = (f"{STORAGE_TYPES[total_type(b)]} {name};" for b, name in self._totals.items())
        counts = (f"UnsignedIndex({self._early.index(size)})" for size in sizes_of(chain.kept))
        return [
            f"using Step = {'unsigned' if is_narrow else 'uint64_t'};",
            f"struct Read {{ {' '.join(fields)} }};",
            f"struct Totals {{ {' '.join(totals)} }};",
            f"INLINE UnsignedIndex results() const {{ return {' * '.join([*counts, '1'])}; }}",
            f"INLINE Step steps() const {{ return {steps}; }}",
            *_function(f"read(Read& read, {_RESULT}, Step step)", reads),
            "template <typename Pass>",
            *_function(f"reduce(Totals& totals, {_RESULT}, Pass pass)", self._result() + passes),
            *store,
        ]

    def _store(self) -> list[str]:
        chain, result = self._chain, self._source.result
        printer = self._printer(chain.spreads)
        value = self._total(result, chain.place) or printer.element(result, chain.place)
        is_narrow = str(result.dtype) in NARROW_FLOATS
        kind, store = ("float", "store_rounded") if is_narrow else ("Result", "store_pack")
        target = f"{self._names[result]} + {printer.offset(result, chain.place)}"
        lines = [*self._result(), *self._step() * chain.spreads, *printer.statements]
        lines += [f"const {kind} value[] = {{{kind}({value})}};", f"{store}({target}, value);"]
        given = ["const Totals& totals", _RESULT, *[_STEP] * chain.spreads]
        return _function(f"store({', '.join(given)})", lines)

    def _printer(self, per_step: bool) -> Printer:
        def intercept(buffer: tirx.Var, indices: Sequence[Any], conditional: bool) -> str | None:
            if buffer not in self._names:
                return self._total(buffer, indices)
            if not per_step or (conditional and any(map(loads, indices))):
                return None
            key = buffer, self._early.offset(buffer, indices)
            if conditional and key not in self._reads:
                return None
            return f"widen(read.{self._reads.setdefault(key, f'p{len(self._reads)}')})"

        return Printer(self._source.kernel, self._names, intercept, self._sizes)

    def _total(self, buffer: tirx.Var, indices: Sequence[Any]) -> str | None:
        if buffer not in self._totals:
            return None
        if not _is_at(indices, buffer.shape, self._chain.kept):
            raise Unprintable("the use of another result's total")
        return f"totals.{self._totals[buffer]}"

    def _result(self) -> list[str]:
        return self._coordinates("result", self._chain.kept)

    def _step(self) -> list[str]:
        return self._coordinates("step", self._chain.reduced)

    def _coordinates(self, position: str, axes: Sequence[tirx.IterVar]) -> list[str]:
        lines, sizes = [], [self._early.index(size) for size in sizes_of(axes)]
        for number, axis in enumerate(axes):
            inner = "".join(f" / {size}" for size in sizes[:number:-1])
            wrap = f" % {sizes[number]}" if number else ""
            lines.append(f"const int {self._names[axis.var]} = {position}{inner}{wrap};")
        return lines


def _function(head: str, lines: Sequence[str]) -> list[str]:
    return [f"INLINE void {head} const {{", *(f"  {line}" for line in lines), "}"]


def _neutral(each: Reduction) -> str:
    # TVM starts an extreme of floats from the largest finite one.
    infinities = {tirx.Min: math.inf, tirx.Max: -math.inf}
    is_float = isinstance(each.start, tirx.FloatImm)
    return literal(infinities.get(each.kind, each.start.value) if is_float else each.start.value)
