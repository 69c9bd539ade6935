"""Float models are quantized from samples, and the report says what that cost."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch

from tensorkiln_compiler import pipeline
from tensorkiln_compiler.backends.cuda import eight_bits
from tensorkiln_compiler.frontends.onnx.interpreter import CONVERTERS
from tensorkiln_compiler.quantization.ranges import Histogram
from tests.compiler.building import request_for, runner_of, save_model
from tests.compiler.frontends.models import TARGETS, save_program
from tests.compiler.quantization.models import (
    calibrated,
    calibrated_request,
    cnn,
    normal,
    perceptron,
    precisions,
)

IMAGES, ROWS = {"x": normal(32, 3, 12, 12)}, {"x": normal(64, 64)}
ON_GPU = pytest.mark.gpu


def distance(request, x):
    """From the float model, on inputs that the build has not seen."""
    (want,) = onnxruntime.InferenceSession(request.model).run(None, {"x": x})
    return np.linalg.norm(runner_of(request)([x])[0] - want) / np.linalg.norm(want)


def test_the_report_keeps_correctness_and_accuracy_apart(tmp_path):
    request = calibrated_request(cnn(tmp_path), IMAGES)
    report = pipeline.compile_model(request)
    assert (report.error, report.verification.status) == (None, "passed")
    assert report.verification.reference.endswith("with the same quantizers")
    found, real = report.quantization, distance(request, normal(16, 3, 12, 12, seed=1))
    assert (found.calibration_samples, found.held_out_samples) == (24, 8)
    assert 1e-3 < real < 0.03 and real / 2 < found.outputs[0].relative_l2 < 2 * real
    assert report.verification.runs[0].outputs[0].relative_l2 < real / 4
    assert precisions(report) == dict.fromkeys(
        ("stem", "inner", "depthwise", "mix", "head"), "int8"
    )
    assert all(1e-3 < layer.error < 0.05 for layer in found.layers)
    assert found.baseline.ms > 0 and found.baseline.size > 0


def test_a_fault_that_is_smaller_than_the_cost_of_quantizing_still_fails(tmp_path, monkeypatch):
    right = CONVERTERS["Tanh"]
    monkeypatch.setitem(
        CONVERTERS, "Tanh", replace(right, function=lambda x: right.function(x) * 1.02)
    )
    report = pipeline.compile_model(calibrated_request(perceptron(tmp_path), ROWS))
    assert report.error.code == "verification_failed"


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = torch.nn.Embedding(400, 128), torch.nn.LayerNorm(128)
        self.up, self.down = torch.nn.Linear(128, 512), torch.nn.Linear(512, 128)
        self.score = torch.nn.Linear(128, 2)
        with torch.no_grad():  # As in trained transformers: a few huge channels, weighted little.
            self.norm.weight[:4] *= 60
            self.up.weight[:, :4] /= 60

    def forward(self, ids):
        x = self.table(ids)
        x = x + self.down(torch.nn.functional.gelu(self.up(self.norm(x))))
        return x.tanh(), self.score(x)


def block(folder, batch=2):
    torch.manual_seed(0)
    ids = torch.randint(400, (max(11, 2 * batch), 16))
    return save_program(folder, Block(), ids[:batch].clone()), {"ids": ids.numpy()}


def test_a_pytorch_block_is_smoothed_and_shrinks(tmp_path):
    report = calibrated(*block(tmp_path))
    assert report.verification.status == "passed"
    assert list(precisions(report).values()) == ["int8", "int8", "int8", "no_gain"]
    # Without smoothing, that of the first product is 0.1.
    assert max(layer.error for layer in report.quantization.layers) < 0.03
    assert report.quantization.baseline.size - report.artifact.size > 450_000


class Residual(torch.nn.Module):
    """As torchvision writes it, with sums and activations in place."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(
            torch.nn.Sequential(torch.nn.Conv2d(16, 16, 1), torch.nn.BatchNorm2d(16))
            for _ in range(4)
        )

    def forward(self, x):
        x = self.layers[0](x).relu_()
        for layer in self.layers[1:3]:
            x = layer(x).add_(x).relu_()
        return self.layers[3](x)


def test_sums_in_place_keep_an_image_in_steps(tmp_path):
    model = save_program(tmp_path, Residual().eval(), torch.ones(1, 16, 6, 6))
    report = calibrated(model, {"x": normal(16, 16, 6, 6)})
    assert report.verification.status == "passed"
    rounding = [kernel.source for kernel in report.kernels if "requantize" in kernel.name]
    assert len([source for source in rounding if source != "cpu.product"]) == 1


