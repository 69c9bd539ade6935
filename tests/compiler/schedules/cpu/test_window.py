import numpy as np
import pytest
import torch
from torch.nn import functional as F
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


def channels_last(x):
    """A graph input in that layout, as the pools see a convolution's result."""
    rank = x.ty.ndim
    return op.permute_dims(x, [0, rank - 1, *range(1, rank - 1)])


@pytest.mark.parametrize("is_last", [True, False])
def test_pooling(is_last):
    x, geometry = sample(2, 13, 11, 37) - 5, ((3, 3), (2, 2), (1, 1), (1, 1, 1, 1))
    window, strides, dilation, padding = geometry
    given, view = (np.moveaxis(x, 1, -1).copy(), channels_last) if is_last else (x, lambda x: x)
    largest = build(lambda x: op.nn.max_pool2d(view(x), window, strides, padding), given.shape)
    mean = build(lambda x: op.nn.avg_pool2d(view(x), window, strides, padding), given.shape)
    assert ("cpu.window" if is_last else "cpu.planes") in largest.sources & mean.sources
    taps = formulas.windows(x, window, strides, padding, dilation, np.nan)
    assert_close(largest(given), np.nanmax(taps, (4, 5)))
    assert_close(mean(given), np.nanmean(taps, (4, 5)))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_planes_of_any_size_keep_nan_and_infinity(dtype):
    geometry = (2, 3), (1, 3), (1, 2, 0, 1), (2, 1)
    window, strides, padding, dilation = geometry
    model = build(
        lambda x: op.nn.max_pool2d(x, window, strides, padding, dilation),
        ("n", 3, "h", "w"),
        dtype=dtype,
    )
    assert "cpu.planes" in model.sources
    for n, h, w in [(1, 2, 1), (0, 3, 3), (2, 17, 50)]:
        x = sample(n, 3, h, w, dtype=dtype)
        x[:, 0], x[:, 1, -1, -1] = -np.inf, np.nan
        wanted = formulas.windows(x, *geometry, -np.inf).max((4, 5))
        np.testing.assert_array_equal(model(x), wanted)


@pytest.mark.parametrize("is_last", [True, False])
def test_pooling_of_volumes(is_last):
    x, window, strides = sample(2, 5, 7, 6, 9), (3, 2, 3), (2, 2, 1)
    given, view = (np.moveaxis(x, 1, -1).copy(), channels_last) if is_last else (x, lambda x: x)
    shape, padding = ("n", *given.shape[1:]), (1, 0, 1)
    largest = build(lambda x: op.nn.max_pool3d(view(x), window, strides), shape)
    mean = build(
        lambda x: op.nn.avg_pool3d(view(x), window, strides, padding, count_include_pad=True), shape
    )
    assert "cpu.window" in largest.sources & mean.sources
    volume = torch.from_numpy(x)
    assert_close(largest(given), F.max_pool3d(volume, window, strides).numpy())
    assert_close(mean(given), F.avg_pool3d(volume, window, strides, padding).numpy())
