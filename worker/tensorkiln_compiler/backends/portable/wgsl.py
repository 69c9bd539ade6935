"""Valid WGSL for kernels with types that WGSL lacks, within WebGPU's default limits.

Tensors keep their layout in memory. A buffer of integers narrower than 32 bits is read and written
through a pair of functions. For wider ones, see `wide_integers.py`.
"""

from __future__ import annotations

import re
from pathlib import Path
from string import Template

import tvm
from tvm.tirx.build import codegen_build

from tensorkiln_compiler.backends import serialization
from tensorkiln_compiler.backends.portable.wide_integers import split_wide_integers
from tensorkiln_compiler.backends.serialization import DeviceModule

MOST_BUFFERS = 8
_MAX_THREADS_Z = 64
_SNIPPETS = dict(
    re.findall(
        r"^// == (.+)\n((?:(?!// ==).*\n)*)",
        Path(__file__).with_name("narrow_types.wgsl").read_text(),
        re.MULTILINE,
    )
)
_WIDE_INTEGERS = Path(__file__).with_name("wide_integers.wgsl").read_text()
_PACKED_BITS = {"bool": 8, "int8": 8, "uint8": 8, "int16": 16, "uint16": 16}
_FLOAT_BITS = {"inf": "0x7f800000u", "-inf": "0xff800000u", "nan": "0x7fc00000u"}
_BUFFER = re.compile(r"var<storage, (read|read_write)> (\w+) : array<(.+)>;")


def generate(module: tvm.IRModule, target: tvm.target.Target) -> DeviceModule:
    types = {
        str(func.attrs["global_symbol"]): [
            str(each.ty.element_type.dtype)
            for each in func.params
            if isinstance(each.ty, tvm.ir.PointerType)
        ]
        for func in module.functions.values()
    }
    built = codegen_build(split_wide_integers(module), target)
    reader = serialization.Reader(data := serialization.unpack(built).data)
    reader.items(reader.function)
    functions = data[: reader.tell()]
    sources = {name: _mend(text, types[name]) for name, text in reader.sources().items()}
    return DeviceModule("webgpu", functions + serialization.source_table(sources))


def _mend(source: str, types: list[str]) -> str:
    if len(types) > MOST_BUFFERS:
        raise ValueError(f"it has {len(types)} buffers, and WebGPU allows {MOST_BUFFERS}")
    if int(re.findall(r"@workgroup_size\(\d+, \d+, (\d+)\)", source)[0]) > _MAX_THREADS_Z:
        raise ValueError(f"WebGPU allows {_MAX_THREADS_Z} threads along z")
    # A grid too long for x is padded along z, and TVM lets the first padding block run.
    source = source.replace("blockIdx.x > podArgs.", "blockIdx.x >= podArgs.")
    # WGSL reads the sign apart from the number, which is then too large.
    source = source.replace("-2147483648i", "(-2147483647i - 1i)")
    source = re.sub(r"(-?\b(?:inf|nan))([fh])\b", _spell_non_finite, source)
    source = re.sub(r"\b([iu](?:8|16))\(", r"wrap_\1(", source)
    for (access, name, element), dtype in zip(_BUFFER.findall(source), types, strict=True):
        if dtype in _PACKED_BITS:
            source = _access_by_functions(source, name, element, dtype, access == "read_write")
    # A cast's argument may be of any type, but a function's may not.
    source = _rewrite(source, r"\bwrap_[iu](?:8|16)\(", "()", r"\g<0>i32({}))")
    has_wide_integers = re.search(r"\b(Wide|wide_\w+)\(", source)
    return source + _SNIPPETS["always"] + (_WIDE_INTEGERS if has_wide_integers else "")


def _access_by_functions(source: str, name: str, element: str, dtype: str, written: bool) -> str:
    bits, value = _PACKED_BITS[dtype], "u32" if dtype.startswith("u") else "i32"
    if element != f"{value[0]}{bits}":
        raise ValueError(f"WGSL has no vectors of {dtype}")
    word = "atomic<u32>" if written else "u32"
    source = source.replace(f" {name} : array<{element}>;", f" {name} : array<{word}>;")
    stores = rf"(?m)^(\s*){name}\[(.*?)\] = (.*);$"
    source = re.sub(stores, rf"\1store_{name}(i32(\2), {value}(\3));", source)
    source = _rewrite(source, rf"\b{name}\[", "[]", f"load_{name}(i32({{}}))")
    snippets = _SNIPPETS["load packed"] + (_SNIPPETS["store packed"] if written else "")
    read = f"atomicLoad(&{name}[word])" if written else f"{name}[word]"
    return source + Template(snippets).substitute(name=name, value=value, bits=bits, read=read)


def _rewrite(source: str, opening: str, brackets: str, replacement: str) -> str:
    """Replace each match of `opening`, up to its closing bracket. `{}` is what lay between."""
    for match in reversed(list(re.finditer(opening, source))):
        end, depth = match.end(), 1
        while depth:
            depth += (source[end] == brackets[0]) - (source[end] == brackets[1])
            end += 1
        inside = source[match.end() : end - 1]
        source = source[: match.start()] + match.expand(replacement).format(inside) + source[end:]
    return source


def _spell_non_finite(match: re.Match[str]) -> str:
    value = f"from_bits({_FLOAT_BITS[match[1].replace('-nan', 'nan')]})"
    return f"f16({value})" if match[2] == "h" else value
