"""Verification must notice a wrong library, and say no more than it ran."""

import numpy as np
import pytest
import tvm

import tensorkiln
from tensorkiln_compiler import pipeline
from tensorkiln_compiler.frontends.model import Traits
from tensorkiln_compiler.frontends.onnx.interpreter import CONVERTERS
from tensorkiln_compiler.verify import typical_inputs, verify_library
from tensorkiln_compiler.verify.compare import compare, tolerance_for
from tests.compiler.frontends.models import imported, request_with, save_onnx, verified

CHAIN = "(float[n, 16] x) => (float y) { a = MatMul(x, w)  b = Tanh(a)  y = Neg(b) }"


def test_a_wrong_operator_fails_the_job_and_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(CONVERTERS, "Tanh", CONVERTERS["Softsign"])
    report = pipeline.compile_model(request_with(save_onnx(tmp_path, CHAIN, w=(16, 16))))
    assert (report.error.code, report.verification.status) == ("verification_failed", "failed")
    assert [d.nodes for d in report.diagnostics if d.code == "first_wrong_node"] == [["b"]]


def test_onnx_runtime_can_give_every_nodes_value(tmp_path):
    trace = imported(save_onnx(tmp_path, CHAIN, w=(16, 16))).trace(True)
    _, tanh, negated = trace.references[0].run([np.ones((1, 16), "float32")])
    assert (trace.nodes, (tanh == -negated).all()) == (["a", "b", "y"], True)


def test_a_library_that_is_right_at_one_size_only_fails(tmp_path):
    request = request_with(save_onnx(tmp_path, "(float[n, 2] x) => (float y) { y = Identity(x) }"))
    assert pipeline.compile_model(request).error is None
    other = save_onnx(tmp_path, "(float[n, 2] x) => (float y) { y = CumSum(x, a) }", a=np.int64(0))
    result = verify_library(request.folder / "model.so", tvm.cpu(), imported(other), request)
    assert [run.outputs[0].passed for run in result.runs] == [True, False]
    assert "n = 3" in result.reason


def test_seeded_inputs_suit_a_text_model(tmp_path):
    path = save_onnx(
        tmp_path,
        """(int64[b, s] ids, int64[b, s] attention_mask) => (float y, int64 m) {
            y = Gather(table, ids)  m = Identity(attention_mask)
        }""",
        table=(50, 2),
    )
    (ids, mask), sizes = typical_inputs(imported(path), request_with(path))
    assert (sizes, ids.min() >= 0, 40 < ids.max() < 50) == ({"b": 1, "s": 128}, True, True)
    assert mask[0].tolist() == [1] * 112 + [0] * 16


def test_a_model_that_takes_only_some_sizes_is_verified_at_two_of_them(tmp_path):
    text = "(float[1, length] x) => (float y) { y = Reshape(x, s) }"
    report, run = verified(save_onnx(tmp_path, text, s=[-1, 32]))
    assert [each.dims["length"] for each in report.verification.runs] == [128, 160]
    with pytest.raises(RuntimeError):
        run(np.ones((1, 33), "float32"))


def test_inputs_that_the_original_rejects_leave_it_unverified(tmp_path):
    path = save_onnx(tmp_path, "(int64[2] i) => (float y) { y = Gather(table, i) }", table=(4,))
    verification = pipeline.compile_model(request_with(path, [np.array([1, 9])])).verification
    assert (verification.status, "the given inputs" in verification.reason) == ("not_run", True)


def test_separate_weights_are_verified_and_loaded_from_their_file(tmp_path):
    request = request_with(save_onnx(tmp_path, CHAIN, w=(16, 16)), weights="separate")
    report = pipeline.compile_model(request)
    assert (report.verification.status, len(report.signature.weights)) == ("passed", 1)
    model = tensorkiln.load(
        request.folder / "model.so", weights=request.folder / "files" / "weights.safetensors"
    )
    x = np.ones((2, 16), "float32")
    np.testing.assert_allclose(model(x), imported(request.model).reference.run([x])[0], atol=1e-5)


def passes(got, want, precision="model", layers=1, nearby=()):
    tolerance = tolerance_for(Traits(float_types={"float32"}, layers=layers), precision)
    return compare("y", np.asarray(got, want.dtype), want, tolerance, nearby).passed


def test_the_tolerance_follows_precision_and_depth():
    want, noise = np.random.default_rng(0).normal(size=(2, 1000)).astype("float32")
    assert passes(want + noise * 1e-5, want)
    assert not passes(want + noise * 1e-3, want)
    assert passes(want + noise * 1e-3, want, "tf32")
    assert not passes(want + noise * 0.03, want, "fp16")
    assert passes(want + noise * 0.03, want, "fp16", layers=53)
    assert not passes(want + noise * 0.15, want, "fp16", layers=1000)


def test_one_bad_element_is_not_hidden_by_the_many_or_by_a_mask():
    want = np.ones(10**6, "float32")
    want[0] = -3e38
    for bad in (1.01, np.nan, np.inf):
        got = want.copy()
        got[5] = bad
        assert not passes(got, want)


def test_integers_may_differ_only_where_the_reference_itself_wavers():
    want = np.array([3, 4])
    assert not passes([3, 5], want)
    assert passes([3, 5], want, nearby=[np.array([3, 5])])
    assert not passes([2, 5], want, nearby=[np.array([3, 5])])
