"""Links objects and the packed modules into a shared library, with no compiler and no sysroot.

A library with the C entry names the parts of glibc, and binds its own symbols to itself. Any other
names no library: its few undefined symbols are all in the process once TVM's runtime is. No symbol
carries a version.
"""

from __future__ import annotations

import json
import shutil
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import tvm

from tensorkiln.contract.hardware import Target
from tensorkiln.targets import cpus, toolchain
from tensorkiln.targets.tools import host_of
from tensorkiln_compiler.backends.linking import run_linker
from tensorkiln_compiler.backends.registry import backend_for
from tensorkiln_compiler.backends.serialization import SYMBOL, Piece, size

_ELF_MACHINES = {"x86_64": 62, "aarch64": 183}
_LARGE_PAYLOAD = 1 << 30


def link(
    target: Target, objects: Sequence[Path], payload: Sequence[Piece], folder: Path, path: Path
) -> None:
    host = host_of(target)
    command = (_prepare_mach_o if cpus.is_macos(host) else _prepare_elf)(host, payload, folder)
    if backend_for(target).has_c_entry:
        command += ["-Bsymbolic", "--no-as-needed"]
    # The payload goes first, so that gigabytes of weights never lie between code and its data.
    run_linker([*command, "payload.o", *(o.name for o in objects)], folder)
    # A new file, never the old one rewritten: a process may have that mapped.
    path.unlink(missing_ok=True)
    # Landlock before Linux 5.19 refuses a rename across folders, and this then copies.
    shutil.move(folder / "linked", path)


def _prepare_elf(host: dict[str, Any], payload: Sequence[Piece], folder: Path) -> list[str]:
    arch = cpus.architecture(host)
    with (folder / "payload.o").open("wb") as file:
        _write_elf_object(file, payload, _ELF_MACHINES[arch])
    options = ["-shared", "-z", "noexecstack", "--hash-style=gnu", "--eh-frame-hdr", "-S"]
    return [*toolchain.elf_linker(arch), *options, "-o", "linked"]


def _prepare_mach_o(host: dict[str, Any], payload: Sequence[Piece], folder: Path) -> list[str]:
    """Zig's own linker also signs the library, without which Apple silicon refuses to load it."""
    data = b"".join(piece.read_bytes() if isinstance(piece, Path) else piece for piece in payload)
    as_object = tvm.get_global_func("codegen.codegen_blob")(data, False, json.dumps(host), "")
    as_object.write_to_file(str(folder / "payload.o"))
    return [
        *(str(toolchain.zig()), "build-lib", "-dynamic", "-femit-bin=linked", "--name", "model"),
        *("-target", f"{cpus.architecture(host)}-macos.11.0", "-fstrip", "-fno-compiler-rt"),
        *(
            "-fno-ubsan-rt",
            "-fallow-shlib-undefined",
            "--cache-dir",
            "zig",
            "--global-cache-dir",
            "zig",
        ),
    ]


def _write_elf_object(file: BinaryIO, payload: Sequence[Piece], machine: int) -> None:
    """An object whose one symbol is the payload, in read-only data."""
    length = size(payload)
    # GNU ld puts .rodata between the code and its data, but x86-64's large sections after both.
    is_large = machine == _ELF_MACHINES["x86_64"] and length > _LARGE_PAYLOAD
    rodata, flags = (".lrodata", 2 | 1 << 28) if is_large else (".rodata", 2)
    names = f"\0{rodata}\0.symtab\0.strtab\0{SYMBOL}\0".encode()
    global_object, in_rodata = 0x11, 1
    symbols = bytes(24) + struct.pack(
        "<IBBHQQ", names.index(SYMBOL.encode()), global_object, 0, in_rodata, 0, length
    )
    symbols_at = 64 * 5
    names_at = symbols_at + len(symbols)
    payload_at = 512

    def section(name: bytes, *fields: int) -> bytes:
        """Type, flags, address, offset, size, link, info, alignment and size of an entry."""
        return struct.pack("<IIQQQQIIQQ", names.index(name), *fields)

    head = (
        # 64-bit, little-endian, relocatable; four section headers follow, the names last.
        struct.pack("<7s9xHHI", b"\x7fELF\2\1\1", 1, machine, 1)
        + struct.pack("<QQQIHHHHHH", 0, 0, 64, 0, 64, 0, 0, 64, 4, 3)
        + bytes(64)
        + section(rodata.encode(), 1, flags, 0, payload_at, length, 0, 0, 64, 0)
        + section(b".symtab", 2, 0, 0, symbols_at, len(symbols), 3, 1, 8, 24)
        + section(b".strtab", 3, 0, 0, names_at, len(names), 0, 0, 1, 0)
        + symbols
        + names
    )
    file.write(head.ljust(payload_at, b"\0"))
    for piece in payload:
        if isinstance(piece, Path):
            with piece.open("rb") as source:
                shutil.copyfileobj(source, file, 1 << 20)
            piece.unlink()  # Or the disk would hold the weights three times.
        else:
            file.write(piece)
