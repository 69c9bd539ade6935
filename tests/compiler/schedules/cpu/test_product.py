import numpy as np
import pytest
from tvm import relax
from tvm.relax import op

from tensorkiln.targets import can_run, resolve
from tensorkiln.targets.probe import probe
from tensorkiln_compiler.backends.registry import backend_for
from tensorkiln_compiler.schedules.choice import Choice, Option
from tests.compiler.schedules.cpu import formulas
from tests.compiler.schedules.cpu.building import (
    assert_close,
    build,
    choose,
    constant,
    load,
    on_each_vector_width,
    sample,
    write_library,
)


def dense(weights):
    bias = sample(weights.shape[-1], dtype=weights.dtype)
    return (
        lambda x: op.nn.relu(op.matmul(x, constant(weights)) + constant(bias)),
        lambda x: np.maximum(x.astype("float64") @ weights.astype("float64") + bias, 0),
    )


@on_each_vector_width
@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 1, 1), (13, 7, 37), (271, 331, 149)])
def test_constant_weights(target, rows, depth, columns):
    make, formula = dense(sample(depth, columns))
    model, x = build(make, (rows, depth), target=target), sample(rows, depth)
    assert model.sources == {"cpu.product"}
    assert_close(model(x), formula(x))


@on_each_vector_width
@pytest.mark.parametrize("depth", [7, 8, 15, 18])
def test_every_row_of_a_block_gets_its_residual(target, depth):
    """The depths lie around those with a pause in the steps for each row of the tile before."""
    weights = sample(depth, 133)
    shapes = ("n", depth), ("n", 133)
    module, (usual,) = choose(
        lambda x, r: op.matmul(x, constant(weights)) + r, shapes, target=target
    )
    option = Option("cpu.product", {"height": 4, "block": 3, "prefetch": depth == 18})
    model = load(module, [Choice(usual.kernel, backend_for(target), [option])], target)
    for rows in (3, 4, 5, 8, 12, 13, 73):
        x, residual = sample(rows, depth), sample(rows, 133)
        assert_close(model(x, residual), x.astype("float64") @ weights + residual)


def test_an_epilogue_that_compares():
    weights, x = sample(40, 64), sample(7, 40)

    def leaky(x):
        y = op.matmul(x, constant(weights))
        return op.where(op.less(y, relax.const(0.0)), y * relax.const(0.1), y)

    model, y = build(leaky, x.shape), x.astype("float64") @ weights
    assert model.sources == {"cpu.product"}
    assert_close(model(x), np.where(y < 0, 0.1 * y, y))


@on_each_vector_width
def test_symbolic_rows(target):
    make, formula = dense(sample(263, 181))
    model = build(make, ("batch", "length", 263), target=target)
    for batch, length in [(0, 3), (2, 0), (3, 101), *((1, n) for n in range(1, 14))]:
        x = sample(batch, length, 263)
        assert_close(model(x), formula(x))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_types_add_up_in_single_precision(dtype):
    weights, x = sample(1031, 19, dtype=dtype), sample(7, 1031, dtype=dtype)
    model = build(lambda x: op.matmul(x, constant(weights)), x.shape, dtype=dtype)
    assert_close(model(x), x.astype("float64") @ weights.astype("float64"))


@pytest.mark.parametrize(
    ("left", "right"),
    [((67, 131), (131, 53)), ((2, 3, 5, 7), (2, 3, 7, 17)), ((3, 1, 29), (29, 32))],
)
def test_two_inputs(left, right):
    model, a, b = build(op.matmul, left, right), sample(*left), sample(*right)
    assert model.sources == {"cpu.product"}
    assert_close(model(a, b), a.astype("float64") @ b)


def test_two_inputs_of_any_size():
    model = build(op.matmul, ("b", "m", "k"), ("b", "k", "n"))
    for b, m, k, n in [(1, 1, 1, 1), (2, 7, 5, 16), (3, 29, 31, 37), (1, 2, 0, 3), (1, 2, 3, 0)]:
        left, right = sample(b, m, k), sample(b, k, n)
        assert_close(model(left, right), left.astype("float64") @ right)


