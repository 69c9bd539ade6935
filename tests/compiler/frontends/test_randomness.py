"""Random operators draw new numbers each time, and a seed repeats their sequence."""

import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

import tensorkiln
from tensorkiln.loading.seeding import REFERENCE_KEY
from tensorkiln_compiler import pipeline
from tensorkiln_compiler.frontends.graph import noise
from tests.compiler.frontends.models import TARGETS, request_with, save_onnx

LAYERS = """(float[4000, 4] x) => (float noise, float y) {
    noise = RandomNormalLike(x)  a = MatMul(noise, w)  b = MatMul(a, w)  c = MatMul(b, w)
    d = MatMul(c, w)  y = MatMul(d, w)
}"""
REPEATS = """(int64 steps) => (float looped, float unrolled, float a, float b) {
    looped = Loop <body = one (int64 i, bool c) => (bool d, float u) {
        d = Identity(c)  u = RandomUniform <shape = [500]> () }> (steps, "")
    unrolled = Loop <body = two (int64 j, bool e) => (bool f, float v) {
        f = Identity(e)  v = RandomUniform <shape = [500]> () }> (three, "")
    a = local.Draw()  b = local.Draw()
}
<domain: "local", opset_import: ["" : 20]>
Draw () => (r) { r = RandomUniform <shape = [1, 500]> () }"""


def library(model, inputs, target):
    request = request_with(model, inputs, target)
    report = pipeline.compile_model(request)
    assert report.verification.status == "passed", report.error or report.verification.reason
    return request.folder / "model.so", report


def largest_correlation(rows):
    return abs(np.corrcoef(rows) - np.eye(len(rows))).max()


@pytest.mark.parametrize("target", TARGETS)
def test_each_call_draws_anew_and_a_seed_repeats_the_sequence(tmp_path, target):
    weight = np.eye(4, dtype="float32")[::-1]
    path, report = library(save_onnx(tmp_path, LAYERS, w=weight), None, target)
    assert report.artifact.cuda_graph == (target == "cuda")
    x = np.zeros((4000, 4), "float32")

    def calls(model):
        results = [model(x) for _ in range(3)]
        for drawn, y in results:
            np.testing.assert_allclose(y, drawn[:, ::-1], atol=1e-6)
        return np.stack([drawn.ravel() for drawn, _ in results])

    seeded = tensorkiln.load(path, seed=7)
    first, other = calls(seeded), calls(tensorkiln.load(path, seed=8))
    unseeded = [calls(tensorkiln.load(path)) for _ in range(2)]
    assert largest_correlation(np.concatenate([first, other, *unseeded])) < 0.06
    assert stats.kstest(first.ravel(), "norm").pvalue > 1e-3
    np.testing.assert_array_equal(calls(tensorkiln.load(path, seed=7)), first)
    seeded.reset()
    np.testing.assert_array_equal(calls(seeded), first)

    plain = f"""
from tensorkiln.targets.tvm_import import import_tvm
tvm = import_tvm()
on = tvm.device({"cuda" if target == "cuda" else "cpu"!r})
main = tvm.relax.VirtualMachine(tvm.runtime.load_module({str(path)!r}), on)["main"]
x = tvm.runtime.empty((4000, 4), "float32", on)
assert (main(x)[0].numpy() != main(x)[0].numpy()).mean() > 0.99
"""
    subprocess.run([sys.executable, "-c", plain], check=True)


@pytest.mark.parametrize("target", TARGETS)
def test_each_step_of_a_loop_and_each_use_of_a_function_draws_anew(tmp_path, target):
    path, _ = library(save_onnx(tmp_path, REPEATS, three=np.int64(3)), [2], target)
    rows = np.concatenate(tensorkiln.load(path, seed=0)(12))
    assert rows.shape == (17, 500) and largest_correlation(rows) < 0.2


def test_the_reference_follows_the_generators_definition():
    def squares(counter, key):
        x = y = counter * key % 2**64
        for term in (y, y + key, y):
            x = (x * x + term) % 2**64
            x = x >> 32 | x % 2**32 << 32
        return (x * x + y + key) % 2**64 >> 32

    wanted = [squares(noise._offset("name") + place, REFERENCE_KEY) for place in range(100)]
    assert noise.reference_words(np.arange(100), "name").tolist() == wanted
