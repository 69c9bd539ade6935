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
