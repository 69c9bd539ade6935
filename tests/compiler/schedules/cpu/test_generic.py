import numpy as np
import pytest
from tvm.relax import op

from tests.compiler.schedules.cpu.building import assert_close, build, sample


@pytest.mark.parametrize(
    ("name", "shape", "axes"),
    [
        ("sum", (7, 384), (1,)),
        ("max", (3, 5, 192), (0, 1, 2)),
        ("min", (3, 5, 128), (0, 2)),
        ("mean", (67, 3, 256), (1, 2)),
        ("sum", (3, 48, 256), (0, 1, 2)),
        ("max", (1, 96, 384), (1, 2)),
        ("sum", (131, 3), (1,)),
        ("sum", (128, 3), (0,)),
    ],
)
def test_reductions(name, shape, axes):
    x = sample(*shape) + 1
    model = build(lambda x: getattr(op, name)(x * x, list(axes)), shape)
    assert model.sources == {"generic"}
    assert_close(model(x), np.asarray(getattr(np, name)(x.astype("float64") ** 2, axes)))


@pytest.mark.parametrize("lengths", [(5, 11), (2, 3, 2), (1, 4), (16, 16, 7)])
def test_joining_short_rows(lengths):
    parts = [sample(301, 2, length) + place for place, length in enumerate(lengths)]
    shapes = [("n", 2, length) for length in lengths]
    model = build(lambda *xs: op.negative(op.concat(xs, 2)), *shapes)
    assert model.sources == {"generic"}
    np.testing.assert_array_equal(model(*parts), -np.concatenate(parts, 2))


def test_a_reshape_at_the_output_is_a_plain_copy():
    model = build(lambda x: op.reshape(x, [-1, 3]), ("n", 21))
    assert model.sources == {"cpu.copy"}
    for x in (sample(n, 21) for n in (0, 1, 1001)):
        np.testing.assert_array_equal(model(x), x.reshape(-1, 3))
