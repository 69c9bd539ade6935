"""Sorting and top-k. Each element becomes an integer key whose order is the wanted one.

Few keys are ranked by comparing all pairs in vectors, and many by a radix sort. Both are stable.

For the first k of a long row, the row is folded into a few times k interleaved groups. The k-th
least of the groups' least keys is a bound that at least k elements meet, and seldom many more. Only
those are sorted, so the row is read twice, in vectors.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from tvm import tirx

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cpu.bindings import Bindings
from tensorkiln_compiler.backends.cpu.code import (
    Code,
    Value,
    index,
    least,
    load,
    parts,
    quotient,
    shape_of,
)
from tensorkiln_compiler.backends.cpu.machine import Machine
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.operators.serial import Selection
from tensorkiln_compiler.schedules.candidate import Settings

_MOST_RANKED = 128
# From this many keys on, a pass fewer outweighs counting more digits.
_LEAST_FOR_WIDE_DIGITS = 4096
_STRIP = 32
_GROUPS_FOR_EACH, _LEAST_IN_A_GROUP = 4, 4
_ELEMENTS_A_TASK = 2048


class RadixSelection:
    source = "cpu.selection"

    def space(self, kernel: FusedKernel, target: Target) -> Sequence[Settings]:
        return [{}] if isinstance(kernel.written_operator, Selection) else []

    def apply(self, kernel: FusedKernel, target: Target, settings: Settings) -> tirx.PrimFunc:
        return _Writer(kernel, Machine.of(target)).write()


def key_of(value: tirx.Expr, descending: bool) -> tirx.Expr:
    """A signed integer. The two zeros get one key, and so do all NaNs."""
    given, let = np.dtype(str(value.ty.dtype)), Bindings()
    dtype = f"int{max(32, 8 * given.itemsize)}"
    limits = np.iinfo(dtype)
    if given.kind == "f":
        bits = let(tirx.reinterpret(dtype, value))
        size = let(bits & tirx.const(limits.max, dtype))
        infinity = tirx.const(int(np.array(np.inf, given).view(dtype)), dtype)
        signed = tirx.Select(bits < 0, 0 - size, size)
        key = tirx.Select(size > infinity, tirx.const(limits.max, dtype), signed)
    elif given.kind == "u" and given.itemsize >= 4:
        key = tirx.reinterpret(dtype, value) ^ tirx.const(limits.min, dtype)
    else:
        key = value.astype(dtype)
    return let.around(~key if descending else key)


class _Writer:
    def __init__(self, kernel: FusedKernel, machine: Machine) -> None:
        assert isinstance(kernel.written_operator, Selection)
        self.kernel, self.machine, self.code = kernel, machine, Code()
        self.descending = kernel.written_operator.descending
        self.rows, self.out, _ = kernel.buffers
        (self.count, self.length), self.wanted = shape_of(self.rows), shape_of(self.out)[1]
        self.key_type = str(self._key(0).ty.dtype)
        is_short = extents.is_static(self.length) and self.length < 2**31
        self.place_type = "int32" if is_short else "int64"
        self.groups = parts(_GROUPS_FOR_EACH * self.wanted, _STRIP) * _STRIP
        self.folds = self.length >= _LEAST_IN_A_GROUP * self.groups
        # Keys and places have two sides, which a pass of a sort goes between.
        self.side = (parts(self.length, _STRIP) + 1) * _STRIP

    def write(self) -> tirx.PrimFunc:
        code, typical = self.code, max(1, self.kernel.size(self.length))
        each = parts(_ELEMENTS_A_TASK, typical)
        work = 64 * typical * self.kernel.size(self.count)
        parallel = self.machine.is_worth_threads(self.kernel, work)
        with (
            code.when(self.wanted > 0),
            code.loop(parts(self.count, each), parallel=parallel) as task,
        ):
            self.keys = code.workspace(2 * self.side, self.key_type)
            self.places = code.workspace(2 * self.side, self.place_type)
            with code.loop(least(self.count - task * each, each)) as step:
                self._row(task * each + step)
        return code.finish(self.kernel.func)

    def _key(self, position: Value) -> Value:
        return key_of(load(self.rows, position), self.descending)

    def _row(self, row: Value) -> None:
        code, start = self.code, self.code.keep(row * self.length)
        count, found, bound = code.cell(self.length), code.cell(0), code.cell(0, self.key_type)
        if self.folds is False:
            self._take_all(start)
            self._sort(self.length, found)
        else:
            # As a loop, so that the sort is compiled once for the groups and the elements.
            turns = 2 if self.folds is True else tirx.Select(self.folds, index(2), index(1))
            with code.loop(turns) as turn:
                with code.when(turn < turns - 1):
                    self._fold(start)
                    code.store(count, 0, index(self.groups))
                with code.otherwise():
                    with code.when(self.folds):
                        self._collect(start, load(bound, 0), count)
                    if self.folds is not True:
                        with code.otherwise():
                            self._take_all(start)
                self._sort(code.keep(load(count, 0)), found)
                code.store(bound, 0, load(self.keys, load(found, 0) + self.wanted - 1))
        first = code.keep(load(found, 0))
        with code.loop(self.wanted) as i:
            code.store(
                self.out, row * self.wanted + i, load(self.places, first + i).astype("int64")
            )

    def _take_all(self, start: Value) -> None:
        for i, _ in self.code.strips(self.length, self.machine.lanes):
            self.code.store(self.keys, i, self._key(start + i))
            self.code.store(self.places, i, index(i).astype(self.place_type))

    def _fold(self, start: Value) -> None:
        """Leaves out the row's last, short round, which can only make the bound looser."""
        code, lanes = self.code, self.machine.lanes
        with code.loop(self.groups) as group:
            code.store(self.keys, group, tirx.max_value(self.key_type))
        with (
            code.loop(quotient(self.length, self.groups)) as turn,
            code.loop(quotient(self.groups, lanes)) as strip,
            code.lanes(lanes) as lane,
        ):
            group = strip * lanes + lane
            key = self._key(start + turn * self.groups + group)
            code.store(self.keys, group, tirx.min(load(self.keys, group), key))

    def _collect(self, start: Value, bound: Value, count: tirx.Var) -> None:
        """Those below the bound, and the first k that equal it."""
        code, bound, ties = self.code, self.code.keep(bound), self.code.cell(0)
        code.store(count, 0, 0)

        def meets(key: Value) -> Value:
            return tirx.any(key < bound, tirx.all(key.equal(bound), load(ties, 0) < self.wanted))

        def look_at(position: Value, key: Value) -> None:
            with code.when(meets(key)):
                code.store(self.keys, load(count, 0), key)
                code.store(self.places, load(count, 0), index(position).astype(self.place_type))
                code.store(count, 0, load(count, 0) + 1)
                code.store(ties, 0, load(ties, 0) + key.equal(bound).astype("int64"))

        whole = quotient(self.length, _STRIP)
        with code.loop(whole) as strip:
            keys, folded = (code.local(_STRIP, self.key_type) for _ in range(2))
            with code.lanes(_STRIP) as lane:
                code.store(keys, lane, self._key(start + strip * _STRIP + lane))
                code.store(folded, lane, load(keys, lane))
            with (
                code.when(meets(code.fold_lanes(folded, _STRIP, tirx.min))),
                code.loop(_STRIP) as i,
            ):
                look_at(strip * _STRIP + i, load(keys, i))
        with code.loop(self.length - whole * _STRIP) as i:
            look_at(whole * _STRIP + i, code.keep(self._key(start + whole * _STRIP + i)))

    def _sort(self, count: Value, found: tirx.Var) -> None:
        """Of the first side. `found` gets the start of the side that then holds the result."""
        is_few = count <= _MOST_RANKED
        if is_few is not False:
            with self.code.when(is_few):
                self._rank(count)
                self.code.store(found, 0, index(self.side))
        if is_few is not True:
            with self.code.when(True) if is_few is False else self.code.otherwise():
                self._radix_sort(count, found)

    def _rank(self, count: Value) -> None:
        code, lanes, dtype = self.code, self.machine.lanes, self.key_type
        with code.loop(parts(count, lanes)) as strip:
            ranks = code.local(lanes, dtype)
            code.fill(ranks, lanes, 0)
            with code.loop(count) as other, code.lanes(lanes) as lane:
                own, theirs = load(self.keys, strip * lanes + lane), load(self.keys, other)
                is_earlier = index(other - strip * lanes).astype(dtype) < lane.astype(dtype)
                before = tirx.any(theirs < own, tirx.all(theirs.equal(own), is_earlier))
                code.store(ranks, lane, load(ranks, lane) + before.astype(dtype))
            with code.loop(least(count - strip * lanes, lanes)) as lane:
                self._move(strip * lanes + lane, self.side + load(ranks, lane).astype("int64"))

    def _move(self, source: Value, target: Value) -> None:
        for buffer in (self.keys, self.places):
            self.code.store(buffer, target, load(buffer, source))

    def _radix_sort(self, count: Value, found: tirx.Var) -> None:
        code, dtype = self.code, self.key_type
        typical = self.kernel.size(self.wanted if self.folds is True else self.length)
        bits = 11 if typical >= _LEAST_FOR_WIDE_DIGITS else 8
        digits, passes = 1 << bits, parts(8 * np.dtype(dtype).itemsize, bits)
        counts = code.workspace(passes * digits, self.place_type)

        def slot(position: Value, number: Value) -> Value:
            # The highest digit has the sign, and is moved up to be in order.
            number = index(number).astype(dtype)
            shift = tirx.Select(
                number.equal(passes - 1), tirx.const(digits // 2, dtype), number * 0
            )
            digit = ((load(self.keys, position) >> number * bits) + shift) & (digits - 1)
            return (number * digits + digit).astype("int64")

        with code.loop(passes * digits) as at:
            code.store(counts, at, 0)
        with code.loop(count) as i:
            for at in [code.keep(slot(i, number)) for number in range(passes)]:
                code.store(counts, at, load(counts, at) + 1)
        code.store(found, 0, 0)
        with code.loop(passes) as number:
            source = code.keep(load(found, 0))
            # A digit that all keys share changes nothing.
            with code.when(load(counts, slot(source, number)).astype("int64") < count):
                total, target = code.cell(0, self.place_type), code.keep(self.side - source)
                with code.loop(digits) as digit:
                    own = code.keep(load(counts, number * digits + digit))
                    code.store(counts, number * digits + digit, load(total, 0))
                    code.store(total, 0, load(total, 0) + own)
                with code.loop(count) as i:
                    at = code.keep(slot(source + i, number))
                    place = code.keep(load(counts, at))
                    code.store(counts, at, place + 1)
                    self._move(source + i, target + place.astype("int64"))
                code.store(found, 0, target)
