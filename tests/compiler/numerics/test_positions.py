"""Operators whose results depend on the elements' order: extremes, running totals and masks."""

from math import inf, nan

import numpy as np
import pytest
import torch

from tests.compiler.frontends.models import TARGETS, agrees_with_eager, save_onnx, verified
from tests.compiler.numerics.running import check_table

FREE = torch.export.Dim.DYNAMIC
FLOATS = [nan, inf, -inf, 0.0, -0.0, 1e-30, -1e-30, 2.0, -2.0]


def drawn(values, dtype, *shape):
    return np.random.default_rng(0).choice(np.array(values, dtype), shape)


@pytest.mark.parametrize("target", TARGETS)
def test_the_first_extreme_wins_and_nan_beats_all(tmp_path, target):
    table = {
        f"{name} of {place} along {axis}": lambda *x, n=name, p=place, a=axis: getattr(x[p], n)(a)
        for name in ("argmax", "argmin")
        for place in range(4)
        for axis in (0, 1)
    }
    inputs = [
        drawn(FLOATS, "float32", 200, 3),
        drawn(FLOATS[1:], "float16", 70, 6),
        drawn([-(2**31), 2**31 - 1, -1, 0], "int32", 67, 5),
        drawn([0, 127, 128, 255], "uint8", 9, 4),
    ]
    check_table(tmp_path, table, [torch.from_numpy(x) for x in inputs], target)


@pytest.mark.parametrize("target", TARGETS)
def test_the_last_extreme_wins_where_onnx_asks(tmp_path, target):
    text = """(float[n, 6] x) => (int64 high, int64 low) {
        high = ArgMax <axis = 1, keepdims = 0, select_last_index = 1> (x)
        low = ArgMin <axis = 1, keepdims = 0, select_last_index = 1> (x)
    }"""
    x = drawn(FLOATS[1:], "float32", 100, 6)
    high, low = verified(save_onnx(tmp_path, text), [x], target)[1](x)
    np.testing.assert_array_equal(high, 5 - x[:, ::-1].argmax(1))
    np.testing.assert_array_equal(low, 5 - x[:, ::-1].argmin(1))


@pytest.mark.parametrize("target", TARGETS)
def test_running_totals_down_columns_of_any_size(tmp_path, target):
    def model(x):
        return x.cumsum(0), x.cumsum(1), (x / 9 + 1).cumprod(1), x.logcumsumexp(1)

    first, *others = (
        torch.from_numpy(drawn(range(-4, 5), "float32", *shape))
        for shape in [(2, 5, 300), (3, 2, 2), (2, 9, 256), (2, 3, 513)]
    )
    dynamic = [{0: FREE, 1: FREE, 2: FREE}]
    others = [[x] for x in others]
    agrees_with_eager(tmp_path, model, first, dynamic=dynamic, others=others, target=target)


@pytest.mark.parametrize("target", TARGETS)
def test_nonzero_of_empty_full_and_sparse_pieces(tmp_path, target):
    shapes = [(3, 4096), (2, 2), (7, 1171)]
    first, *others = (torch.from_numpy(drawn([0, 0, 1, nan], "float32", *s)) for s in shapes)
    sparse = torch.zeros(5, 4096)
    sparse[0, -1] = sparse[3, 0] = sparse[-1, -1] = 1
    others = [[x] for x in (*others, sparse, sparse * 0, sparse + 1)]
    dynamic = [{0: FREE, 1: FREE}]
    agrees_with_eager(tmp_path, torch.nonzero, first, dynamic=dynamic, others=others, target=target)


@pytest.mark.parametrize("target", TARGETS)
def test_an_index_stays_clamped_where_a_mask_implies_the_clamp(tmp_path, target):
    def model(table, ids):
        return torch.where(ids >= 0, table[ids.clamp(min=0)], 0)

    ids = torch.from_numpy(drawn([-(2**40), -1, 0, 5], "int64", 64))
    agrees_with_eager(tmp_path, model, torch.arange(6.0) + 1, ids, target=target)


@pytest.mark.parametrize("channels", [1, 3, 16])
@pytest.mark.parametrize("target", TARGETS)
def test_sampling_outside_an_image_reads_none_of_it(tmp_path, target, channels):
    def model(x, grid):
        modes = [("bilinear", "zeros"), ("nearest", "zeros"), ("bilinear", "border")]
        return [torch.nn.functional.grid_sample(x, grid, *mode, False) for mode in modes]

    torch.manual_seed(0)
    x, grid = torch.randn(2, channels, 9, 7), torch.randn(2, 5, 16, 2)
    spoiled = x.clone()
    spoiled[..., 0, 0] = nan
    far = grid.abs() + 2
    agrees_with_eager(tmp_path, model, x, grid, others=[(spoiled, far)], target=target)
