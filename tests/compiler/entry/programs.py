"""Builds and runs the C programs of this folder, and scripts that use `load` without TVM."""

import atexit
import functools
import io
import math
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import numpy as np

from tensorkiln.contract.element_types import DLPACK_TYPES, TYPE_NAMES
from tensorkiln.contract.manifest_file import HEADER, read_fields
from tensorkiln_compiler.backends.host_source import RUNTIME
from tensorkiln_compiler.packaging.entry import runtime
from tests.servers import program

HERE = Path(__file__).parent
WARNINGS = ("-Wall", "-Wextra", "-Werror")
_callers = {}


def compile_program(source, output, *options, arch=None):
    arch = arch or platform.machine()
    compiler = program(f"{arch}-linux-gnu-gcc", f"gcc-{arch.replace('_', '-')}-linux-gnu")
    command = [compiler, *WARNINGS, f"-I{HEADER.parent}", HERE / source, *options, "-o", output]
    subprocess.run(command, check=True)
    return output


def linked_to(library):
    return f"-L{library.parent}", "-l:model.so", "-Wl,--no-allow-shlib-undefined"


def write_tensors(path, arrays):
    with path.open("wb") as file:
        file.write(np.int64(len(arrays)))
        for array in map(np.asarray, arrays):
            head = [*DLPACK_TYPES[array.dtype.name], array.ndim, *array.shape]
            file.write(np.int64(head).tobytes() + array.tobytes())
    return path


def read_tensors(path):
    file = io.BytesIO(path.read_bytes())

    def numbers(count):
        return np.frombuffer(file.read(8 * count), "int64").tolist()

    for _ in range(*numbers(1)):
        code, bits, rank = numbers(3)
        shape = numbers(rank)
        data = file.read(math.prod(shape) * bits // 8)
        yield np.frombuffer(data, TYPE_NAMES[code, bits]).reshape(shape)


@functools.cache
def _scratch():
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp())
    return Path(folder)


def call_from_c(library, inputs, cpu=None):
    """The status, and the outputs or else the message. With `cpu`, it runs under qemu."""
    fields = read_fields(library)
    resolved = fields["target"]["resolved"]
    arch = resolved.get("host", resolved)["mtriple"].partition("-")[0]
    if arch not in _callers:
        output = _scratch() / arch
        _callers[arch] = compile_program("caller.c", output, *linked_to(library), arch=arch)
    command = [program(f"qemu-{arch}", "qemu-user"), "-cpu", cpu] if cpu else []
    command += ["-L", f"/usr/{arch}-linux-gnu"] * (arch != platform.machine())
    given, results = write_tensors(library.with_name("given"), inputs), library.with_name("results")
    count = len(fields["signature"]["outputs"]) - len(fields["signature"]["state"])
    folders = f"{library.parent}:{os.environ.get('LD_LIBRARY_PATH', '')}"
    done = subprocess.run(
        [*command, _callers[arch], given, results, str(count)],
        # Every symbol that the library needs must be there, not only those of this call.
        env=os.environ | {"LD_LIBRARY_PATH": folders, "LD_BIND_NOW": "1"},
        capture_output=True,
        text=True,
    )
    return done.returncode, done.stderr if done.returncode else list(read_tensors(results))


def sanitized_runtime(folder, monkeypatch, sanitizer, driver=None):
    """The next builds carry a runtime that the sanitizer watches. Gives the compiler's options."""
    checks = [f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", "-g", "-O1"]
    command = ["gcc", *WARNINGS, *checks, "-D_GNU_SOURCE", f"-I{RUNTIME}", f"-I{HEADER.parent}"]
    command += ["-fPIC", "-fvisibility=hidden", "-c", "-xc", "-", "-o", folder / "checked.o"]
    subprocess.run(command, input=runtime.MODEL.unit(driver), text=True, check=True)
    monkeypatch.setattr(runtime, "compiled", lambda *_: (folder / "checked.o").read_bytes())
    return checks


def serve_under(checks, library, calls):
    """Runs server.c, which the sanitizer must find clean. Gives the calls' statuses."""
    server = compile_program("server.c", library.with_name("server"), *checks)
    signature = read_fields(library)["signature"]
    twin = shutil.copy(library, library.with_name("twin.so"))
    command = [server, library, twin, str(len(signature["outputs"]) - len(signature["state"]))]
    # GCC's sanitizers cannot start where addresses are as random as on a recent kernel.
    command = ["setarch", os.uname().machine, "--addr-no-randomize", *command, *calls]
    # The loader's own locks are hidden from ThreadSanitizer.
    (ignored := library.with_name("ignored")).write_text("called_from_lib:ld-linux\n")
    settings = {name: os.environ.get(name, "") for name in ("PATH", "LD_LIBRARY_PATH")}
    settings["TSAN_OPTIONS"] = f"suppressions={ignored}"
    done = subprocess.run(command, env=settings, capture_output=True, text=True, timeout=300)
    assert not done.returncode and not done.stderr, done.stderr[:4000]
    return set(map(int, done.stdout.split()))


_PRELUDE = """
import os, sys, threading, time
sys.modules.update(tvm=None, tvm_ffi=None, torch=None)
import numpy as np
import tensorkiln

def memory(field="VmRSS"):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith(field))

def workers():
    names = []
    for task in os.listdir("/proc/self/task"):
        try:
            with open(f"/proc/self/task/{task}/comm") as file:
                names += [task] * (file.read() == "tensorkiln\\n")
        except OSError:
            pass
    return names

def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
"""


def run_script(text, *arguments, with_tvm=False):
    """In a process of its own, so that its threads and memory are the model's alone."""
    prelude = _PRELUDE.replace("tvm=None, tvm_ffi=None, ", "") if with_tvm else _PRELUDE
    environment = {k: v for k, v in os.environ.items() if not k.endswith("_NUM_THREADS")}
    done = subprocess.run(
        [sys.executable, "-c", prelude + textwrap.dedent(text), *map(str, arguments)],
        env=environment | {"OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout
