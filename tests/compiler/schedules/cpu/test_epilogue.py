"""A cast from booleans in an epilogue must not cost an operator its kernel."""

import numpy as np
from tvm.relax import op

from tests.compiler.schedules.cpu import formulas
from tests.compiler.schedules.cpu.building import assert_close, build, constant, sample


def test_a_product_times_a_mask():
    x, weights, mask = sample(30, 70), sample(70, 70), sample(70, 30).T > 0
    model = build(
        lambda x, mask: op.multiply(op.matmul(x, constant(weights)), op.astype(mask, "float32")),
        x.shape,
        mask.shape,
        dtype=["float32", "bool"],
    )
    assert model.sources == {"cpu.product"}
    assert_close(model(x, mask), x @ weights * mask)


def test_the_peaks_of_a_heat_map():
    def peaks(x):
        is_peak = op.equal(op.nn.max_pool2d(x, (3, 3), padding=(1, 1)), x)
        return op.multiply(x, op.astype(is_peak, "float32"))

    x = sample(1, 4, 9, 40)
    model = build(peaks, x.shape)
    assert "cpu.planes" in model.sources
    largest = formulas.windows(x, (3, 3), (1, 1), (1, 1, 1, 1), (1, 1), -np.inf).max((4, 5))
    np.testing.assert_array_equal(model(x), x * (largest == x))
