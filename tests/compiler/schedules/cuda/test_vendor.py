"""`libraries: true`: cuBLASLt and cuDNN as candidates."""

import ctypes

import numpy as np
import pytest

import tensorkiln
from tensorkiln.contract.problem import KilnError
from tensorkiln.contract.records import TuningRecord
from tensorkiln.targets import vendor
from tensorkiln_compiler.backends.cuda.source_kernel import attached
from tensorkiln_compiler.backends.registry import backend_for
from tensorkiln_compiler.pipeline import compile_model
from tensorkiln_compiler.schedules.choice import Option, apply_option
from tensorkiln_compiler.versions import tuning_toolchain
from tests.compiler.building import compile_ok, legalized, request_for, save_model
from tests.compiler.schedules.cuda.families import FAMILIES, Family

RESIDUAL = Family(
    "cuda.gemm",
    """(T[3, 47, 64] x, T[3, 47, 72] r) => (T[3, 47, 72] y) {
        p = MatMul(x, w)  q = Add(p, b)  y = Add(q, r) }""",
    {"w": (64, 72), "b": (72,)},
)
CONV = Family(
    "cuda.gemm",
    """(T[2, 24, 13, 11] x) => (T[2, 40, 7, 6] y) {
        c = Conv<strides=[2, 2], pads=[1, 1, 1, 1]>(x, w, b)  y = Relu(c) }""",
    {"w": (40, 24, 3, 3), "b": (40,)},
)
CASES = {
    "bias and residual": (RESIDUAL, "vendor.cublaslt"),
    "gelu": (FAMILIES["dense"], "vendor.cublaslt"),
    "fp32": (FAMILIES["dense fp32"], "vendor.cublaslt"),
    "conv": (CONV, "vendor.cudnn"),
    "conv fp32": (CONV._replace(dtype="float32"), "vendor.cudnn"),
}


def product_of(family, folder, target):
    model = save_model(folder, family.text, family.dtype, **family.weights)
    build = legalized(model, target)
    kernel = max(build.kernels, key=lambda kernel: kernel.flops)
    kernel.libraries = True
    return model, kernel, build.request.target


def record_for(kernel, target, source):
    return TuningRecord(
        target=target.key,
        toolchain=tuning_toolchain(),
        device="any",
        kernel=kernel.key,
        name=kernel.name,
        source=source,
        settings={"pick": 0},
        seconds=1e-6,
        default_seconds=2e-6,
    )


@pytest.mark.parametrize(("name", "launches"), [("bias and residual", 0), ("gelu", 1)])
def test_only_an_epilogue_that_the_library_lacks_gets_a_kernel(name, launches, tmp_path):
    family, source = CASES[name]
    _, kernel, target = product_of(family, tmp_path, "h100")
    assert (
        len(attached(apply_option(kernel, backend_for(target), Option(source, {"pick": 0}))))
        == launches
    )


@pytest.mark.parametrize(
    ("name", "file"), [("bias and residual", "libcublasLt.so.13"), ("conv", "libcudnn.so.9")]
)
def test_a_library_that_won_is_used_only_where_allowed_and_is_listed(name, file, tmp_path):
    family, source = CASES[name]
    model, kernel, target = product_of(family, tmp_path, "h100")
    options = {"records": [record_for(kernel, target, source)], "verify": "off"}
    allowed = compile_ok(model, "h100", libraries=True, **options)
    assert source in {kernel.source for kernel in allowed.kernels}
    assert any(file in need for need in allowed.artifact.needs)
    plain = compile_ok(model, "h100", **options)
    assert source not in {kernel.source for kernel in plain.kernels}
    assert not any(file in need for need in plain.artifact.needs)


def test_loading_names_a_missing_library(tmp_path, monkeypatch):
    model, kernel, target = product_of(CONV, tmp_path, "h100")
    records = [record_for(kernel, target, "vendor.cudnn")]
    request = request_for(model, "h100", records, libraries=True, verify="off")
    assert compile_model(request).error is None

    def not_installed(path):
        raise OSError(path)

    monkeypatch.setattr(vendor, "ctypes", type(ctypes)("ctypes"))
    vendor.ctypes.CDLL = not_installed
    with pytest.raises(KilnError, match=r"libcudnn\.so\.9.*pip install nvidia-cudnn-cu13"):
        tensorkiln.load(request.folder / "model.so")


def test_a_cpu_build_says_that_it_uses_no_library(tmp_path):
    report = compile_ok(save_model(tmp_path, RESIDUAL.text, **RESIDUAL.weights), libraries=True)
    assert "libraries_unused" in {item.code for item in report.diagnostics}


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_library_call_verifies_on_a_gpu(name, tmp_path):
    family, source = CASES[name]
    model, kernel, target = product_of(family, tmp_path, "cuda")
    report = compile_ok(model, "cuda", records=[record_for(kernel, target, source)], libraries=True)
    assert report.verification.status == "passed"
    timed = next(kernel for kernel in report.kernels if kernel.source == source)
    assert np.isfinite(timed.time_us)
