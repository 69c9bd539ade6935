import numpy as np
import pytest
from scipy import special
from tvm.relax import op

from tests.compiler.schedules.cpu import formulas
from tests.compiler.schedules.cpu.building import (
    WIDE,
    assert_close,
    build,
    constant,
    on_each_vector_width,
    sample,
)


@pytest.mark.parametrize(
    ("length", "dtype"), [(2, "float32"), (131, "float32"), (67, "float16"), (67, "bfloat16")]
)
def test_norms(length, dtype):
    x, scale = sample(3, 5, length, dtype=dtype), sample(length, dtype=dtype)
    gain, exact, factor = constant(scale), x.astype("float64"), scale.astype("float64")
    layer = build(lambda x: op.nn.layer_norm(x, gain, gain, -1, 0.1), x.shape, dtype=dtype)
    rms = build(lambda x: op.nn.rms_norm(x, gain, -1, 0.1), x.shape, dtype=dtype)
    assert layer.sources == rms.sources == {"cpu.rows"}
    centred = exact - exact.mean(-1, keepdims=True)
    assert_close(layer(x), centred / np.sqrt(exact.var(-1, keepdims=True) + 0.1) * factor + factor)
    assert_close(rms(x), exact / np.sqrt((exact**2).mean(-1, keepdims=True) + 0.1) * factor)


@on_each_vector_width
def test_softmax_of_any_size(target):
    model = build(op.nn.softmax, ("rows", "length"), target=target)
    assert model.sources == {"cpu.rows"}
    for shape in [(1, 1), (0, 5), (3, 0), (5, 64), (211, 1009)]:
        x = 5 * sample(*shape)
        assert_close(model(x), formulas.softmax(x))


def test_softmax_of_special_values():
    x = sample(5, 37)
    x[0, 3], x[1], x[2, 36], x[3, 0], x[4] = -np.inf, -np.inf, np.nan, np.inf, x[4] * 1e30
    got = build(op.nn.softmax, x.shape)(x)
    assert_close(got, formulas.softmax(x))
    assert got[0, 3] == 0


@on_each_vector_width
def test_log_softmax_of_any_size(target):
    model = build(op.nn.log_softmax, ("rows", "length"), target=target)
    assert model.sources == {"cpu.rows"}
    for shape in [(1, 1), (5, 10), (211, 1009)]:
        x = 40 * sample(*shape)
        assert_close(model(x), special.log_softmax(x.astype("float64"), -1))


def test_log_softmax_of_special_values():
    x = sample(4, 37)
    x[0, 3], x[1], x[2, 36], x[3, 0] = -np.inf, -np.inf, np.nan, np.inf
    got = build(op.nn.log_softmax, x.shape)(x)
    np.testing.assert_allclose(got[0], special.log_softmax(x[0]), 1e-6)
    assert np.isnan(got[1:]).all()


def test_a_few_long_rows_are_shared_among_the_cores():
    x, gain = 3 * sample(2, 70_001), sample(70_001)
    exact = x.astype("float64")
    for make, wanted in [
        (op.nn.softmax, formulas.softmax(x)),
        (op.nn.log_softmax, special.log_softmax(exact, -1)),
        (
            lambda x: op.nn.rms_norm(x, constant(gain), -1, 0.1),
            exact / np.sqrt((exact**2).mean(-1, keepdims=True) + 0.1) * gain,
        ),
    ]:
        model = build(make, x.shape, target=WIDE)
        assert model.sources == {"cpu.reduction"}
        assert_close(model(x), wanted)
