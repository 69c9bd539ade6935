"""A CPU's bf16 dot product takes two steps of the sum at once, whatever the depth."""

import numpy as np
import onnxruntime
import pytest

from tensorkiln_compiler import pipeline
from tests.compiler.building import request_for, runner_of, save_model
from tests.compiler.entry.programs import call_from_c

TEXT = """(T[2, 7, 5, 5] x) => (T[2, 32, 5, 9] y) {
    a = Conv<pads=[1, 1, 1, 1]>(x, w1)  b = Conv<group=2>(a, w2)  y = MatMul(b, w3) }"""
SHAPES = {"w1": (8, 7, 3, 3), "w2": (32, 4, 1, 1), "w3": (5, 9)}


@pytest.mark.parametrize(
    ("target", "weights"),
    [("graviton3", "embedded"), ("native", "embedded"), ("native", "separate")],
)
def test_odd_depths_padding_and_groups(tmp_path, target, weights):
    """Every value is a small whole number, so that bf16 holds it exactly."""
    rng = np.random.default_rng(0)
    arrays = {name: rng.integers(-1, 2, shape) * 1.0 for name, shape in SHAPES.items()}
    model, x = save_model(tmp_path, TEXT, **arrays), np.float32(rng.integers(-1, 2, (2, 7, 5, 5)))
    request = request_for(model, target, precision="bf16", weights=weights, verify="off")
    report = pipeline.compile_model(request)
    assert report.error is None
    if target == "native":
        (got,) = runner_of(request)([x])
    else:
        assert sum("dot_" in kernel.name for kernel in report.kernels) >= 2
        _, (got,) = call_from_c(request.folder / "model.so", [x], "max")
    (want,) = onnxruntime.InferenceSession(model).run(None, {"x": x})
    assert 16 < np.abs(want).max() <= 256
    np.testing.assert_array_equal(got, want)
