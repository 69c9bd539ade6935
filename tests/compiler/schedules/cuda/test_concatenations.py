"""A concatenation of channels is not written where its readers can take the parts."""

import numpy as np
import onnxruntime
import pytest
import tvm
from tvm import relax

from tensorkiln_compiler.backends.registry import backend_for
from tensorkiln_compiler.ir.anchor import find_anchor
from tensorkiln_compiler.schedules.choice import Choice
from tests.compiler.building import compile_ok, legalized, save_model

_TEXT = """(T[n, 8, 6, 6] x) => (T[n, 32, 6, 6] y) {{
    a = Conv(x, wa)  s = Sigmoid(a)  g = Mul(a, s)  b = Conv(x, wb)  j = Concat<axis=1>({parts})
    {readers} }}"""
_DIMS = {"dims": {"n": {"typical": 2, "max": 4}}}
_CONV = "y = Conv<pads=[1, 1, 1, 1]>(j, w)"
_BLOCK = """i = InstanceNormalization(j, scale, scale)  c = Conv<pads=[1, 1, 1, 1]>(i, w)
    d = Conv(j, point)  y = Add(c, d)"""


def model_of(folder, readers, parts="g, b", width=64):
    channels = 2 * width
    sizes = {"wa": (width, 8, 1, 1), "wb": (width, 8, 1, 1), "w": (32, channels, 3, 3)}
    sizes |= {"point": (32, channels, 1, 1), "scale": (channels,), "halves": (32, width, 1, 1)}
    text = _TEXT.format(parts=parts, readers=readers)
    used = {name: size for name, size in sizes.items() if f" {name})" in text}
    return save_model(folder, text, "float16", **used)


def readers_of_parts(build):
    backend, anchors = backend_for(build.request.target), map(find_anchor, build.kernels)
    choices = [
        Choice(kernel, backend)
        for kernel, anchor in zip(build.kernels, anchors, strict=True)
        if anchor and "joined" in anchor.roles
    ]
    assert not any(choice.rejected for choice in choices)
    return sorted(choice.option.source for choice in choices)


FOLDED = {
    "convolution": (_CONV, "g, b", ["cuda.gemm"]),
    "one tensor twice": (_CONV, "b, b", ["cuda.gemm"]),
    "residual block": (_BLOCK, "g, b", ["cuda.gemm", "cuda.group_norm"]),
}


@pytest.mark.parametrize("target", ["h100", "sm_75"])
@pytest.mark.parametrize(("readers", "parts", "sources"), FOLDED.values(), ids=FOLDED)
def test_it_takes_no_kernel(readers, parts, sources, target, tmp_path):
    model = model_of(tmp_path, readers, parts)
    build = legalized(model, target, **_DIMS)
    assert readers_of_parts(build) == sources
    assert not any("concat" in kernel.name for kernel in build.kernels)
    kernels = compile_ok(model, target, verify="off", **_DIMS).kernels
    assert all(kernel.source.startswith("cuda.") for kernel in kernels)


def decoder_step(folder):
    """In fp32. A small image is enlarged, and joined to the one that it came from."""
    text = """(T[2, 8, 6, 6] x) => (T[2, 32, 6, 6] y) {
        a = Conv(x, wa)  skip = Relu(a)  p = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(skip)
        b = Conv(p, wb)  u = Resize<mode="nearest">(b, , twice)  j = Concat<axis=1>(u, skip)
        y = Conv<pads=[1, 1, 1, 1]>(j, w) }"""
    sizes = {"wa": (64, 8, 1, 1), "wb": (64, 64, 1, 1), "w": (32, 128, 3, 3)}
    return save_model(folder, text, "float32", **sizes, twice=[1.0, 1, 2, 2])


@pytest.mark.parametrize("precision", ["model", "fp16"])
def test_a_part_may_be_an_enlarged_image(precision, tmp_path):
    model = decoder_step(tmp_path)
    build = legalized(model, "h100", precision=precision)
    assert readers_of_parts(build) == ["cuda.gemm"]
    # The definitions of those kernels, as a CPU runs them, against the original.
    assert error_on_cpu(build, model) < (1e-5 if precision == "model" else 3e-3)


def error_on_cpu(build, model):
    x = np.random.default_rng(0).standard_normal((2, 8, 6, 6), "float32")
    (wanted,) = onnxruntime.InferenceSession(model).run(None, {"x": x})
    machine = relax.VirtualMachine(relax.build(build.module, "llvm"), tvm.cpu())
    got = machine["main"](tvm.runtime.tensor(x)).numpy()
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["model", "fp16"])
def test_an_enlarged_image_on_a_gpu(precision, tmp_path):
    report = compile_ok(decoder_step(tmp_path), "cuda", precision=precision)
    assert report.verification.status == "passed"


@pytest.mark.parametrize(
    ("readers", "width"),
    [
        (_CONV, 40),
        ("y = Conv<group=2>(j, halves)", 64),
        ("r = Relu(j)  c = Conv(r, point)  d = Conv(j, point)  y = Add(c, d)", 64),
    ],
    ids=["a step would span two parts", "groups", "another reader"],
)
def test_it_stays(readers, width, tmp_path):
    build = legalized(model_of(tmp_path, readers, width=width), "h100", **_DIMS)
    assert not readers_of_parts(build)


@pytest.mark.gpu
@pytest.mark.parametrize(("readers", "parts", "_"), FOLDED.values(), ids=FOLDED)
def test_on_a_gpu(readers, parts, _, tmp_path):
    report = compile_ok(model_of(tmp_path, readers, parts), "cuda", **_DIMS)
    assert report.verification.status == "passed"
