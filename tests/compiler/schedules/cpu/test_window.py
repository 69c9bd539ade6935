import numpy as np
import pytest
from tvm.relax import op

from tests.compiler.schedules.cpu import formulas
from tests.compiler.schedules.cpu.building import (
    assert_close,
    build,
    constant,
    on_each_vector_width,
    sample,
)


@pytest.mark.parametrize(
    ("shape", "window", "options", "dtype"),
    [
        ((2, 19, 7, 23), (3, 3), {"padding": (1, 1, 1, 1)}, "float32"),
        ((1, 3, 11, 13), (5, 5), {"padding": (1, 2, 2, 0), "strides": (2, 2)}, "float32"),
        ((1, 8, 5, 17), (2, 3), {"padding": (0, 3, 0, 3), "dilation": (2, 3)}, "float16"),
        ((1, 11, 1, 37), (1, 31), {"padding": (0, 15, 0, 15)}, "bfloat16"),
    ],
)
def test_depthwise(shape, window, options, dtype):
    x, weights = sample(*shape, dtype=dtype), sample(shape[1], 1, *window, dtype=dtype)
    options = options | {"groups": shape[1]}
    model = build(lambda x: op.nn.conv2d(x, constant(weights), **options), shape, dtype=dtype)
    assert "cpu.window" in model.sources
    assert_close(model(x), formulas.conv(x, weights, **options))


@on_each_vector_width
def test_depthwise_of_any_size(target):
    weights, options = sample(17, 1, 3, 3), {"padding": (1, 1, 1, 1), "groups": 17}
    model = build(
        lambda x: op.nn.relu(op.nn.conv2d(x, constant(weights), **options)),
        ("n", 17, "h", "w"),
        target=target,
    )
    for n, h, w in [(1, 1, 1), (2, 3, 8), (0, 3, 3), (1, 13, 19)]:
        x = sample(n, 17, h, w)
        assert_close(model(x), np.maximum(formulas.conv(x, weights, **options), 0))


@on_each_vector_width
@pytest.mark.parametrize(
    ("depth", "window", "options"),
    [
        (2, (3, 3), {"padding": (1, 1, 1, 1)}),
        (4, (2, 3), {"padding": (0, 2, 1, 0), "strides": (1, 2), "dilation": (2, 1)}),
        (8, (1, 9), {"padding": (0, 4, 0, 4)}),
    ],
)
def test_groups_narrower_than_a_vector(target, depth, window, options):
    weights, options = sample(48, depth, *window), options | {"groups": 48 // depth}
    model = build(
        lambda x: op.nn.relu(op.nn.conv2d(x, constant(weights), **options)),
        (2, 48, "h", "w"),
        target=target,
    )
    assert ("cpu.window" in model.sources) == (32 * depth < target.limits["vector_bits"])
    for x in sample(2, 48, 2, 1), sample(2, 48, 7, 19):
        wanted = np.maximum(formulas.conv(x, weights, **options), 0)
        assert_close(model(x), wanted)
    x[:, 0] = np.nan
    assert_close(model(x)[:, depth:], wanted[:, depth:])


def test_pooling():
    x, geometry = sample(2, 13, 11, 19) - 5, ((3, 3), (2, 2), (1, 1), (1, 1, 1, 1))
    window, strides, dilation, padding = geometry
    largest = build(lambda x: op.nn.max_pool2d(x, window, strides, padding), x.shape)
    mean = build(lambda x: op.nn.avg_pool2d(x, window, strides, padding), x.shape)
    assert "cpu.window" in largest.sources & mean.sources
    taps = formulas.windows(x, window, strides, padding, dilation, np.nan)
    assert_close(largest(x), np.nanmax(taps, (4, 5)))
    assert_close(mean(x), np.nanmean(taps, (4, 5)))
