import numpy as np
import pytest
from tvm.relax import op

from tests.compiler.schedules.cpu.building import assert_close, build, on_each_vector_width, sample


@pytest.mark.parametrize("name", ["sum", "max", "min"])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((5, 1013), [1]),
        ((33, 5), [1]),
        ((4, 48), [1]),
        ((3, 70_001), [1]),
        ((301, 311), [0, 1]),
        ((7, 3, 101), [0, 2]),
        ((9, 77), [0]),
    ],
)
def test_short_odd_and_long_lines(name, shape, axes):
    model, x = build(lambda x: getattr(op, name)(x, axes), shape), sample(*shape) + 1
    assert model.sources == {"cpu.reduction"}
    special = x.copy()
    special[0], special[1, ..., -1], special[2] = -np.inf, np.nan, np.inf
    assert_close(model(x), getattr(np, name)(x.astype("float64"), tuple(axes)))
    for given in (special, np.full(shape, -np.inf, "float32"), np.full(shape, np.inf, "float32")):
        with np.errstate(invalid="ignore"):
            np.testing.assert_allclose(model(given), getattr(np, name)(given, tuple(axes)), 1e-4)


@on_each_vector_width
@pytest.mark.parametrize("axis", [0, 1])
def test_any_size_with_a_formula_before_the_sum(target, axis):
    model = build(lambda x: op.sum(op.exp(x) * x, axis), ("a", "b"), target=target)
    assert model.sources == {"cpu.reduction"}
    for shape in [(1, 1), (3, 31), (65, 64), (2, 9000), (4100, 5)]:
        x = np.abs(sample(*shape))
        wanted = (np.exp(x.astype("float64")) * x).sum(axis)
        np.testing.assert_allclose(model(x), wanted, rtol=1e-5)


def test_the_terms_of_a_reduction_across_channels_are_not_stored():
    model, x = build(lambda x: op.max(x * x, 1), (2, 5, 128)), sample(2, 5, 128)
    assert model.sources == {"cpu.reduction"}
    np.testing.assert_array_equal(model(x), (x * x).max(1))


def test_a_product_and_a_sum_of_distances_go_in_vectors():
    x, y = 1 + sample(5, 1, 77) / 9, sample(9, 64)
    product = build(lambda x: op.prod(x, 2), x.shape)
    distances = build(lambda x, y: op.sum(op.abs(x - y), 2), (5, 1, 64), y.shape)
    assert product.sources == distances.sources == {"cpu.reduction"}
    assert_close(product(x), x.astype("float64").prod(2))
    x = x[..., :64].copy()
    assert_close(distances(x, y), np.abs(x.astype("float64") - y).sum(2))


@pytest.mark.parametrize("width", [64, 77, 8])
def test_rows_of_a_table_are_summed_as_they_are_picked(width):
    table, ids = sample(50, width), np.arange(63).reshape(9, 7) * 11 % 50
    shapes, types = (table.shape, ("n", 7)), ["float32", "int64"]
    model = build(lambda x, at: op.sum(op.take(x, at, 0, mode="clip"), 1), *shapes, dtype=types)
    assert len(model.choices) == 1
    assert_close(model(table, ids), table[ids].astype("float64").sum(1))


def test_a_sum_of_a_million_keeps_its_precision():
    x = np.full((1021, 1013), 0.1, "float32")
    np.testing.assert_allclose(build(op.sum, x.shape)(x), x.sum(dtype="float64"), rtol=1e-4)
