import numpy as np
import pytest
from tvm.relax import op

from tensorkiln_compiler import pipeline
from tests.compiler.building import request_for, runner_of
from tests.compiler.frontends.models import save_onnx
from tests.compiler.schedules.cpu.building import assert_close, build, constant, sample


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
    x = (sample(*shape) + 1) ** 2
    model = build(lambda x: getattr(op, name)(x, list(axes)), shape)
    assert model.sources == {"generic"}
    assert_close(model(x), np.asarray(getattr(np, name)(x.astype("float64"), axes)))


@pytest.mark.parametrize("lengths", [(5, 11), (2, 3, 2), (1, 4), (16, 16, 7)])
def test_joining_short_rows(lengths):
    parts = [sample(301, 2, length) + place for place, length in enumerate(lengths)]
    shapes = [("n", 2, length) for length in lengths]
    model = build(lambda *xs: op.negative(op.concat(xs, 2)), *shapes)
    assert model.sources == {"generic"}
    np.testing.assert_array_equal(model(*parts), -np.concatenate(parts, 2))


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
def test_a_padded_row_is_cut_at_its_edges(mode, tmp_path):
    """Its middle may be outside the original, or the padding longer than that."""
    widths, x = [(2, 3), (0, 4), (30, 1), (23, 23)], sample(2, 19)
    nodes = " ".join(f'y{n} = Pad<mode = "{mode}">(x, p{n})' for n in range(4))
    text = f"(float[2, 19] x) => (float y0, float y1, float y2, float y3) {{ {nodes} }}"
    pads = {f"p{n}": [1, before, 0, after] for n, (before, after) in enumerate(widths)}
    request = request_for(save_onnx(tmp_path, text, **pads), verify="off")
    assert pipeline.compile_model(request).error is None
    for got, pair in zip(runner_of(request)([x]), widths, strict=True):
        np.testing.assert_array_equal(got, np.pad(x, [(1, 0), pair], mode))


def test_gathering_within_short_rows():
    x, order = sample(33, 10), np.argsort(sample(33, 10)[::-1])
    model = build(lambda x: op.gather_elements(x, constant(order), 1), x.shape)
    np.testing.assert_array_equal(model(x), np.take_along_axis(x, order, 1))


def test_a_reshaped_input_is_copied_to_the_output():
    model = build(lambda x: op.reshape(x, [-1, 3]), ("n", 21))
    assert model.sources == {"cpu.copy"}
    for x in (sample(n, 21) for n in (0, 1, 1001)):
        np.testing.assert_array_equal(model(x), x.reshape(-1, 3))


def test_a_reshaped_result_is_the_output_itself():
    model = build(lambda x: op.reshape(op.nn.softmax(x), [280, 3]), (40, 21))
    assert model.sources == {"cpu.rows"}
    x = np.exp(sample(40, 21))
    assert_close(model(np.log(x)), (x / x.sum(1, keepdims=True)).reshape(-1, 3))


@pytest.mark.parametrize("places", [[0, 0, 0, 1, 1, 1, 2, 2, 2], [0, 0, 1, 1, 1, 2]])
def test_only_columns_that_repeat_evenly_need_no_gather(places):
    x = sample(37, 3)
    model = build(lambda x: op.take(x, constant(np.array(places)), 1), x.shape)
    assert (len(model.choices[0].kernel.buffers) == 2) == (len(places) == 9)
    np.testing.assert_array_equal(model(x), x[:, places])


def test_a_choice_along_an_odd_row_is_made_in_vectors():
    x, y = sample(5, 131), sample(131)
    model = build(lambda x, y: op.where(constant(sample(5, 131) > 0.3), x, y), x.shape, y.shape)
    assert "vectorized" in model.choices[0].func.script()
    np.testing.assert_array_equal(model(x, y), np.where(x > 0.3, x, y))


@pytest.mark.parametrize("length", [4, 5, 7, 10, 14, 20, 30, 63])
def test_a_short_row_is_one_vector(length):
    x, scales = sample(301, length), sample(length)
    model = build(lambda x: op.multiply(x, constant(scales)), ("n", length))
    np.testing.assert_array_equal(model(x), x * scales)
    (choice,) = model.choices
    assert f"T.vectorized(T.int64({length}))" in choice.func.script()
