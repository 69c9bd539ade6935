"""Verification must notice a wrong library, and say no more than it ran."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import tensorkiln
from tensorkiln_compiler import pipeline
from tensorkiln_compiler.frontends.onnx.interpreter import CONVERTERS
from tensorkiln_compiler.verify.inputs import typical_inputs
from tensorkiln_compiler.verify.library import verify_runner
from tests.compiler.building import verify_on_cpu
from tests.compiler.frontends.models import (
    imported,
    request_with,
    save_onnx,
    save_program,
    verified,
)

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
    result = verify_on_cpu(request.folder / "model.so", imported(other), request)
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


def test_a_model_that_takes_only_some_sizes_is_verified_at_those(tmp_path):
    text = "(float[1, length] x) => (float y) { y = Reshape(x, s) }"
    report, run = verified(save_onnx(tmp_path, text, s=[-1, 32]))
    lengths = [each.dims["length"] for each in report.verification.runs]
    assert (lengths[0], min(lengths), max(lengths) > 128) == (128, 32, True)
    with pytest.raises(RuntimeError):
        run(np.ones((1, 33), "float32"))


def test_inputs_that_the_original_rejects_leave_it_unverified(tmp_path):
    path = save_onnx(tmp_path, "(int64[2] i) => (float y) { y = Gather(table, i) }", table=(4,))
    report = pipeline.compile_model(request_with(path, [np.array([1, 9])]))
    assert report.verification.status == "not_run"
    (warning,) = [each for each in report.diagnostics if each.code == "not_verified"]
    assert (warning.severity, "the given inputs" in warning.message) == ("warning", True)


def test_separate_weights_are_verified_and_loaded_from_their_file(tmp_path):
    request = request_with(save_onnx(tmp_path, CHAIN, w=(16, 16)), weights="separate")
    report = pipeline.compile_model(request)
    assert (report.verification.status, len(report.signature.weights)) == ("passed", 1)
    model = tensorkiln.load(
        request.folder / "model.so", weights=request.folder / "files" / "weights.safetensors"
    )
    x = np.ones((2, 16), "float32")
    np.testing.assert_allclose(model(x), imported(request.model).reference.run([x])[0], atol=1e-5)


class OverflowsOnOneToken(torch.nn.Module):
    """Like T5, in which the token that ends each text has activations beyond float16."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.up = torch.nn.Embedding(30_000, 8), torch.nn.Linear(8, 8)
        self.table.weight.data[1] = 3e4 * self.up.weight.data[0].sign()
        self.up.weight.data *= 4

    def forward(self, ids):
        return torch.nn.functional.layer_norm(self.up(self.table(ids)), [8])


@pytest.mark.parametrize("spec", [{}, {"shapes": {"ids": [1, 9]}}], ids=["whole", "other size"])
def test_a_model_that_overflows_only_on_its_own_example_fails(tmp_path, spec):
    ids, free = torch.tensor([[17, 290, 5, 1]]), ({1: torch.export.Dim("n", max=64)},)
    path = save_program(tmp_path, OverflowsOnOneToken(), ids, dynamic=free)
    report = pipeline.compile_model(request_with(path, precision="fp16", **spec))
    assert report.error.code == "verification_failed"
    assert "the file's example" in report.verification.reason
    assert [run.example for run in report.verification.runs] == [False, True]


def test_lowered_precision_on_seeded_inputs_alone_is_said(tmp_path):
    path = save_onnx(tmp_path, CHAIN, w=(16, 16))
    assert "no real input" in verified(path, precision="bf16")[0].verification.reason
    given = [np.eye(16, dtype="float32")]
    assert verified(path, given, precision="bf16")[0].verification.reason is None


def test_an_output_that_is_constant_is_said(tmp_path):
    text = """(float[4, 8] x) => (bool never, float y) {
        never = Greater(x, high)  y = ReduceSum<keepdims = 0>(x) }"""
    reason = verified(save_onnx(tmp_path, text, high=np.float32(50)))[0].verification.reason
    assert "Constant on the inputs tried" in reason
    assert ("'never' (False)" in reason, "'y'" in reason) == (True, False)


def test_sizes_that_make_the_original_not_finite_inside_are_passed_over(tmp_path):
    case = Path(__file__).parents[2] / "cases" / "onnx-flow-warp-small"
    path = Path(shutil.copy(case / "model.onnx", tmp_path))
    model = imported(path, list(np.load(case / "inputs.npz").values()))

    def wrong_where(is_wrong):
        def run(arrays):
            return [out + np.float32(is_wrong(*arrays[0].shape[2:])) for out in original(arrays)]

        return verify_runner(run, model, request_with(path))

    original = model.reference.run
    undefined = wrong_where(lambda height, width: min(height, width) < 8)
    assert (undefined.status, "is not finite" in undefined.reason) == ("passed", True)
    assert wrong_where(lambda height, width: min(height, width) <= 8).status == "failed"


def test_a_value_that_is_never_finite_inside_excuses_nothing(tmp_path):
    text = """(float[n, 64] x) => (float y) {
        less = Sub(x, half)  root = Sqrt(less)  bad = IsNaN(root)  y = Where(bad, x, root) }"""
    path = save_onnx(tmp_path, text, half=np.float32(0.5))
    model = imported(path)

    def run(arrays):
        return [out + np.float32(len(out) == 1) for out in model.reference.run(arrays)]

    assert verify_runner(run, model, request_with(path)).status == "failed"


def test_a_nan_in_the_sample_does_not_hide_the_rest(tmp_path):
    path = save_onnx(tmp_path, "(float[2, 8] x) => (float y) { y = ReduceMax(x, a) }", a=[1])
    x = np.arange(16, dtype="float32").reshape(2, 8)
    x[0, 3] = np.nan
    model, request = imported(path), request_with(path, [x])
    assert verify_runner(lambda a: [a[0].max(1, keepdims=True)], model, request).status == "passed"
    all_nan = verify_runner(lambda a: [np.full((2, 1), np.nan, "float32")], model, request)
    assert all_nan.status == "failed"
