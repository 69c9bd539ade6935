import numpy as np
import pytest
from tvm.relax import op

from tensorkiln_compiler.ir.anchor import find_anchor
from tests.compiler.schedules.cpu import formulas
from tests.compiler.schedules.cpu.building import (
    assert_close,
    build,
    constant,
    on_each_vector_width,
    sample,
)


def side_of(model):
    (choice,) = (each for each in model.choices if each.option.source == "cpu.winograd")
    return find_anchor(choice.kernel).operator.side


@pytest.mark.parametrize(
    ("shape", "filters", "padding", "side", "dtype"),
    [
        ((2, 37, 23, 29), 41, (1, 1, 1, 1), 4, "float32"),
        ((1, 131, 19, 17), 67, (0, 2, 1, 0), 4, "float16"),
        ((1, 257, 5, 11), 211, (1, 1, 1, 1), 2, "float32"),
    ],
)
def test_fixed_sizes(shape, filters, padding, side, dtype):
    x, weights = sample(*shape, dtype=dtype), sample(filters, shape[1], 3, 3, dtype=dtype)
    model = build(
        lambda x: op.nn.relu(op.nn.conv2d(x, constant(weights), padding=padding)),
        shape,
        dtype=dtype,
    )
    assert side_of(model) == side
    assert_close(model(x), np.maximum(formulas.conv(x, weights, padding=padding), 0))


@on_each_vector_width
def test_any_size(target):
    weights, padding = sample(53, 47, 3, 3), (1, 1, 1, 1)
    model = build(
        lambda x: op.nn.conv2d(x, constant(weights), padding=padding),
        ("n", 47, "h", "w"),
        target=target,
    )
    assert side_of(model) == 4
    for n, h, w in [(1, 1, 1), (0, 3, 3), (2, 7, 5), (1, 43, 47)]:
        x = sample(n, 47, h, w)
        assert_close(model(x), formulas.conv(x, weights, padding=padding))
