"""Weights of a few bits stay packed, and `weight_precision` makes them."""

import re

import numpy as np
import onnx
import pytest
from pydantic import ValidationError

import tensorkiln
from tensorkiln_compiler import pipeline
from tensorkiln_compiler.frontends.graph.packed import round_weights
from tensorkiln_compiler.request import LIBRARY_NAME
from tests.compiler.building import compile_ok, request_for, save_model
from tests.compiler.schedules.cpu.building import BASELINE, NATIVE, WIDE, assert_close, sample
from tests.generation.models import built, causal_lm, exported, sources_of

DEPTH, COLUMNS = 150, 83


def save_product(folder, bits, block, zeros):
    """The file, and the matrix that it stands for."""
    rng, blocks = np.random.default_rng(bits), -(-DEPTH // block)
    codes = rng.integers(2**bits, size=(COLUMNS, blocks, block))
    centres = rng.integers(2**bits, size=(COLUMNS, blocks)) + 0.25 * (zeros == "real")
    scales = rng.standard_normal((COLUMNS, blocks), "float32") / 2**bits

    def packed(numbers):
        run = 8 // bits
        padded = np.pad(numbers, [*[(0, 0)] * (numbers.ndim - 1), (0, -numbers.shape[-1] % run)])
        fields = padded.astype(int).reshape(*numbers.shape[:-1], -1, run) << bits * np.arange(run)
        return fields.sum(-1).astype("uint8")

    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
    product (float[n, {DEPTH}] x) => (float[n, {COLUMNS}] y) {{
        p = com.microsoft.MatMulNBits<K = {DEPTH}, N = {COLUMNS}, bits = {bits},
            block_size = {block}>(x, codes, scales{", zeros" * bool(zeros)})
        y = Neg(p)
    }}""")
    arrays = {"codes": packed(codes), "scales": scales}
    if zeros:
        arrays["zeros"] = centres.astype("float32") if zeros == "real" else packed(centres)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in arrays.items())
    onnx.save(model, folder / "model.onnx")
    matrix = (codes - (centres[..., None] if zeros else 2 ** (bits - 1))) * scales[..., None]
    return folder / "model.onnx", -matrix.reshape(COLUMNS, -1)[:, :DEPTH].T


@pytest.mark.parametrize(
    ("target", "bits", "block", "zeros"),
    [
        (NATIVE, 4, 32, None),
        (WIDE, 4, 16, "packed"),
        (BASELINE, 8, 64, "packed"),
        (NATIVE, 2, 32, "real"),
    ],
    ids=["native", "wide", "baseline", "two_bits"],
)
def test_matmul_n_bits(target, bits, block, zeros, tmp_path):
    path, matrix = save_product(tmp_path, bits, block, zeros)
    request = request_for(path, verify="off").model_copy(update={"target": target})
    assert sources_of(pipeline.compile_model(request)) == {"cpu.packed_product"}
    with tensorkiln.load(request.folder / LIBRARY_NAME) as model:
        for rows in (1, 3, 4, 300):
            assert_close(model(sample(rows, DEPTH)), sample(rows, DEPTH) @ matrix)


def cost_of(report):
    (note,) = (note for note in report.diagnostics if note.code == "precision_cost")
    return float(re.search(r"by (\S+) \(relative", note.message)[1])


@pytest.mark.parametrize(("precision", "bits"), [("int8", 8), ("int4", 4)])
def test_weight_precision_shrinks_a_library_and_says_the_cost(precision, bits, tmp_path):
    text = "(T[2, 500] x) => (T[2, 512] y) { h = MatMul(x, a)  y = Gemm<transB = 1>(h, b) }"
    report = compile_ok(
        save_model(tmp_path, text, a=(500, 1024), b=(512, 1024)), weight_precision=precision
    )
    assert report.verification.status == "passed"
    assert (
        max(check.relative_l2 for run in report.verification.runs for check in run.outputs) < 1e-5
    )
    assert report.artifact.size < 2**20 * (bits + 0.5) / 8 + 200_000
    # Each of two layers adds a twelfth of its step's square, and a block spans some 4.7 deviations.
    assert cost_of(report) == pytest.approx(4.7 / 2**bits * (2 / 12) ** 0.5, rel=0.25)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_language_model_with_rounded_weights(family, tmp_path):
    model = causal_lm(family, tie_word_embeddings=True)
    report, _ = built(exported(model, tmp_path), weight_precision="int8")
    assert report.verification.status == "passed" and 1e-3 < cost_of(report) < 0.1
    assert "cpu.packed_product" in sources_of(report) and "cpu.product" not in sources_of(report)


def test_rounding_keeps_zeros_and_stays_within_a_step():
    matrix = sample(70, 20)
    matrix[:32, 0], matrix[40, 1] = 0, 1e30
    weights = round_weights(matrix, 4)
    steps = np.abs(weights.scales.astype("float32")).repeat(32, 0)[:70]
    assert (np.abs(weights.widened() - matrix) <= 1.05 * steps).all() and not steps[:32, 0].any()


@pytest.mark.long
def test_where_weights_cannot_be_rounded(tmp_path):
    path = save_model(tmp_path, "(T[4] x) => (T[4] y) { y = Relu(x) }")
    report = compile_ok(path, weight_precision="int4", verify="off")
    assert "no_weights_rounded" in {note.code for note in report.diagnostics}
    error = pipeline.compile_model(request_for(path, "t4", weight_precision="int4")).error
    assert error.code == "invalid_spec" and "from sm_80" in error.detail
    with pytest.raises(ValidationError, match="must be embedded"):
        tensorkiln.Spec(target="native", weight_precision="int4", weights="separate")
