import subprocess
from pathlib import Path

import pytest

import tensorkiln_compiler
from tensorkiln.targets import toolchain

SOURCES = sorted((Path(tensorkiln_compiler.__file__).parent / "runtime").glob("*.c"))


@pytest.mark.parametrize("host", ["x86_64-linux-gnu", "aarch64-linux-gnu", "aarch64-apple-macos11"])
def test_the_c_in_a_library_compiles_without_warnings(host):
    options = [f"--target={host}", "-fsyntax-only", "-Wall", "-Wextra", "-Werror"]
    subprocess.run([toolchain.zig(), "clang", *options, *SOURCES], check=True)
