"""Valid WGSL for kernels with types that WGSL lacks, within WebGPU's default limits.

Tensors keep their layout in memory. Inside a kernel every integer has 32 bits, and a buffer of
another width is read and written through a pair of functions.
"""

from __future__ import annotations

import json
import re
from pathlib import Path
from string import Template

import tvm
from tvm.tirx.build import codegen_build

from tensorkiln_compiler.codegen import serialization
from tensorkiln_compiler.codegen.serialization import DeviceModule
from tensorkiln_compiler.passes.limit_buffers import MAX_BUFFERS

_MAX_THREADS_Z = 64
_SNIPPETS = dict(
    re.findall(
        r"^// == (.+)\n((?:(?!// ==).*\n)*)",
        Path(__file__).with_name("narrow_types.wgsl").read_text(),
        re.MULTILINE,
    )
)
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
    reader = serialization.Reader(serialization.unpack(codegen_build(_narrow(module), target)).data)
    reader.items(reader.function)
    functions = reader.getvalue()[: reader.tell()]
    sources = {name: _mend(text, types[name]) for name, text in reader.sources().items()}
    return DeviceModule("webgpu", functions + serialization.source_table(sources))


def _narrow(module: tvm.IRModule) -> tvm.IRModule:
    """TVM's own narrowing leaves out buffers, and so refuses token ids and ArgMax."""
    graph = json.loads(tvm.ir.save_json(module))
    for node in graph["nodes"]:
        if node["type"] == "ir.PrimType":
            node["data"]["dtype"] = node["data"]["dtype"].replace("int64", "int32")
    return tvm.ir.load_json(json.dumps(graph))


def _mend(source: str, types: list[str]) -> str:
    if len(types) > (most := MAX_BUFFERS["webgpu"]):
        raise ValueError(f"it has {len(types)} buffers, and WebGPU allows {most}")
    if int(re.findall(r"@workgroup_size\(\d+, \d+, (\d+)\)", source)[0]) > _MAX_THREADS_Z:
        raise ValueError(f"WebGPU allows {_MAX_THREADS_Z} threads along z")
    # A grid too long for x is padded along z, and TVM lets the first padding block run.
    source = source.replace("blockIdx.x > podArgs.", "blockIdx.x >= podArgs.")
    # Floor division finds the sign by a shift, which was written for 64 bits.
    source = source.replace(">>63u", ">>31u")
    if re.search(r"(<<|>>)(3[2-9]|[4-6]\d)u", source):
        raise ValueError("it shifts an integer by more than the 32 bits that WGSL has")
    source = re.sub(r"(-?\b\d{10,})i\b", _saturate, source)
    source = re.sub(r"(-?\b(?:inf|nan))([fh])\b", _spell_non_finite, source)
    source = re.sub(r"\b([iu](?:8|16))\(", r"wrap_\1(", source)
    for (access, name, element), dtype in zip(_BUFFER.findall(source), types, strict=True):
        if dtype in _PACKED_BITS or dtype.endswith("int64"):
            source = _access_by_functions(source, name, element, dtype, access == "read_write")
    # A cast's argument may be of any type, but a function's may not.
    source = _rewrite(source, r"\bwrap_[iu](?:8|16)\(", "()", r"\g<0>i32({}))")
    return source + _SNIPPETS["always"]


def _access_by_functions(source: str, name: str, element: str, dtype: str, written: bool) -> str:
    bits, value = _PACKED_BITS.get(dtype, 64), "u32" if dtype.startswith("u") else "i32"
    if element != f"{value[0]}{min(bits, 32)}":
        raise ValueError(f"WGSL has no vectors of {dtype}")
    word = "atomic<u32>" if written else "u32"
    stored = f"vec2<{value}>" if bits == 64 else word
    source = source.replace(f" {name} : array<{element}>;", f" {name} : array<{stored}>;")
    stores = rf"(?m)^(\s*){name}\[(.*?)\] = (.*);$"
    source = re.sub(stores, rf"\1store_{name}(i32(\2), {value}(\3));", source)
    source = _rewrite(source, rf"\b{name}\[", "[]", f"load_{name}(i32({{}}))")
    family = dtype if bits == 64 else "packed"
    snippets = _SNIPPETS[f"load {family}"] + (_SNIPPETS[f"store {family}"] if written else "")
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


def _saturate(match: re.Match[str]) -> str:
    value = int(match[1])
    if not -(2**31) <= value < 2**31 and abs(value) < 2**62:
        raise ValueError(f"WGSL's integers have 32 bits, and {value} does not fit")
    # What is left stands for "no bound". WGSL cannot write -2**31 as a literal with a suffix.
    return f"{min(value, 2**31 - 1)}i" if value > -(2**31) else "(-2147483647i - 1i)"


def _spell_non_finite(match: re.Match[str]) -> str:
    value = f"from_bits({_FLOAT_BITS[match[1].replace('-nan', 'nan')]})"
    return f"f16({value})" if match[2] == "h" else value
