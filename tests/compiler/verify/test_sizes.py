"""The sizes at which a library is compared. The original stands in for the library."""

import itertools

import numpy as np
import pytest

from tensorkiln_compiler.verify.library import verify_runner
from tensorkiln_compiler.verify.sizes import LIMIT
from tests.compiler.building import legalized
from tests.compiler.frontends.models import save_onnx

THREE = "(float[batch, h, w] x) => (float y) { y = Tanh(x) }"
BOUNDS = {"batch": {"max": 4}, "h": {"min": 3, "max": 300}, "w": {"max": 200}}


def verification(path, is_wrong=lambda *shape: False, **spec):
    build = legalized(path, "native", **spec)

    def run(arrays):
        return [out + np.float32(is_wrong(*arrays[0].shape)) for out in reference.run(arrays)]

    reference = build.model.reference
    return verify_runner(run, build.model, build.request, build.kernels)


@pytest.mark.parametrize("dims", [BOUNDS, {}], ids=["bounded", "unbounded"])
def test_each_end_of_each_range_is_tried_and_each_pair_both_ways(tmp_path, dims):
    result = verification(save_onnx(tmp_path, THREE), dims=dims)
    assert (result.status, result.reason) == ("passed", None)
    sizes = [run.dims for run in result.runs]
    for name in BOUNDS:
        tried, limits = {each[name] for each in sizes}, dims.get(name, {})
        assert min(tried) == limits.get("min", 1)
        assert max(tried) == limits["max"] if limits else max(tried) > sizes[0][name]
    for a, b in itertools.permutations(BOUNDS, 2):
        assert any(each[a] > each[b] for each in sizes), (a, b)
    assert len(sizes) <= 8


@pytest.mark.parametrize(
    "is_wrong",
    [
        lambda batch, h, w: w == 1,
        lambda batch, h, w: h == 300,
        lambda batch, h, w: w > h,
        lambda batch, h, w: batch > h,
    ],
    ids=["at one", "at the bound", "when wide", "with a large batch"],
)
def test_a_library_that_is_wrong_at_such_a_size_only_fails(tmp_path, is_wrong):
    assert verification(save_onnx(tmp_path, THREE), is_wrong, dims=BOUNDS).status == "failed"


def test_a_huge_bound_is_approached_only_as_far_as_the_limit_on_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("tensorkiln_compiler.verify.sizes.LIMIT", LIMIT._replace(values=2**18))
    text = """(float[length, 4] x) => (float y) {
        t = Transpose(x)  square = MatMul(x, t)  s = Softmax(square)  y = MatMul(s, x) }"""
    result = verification(save_onnx(tmp_path, text), dims={"length": {"max": 2**31 - 1}})
    longest = max(run.dims["length"] for run in result.runs)
    assert (result.status, 450 < longest <= 512) == ("passed", True)
    assert f"length from 1 to {longest} only" in result.reason


def test_a_size_that_only_the_library_refuses_is_said(tmp_path):
    def refuse_one(batch, h, w):
        if w == 1:
            raise ValueError("w is too small")
        return False

    result = verification(save_onnx(tmp_path, THREE), refuse_one)
    assert (result.status, "w is too small" in result.reason) == ("passed", True)
