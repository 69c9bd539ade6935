"""A library with more than 2 GiB of weights, which is further than x86-64's relocations reach."""

import ctypes
import shutil

import pytest

from tensorkiln.targets import resolve, toolchain
from tensorkiln_compiler.backends import host_source
from tensorkiln_compiler.backends.serialization import SYMBOL
from tensorkiln_compiler.packaging import linker

SIZE = (1 << 31) + 4096


@pytest.mark.long
@pytest.mark.parametrize("system_linker", [False, True])
def test_it_links_and_its_code_reaches_both_its_data_and_the_last_weight(
    system_linker, tmp_path, monkeypatch
):
    if system_linker:
        monkeypatch.setattr(toolchain, "elf_linker", lambda arch: [shutil.which("ld")])
    source = f"""extern const char payload[] __asm__("{SYMBOL}");
        const char* volatile last = payload + {SIZE};
        static volatile int calls;
        __attribute__((visibility("default"))) int read_last(void) {{ return *last + ++calls; }}"""
    code = host_source.compile_c("reader", source, "x86_64", tmp_path)
    with (weights := tmp_path / "weights").open("wb") as file:
        file.truncate(SIZE)
    path = tmp_path / "model.so"
    linker.link(resolve("x86-64-v2", []), [code], [weights, b"\x29"], tmp_path, path)
    assert ctypes.CDLL(str(path)).read_last() == 42
    shutil.rmtree(tmp_path)
