"""The files that every job needs: the system's, Python's, and the toolchain's.

A search path may name any folder, such as a home or a project's. So none is granted whole, only
the packages, libraries and programs that the compiler takes from it.
"""

from __future__ import annotations

import csv
import glob
import os
import shutil
import site
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tensorkiln.targets import toolchain

# Container images keep their application here.
UNNEEDED = [Path("/usr/src"), Path("/usr/local/src")]
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/sys")
_CONFIGURATION = (
    *("ld.so.cache", "ld.so.conf", "ld.so.conf.d", "alternatives"),
    *("passwd", "group", "nsswitch.conf", "localtime", "os-release"),
    *("OpenCL", "vulkan", "glvnd"),
)
# These may be run from their sources, with no record of an installation.
_PACKAGES = (
    *("tensorkiln", "tensorkiln_compiler", "tensorkiln_worker"),
    *("tvm", "tvm_ffi", "onnx", "onnxruntime", "torch", "torchgen", "functorch"),
)
# These name the files in which OpenCL's and Vulkan's drivers say where they are.
_DRIVER_LISTS = ("OCL_ICD_VENDORS", "VK_DRIVER_FILES", "VK_ICD_FILENAMES")
_PROGRAMS = ("cc", "as", "ld", "ld.lld", "nvcc")


@cache
def needed_paths() -> list[Path]:
    system = [*_SYSTEM, *(f"/etc/{name}" for name in _CONFIGURATION)]
    system += [*_entries(*_DRIVER_LISTS), *glob.glob("/opt/rocm*/lib")]
    return list(dict.fromkeys(map(Path, [*system, *_python(), *_packages(), *_tools()])))


def import_folders() -> list[Path]:
    return [Path(entry) for entry in sys.path if os.path.isabs(entry) and os.path.isdir(entry)]


def _python() -> Iterator[str | Path]:
    yield from (sys.executable, Path(sys.prefix, "pyvenv.cfg"), sysconfig.get_path("stdlib"))
    for prefix in (sys.prefix, sys.base_prefix):
        yield from (Path(prefix, "lib"), Path(prefix, sys.platlibdir))
    yield from site.getsitepackages()
    if site.ENABLE_USER_SITE:
        yield site.getusersitepackages()


def _packages() -> Iterator[str | Path]:
    """The compiler's, those that it has imported, and what pip installed on the search path."""
    loaded = (module for name, module in sys.modules.copy().items() if "." not in name)
    specs = [*map(find_spec, _PACKAGES), *(getattr(module, "__spec__", None) for module in loaded)]
    for spec in specs:
        # Any folder counts as a namespace package, and those have no location.
        if spec and spec.has_location and spec.origin:
            yield from spec.submodule_search_locations or [spec.origin]
    for folder in set(import_folders()) - set(map(Path, _python())):
        for record in folder.glob("*.dist-info/RECORD"):
            with record.open(newline="", errors="replace") as rows:
                names = {row[0].partition("/")[0] for row in csv.reader(rows) if row}
            yield from (folder / name for name in names - {"", ".", "..", "__pycache__"})


def _tools() -> Iterator[Path]:
    found = [*toolchain.installed_tools().values(), *filter(None, map(shutil.which, _PROGRAMS))]
    tools = [Path(tool).absolute() for tool in found]
    yield from tools
    yield from toolchain.cuda_headers(12)
    # A tool's own libraries lie beside it, or in the `lib` beside its `bin`.
    folders = [tool.parent for tool in tools]
    folders += [tool.resolve().parent.parent / "lib" for tool in tools]
    folders += map(Path, _entries("LD_LIBRARY_PATH", "TVM_LIBRARY_PATH"))
    folders += [Path(root, "lib64") for root in _entries("CUDA_HOME", "CUDA_PATH")]
    for folder in dict.fromkeys(folders):
        yield from map(Path, glob.glob(os.path.join(glob.escape(str(folder)), "lib*.so*")))


def _entries(*variables: str) -> list[str]:
    entries = (entry for name in variables for entry in os.environ.get(name, "").split(":"))
    return [entry for entry in entries if os.path.isabs(entry)]
