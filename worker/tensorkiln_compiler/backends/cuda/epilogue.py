"""Writes a kernel's elementwise operators as members of its template's `Arguments`.

A template sees the result as rows and columns, the columns being its last axis, and is given:

    struct ByColumn, ByRow;  // What is read for VECTOR adjacent columns.
    void load_by_column(ByColumn&, int column);
    void load_by_row(ByRow&, Index row, int column);
    void store(const ByColumn&, const ByRow&, Index row, int column, const Sum* anchor);
    void finish(Result* place, ...);  // The same, to another place than `result(row, column)`.

`anchor` has VECTOR values of each buffer that the template computes. Loading is apart from storing
so that a kernel can have the reads in flight while it computes.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tvm import tirx

from tensorkiln_compiler.backends.cuda.printer import (
    NARROW_FLOATS,
    STORAGE_TYPES,
    Printer,
    Unprintable,
)
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.dtypes import BYTES
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.ir.tir_code import loads

# A join of many tensors would read them all for each result.
_MOST_CONDITIONAL_READS = 4


class Epilogue:
    def __init__(
        self,
        kernel: FusedKernel,
        names: Mapping[tirx.Var, str],
        anchors: Sequence[tirx.Var],
        result: tirx.Var,
        vector: int,
    ) -> None:
        self.shape = [extents.plain(size) for size in result.shape] or [1]
        self.row_bytes = 0
        """The size of `ByRow`."""
        self.crossing_axis: int | None = None
        """Of the result, one other than the last along which an input's rows run."""
        self._buffers, self._result, self._vector = names, result, vector
        self._anchors = {each: f"anchor[{n * vector} + lane]" for n, each in enumerate(anchors)}
        self._axes = [tirx.Var(f"c{axis}", "int64") for axis in range(len(self.shape))]
        pairs = zip(self.shape, self._axes, strict=True)
        self._place = [0 if extents.is_one(size) else var for size, var in pairs]
        names = {**names, **{var: var.name for var in self._axes}}
        sizes = dict(zip(self._axes, self.shape, strict=True))
        self._early = Printer(kernel, names, lambda *_: None, sizes)
        self._late = Printer(kernel, names, self._intercept, sizes)
        self._position = f"(row * {self._early.index(self.shape[-1])} + column)"
        # Each has what is read once for a vector of columns (False), and again for each row (True).
        self._fields: dict[bool, list[str]] = {False: [], True: []}
        self._reads: dict[bool, list[str]] = {False: [], True: []}
        self._read: dict[tuple[tirx.Var, str], str] = {}
        self._conditional_reads: set[tuple[tirx.Var, str]] = set()

    def members(self) -> list[str]:
        result, shape, early, last = self._result, self.shape, self._early, self._axes[-1].name
        value, store = self._value()
        coordinates = []
        for axis, size in enumerate(shape[:-1]):
            inner = early.index(extents.product(shape[axis + 1 : -1]))
            wrap = f" % {early.index(size)}" if axis else ""
            coordinates.append(f"const int c{axis} = UnsignedIndex(row) / {inner}{wrap};")
        column = f"const int {last} = column;"
        given = "const ByColumn& by_column, const ByRow& by_row, Index row, int column, "
        return [
            f"struct ByColumn {{ {' '.join(self._fields[False])} }};",
            f"struct ByRow {{ {' '.join(self._fields[True])} }};",
            "INLINE void load_by_column(ByColumn& by_column, int column) const {",
            *_indented([column, *self._reads[False]]),
            "}",
            "INLINE void load_by_row(ByRow& by_row, Index row, int column) const {",
            *_indented([*coordinates, column, *early.statements, *self._reads[True]]),
            "}",
            f"INLINE void finish(Result* place, {given}const Sum* anchor) const {{",
            *_indented(coordinates),
            f"  {'Result' if store == 'store_pack' else 'float'} results[VECTOR];",
            "  UNROLL for (int lane = 0; lane < VECTOR; ++lane) {",
            *_indented([f"const int {last} = column + lane;", *self._late.statements], 2),
            f"    results[lane] = {value};",
            "  }",
            f"  {store}(place, results);",
            "}",
            "INLINE Result* result(Index row, int column) const {",
            f"  return {self._buffers[result]} + {self._position};",
            "}",
            f"INLINE void store({given}const Sum* anchor) const {{",
            "  finish(result(row, column), by_column, by_row, row, column, anchor);",
            "}",
        ]

    def _value(self) -> tuple[str, str]:
        """A lane's result, and the function that stores a vector of those."""
        result, place = self._result, self._place[: len(self._result.shape)]
        store = "store_rounded" if str(result.dtype) in NARROW_FLOATS else "store_pack"
        if result in self._anchors:
            return self._anchors[result], store
        if self._vector % 4 == 0 and (real := self._late.unrounded(result, place)):
            return real, "store_steps"
        return self._late.to_store(result, place), store

    def _intercept(self, buffer: tirx.Var, indices: Sequence[Any], conditional: bool) -> str | None:
        sizes = [extents.plain(size) for size in buffer.shape]
        here = extents.same_shape(sizes, self.shape) and extents.same_shape(indices, self._place)
        if buffer in self._anchors:
            if not here and (sizes or self.shape != [1]):
                raise Unprintable("an epilogue that moves elements")
            return self._anchors[buffer]
        nested = [load.source for index in indices for load in loads(index)]
        if any(source not in self._buffers for source in (buffer, *nested)):
            return None
        varying = [self._axes[-1] in set(extents.symbols(index)) for index in indices]
        if any(varying) and not varying[-1] and not nested:
            along = set(extents.symbols(indices[-1]))
            found = (axis for axis, var in enumerate(self._axes) if var in along)
            self.crossing_axis = max(found, default=self.crossing_axis)
        is_vector = varying[-1:] == [True] and not any(varying[:-1])
        if any(varying) and not (is_vector and self._is_aligned_run(indices[-1], sizes[-1])):
            return None
        count = self._vector if is_vector else 1
        if conditional and not here and (nested or not self._has_read(buffer, indices)):
            if nested or count == 1 or not self._may_read_anyway(buffer, indices):
                return None
            ends = [*(size - 1 for size in sizes[:-1]), sizes[-1] - count]
            indices = [
                tirx.max(tirx.min(extents.as_expression(index), end), 0)
                for index, end in zip(indices, ends, strict=True)
            ]
        offset = self._position if here else self._early.offset(buffer, indices)
        if (buffer, offset) not in self._read:
            used = {var for index in indices for var in extents.symbols(index)}
            by_row = bool(nested or used & set(self._axes[:-1])) or here
            self._read[buffer, offset] = self._add_read(buffer, offset, count, by_row)
        if _in_words(buffer, count):
            return (
                f"byte_of<{STORAGE_TYPES[str(buffer.dtype)]}>({self._read[buffer, offset]}, lane)"
            )
        return f"widen({self._read[buffer, offset]}.at[{'lane' if is_vector else 0}])"

    def _has_read(self, buffer: tirx.Var, indices: Sequence[Any]) -> bool:
        return (buffer, self._early.offset(buffer, indices)) in self._read

    def _is_aligned_run(self, index: Any, length: extents.Extent) -> bool:
        """Whether a vector of columns reads one vector of a row that is so long."""
        last, vector = self._axes[-1], self._vector
        if extents.equal(index, last) and extents.equal(length, self.shape[-1]):
            return True
        if vector == 1 or loads(index) or not extents.is_static(length) or length % vector:
            return False
        if isinstance(index, tirx.FloorMod) and extents.equal(index.b, length):
            index = index.a
        shift = extents.simplify(index.astype("int64") - last)
        return extents.is_static(shift) and shift % vector == 0

    def _may_read_anyway(self, buffer: tirx.Var, indices: Sequence[Any]) -> bool:
        """Whether a load that a condition guards can be moved inside its buffer, and made early."""
        read, known = (buffer, self._early.offset(buffer, indices)), self._conditional_reads
        if len(known) < _MOST_CONDITIONAL_READS:
            known.add(read)
        return read in known and all(
            size > 0 if extents.is_static(size) else any(extents.equal(size, n) for n in self.shape)
            for size in map(extents.plain, buffer.shape)
        )

    def _add_read(self, buffer: tirx.Var, offset: str, count: int, by_row: bool) -> str:
        name = f"p{len(self._fields[by_row])}"
        field = f"by_{'row' if by_row else 'column'}.{name}"
        self.row_bytes += by_row * max(4, count * np.dtype(str(buffer.dtype)).itemsize)
        kind, place = STORAGE_TYPES[str(buffer.dtype)], f"{self._buffers[buffer]} + {offset}"
        if _in_words(buffer, count):
            kind, count, place = "unsigned", count // 4, f"(const unsigned*)({place})"
        self._fields[by_row].append(f"Pack<{kind}, {count}> {name};")
        self._reads[by_row].append(f"{field} = load_pack<{count}>({place});")
        return field


def _in_words(buffer: tirx.Var, count: int) -> bool:
    """Bytes that stay four to a register become floats in fewer steps."""
    return str(buffer.dtype) in BYTES and count % 4 == 0


def _indented(lines: Sequence[str], depth: int = 1) -> list[str]:
    return ["  " * depth + line for line in lines]
