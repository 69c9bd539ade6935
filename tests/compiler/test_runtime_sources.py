import subprocess

import pytest

from tensorkiln_compiler.backends.host_source import RUNTIME, c_compiler

CHECK = ["-fsyntax-only", "-Wall", "-Wextra", "-Werror"]


@pytest.mark.parametrize("arch", ["x86_64", "aarch64"])
def test_each_file_of_a_linux_library_compiles_alone_without_warnings(arch):
    subprocess.run([*c_compiler(arch), *CHECK, *sorted(RUNTIME.rglob("*.c"))], check=True)


def test_those_of_a_library_for_macos_do():
    sources = [RUNTIME / "faults.c", RUNTIME / "keys.c"]
    subprocess.run([*c_compiler("aarch64-apple-macos11"), *CHECK, *sources], check=True)
