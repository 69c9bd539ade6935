"""Writes the tables of a library's GPU code as C. `runtime/device/code.h` describes them."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.contract.hardware import Target
from tensorkiln.contract.manifest import CudaCode
from tensorkiln.targets import nvidia
from tensorkiln_compiler.backends.base import LATCH, PICK
from tensorkiln_compiler.backends.serialization import (
    DEPENDENT_LAUNCH,
    DYNAMIC_SHARED,
    SYMBOL,
    CodeModule,
    DeviceFunction,
    DeviceModule,
)
from tensorkiln_compiler.packaging.entry.c_text import row, table, text

_PASSING = {
    "handle": "PASS_POINTER",
    "tensormap": "PASS_TENSOR_MAP",
    "int32": "PASS_INT32",
    "uint32": "PASS_INT32",
    "int64": "PASS_INT64",
    "float32": "PASS_FLOAT32",
    "float64": "PASS_FLOAT64",
}
_EXTENTS = {DYNAMIC_SHARED: "SHARED_BYTES"} | {
    f"{tag}.{axis}": f"{extent} + {number}"
    for tag, extent in {
        "blockIdx": "GRID",
        "threadIdx": "BLOCK",
        "clusterCtaIdx": "CLUSTER",
    }.items()
    for number, axis in enumerate("xyz")
}


def device_tables(
    modules: Sequence[DeviceModule],
    ends: Sequence[int],
    target: Target,
    cuda: CudaCode | None,
    largest_weight: int,
) -> str:
    """`ends` are the places in the payload where the modules end."""
    parsed = list(map(CodeModule.parse, modules))
    codes = [
        row(f"device_payload + {end - len(each.code)}", len(each.code))
        for each, end in zip(parsed, ends, strict=True)
    ]
    kernels = {
        function.name: _kernel(function, number)
        for number, each in enumerate(parsed)
        for function in each.functions
    }
    names = sorted(kernels)
    refused = nvidia.unsuited(cuda.architectures, cuda.ptx) if cuda else []
    whole = row(
        "device_modules, device_kernels",
        len(codes),
        len(names),
        *(names.index(name) if name in kernels else -1 for name in (LATCH, PICK)),
        text(", ".join(cuda.architectures) if cuda else target.name),
        f"(const int32_t[]){row(*map(nvidia.arch_number, refused), 0)}",
        cuda.shared_bytes if cuda else target.resolved["max_shared_memory_per_block"],
        target.resolved["max_num_threads"],
        largest_weight,
    )
    lines = [
        '#include "device/code.h"',
        f"extern const char device_payload[] __asm__({text(SYMBOL)});",
        table("const DeviceModule device_modules", codes),
        table("DeviceKernel device_kernels", map(kernels.__getitem__, names)),
        f"const DeviceCode tensorkiln_device_code = {whole};",
    ]
    return "\n".join(lines) + "\n"


def _kernel(function: DeviceFunction, module: int) -> str:
    extents = [_EXTENTS[tag] for tag in function.launch_tags if tag != DEPENDENT_LAUNCH]
    passing = [_PASSING[each] for each in function.argument_types]
    lists = (f"(const unsigned char[]){row(*each, 0)}" for each in (passing, extents))
    overlaps = int(DEPENDENT_LAUNCH in function.launch_tags)
    return row(text(function.name), module, len(passing), len(extents), overlaps, *lists)
