import numpy as np
import pytest
from tvm import relax
from tvm.relax import op

from tests.compiler.schedules.cpu import formulas
from tests.compiler.schedules.cpu.building import assert_close, build, on_each_vector_width, sample


def attend(q, k, v, mask, safe=False):
    dtype = str(mask.ty.dtype)
    scores = op.matmul(q, op.permute_dims(k, [0, 1, 3, 2])) * relax.const(0.25, dtype) + mask
    weights = relax.BlockBuilder.current().emit(op.nn.softmax(scores))
    if safe:
        weights = op.where(op.isnan(weights), relax.const(0, dtype), weights)
    return op.matmul(weights, v)


def formula(*inputs):
    q, k, v, mask = (x.astype("float64") for x in inputs)
    return formulas.softmax(q @ k.swapaxes(-1, -2) * 0.25 + mask) @ v


def operands(batch, queries, keys, depth, dtype="float32"):
    q, k = (sample(batch, 3, length, depth, dtype=dtype) for length in (queries, keys))
    return q, k, k[..., ::-1].copy(), sample(batch, 1, queries, keys, dtype=dtype)


@pytest.mark.parametrize(
    "sizes",
    [
        (1, 1, 1, 1),
        (2, 13, 7, 5),
        (1, 101, 67, 37),
        (1, 5, 19, 16, "float16"),
        (2, 3, 67, 37),
        (1, 1, 19, 16, "float16"),
    ],
    ids=str,
)
def test_fixed_sizes(sizes):
    inputs = operands(*sizes)
    model = build(attend, *(x.shape for x in inputs), dtype=inputs[0].dtype.name)
    assert "cpu.attention" in model.sources
    assert_close(model(*inputs), formula(*inputs))


@on_each_vector_width
def test_any_size(target):
    keys = ("b", 3, "k", 24)
    model = build(attend, ("b", 3, "q", 24), keys, keys, ("b", 1, "q", "k"), target=target)
    assert "cpu.attention" in model.sources
    for sizes in [(1, 1, 1), (2, 5, 16), (1, 2, 67), (0, 3, 3), (1, 0, 3), (3, 53, 131)]:
        inputs = operands(*sizes, 24)
        assert_close(model(*inputs), formula(*inputs))


@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize("queries", [4, 7])
def test_a_query_with_nothing_to_attend_to(safe, queries):
    inputs = operands(1, queries, 19, 8)
    inputs[3][0, 0, 2], inputs[3][0, 0, 3, :17] = -np.inf, -np.inf
    model = build(lambda *xs: attend(*xs, safe=safe), *(x.shape for x in inputs))
    assert "cpu.attention" in model.sources
    want = formula(*inputs)
    assert np.isnan(want[0, :, 2]).all()
    assert_close(model(*inputs), np.nan_to_num(want) if safe else want)


def test_keys_and_values_that_are_given_by_head_are_not_copied():
    inputs = operands(2, 1, 50, 16)
    model = build(attend, *(x.shape for x in inputs))
    assert list(model.sources) == ["cpu.attention"]
    assert_close(model(*inputs), formula(*inputs))


@pytest.mark.parametrize("queries", [2, 9])
def test_heads_that_lie_side_by_side(queries):
    def by_position(q, k, v, mask):
        return attend(*(op.permute_dims(x, [0, 2, 1, 3]) for x in (q, k, v)), mask)

    *inputs, mask = operands(2, queries, 21, 24)
    given = [*(x.swapaxes(1, 2).copy() for x in inputs), mask]
    assert_close(build(by_position, *(x.shape for x in given))(*given), formula(*inputs, mask))
