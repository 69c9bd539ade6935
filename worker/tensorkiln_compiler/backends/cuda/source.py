"""Fills in a kernel template: its constants, its arguments and its generated epilogue.

A template is given `struct Arguments`, with a method for each buffer and each run-time size that it
names, and the members that `epilogue.py` describes.
"""

from __future__ import annotations

import itertools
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
from tensorkiln_compiler.backends.cuda.epilogue import Epilogue
from tensorkiln_compiler.backends.cuda.printer import STORAGE_TYPES, Printer, Unprintable, literal
from tensorkiln_compiler.backends.cuda.source_kernel import Launch, TensorMap
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.dtypes import FLOAT8, HALVES
from tensorkiln_compiler.ir.extents import Extent
from tensorkiln_compiler.ir.kernel import FusedKernel

# A card starts about one block a nanosecond, which limits a kernel of many small ones. With more
# than these for each multiprocessor, a thread takes several vectors, if its reads and code allow.
_ENOUGH_BLOCKS, _HELD_BYTES, _LONGEST_REPEATED = 7, 128, 8000


@cache
def template(name: str) -> str:
    return (Path(__file__).parent / "kernels" / name).read_text()


def oldest_architecture(target: Target) -> int:
    return int("".join(filter(str.isdigit, target.resolved["arch"])))


def multiprocessors(target: Target) -> int:
    return int(target.limits.get("multiprocessors", 64))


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


def spell_sources(parts: Sequence[tirx.Var]) -> list[str]:
    """What `kernels/sources.cuh` is told."""
    ends = itertools.accumulate(extents.plain(part.shape[-1]) for part in parts)
    return [*_declared({"SOURCES": len(parts)}), f"#define SOURCE_ENDS {', '.join(map(str, ends))}"]


def plain_launch(
    name: str,
    target: Target,
    constants: Mapping[str, float],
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
        [int(constants["THREADS"])],
        shared_bytes,
        dependent_launch=oldest_architecture(target) >= 90,
    )