@pytest.mark.parametrize(
    ("target", "precision"),
    [
        ("h100", "fp8"),
        pytest.param("cuda", "fp8", marks=ON_GPU),
        pytest.param("cuda", "int8", marks=ON_GPU),
    ],
)
def test_a_block_on_tensor_cores(tmp_path, monkeypatch, target, precision):
    monkeypatch.setattr(eight_bits, "_KERNEL_SECONDS", -1)  # So that layers this small pay.
    report = calibrated(*block(tmp_path, 16), target, precision=precision)
    assert report.verification.status == ("passed" if target == "cuda" else "graph_only")
    types = [layer.precision for layer in report.quantization.layers]
    assert types == ["int8", precision, precision, "fp16"]
    assert report.quantization.worst_output.relative_l2 < 0.05
    products = [kernel.source for kernel in report.kernels if "dense" in kernel.name]
    assert sorted(products) == ["cuda.dots", "cuda.gemm", "cuda.gemm"]
    assert report.quantization.baseline.precision == "fp16"


def test_a_small_product_stays_in_fp16_on_a_gpu(tmp_path):
    report = calibrated(perceptron(tmp_path), ROWS, "h100", verify="off")
    assert precisions(report)["first"] == "no_gain"


@ON_GPU
@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_convolutions_on_tensor_cores(tmp_path, precision):
    report = calibrated(cnn(tmp_path), IMAGES, "cuda", precision=precision)
    assert report.verification.status == "passed"
    assert precisions(report)["inner"] == precision
    assert report.quantization.worst_output.relative_l2 < 0.08


@pytest.mark.parametrize(("dtype", "opset"), [("float16", 20), ("float32", 9)])
def test_models_in_half_precision_and_in_old_opsets(tmp_path, dtype, opset):
    text = "(T[n, 8, 30] x) => (T[n, 16, 28] y) { a = Conv(x, w)  r = Relu(a)  y = Conv(r, v) }"
    model = save_model(tmp_path, text, dtype, opset, w=(16, 8, 3), v=(16, 16, 1))
    report = calibrated(model, {"x": normal(16, 8, 30)}, dims={"n": {"max": 2}})
    assert report.verification.status == "passed"
    assert set(precisions(report).values()) == {"int8"}
    assert report.quantization.worst_output.relative_l2 < 0.03


def test_one_wild_sample_does_not_spoil_the_others(tmp_path):
    rows = ROWS["x"].copy()
    rows[0] *= 1000
    request = calibrated_request(perceptron(tmp_path), {"x": rows}, verify="off")
    assert pipeline.compile_model(request).error is None
    assert distance(request, normal(32, 64, seed=1)) < 0.04


def test_large_values_that_every_sample_has_stay_in_range():
    histogram = Histogram()
    for seed in range(20):
        histogram.add(np.append(normal(4000, seed=seed), -90))
    low, high = histogram.best_range(255, symmetric=False)
    assert -90 <= low < -85 and 2.5 < high < 5


def test_the_mean_error_of_rounded_weights_is_corrected(tmp_path):
    """Every weight but one of each column rounds down, and the inputs are all positive."""
    weights = np.full((64, 16), 10.4 / 127) * np.where(np.arange(64) % 2, 1, -9.6 / 10.4)[:, None]
    weights[0] = 1
    model = save_model(tmp_path, "(T[n, 64] x) => (T[n, 16] y) { y = MatMul(x, w) }", w=weights)
    request = calibrated_request(model, {"x": ROWS["x"] * 0.1 + 1}, verify="off")
    assert pipeline.compile_model(request).error is None
    assert distance(request, normal(32, 64, seed=1) * 0.1 + 1) < 0.01


def test_a_model_in_which_nothing_would_gain_says_so(tmp_path):
    model = save_model(tmp_path, "(T[n, 4] x) => (T[n, 2] y) { y = MatMul(x, w) }", w=(4, 2))
    report = calibrated(model, {"x": normal(8, 4)})
    assert "nothing_quantized" in {note.code for note in report.diagnostics}
    assert report.quantization.worst_output.relative_l2 < 1e-6


@pytest.mark.parametrize(
    ("target", "precision", "words"),
    [
        ("native", "fp8", "sm_89"),
        ("a100", "fp8", "sm_89"),
        ("t4", "int8", "sm_80"),
        ("x86-64-v2", "int8", "AVX2"),
        ("raspberry-pi-4", "int8", "dotprod"),
        ("vulkan", "int8", "no eight-bit kernels"),
    ],
)
def test_a_target_without_the_instructions_is_refused(tmp_path, target, precision, words):
    request = calibrated_request(perceptron(tmp_path), ROWS, target, precision=precision)
    error = pipeline.compile_model(request).error
    assert (error.code, error.stage) == ("precision_unavailable", "import")
    assert words in error.detail + error.fix


def test_nothing_is_calibrated_without_samples(tmp_path):
    error = pipeline.compile_model(request_for(perceptron(tmp_path), precision="int8")).error
    assert error.code == "invalid_calibration" and "--calibration" in error.fix


@pytest.mark.parametrize("target", TARGETS)
def test_the_same_samples_give_the_same_library(tmp_path, target):
    model = perceptron(tmp_path)
    first, second = (calibrated(model, ROWS, target, verify="off") for _ in range(2))
    assert first.artifact.sha256 == second.artifact.sha256
