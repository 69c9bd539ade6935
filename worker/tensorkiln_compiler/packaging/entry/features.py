"""The features that a CPU must have for a library's kernels, and how the library asks for each.

Left out are those that LLVM uses only for an intrinsic or an atomic, which kernels never have.
Boards and hypervisors often hide them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import tvm
from tvm.target import codegen

from tensorkiln.targets import cpus


class Feature(NamedTuple):
    """As in `runtime/entry/program.h`."""

    leaf: int
    subleaf: int
    word: int
    saved: int
    mask: int


def _bits(leaf: int, subleaf: int, word: int, saved: int, text: str) -> dict[str, Feature]:
    pairs = (entry.split(":") for entry in text.split())
    return {name: Feature(leaf, subleaf, word, saved, 1 << int(bit)) for name, bit in pairs}


_EAX, _EBX, _ECX, _EDX = range(4)
# The registers that the system must save, as bits of XCR0.
_YMM, _ZMM, _APX = 0x6, 0xE6, 1 << 19
_EXTENDED, _HWCAP, _HWCAP2 = 0x80000001, 16, 26

FEATURES = {
    "x86_64": {
        **_bits(1, 0, _ECX, 0, "sse3:0 ssse3:9 cx16:13 sse4.1:19 sse4.2:20 movbe:22 popcnt:23"),
        **_bits(1, 0, _ECX, _YMM, "fma:12 avx:28 f16c:29"),
        **_bits(7, 0, _EBX, 0, "bmi:3 bmi2:8 adx:19"),
        **_bits(7, 0, _EBX, _YMM, "avx2:5"),
        **_bits(7, 0, _EBX, _ZMM, "avx512f:16 avx512dq:17 avx512ifma:21 avx512cd:28"),
        **_bits(7, 0, _EBX, _ZMM, "avx512bw:30 avx512vl:31"),
        **_bits(7, 0, _ECX, 0, "gfni:8"),
        **_bits(7, 0, _ECX, _ZMM, "avx512vbmi:1 avx512vbmi2:6 avx512vnni:11 avx512bitalg:12"),
        **_bits(7, 0, _ECX, _ZMM, "avx512vpopcntdq:14"),
        **_bits(7, 0, _EDX, _ZMM, "avx512fp16:23"),
        **_bits(7, 1, _EAX, _YMM, "avxvnni:4 avxifma:23"),
        **_bits(7, 1, _EAX, _ZMM, "avx512bf16:5"),
        **_bits(7, 1, _EDX, _YMM, "avxvnniint8:4 avxneconvert:5 avxvnniint16:10"),
        **_bits(7, 1, _EDX, _APX, "egpr:21 push2pop2:21 ppx:21 ndd:21 ccmp:21 nf:21 cf:21 zu:21"),
        # The low byte is AVX10's version.
        "avx10.2": Feature(0x24, 0, _EBX, _ZMM, 0xFE),
        **_bits(_EXTENDED, 0, _ECX, 0, "lzcnt:5 sse4a:6 tbm:21"),
        **_bits(_EXTENDED, 0, _ECX, _YMM, "xop:11 fma4:16"),
    },
    "aarch64": {
        **_bits(_HWCAP, 0, 0, 0, "neon:1 lse:8 fullfp16:10 rdm:12 complxnum:14 sha3:17"),
        **_bits(_HWCAP, 0, 0, 0, "dotprod:20 sve:22 fp16fml:23"),
        **_bits(_HWCAP2, 0, 0, 0, "sve2:1 fptoint:8 i8mm:13 bf16:14 cssc:34 sve2p1:36 mops:43"),
        **_bits(_HWCAP2, 0, 0, 0, "sve-b16b16:45 faminmax:50"),
    },
}


def given_to_llvm(host: dict[str, Any]) -> set[str]:
    """With all that the CPU's name and each `mattr` imply."""
    return set(map(str, codegen.llvm_get_cpu_features(tvm.target.Target(host))))


def required(host: dict[str, Any]) -> dict[str, Feature]:
    table = FEATURES[cpus.architecture(host)]
    return {name: table[name] for name in sorted(given_to_llvm(host) & table.keys())}


def by_level(hosts: Sequence[dict[str, Any]]) -> dict[str, tuple[int, ...]]:
    """Each feature of these levels, followed by the number of the first that needs it."""
    found: dict[str, tuple[int, ...]] = {}
    for level, host in enumerate(hosts):
        found = {name: (*each, level) for name, each in required(host).items()} | found
    return dict(sorted(found.items()))