class CudaSource:
    def __init__(
        self,
        kernel: FusedKernel,
        anchors: Sequence[tirx.Var] | None,
        vector: int,
        result: tirx.Var | None = None,
        workspace: Sequence[tirx.Var] = (),
    ) -> None:
        """`anchors` are the buffers whose values the template computes. None is for no epilogue.

        `workspace` is what passes between a kernel's launches, and an earlier one's `result`.
        """
        self.kernel, self.vector = kernel, vector
        self.result = result_of(kernel) if result is None else result
        self._buffers, self._workspace = [*kernel.buffers, *workspace], set(workspace)
        scalars = [param for param in kernel.func.params if param not in set(kernel.buffers)]
        self._symbols = list(dict.fromkeys([*kernel.symbols, *scalars]))
        if any(str(buffer.dtype) not in STORAGE_TYPES for buffer in self._buffers) or any(
            str(symbol.ty.dtype) != "int64" for symbol in self._symbols
        ):
            raise Unprintable("a parameter's type")
        self.names = {buffer: f"b{index}" for index, buffer in enumerate(self._buffers)}
        self.names |= {symbol: f"s{index}" for index, symbol in enumerate(self._symbols)}
        self._sizes = Printer(kernel, self.names, lambda *_: None)
        self._header: list[str] = []
        epilogue = Epilogue(kernel, self.names, anchors or (), self.result, vector)
        self._has_epilogue = anchors is not None
        self._members = epilogue.members() if self._has_epilogue else []
        self.row_bytes = epilogue.row_bytes
        self._shape, self._crossing = epilogue.shape, epilogue.crossing_axis
        self.rows, self.columns = extents.product(epilogue.shape[:-1]), epilogue.shape[-1]
        self.constants(VECTOR=vector)
        self.sizes(columns=self.columns)
        total = str(anchors[0].dtype) if anchors else "float32"
        self.types(Result=self.result, Sum="float32" if total in HALVES else total)

    def types(self, **buffers: tirx.Var | str) -> None:
        """Names the element type of each."""
        for name, buffer in buffers.items():
            dtype = buffer if isinstance(buffer, str) else str(buffer.dtype)
            self._header.append(f"using {name} = {STORAGE_TYPES[dtype]};")

    def constants(self, **values: float) -> None:
        self._header += _declared(values)

    def declarations(self, *lines: str) -> None:
        self._header += lines

    def macros(self, **values: object) -> None:
        self._header += [f"#define {name} {value}" for name, value in values.items()]

    def sizes(self, **values: Extent) -> None:
        for name, value in values.items():
            text = self._sizes.index(extents.plain(value))
            self._members.append(f"INLINE int {name}() const {{ return {text}; }}")

    def operands(self, **buffers: tirx.Var) -> None:
        """Names the template's inputs, which must be parameters of one type, `Element`."""
        types = {str(buffer.dtype) for buffer in buffers.values()}
        if len(types) != 1:
            raise Unprintable("the operands")
        self.types(Element=types.pop())
        self.pointers(**buffers)

    def pointers(self, **buffers: tirx.Var) -> None:
        for name, buffer in buffers.items():
            if buffer not in self.names:
                raise Unprintable("the operands")
            self._members.append(f"INLINE auto {name}() const {{ return {self.names[buffer]}; }}")

    def sources(self, parts: Sequence[tirx.Var]) -> None:
        """`sources()` has the parts of an operand."""
        self.declarations(*spell_sources(parts), template("sources.cuh"))
        kind, names = (
            STORAGE_TYPES[str(parts[0].dtype)],
            ", ".join(map(self.names.__getitem__, parts)),
        )
        self.members(f"INLINE Sources<const {kind}*> sources() const {{ return {{{{{names}}}}}; }}")

    def members(self, *lines: str) -> None:
        self._members += lines

    def _is_coarse(self) -> bool:
        """Whether the result hides small errors. Rounding to whole numbers would magnify them."""
        if str(self.result.dtype) not in (*HALVES, FLOAT8):
            return False
        calls: list[tvm.ir.Call] = []
        tvm_ffi.structural_walk(self.kernel.func.body, (tvm.ir.Call, calls.append))
        names = {str(getattr(call.op, "name", "")).split(".")[-1] for call in calls}
        return not names & {"nearbyint", "floor", "ceil", "trunc", "call_pure_extern"}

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
        buffers, written = self._buffers, {self.result, *self._workspace}
        declared = [
            f"{'' if b in written else 'const '}{STORAGE_TYPES[str(b.dtype)]}* {self.names[b]}"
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
            *[template("epilogue.cuh")] * self._has_epilogue,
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
        blocks, axis, size = extents.ceil_div(work, threads), self._crossing, self.kernel.size
        inner = extents.product([*self._shape[(axis or 0) + 1 : -1], self.columns // self.vector])
        crosses = axis is not None and size(self._shape[axis]) >= threads // 8 and size(inner) > 4
        self.macros(CROSSING=int(crosses))
        if crosses and axis is not None:
            self.sizes(crossing=self._shape[axis], inner=inner)
            width = self.vector * np.dtype(str(self.result.dtype)).itemsize
            if width < 16 and min(size(self._shape[axis]), size(inner)) >= 16 and not in_place:
                tiles = [extents.ceil_div(n, 32) for n in (self._shape[axis], inner)]
                blocks = extents.product([*self._shape[:axis], *tiles])
                return self.launch("transpose", target, blocks, threads, 32 * 33 * width + 16)
            bands = extents.ceil_div(self._shape[axis], threads // 4)
            blocks = extents.product([*self._shape[:axis], bands, extents.ceil_div(inner, 4)])
        spare = size(blocks) // (_ENOUGH_BLOCKS * multiprocessors(target))
        spare = 4 if self.kernel.is_guessed(blocks) else spare
        most = min(spare, 4 if self.vector > 1 else 8, _HELD_BYTES // max(self.row_bytes, 1))
        items = max(most, 1) if sum(map(len, self._members)) < _LONGEST_REPEATED else 1
        self.constants(ITEMS=items)
        return self.launch("elementwise", target, extents.ceil_div(blocks, items), threads)
