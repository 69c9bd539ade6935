"""The build cache's key changes with everything that decides a library's bytes."""

import shutil
from importlib import metadata
from pathlib import Path

import pytest

import tensorkiln
from tensorkiln_compiler import versions


def check_each_counts(fresh, paths):
    seen = [fresh()]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as file:
            file.write(" ")
        assert fresh() not in seen, path
        seen.append(fresh())


def test_the_shared_source_counts_but_not_its_place(tmp_path, monkeypatch):
    fresh = versions.packages.__wrapped__
    before = fresh()
    assert before.items() <= versions.toolchain().items()
    copy = shutil.copytree(Path(tensorkiln.__file__).parent, tmp_path / "tensorkiln")
    monkeypatch.setattr(tensorkiln, "__file__", str(copy / "__init__.py"))
    assert fresh() == before
    names = ["toolchain.py", "recipe.py", "manifest.py", "stored_array.py", "targets/nvidia.py"]
    check_each_counts(fresh, [copy / name for name in [*names, "targets/tvm_facts.json"]])


def test_tools_and_headers_from_outside_any_package_count(tmp_path, monkeypatch):
    for name in ("CUDA_HOME", "ROCM_PATH", "TVM_LIBRARY_PATH"):
        monkeypatch.setenv(name, str(tmp_path))
    names = ["include/cuda_fp16.h", "amdgcn/bitcode/oclc_isa_version_900.bc", "libtvm_compiler.so"]
    paths = [tmp_path / name for name in [*names, names[0]]]
    check_each_counts(versions.toolchain.__wrapped__, paths)


@pytest.mark.parametrize("package", ["nvidia-cuda-runtime", "nvidia-cuda-cccl", "numpy"])
def test_the_packages_of_headers_and_arithmetic_are_listed(package):
    assert versions.toolchain()[package] == metadata.version(package)
