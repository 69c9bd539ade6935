"""Kernels written in CUDA, and the host PrimFuncs that launch them.

A PrimFunc carries the source in an attribute, so it is part of the function's structure and
survives passes, hashing and serialization. Both build functions compile and embed it.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np
import tvm
from tvm import tirx

from tensorkiln_compiler.backends.lift_workspaces import PASSES_ALL
from tensorkiln_compiler.backends.serialization import DEPENDENT_LAUNCH, DYNAMIC_SHARED
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.tir_code import with_root

ATTRIBUTE = "tensorkiln.source_kernels"
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_L2_PROMOTIONS = {0: 0, 64: 1, 128: 2, 256: 3}
# The PTX parameters that each type may be passed to. TVM points the driver at a little-endian
# 64-bit value, so one of those also fills a narrower integer.
_PTX_TYPES = {
    "handle": r"[usb]64",
    "int64": r"[usb](8|16|32|64)",
    "int32": r"[usb]32",
    "uint32": r"[usb]32",
    "float32": r"[fb]32",
    "float64": r"[fb]64",
    "tensormap": r"b8\[128\]",
}

Integer = Any  # An int, or an integer expression of the function's symbolic sizes.


@dataclass(frozen=True, order=True)
class SourceKernel:
    """An `extern "C" __global__` function. Argument types are the keys of `_PTX_TYPES`."""

    name: str
    source: str
    argument_types: Sequence[str]
    launch_tags: Sequence[str]
    shared_bytes: int = 0  # So that loading can refuse a card with less.

    def __post_init__(self) -> None:
        object.__setattr__(self, "argument_types", tuple(self.argument_types))
        object.__setattr__(self, "launch_tags", tuple(self.launch_tags))

    def check_parameters(self, ptx: str) -> None:
        """The driver trusts the caller, so a mismatch would show only as garbage on the GPU."""
        entry = re.search(rf"\.entry\s+{self.name}\s*\(([^)]*)\)", ptx)
        if entry is None:
            raise ValueError(f'the source defines no extern "C" __global__ {self.name}')
        parameter = r"\.param\s+(?:\.align\s+\d+\s+)?\.(\w+)[^,\[]*(\[\d+\])?"
        declared = ["".join(parts) for parts in re.findall(parameter, entry[1])]
        if len(declared) != len(self.argument_types) or not all(
            re.fullmatch(_PTX_TYPES[passed], taken)
            for passed, taken in zip(self.argument_types, declared, strict=True)
        ):
            raise ValueError(f"it takes {declared}, but is passed {list(self.argument_types)}")


@dataclass(frozen=True)
class TensorMap:
    """A tiled `CUtensorMap`, encoded at each call. Dimensions run innermost first, as in CUDA.

    Reads outside `shape` give zeros.
    """

    buffer: Any
    shape: Sequence[Integer]
    byte_strides: Sequence[Integer]  # Of every dimension but the first; multiples of 16.
    box: Sequence[int]
    swizzle_bytes: int = 0
    l2_promotion_bytes: int = 128
    element_strides: Sequence[int] | None = None

    @classmethod
    def of_dense(
        cls, buffer: Any, shape: Sequence[Integer], box: Sequence[int], swizzle_bytes: int = 0
    ) -> TensorMap:
        sizes, width = list(map(at_least_one, shape)), np.dtype(str(buffer.dtype)).itemsize
        strides = [extents.product([width, *sizes[:axis]]) for axis in range(1, len(sizes))]
        return cls(buffer, sizes, strides, box, swizzle_bytes)


def at_least_one(size: Integer) -> Integer:
    """A tensor map has no empty axis, even for a launch that is not made."""
    return max(extents.plain(size), 1) if extents.is_static(size) else tirx.max(size, 1)


@dataclass(frozen=True)
class Launch:
    """One launch of the `__global__` function `name` in `source`.

    An argument is a buffer, an integer, a float or a `TensorMap`. A grid of size 0 is not launched.
    Large shared memory is opted in to only when `shared_bytes` alone reaches 48 KB, so such a
    kernel should use no static memory.
    """

    name: str
    source: str
    arguments: Sequence[Any]
    grid: Sequence[Integer]
    block: Sequence[int]
    shared_bytes: int = 0
    cluster: Sequence[int] = ()
    dependent_launch: bool = False


@dataclass(frozen=True)
class Repeated:
    """Launches that are made in turn for each value of `counter` below `count`."""

    counter: tirx.Var
    count: Integer
    launches: Sequence[Launch]


def only_if(condition: Any, launches: Sequence[Launch]) -> list[Launch]:
    """`condition` is a bool, or an expression of the function's symbolic sizes."""
    if isinstance(condition, bool):
        return list(launches) * condition
    return [
        replace(each, grid=[tirx.Select(condition, _int64(each.grid[0]), _int64(0))])
        for each in launches
    ]


def workspace(shape: Sequence[Integer], dtype: str) -> tirx.Var:
    """Memory for what one launch passes to another."""
    return tirx.decl_buffer(list(map(_int64, shape)), dtype, "workspace", layout=None)


