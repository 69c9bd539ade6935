import numpy as np
import pytest
from tvm.relax import op

from tests.compiler.schedules.cpu.building import (
    assert_close,
    build,
    constant,
    on_each_vector_width,
    sample,
)


@on_each_vector_width
@pytest.mark.parametrize(
    ("shape", "axes", "dtype"),
    [
        ((131, 1032), (1, 0), "float32"),
        ((1100, 1001), (1, 0), "float32"),
        ((5, 7), (1, 0), "int32"),
        ((2, 5, 12, 19), (0, 3, 1, 2), "float32"),
        ((2, 33, 3, 16), (0, 2, 3, 1), "float32"),
    ],
)
def test_squares_of_each_size_and_their_overlaps(target, shape, axes, dtype):
    x = (sample(*shape) * 100).astype(dtype)
    model = build(lambda x: -op.permute_dims(x, list(axes)), shape, dtype=dtype, target=target)
    assert model.sources == {"cpu.transpose"}
    np.testing.assert_array_equal(model(x), -x.transpose(axes))


def test_any_size_beside_a_tensor_that_is_not_turned():
    model = build(lambda x, y: op.permute_dims(x) * y + y, ("a", "b"), ("b", "a"))
    assert model.sources == {"cpu.transpose"}
    for a, b in [(0, 20), (20, 0), (1, 1), (3, 40), (40, 3), (16, 16), (17, 131)]:
        x, y = sample(a, b).round(), sample(b, a).round()
        np.testing.assert_array_equal(model(x, y), x.T * y + y)


def test_a_tensor_that_is_read_both_ways():
    model, x = build(lambda x: op.permute_dims(x) - x, (37, 37)), sample(37, 37)
    assert model.sources == {"cpu.transpose"}
    np.testing.assert_array_equal(model(x), x.T - x)


def test_a_read_that_padding_guards_is_not_made_in_squares():
    x = sample(40, 33)
    model = build(lambda x: op.permute_dims(op.nn.pad(x, [2, 3, 0, 0], "reflect")), x.shape)
    np.testing.assert_array_equal(model(x), np.pad(x, [(2, 3), (0, 0)], "reflect").T)
    model = build(lambda x: op.permute_dims(op.nn.pad(x, [2, 3, 0, 0])), x.shape)
    assert model.sources == {"generic"}
    np.testing.assert_array_equal(model(x), np.pad(x, [(2, 3), (0, 0)]).T)


@pytest.mark.parametrize(("shape", "dtype"), [((3, 131), "float32"), ((40, 132), "float16")])
def test_others_stay_generic(shape, dtype):
    model, x = build(op.permute_dims, shape, dtype=dtype), sample(*shape, dtype=dtype)
    assert model.sources == {"generic"}
    np.testing.assert_array_equal(model(x), x.T)


def test_a_line_of_channels_is_turned_as_an_image_is():
    x, weights = sample(1, 24, 37), sample(24, 1, 3)
    model = build(lambda x: op.nn.conv1d(x, constant(weights), groups=24), x.shape)
    assert model.sources == {"cpu.transpose", "cpu.window"}
    windows = np.lib.stride_tricks.sliding_window_view(x.astype("float64"), 3, 2)
    assert_close(model(x), (windows * weights).sum(3))
