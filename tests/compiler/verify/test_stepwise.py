"""A quantized model that spreads one rounding over its outputs is verified all the same."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tensorkiln_compiler import pipeline
from tensorkiln_compiler.frontends.onnx.interpreter import CONVERTERS
from tensorkiln_compiler.frontends.onnx.source import OnnxSource
from tensorkiln_compiler.frontends.pytorch import interpreter, table  # noqa: F401  (fills it)
from tests.compiler.building import compile_ok, save_model
from tests.compiler.frontends.models import TARGETS, request_with, save_onnx, save_program

QUANTIZERS = {
    "static": "q{n} = QuantizeLinear(v{n}, step)  d{n} = DequantizeLinear(q{n}, step)",
    "dynamic": """q{n}, s{n}, z{n} = DynamicQuantizeLinear(v{n})
        d{n} = DequantizeLinear(q{n}, s{n}, z{n})""",
}


def skew(patch, operator, change):
    """Changes what the library computes for an operator."""
    right = CONVERTERS[operator]
    patch.setitem(
        CONVERTERS, operator, replace(right, function=lambda x: change(right.function(x)))
    )


@pytest.fixture(params=QUANTIZERS)
def model(request, tmp_path, monkeypatch):
    """One value in a hundred lies just under the edge between two steps, and the library's is a
    few roundings larger. Each layer multiplies a difference by 20."""
    layers = "".join(
        QUANTIZERS[request.param].format(n=n)
        + f"  m{n} = Mul(d{n}, gain)  w{n} = Sin(m{n})  v{n + 1} = Abs(w{n})  "
        for n in range(3)
    )
    text = f"""(int64[n] ids) => (float y) {{
        rows = Gather(table, ids)  v0 = Relu(rows)  {layers}  y = Neg(v3)
    }}"""
    steps = np.random.default_rng(0).integers(0, 255, (40, 100)).astype("float64")
    steps[:, :3] = 0, 255, 100.49998
    skew(monkeypatch, "Relu", lambda x: x + (x < 0.5).to("float32") * x * 1e-6)
    weights = {"table": np.float32(steps / 255), "step": np.float32(1 / 255)}
    return save_onnx(tmp_path, text, gain=np.float32(20), **weights)


@pytest.mark.parametrize("target", [*TARGETS, "graviton3"])
def test_a_right_library_passes_and_its_distance_is_still_reported(model, target):
    verification = pipeline.compile_model(request_with(model, target=target)).verification
    assert verification.status == ("graph_only" if target == "graviton3" else "passed")
    assert "from each quantizer to the next" in verification.reason
    (check,) = verification.runs[0].outputs
    assert check.relative_l2 > 0.02 and "rounds the same way" in check.detail


def test_a_fault_between_quantizers_is_named_though_smaller_than_the_noise(model, monkeypatch):
    skew(monkeypatch, "Sin", lambda x: x * 1.02)
    verification = pipeline.compile_model(request_with(model)).verification
    assert verification.status == "failed"
    assert "the first step to depart ends at 'q1'" in verification.reason


def test_a_fault_after_the_last_quantizer_fails(model, monkeypatch):
    skew(monkeypatch, "Neg", lambda x: x * 1.02)
    assert pipeline.compile_model(request_with(model)).verification.status == "failed"


def test_a_right_second_build_does_not_cover_for_a_wrong_library(model, monkeypatch):
    convert = OnnxSource.convert

    def convert_wrongly(self, inputs):
        with monkeypatch.context() as patch:
            skew(patch, "Sin", lambda x: x * 1.002)
            return convert(self, inputs)

    monkeypatch.setattr(OnnxSource, "convert", convert_wrongly)
    assert pipeline.compile_model(request_with(model)).verification.status == "failed"


@pytest.mark.parametrize(("factor", "status"), [(1, "passed"), (1.03, "failed")])
def test_a_pytorch_model_is_compared_in_the_same_way(tmp_path, monkeypatch, factor, status):
    def chain(x):
        x = x.relu()
        for _ in range(3):
            x = (torch.fake_quantize_per_tensor_affine(x, 1 / 255, 0, 0, 255) * 20).sin().abs()
        return x

    x = torch.randint(255, (40, 100), generator=torch.Generator().manual_seed(0)) / 255
    x[:, 0] = 100.49998 / 255
    for name, change in (("relu", 1 + 1e-6), ("sin", factor)):
        right = table.CONVERTERS[name]

        def skewed(*operands, right=right, change=change, **options):
            return right.function(*operands, **options) * change

        monkeypatch.setitem(table.CONVERTERS, name, replace(right, function=skewed))
    report = pipeline.compile_model(request_with(save_program(tmp_path, chain, x), [x]))
    assert report.verification.status == status
    finding = "from each quantizer" if status == "passed" else "the first step to depart"
    assert finding in report.verification.reason


VOCODER = """(float[1, 400] pitch) => (float y) {
    turns = CumSum(pitch, one)  phase = Mul(turns, large)  wave = Sin(phase)
    signal = Unsqueeze(wave, last)  bins = STFT(signal, hop, "", length)
    re = Gather <axis = 3> (bins, zero)  im = Gather <axis = 3> (bins, one)
    ratio = Div(im, re)  angle = Atan(ratio)  up = Greater(im, nothing)
    turn = Where(up, pi, minus_pi)
    behind = Less(re, nothing)  turned = Add(angle, turn)  full = Where(behind, turned, angle)
    y = MatMul(full, w) }"""


def test_a_vocoder_is_compared_from_phase_to_phase(tmp_path):
    numbers = {"large": 300.0, "nothing": 0.0, "pi": np.pi, "minus_pi": -np.pi}
    settings = {"zero": 0, "one": 1, "last": [2], "hop": 5, "length": 20}
    model = save_model(tmp_path, VOCODER, w=(11, 4), **numbers, **settings)
    verification = compile_ok(model).verification
    assert verification.status == "passed" and "from each phase to the next" in verification.reason
    assert verification.runs[0].outputs[0].relative_l2 > 0.1