def workspace_in(func: tirx.PrimFunc, launches: Sequence[Launch | Repeated]) -> list[tirx.Var]:
    """The buffers that the launches are given, but not the function."""
    found: dict[tirx.Var, None] = {}
    for launch in launches:
        if isinstance(launch, Repeated):
            found |= dict.fromkeys(workspace_in(func, launch.launches))
        else:
            found |= dict.fromkeys(filter(tirx.is_buffer_var, launch.arguments))
    return [buffer for buffer in found if buffer not in set(func.params)]


def attach(func: tirx.PrimFunc, *kernels: SourceKernel) -> tirx.PrimFunc:
    """For a function that calls `T.call_packed(name, *arguments, *launch_values)` itself."""
    everything = sorted({*attached(func), *kernels})
    return func.with_attr(ATTRIBUTE, json.dumps([astuple(kernel) for kernel in everything]))


def attached(func: tvm.ir.BaseFunc) -> list[SourceKernel]:
    if ATTRIBUTE not in func.attrs:
        return []
    return [SourceKernel(*fields) for fields in json.loads(str(func.attrs[ATTRIBUTE]))]


def launcher(original: tirx.PrimFunc, launches: Sequence[Launch | Repeated]) -> tirx.PrimFunc:
    """A scheduled function with the parameters of `original` that makes these launches in turn."""
    kernels: list[SourceKernel] = []
    body = _calls(launches, kernels)
    func = original.with_body(body)
    if passed := workspace_in(original, launches):
        func = with_root(original, body, passed).with_attr(PASSES_ALL, True)
    return attach(func.with_attr("tirx.is_scheduled", True), *kernels)


def _calls(launches: Sequence[Launch | Repeated], kernels: list[SourceKernel]) -> tirx.Stmt:
    statements: list[tirx.Stmt] = []
    for launch in launches:
        if isinstance(launch, Repeated):
            span, body = (_int64(0), _int64(launch.count)), _calls(launch.launches, kernels)
            statements.append(tirx.For(launch.counter, *span, tirx.ForKind.SERIAL, body))
            continue
        passed = [_pass(argument, statements) for argument in launch.arguments]
        tags, values = _launch_parameters(launch)
        kernel = _name_uniquely(launch, [kind for kind, _ in passed], tags)
        call = tirx.call_packed(kernel.name, *(value for _, value in passed), *map(_int64, values))
        statements.append(tirx.Evaluate(call))
        kernels.append(kernel)
    return statements[0] if len(statements) == 1 else tirx.SeqStmt(statements)


def _launch_parameters(launch: Launch) -> tuple[list[str], list[Integer]]:
    shapes = {"blockIdx": launch.grid, "threadIdx": launch.block, "clusterCtaIdx": launch.cluster}
    tags = [f"{name}.{axis}" for name, shape in shapes.items() for axis in "xyz"[: len(shape)]]
    values = [size for shape in shapes.values() for size in shape]
    if launch.dependent_launch:
        tags.append(DEPENDENT_LAUNCH)
    if launch.shared_bytes:
        tags.append(DYNAMIC_SHARED)
        values.append(launch.shared_bytes)
    return tags, values


def _name_uniquely(launch: Launch, types: list[str], tags: list[str]) -> SourceKernel:
    """TVM finds a kernel by name in the whole library, and sets its shared memory only once."""
    identity = repr((launch.source, types, tags, launch.shared_bytes))
    name = f"{launch.name}_{hashlib.sha256(identity.encode()).hexdigest()[:10]}"
    declaration = rf"(\b__global__\b[^{{;]*?)\b{launch.name}(?=\s*\()"
    source = re.sub(declaration, rf"\g<1>{name}", launch.source)
    return SourceKernel(name, source, types, tags, launch.shared_bytes)


def _pass(argument: Any, statements: list[tirx.Stmt]) -> tuple[str, Any]:
    if isinstance(argument, TensorMap):
        return "tensormap", _encode(argument, statements)
    if isinstance(argument, float):
        return "float32", tirx.const(argument, "float32")
    if tirx.is_buffer_var(argument):
        return "handle", argument.data
    if not isinstance(argument, int) and "float" in str(argument.ty):
        return "float32", argument.astype("float32")
    return "int64", _int64(argument)


def _encode(tensor_map: TensorMap, statements: list[tirx.Stmt]) -> tirx.Var:
    space = tirx.tvm_stack_alloca("tensormap", 1)
    variable = tirx.Var("tensor_map", space.ty)
    rank = len(tensor_map.shape)
    if len(tensor_map.byte_strides) != rank - 1 or len(tensor_map.box) != rank:
        raise ValueError(f"a tensor map of rank {rank} has {rank - 1} strides and {rank} box sizes")
    no_interleave = fill_with_zeros = 0
    numbers = (
        *tensor_map.shape,
        *tensor_map.byte_strides,
        *tensor_map.box,
        *(tensor_map.element_strides or [1] * rank),
        no_interleave,
        _SWIZZLES[tensor_map.swizzle_bytes],
        _L2_PROMOTIONS[tensor_map.l2_promotion_bytes],
        fill_with_zeros,
    )
    buffer = tensor_map.buffer
    call = tirx.call_packed(
        "runtime.cuTensorMapEncodeTiled",
        variable,
        str(buffer.dtype),
        rank,
        buffer.data,
        *map(_int64, numbers),
    )
    statements += [tirx.Bind(variable, space), tirx.Evaluate(call)]
    return variable


def _int64(value: Integer) -> Any:
    return tirx.const(value, "int64") if isinstance(value, int) else value.astype("int64")
