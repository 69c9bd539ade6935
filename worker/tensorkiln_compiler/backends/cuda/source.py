"""Fills in a kernel template: its constants, its arguments and its generated epilogue.

A template sees the result as rows and columns, the columns being its last axis, and is given:

    struct Arguments {
      ...                     one method for each buffer and each run-time size that it names
      struct ByColumn, ByRow; what the epilogue reads for VECTOR adjacent columns
      void load_by_column(ByColumn&, int column);
      void load_by_row(ByRow&, Index row, int column);
      void store(const ByColumn&, const ByRow&, Index row, int column, const float (&)[VECTOR]);
    };

Loading is apart from storing so that a kernel can have the reads in flight while it computes.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cuda.printer import STORAGE_TYPES, Printer, Unprintable, literal
from tensorkiln_compiler.backends.cuda.source_kernel import Launch, TensorMap
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.dtypes import HALVES
from tensorkiln_compiler.ir.extents import Extent
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.ir.tir_code import loads


@cache
def template(name: str) -> str:
    return (Path(__file__).parent / "kernels" / name).read_text()


def oldest_architecture(target: Target) -> int:
    return int("".join(filter(str.isdigit, target.resolved["arch"])))


def result_of(kernel: FusedKernel) -> tirx.Var:
    results = [buffer for buffer in kernel.buffers if buffer in kernel.written]
    if len(results) != 1:
        raise Unprintable("several results")
    return results[0]


def widest_vector(kernel: FusedKernel, columns: Extent) -> int:
    """The most columns, up to 8 and to 16 bytes of the result, that divide a row evenly."""
    if not extents.is_static(columns):
        return 1
    most = min(8, 16 // np.dtype(str(result_of(kernel).dtype)).itemsize)
    return math.gcd(extents.plain(columns), most)


def _declared(constants: Mapping[str, float]) -> list[str]:
    types = {bool: "bool", int: "int", float: "float"}
    return [f"constexpr {types[type(x)]} {name} = {literal(x)};" for name, x in constants.items()]


def plain_launch(
    name: str,
    target: Target,
    constants: Mapping[str, int],
    header: Sequence[str],
    arguments: Sequence[Any],
    blocks: Extent,
    shared_bytes: int = 0,
) -> Launch:
    """Of a template that declares its own parameters and has no epilogue, with THREADS threads."""
    lines = [template("ptx.cuh"), template("common.cuh"), *_declared(constants), *header]
    return Launch(
        name,
        "\n".join([*lines, template(f"{name}.cu")]),
        arguments,
        [blocks],
        [constants["THREADS"]],
        shared_bytes,
        dependent_launch=oldest_architecture(target) >= 90,
    )


class CudaSource:
    def __init__(self, kernel: FusedKernel, anchor: tirx.Var | None, vector: int) -> None:
        """`anchor` is the buffer whose values the template computes, if any."""
        self.kernel, self.result, self.vector = kernel, result_of(kernel), vector
        self.row_bytes = 0
        """The size of `ByRow`."""
        scalars = [param for param in kernel.func.params if param not in set(kernel.buffers)]
        self._symbols = list(dict.fromkeys([*kernel.symbols, *scalars]))
        if any(str(buffer.dtype) not in STORAGE_TYPES for buffer in kernel.buffers) or any(
            str(symbol.ty.dtype) != "int64" for symbol in self._symbols
        ):
            raise Unprintable("a parameter's type")
        self.names = {buffer: f"b{index}" for index, buffer in enumerate(kernel.buffers)}
        self.names |= {symbol: f"s{index}" for index, symbol in enumerate(self._symbols)}
        self._sizes = Printer(kernel, self.names, lambda *_: None)
        self._header: list[str] = []
        self._members: list[str] = []
        shape = [extents.plain(size) for size in self.result.shape] or [1]
        self.rows, self.columns = extents.product(shape[:-1]), shape[-1]
        self.constants(VECTOR=vector)
        self._add_epilogue(anchor, shape)

    def constants(self, **values: float) -> None:
        self._header += _declared(values)

    def macros(self, **values: object) -> None:
        self._header += [f"#define {name} {value}" for name, value in values.items()]

    def sizes(self, **values: Extent) -> None:
        for name, value in values.items():
            text = self._sizes.index(extents.plain(value))
            self._members.append(f"INLINE int {name}() const {{ return {text}; }}")

    def operands(self, **buffers: tirx.Var) -> None:
        """Names the template's inputs, which must be parameters of one type, `Element`."""
        types = {str(buffer.dtype) for buffer in buffers.values()}
        if len(types) != 1 or any(buffer not in self.names for buffer in buffers.values()):
            raise Unprintable("the operands")
        self._header.append(f"using Element = {STORAGE_TYPES[types.pop()]};")
        for name, buffer in buffers.items():
            self._members.append(
                f"INLINE const Element* {name}() const {{ return {self.names[buffer]}; }}"
            )

    def members(self, *lines: str) -> None:
        self._members += lines

    def _is_coarse(self) -> bool:
        """Whether the result hides small errors. Rounding to whole numbers would magnify them."""
        if str(self.result.dtype) not in HALVES:
            return False
        calls: list[tvm.ir.Call] = []
        tvm_ffi.structural_walk(self.kernel.func.body, (tvm.ir.Call, calls.append))
        names = {str(getattr(call.op, "name", "")).split(".")[-1] for call in calls}
        return not names & {"nearbyint", "floor", "ceil"}

    def launch(
        self,
        name: str,
        target: Target,
        blocks: Extent,
        threads: int,
        shared_bytes: int = 0,
        cluster: int = 1,
        maps: Sequence[TensorMap] = (),
        macros: Mapping[str, str] | None = None,
        headers: Sequence[str] = (),
    ) -> Launch:
        """`macros` come before ptx.cuh, and the templates in `headers` before the kernel's own.

        Tensor maps are the parameters map0, map1 and so on.
        """
        buffers = self.kernel.buffers
        declared = [
            f"{'' if b.same_as(self.result) else 'const '}{STORAGE_TYPES[str(b.dtype)]}* "
            + self.names[b]
            for b in buffers
        ]
        sizes = [extents.product(buffer.shape) for buffer in buffers]
        small = all(extents.is_static(size) and size < 2**30 for size in sizes)
        declared += [f"int {self.names[symbol]}" for symbol in self._symbols]
        parameters = declared + [
            f"const __grid_constant__ CUtensorMap map{index}" for index in range(len(maps))
        ]
        lines = [
            *(f"#define {macro} {value}" for macro, value in (macros or {}).items()),
            template("ptx.cuh"),
            template("common.cuh"),
            f"using Index = {'int' if small else 'long long'};",
            f"using UnsignedIndex = unsigned {'int' if small else 'long long'};",
            f"namespace math = {'quick' if self._is_coarse() else 'exact'};",
            *self._header,
            "struct Arguments {",
            *(f"  {member};" for member in declared),
            *(f"  {member}" for member in self._members),
            "};",
            template("epilogue.cuh"),
            f"#define PARAMETERS {', '.join(parameters)}",
            f"#define ARGUMENTS {', '.join(member.split()[-1] for member in declared)}",
            *map(template, headers),
            template(f"{name}.cu"),
        ]
        return Launch(
            name,
            "\n".join(lines),
            [*buffers, *self._symbols, *maps],
            [blocks],
            [threads],
            shared_bytes,
            [cluster] if cluster > 1 else (),
            dependent_launch=oldest_architecture(target) >= 90,
        )

    def launch_elementwise(self, target: Target, threads: int, in_place: bool = False) -> Launch:
        """`in_place`: the anchor's values are in the result, which is the operand `unfinished`."""
        self.sizes(rows=self.rows)
        self.constants(THREADS=threads)
        self.macros(IN_PLACE=int(in_place))
        work = extents.product([self.rows, self.columns // self.vector])
        return self.launch("elementwise", target, extents.ceil_div(work, threads), threads)

    def _add_epilogue(self, anchor: tirx.Var | None, shape: list[Extent]) -> None:
        axes = [tirx.Var(f"c{axis}", "int64") for axis in range(len(shape))]
        place = [0 if extents.is_one(size) else var for size, var in zip(shape, axes, strict=True)]
        names = self.names | {var: var.name for var in axes}
        last = axes[-1]
        # Each has what is read once for a vector of columns (False), and again for each row (True).
        fields: dict[bool, list[str]] = {False: [], True: []}
        reads: dict[bool, list[str]] = {False: [], True: []}

        def is_here(buffer: tirx.Var, indices: Sequence[Any]) -> bool:
            sizes = [extents.plain(size) for size in buffer.shape]
            return extents.same_shape(sizes, shape) and extents.same_shape(indices, place)

        def intercept(buffer: tirx.Var, indices: Sequence[Any], conditional: bool) -> str | None:
            if anchor is not None and buffer.same_as(anchor):
                if not is_here(buffer, indices):
                    raise Unprintable("an epilogue that moves elements")
                return "anchor[lane]"
            nested = [load.source for index in indices for load in loads(index)]
            if buffer not in self.names or any(source not in self.names for source in nested):
                return None
            if conditional and not is_here(buffer, indices):
                return None
            varying = [last in set(extents.symbols(index)) for index in indices]
            # A row that is as long as the result's is aligned as the result's is.
            contiguous = varying[-1:] == [True] and extents.equal(indices[-1], last)
            if contiguous and not any(varying[:-1]) and extents.equal(buffer.shape[-1], shape[-1]):
                count, lane = self.vector, "lane"
            elif not any(varying):
                count, lane = 1, "0"
            else:
                return None
            here = is_here(buffer, indices)
            offset = position if here else early.offset(buffer, indices)
            used = {var for index in indices for var in extents.symbols(index)}
            by_row = bool(nested or used & set(axes[:-1])) or here
            name = f"p{len(fields[by_row])}"
            field = f"by_{'row' if by_row else 'column'}.{name}"
            fields[by_row].append(f"Pack<{STORAGE_TYPES[str(buffer.dtype)]}, {count}> {name};")
            reads[by_row].append(f"{field} = load_pack<{count}>({self.names[buffer]} + {offset});")
            self.row_bytes += by_row * max(4, count * np.dtype(str(buffer.dtype)).itemsize)
            return f"widen({field}.at[{lane}])"

        early = Printer(self.kernel, names, lambda *_: None)
        late = Printer(self.kernel, names, intercept)
        position = f"(row * {early.index(shape[-1])} + column)"
        if anchor is not None and anchor.same_as(self.result):
            value = "anchor[lane]"
        else:
            value = late.element(self.result, place[: len(self.result.shape)])
        coordinates = []
        for axis, size in enumerate(shape[:-1]):
            inner = early.index(extents.product(shape[axis + 1 : -1]))
            wrap = f" % {early.index(size)}" if axis else ""
            coordinates.append(f"const int c{axis} = UnsignedIndex(row) / {inner}{wrap};")
        dtype = str(self.result.dtype)
        is_half = dtype in HALVES
        store = "store_rounded" if is_half else "store_pack"
        self.sizes(columns=shape[-1])
        column = f"const int {last.name} = column;"
        self.members(
            f"struct ByColumn {{ {' '.join(fields[False])} }};",
            f"struct ByRow {{ {' '.join(fields[True])} }};",
            "INLINE void load_by_column(ByColumn& by_column, int column) const {",
            *_indented([column, *reads[False]]),
            "}",
            "INLINE void load_by_row(ByRow& by_row, Index row, int column) const {",
            *_indented([*coordinates, column, *early.statements, *reads[True]]),
            "}",
            "INLINE void store(const ByColumn& by_column, const ByRow& by_row, Index row,",
            "                  int column, const float (&anchor)[VECTOR]) const {",
            *_indented(coordinates),
            f"  {'float' if is_half else STORAGE_TYPES[dtype]} results[VECTOR];",
            "  UNROLL for (int lane = 0; lane < VECTOR; ++lane) {",
            *_indented([f"const int {last.name} = column + lane;", *late.statements], 2),
            f"    results[lane] = {value};",
            "  }",
            f"  {store}({self.names[self.result]} + {position}, results);",
            "}",
        )


def _indented(lines: Sequence[str], depth: int = 1) -> list[str]:
    return ["  " * depth + line for line in lines]