def test_an_input_times_itself():
    x = sample(11, 11)
    assert_close(build(lambda x: op.matmul(x, x), x.shape)(x), x.astype("float64") @ x)


def test_epilogue_with_broadcasts_and_a_residual():
    weights = sample(19, 23)

    def make(x, residual, gate):
        product = op.matmul(x, constant(weights))
        return op.tanh(product) * op.sigmoid(gate) + product + residual

    inputs = sample(3, 5, 19), sample(3, 5, 23), sample(3, 1, 23)
    model = build(make, *(x.shape for x in inputs))
    product = inputs[0].astype("float64") @ weights
    assert_close(model(*inputs), np.tanh(product) / (1 + np.exp(-inputs[2])) + product + inputs[1])


CONVOLUTIONS = {
    "stem": ((1, 3, 23, 19), (17, 3, 7, 7), {"strides": (2, 2), "padding": (3, 3, 3, 3)}),
    "uneven": ((2, 5, 7, 11), (7, 5, 2, 3), {"padding": (0, 2, 1, 0), "strides": (1, 2)}),
    "dilated": ((1, 7, 11, 13), (19, 7, 3, 3), {"dilation": (2, 3), "padding": (2, 2, 2, 2)}),
    "grouped": ((2, 6, 5, 7), (33, 2, 3, 3), {"groups": 3, "padding": (1, 1, 1, 1)}),
    "strided_pointwise": ((1, 13, 7, 7), (5, 13, 1, 1), {"strides": (2, 2)}),
}


@pytest.mark.parametrize("constant_weights", [True, False])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution(name, constant_weights):
    shape, filters, options = CONVOLUTIONS[name]
    x, weights = sample(*shape), sample(*filters)
    model = build(
        lambda x, w: op.nn.conv2d(x, constant(weights) if constant_weights else w, **options),
        shape,
        filters,
    )
    assert "cpu.product" in model.sources
    assert_close(model(x, weights), formulas.conv(x, weights, **options))


@on_each_vector_width
def test_convolution_of_any_size(target):
    weights, options = sample(19, 5, 3, 3), {"padding": (1, 1, 1, 1), "strides": (2, 1)}
    model = build(
        lambda x: op.nn.conv2d(x, constant(weights), **options), ("n", 5, "h", "w"), target=target
    )
    for n, h, w in [(1, 1, 1), (2, 7, 5), (0, 3, 3), (1, 31, 37)]:
        x = sample(n, 5, h, w)
        assert_close(model(x), formulas.conv(x, weights, **options))


@on_each_vector_width
@pytest.mark.parametrize(
    ("depth", "columns", "bound"), [(1, 1, 127), (1031, 43, 127), (6, 17, 255)]
)
def test_integers_are_exact(target, depth, columns, bound):
    rng = np.random.default_rng(0)
    weights = rng.choice(np.array([-bound, -3, 0, bound], "int16"), (depth, columns))
    model = build(
        lambda x: op.matmul(x, constant(weights), "int32"),
        ("rows", depth),
        dtype="int16",
        target=target,
    )
    assert "cpu.product" in model.sources
    for rows in (0, 1, 4, 29):
        x = rng.choice(np.array([-255, 7, 255], "int16"), (rows, depth))
        np.testing.assert_array_equal(model(x), x.astype("int32") @ weights)


@pytest.mark.parametrize(
    ("left", "right"), [((5, 7), (3, 7, 11)), ((2, 1, 5, 7), (3, 7, 2)), ((2, 3, 5, 7), (1, 7, 9))]
)
def test_broadcast_batches(left, right):
    model, a, b = build(op.matmul, left, right), sample(*left), sample(*right)
    assert "cpu.product" in model.sources
    assert_close(model(a, b), a.astype("float64") @ b)


