"""The original, made to round as a build may."""

import numpy as np
import pytest
import torch

from tensorkiln_compiler.frontends.rounding import Rounding
from tests.compiler.frontends.models import TARGETS, imported, save_onnx, save_program, verified

X = np.random.default_rng(0).normal(size=(8, 16)).astype("float32")
GRAPHS = {
    "old opset": (7, "p = MatMul(x, w)  y = Tanh(p)"),
    "runtime's operator": (20, "p = com.microsoft.FusedMatMul(x, w)  y = com.microsoft.Gelu(p)"),
    "branch": (
        20,
        """s = ReduceSum<keepdims = 0>(x)  c = Equal(s, s)  y = If(c) <
            then_branch = yes () => (float a) { a = MatMul(x, w) },
            else_branch = no () => (float b) { b = Neg(x) } >""",
    ),
}


def distance(reference, rounding):
    (exact,), (rounded,) = reference.run([X]), reference.run_rounded([X], rounding)
    return np.linalg.norm(rounded - exact) / np.linalg.norm(exact)


def assert_follows_the_bits(reference):
    for bits, scope in ((8, "products"), (11, "products"), (19, "all")):
        assert 0.3 < distance(reference, Rounding(bits, scope, 1.3125)) * 2**bits < 3
    assert distance(reference, Rounding(8, "halves")) < 1e-6


@pytest.mark.parametrize("name", GRAPHS)
def test_an_onnx_model_moves_by_about_one_rounding(tmp_path, name):
    opset, nodes = GRAPHS[name]
    text = f"(float[8, 16] x) => (float y) {{ {nodes} }}"
    assert_follows_the_bits(imported(save_onnx(tmp_path, text, opset, w=(16, 16))).reference)


def test_a_pytorch_model_moves_likewise_and_keeps_its_weights(tmp_path):
    class Model(torch.nn.Linear):
        def forward(self, x):
            y = x @ self.weight.t().contiguous().t() + torch.dropout(self.bias, 0, False)
            y[:, :4].mul_(3)
            return y

    reference = imported(save_program(tmp_path, Model(16, 16), torch.tensor(X))).reference
    (before,) = reference.run([X])
    assert_follows_the_bits(reference)
    np.testing.assert_array_equal(reference.run([X])[0], before)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_deep_half_precision_model_passes_with_its_decisions(tmp_path, dtype, target):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            layer = torch.nn.TransformerEncoderLayer(64, 2, 64, batch_first=True)
            self.layers = torch.nn.TransformerEncoder(layer, 8, enable_nested_tensor=False)

        def forward(self, x):
            y = self.layers(x)
            return y, y > 0, y.argmax(-1), y[0, 0, 0], x.gather(-1, y.argmax(-1, keepdim=True))

    torch.manual_seed(0)
    path = save_program(tmp_path, Model().to(dtype), torch.randn(4, 96, 64).to(dtype))
    for run in verified(path, target=target)[0].verification.runs:
        features, signs, *_ = run.outputs
        assert features.limit < 16 * torch.finfo(dtype).eps
        assert "where rounding decides" in signs.detail


def test_positions_keep_their_precision_in_a_lowered_build_and_in_the_evidence(tmp_path):
    text = """(int64[1, 2000] position_ids) => (float y) {
        real = Cast<to = 1>(position_ids)  angles = MatMul(frequencies, real)  y = Cos(angles) }"""
    frequencies = np.float32([[0.93], [0.011]])
    path = save_onnx(tmp_path, text, frequencies=frequencies)
    positions = np.arange(2000)[None]
    want = np.cos(frequencies * positions.astype("float32"))
    np.testing.assert_allclose(verified(path, precision="bf16")[1](positions)[0], want, atol=1e-3)
    program = save_program(
        tmp_path, lambda p: (torch.tensor(frequencies) @ p.float()).cos(), torch.tensor(positions)
    )
    for model in (path, program):
        (got,) = imported(model).reference.run_rounded([positions], Rounding(8, "products", 1.3125))
        np.testing.assert_allclose(got, want, atol=1e-3)
