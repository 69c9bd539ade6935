"""Reads what a built library holds, with an ELF parser that is not ours."""

import io
import re

from elftools.elf.elffile import ELFFile

from tensorkiln_compiler.backends.serialization import SYMBOL, CodeModule, Reader


def elf(data):
    return ELFFile(io.BytesIO(data))


def device_modules(library):
    file = elf(library.read_bytes())
    (symbol,) = file.get_section_by_name(".dynsym").get_symbol_by_name(SYMBOL)
    (offset,) = file.address_offsets(symbol["st_value"])
    modules = Reader(library.read_bytes()[offset:]).tree()
    return [module for module in modules if module.kind != "relax.VMExecutable"]


def images(library):
    """The code of each CUDA or ROCm module, which share one layout."""
    found = [CodeModule.parse(module).code for module in device_modules(library)]
    assert found
    return found


def cubins(image):
    return [elf(image[match.start() :]) for match in re.finditer(b"\x7fELF\2\1", image)]


def cubin_architecture(cubin):
    assert cubin["e_machine"] == "EM_CUDA"
    shift = 8 if cubin["e_ident"]["EI_ABIVERSION"] >= 8 else 0
    return f"sm_{cubin['e_flags'] >> shift & 0xFF}"


def ptx_architectures(image):
    return [each.decode() for each in re.findall(rb"\.target (sm_\w+)", image)]