def test_convolution_in_three_dimensions():
    x, weights = sample(2, 4, 7, 5, 6), sample(6, 2, 3, 2, 3)
    options = {"strides": (2, 1, 2), "padding": (2, 0, 1, 1, 1, 0), "dilation": (2, 1, 1)}
    model = build(
        lambda x: op.nn.conv3d(x, constant(weights), groups=2, **options), ("n", *x.shape[1:])
    )
    assert "cpu.product" in model.sources
    padded = np.pad(x, [(0, 0), (0, 0), (2, 1), (0, 0), (0, 0)])

    def tap(z, t):
        image = padded[:, :, 2 * z + 2 * t]
        return formulas.conv(image, weights[:, :, t], (1, 2), (0, 1, 1, 0), groups=2)

    assert_close(model(x), np.stack([sum(tap(z, t) for t in range(3)) for z in range(3)], 2))


@pytest.mark.parametrize(("left", "right"), [((1, 37), (37, 2063)), ((2, 3, 5), (2, 5, 131))])
def test_few_rows_times_an_input(left, right):
    model, a, b = build(op.matmul, left, right), sample(*left), sample(*right)
    assert model.sources == {"cpu.few_rows"}
    assert_close(model(a, b), a.astype("float64") @ b)


@pytest.mark.parametrize(
    ("shape", "filters", "options"),
    [
        *CONVOLUTIONS.values(),
        ((1, 9, 5, 3), (7, 9, 1, 1), {}),
        ((1, 9, 5, 7), (9, 1, 3, 3), {"groups": 9}),
    ],
)
def test_integer_convolutions_are_exact(shape, filters, options):
    rng, zero = np.random.default_rng(0), constant(np.array([3], "int32"))
    x, weights = rng.integers(0, 256, shape, "uint8"), rng.integers(-128, 128, filters, "int32")
    model = build(
        lambda x: op.nn.conv2d(x.astype("int32") - zero, constant(weights), **options),
        shape,
        dtype="uint8",
    )
    assert model.sources & {"cpu.product", "cpu.window"}
    np.testing.assert_array_equal(model(x), formulas.conv(x - 3.0, weights, **options))


@pytest.mark.parametrize("name", ["native", "alderlake", "cascadelake"])
@pytest.mark.parametrize("zeros", [(), (5, 1)])
def test_bytes_are_multiplied_as_bytes_where_the_cpu_can(tmp_path, name, zeros):
    rng, target = np.random.default_rng(0), resolve(name, [probe()])
    weights = rng.choice(np.array([-128, 5, 127], "int16"), (67, 37))
    x, zero = (rng.choice(np.array([0, 9, 255], "uint8"), shape) for shape in ((5, 67), zeros))

    def make(x, zero):
        return op.matmul(x.astype("int16") - zero.astype("int16"), constant(weights), "int32")

    module, choices = choose(make, [x.shape, zeros], "uint8", target)
    (product,) = (choice.func for choice in choices if choice.option.source == "cpu.product")
    assert name == "native" or "vpdpbusd" in product.script()
    if can_run(target, probe()):
        got = load(module, choices, target)(x, np.asarray(zero))
        np.testing.assert_array_equal(got, (x.astype("int32") - zero) @ weights)
    else:
        write_library(tmp_path / "model.so", module, choices, target)


def test_integers_too_large_for_16_bits_stay_exact():
    x, weights = np.array([[70001, -3]], "int32"), np.array([[2, 3], [5, 7]], "int32")
    model = build(lambda x: op.matmul(x, constant(weights)), x.shape, dtype="int32")
    np.testing.assert_array_equal(model(x), x @ weights)


def test_an_epilogue_that_computes_a_scalar():
    weights, x, scale = sample(19, 23), sample(5, 19), np.array(0.7, "float32")
    model = build(lambda x, s: op.matmul(x, constant(weights)) * (s * s), x.shape, ())
    assert "cpu.product" in model.sources
    assert_close(model(x, scale), x.astype("float64") @ weights * scale**2)
