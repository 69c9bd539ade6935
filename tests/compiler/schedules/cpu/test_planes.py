"""Pools of any rank and padding reach the kernels that work in vectors."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from tvm.relax import op

from tests.compiler.frontends.models import save_program, verified
from tests.compiler.schedules.cpu import formulas
from tests.compiler.schedules.cpu.building import (
    assert_close,
    build,
    on_each_vector_width,
    sample,
)

UNCOUNTED = {"count_include_pad": False}
POOLS = {
    "max_line": (lambda x: F.max_pool1d(x, 3, 2, 1), (2, 5, 41)),
    "max_line_ceil": (lambda x: F.max_pool1d(x, 4, 3, 0, 2, ceil_mode=True), (2, 5, 42)),
    "max_volume": (lambda x: F.max_pool3d(x, 3, 2, 1), (2, 3, 7, 8, 19)),
    "mean_line": (lambda x: F.avg_pool1d(x, 25, 1, 12), (2, 5, 41)),
    "uncounted_line": (lambda x: F.avg_pool1d(x, 4, 2, 2, **UNCOUNTED), (2, 5, 41)),
    "uncounted_image": (lambda x: F.avg_pool2d(x, 3, 1, 1, **UNCOUNTED), (2, 3, 9, 19)),
    "uncounted_volume": (lambda x: F.avg_pool3d(x, 3, 2, 1, **UNCOUNTED), (2, 3, 7, 8, 19)),
    "overhanging_image": (lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True), (2, 3, 8, 20)),
}


@pytest.mark.parametrize("name", POOLS)
def test_a_pool_keeps_nan_and_infinity(name, tmp_path):
    pool, shape = POOLS[name]
    x = torch.from_numpy(sample(*shape) - 5)
    report, run = verified(save_program(tmp_path, pool, x))
    assert "cpu.planes" in {kernel.source for kernel in report.kernels}
    x[0, 0], x[1, 1, ..., -1] = -torch.inf, torch.nan
    np.testing.assert_allclose(run(x.numpy())[0], pool(x), rtol=1e-6)


@on_each_vector_width
@pytest.mark.parametrize(
    ("window", "stride", "left", "right", "dilation"),
    [(3, 1, 1, 1, 1), (4, 4, 0, 3, 1), (25, 1, 12, 0, 2), (37, 10, 30, 30, 1), (9, 5000, 2, 2, 3)],
)
def test_long_rows_are_cut_into_pieces(target, window, stride, left, right, dilation):
    geometry = (2, window), (1, stride), (1, left, 0, right), (1, dilation)
    sizes, strides, padding, dilations = geometry

    def both(x):
        largest = op.nn.max_pool2d(x, sizes, strides, padding, dilations)
        mean = op.nn.avg_pool2d(x, sizes, strides, padding, dilations, count_include_pad=True)
        return op.concat([largest, mean], 1)

    symbolic = build(both, (1, 3, 2, "w"), target=target)
    fixed = build(both, (1, 3, 2, 12_345), target=target)
    assert "cpu.planes" in symbolic.sources & fixed.sources
    for model, width in [(fixed, 12_345), *((symbolic, w) for w in (49, 4096, 4097, 8200))]:
        x = sample(1, 3, 2, width) - 5
        largest = formulas.windows(x, *geometry, -np.inf).max((4, 5))
        mean = formulas.windows(x, *geometry, 0).mean((4, 5))
        assert_close(model(x), np.concatenate([largest, mean], 1))


def test_a_volumes_bias_and_activation_stay_with_its_convolution(tmp_path):
    layers = torch.nn.Conv3d(4, 16, 3), torch.nn.ReLU(), torch.nn.MaxPool3d(2)
    model = save_program(tmp_path, torch.nn.Sequential(*layers), torch.ones(1, 4, 6, 10, 10))
    (activated,) = [kernel for kernel in verified(model)[0].kernels if "relu" in kernel.name]
    assert activated.source in ("cpu.product", "cpu.winograd")
