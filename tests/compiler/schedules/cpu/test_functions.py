import numpy as np
import pytest
import torch
from scipy import special
from tvm.relax import op

from tests.compiler.frontends.models import save_onnx, save_program, verified
from tests.compiler.schedules.cpu.building import (
    BASELINE,
    NATIVE,
    assert_close,
    build,
    constant,
    sample,
)

FUNCTIONS = {
    "exp": (np.exp, 2),
    "log": (np.log, 2),
    "sin": (np.sin, 1),
    "cos": (np.cos, 1),
    "erf": (special.erf, 7),
    "tanh": (np.tanh, 7),
    "sigmoid": (special.expit, 4),
}


@pytest.mark.parametrize("target", [NATIVE, BASELINE], ids=["native", "baseline"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_accuracy_over_all_floats(name, target):
    formula, most_ulp = FUNCTIONS[name]
    edges = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, 88.72, 88.73, -103.9], "float32")
    x = np.concatenate([np.arange(0, 2**32, 4099, "uint32").view("float32"), edges])
    got = build(getattr(op, name), x.shape, target=target)(x)
    with np.errstate(all="ignore"):
        exact = formula(x.astype("float64"))
        want = exact.astype("float32")
    ordinary = np.isfinite(want) & np.isfinite(x)
    np.testing.assert_array_equal(got[~ordinary], want[~ordinary])
    # 1 / (1 + exp(-x)) overflows to zero where its value would be a denormal number.
    floor = np.finfo("float32").tiny if name == "sigmoid" else 0
    error = np.abs(got[ordinary] - exact[ordinary]) - floor
    assert (error / np.spacing(np.abs(want[ordinary]))).max() <= most_ulp
    assert (np.signbit(got) == np.signbit(want))[ordinary].all()


def test_sin_and_cos_at_the_floats_nearest_to_their_zeros():
    """All the leading digits cancel there. The last is the nearest of any float32."""
    x = np.float32([*(np.arange(1, 4000) * np.pi / 2), 16367173 * 2.0**72])
    for name in ("sin", "cos"):
        got, want = build(getattr(op, name), x.shape)(x), getattr(np, name)(x.astype("float64"))
        np.testing.assert_allclose(got, want, rtol=2.4e-7)


def test_odd_and_symbolic_rows_are_taken_as_flat():
    model = build(
        lambda x, y: op.sin(x) * op.exp(y) + constant(np.float32(2)), ("a", "b"), ("a", "b")
    )
    assert model.sources == {"cpu.flat_functions"}
    for shape in ((1, 1), (3, 7), (0, 5), (37, 131)):
        x, y = sample(*shape), sample(*shape)[::-1].copy()
        np.testing.assert_allclose(model(x, y), np.sin(x) * np.exp(y) + 2, 1e-5, 1e-5)
    assert build(lambda x, y: op.exp(x + y), (3, 7), (7,)).sources == {"generic"}


def test_a_chain_of_sines_is_cut_into_kernels(tmp_path):
    nodes = " ".join(f"x{n + 1} = {'Sin' if n % 2 else 'Cos'}(x{n})" for n in range(8))
    report, _ = verified(save_onnx(tmp_path, f"(float[4, 32] x0) => (float x8) {{ {nodes} }}"))
    assert sum(kernel.calls for kernel in report.kernels) == 8


@pytest.mark.parametrize("target", ["native", BASELINE.name])
def test_powers_of_ordinary_and_special_numbers(tmp_path, target):
    edges = np.float32([0, 1e-42, 0.5, 1, 2, 2.5, 3, 2**23 + 1, 2**24, 3e38, np.inf, np.nan])
    edges, rng = np.append(edges, -edges), np.random.default_rng(0)
    bases = rng.integers(0, 0x7F800000, 50_000, "int32").view("float32")
    # With results from the least to the greatest float, and a little beyond.
    exponents = (rng.uniform(-152, 130, len(bases)) / np.log2(bases)).astype("float32")
    x = np.append(bases, edges.repeat(len(edges)))
    y = np.append(exponents, np.tile(edges, len(edges)))
    text = "(float[n] x, float[n] y) => (float[n] z) { z = Pow(x, y) }"
    (got,) = verified(save_onnx(tmp_path, text), target=target)[1](x, y)
    with np.errstate(all="ignore"):
        want = np.power(x.astype("float64"), y).astype("float32")
    np.testing.assert_array_equal(np.isnan(got), np.isnan(want))
    np.testing.assert_array_max_ulp(*(each[~np.isnan(want)] for each in (got, want)), 1)
    assert (np.signbit(got) == np.signbit(want))[~np.isnan(want)].all()


@pytest.mark.parametrize("target", ["native", BASELINE.name])
def test_remainders_are_exact_and_arctangents_near(tmp_path, target):
    edges = np.float32([0, 1e-45, 0.3, 1, 2, 3, 3.4e38, np.inf, np.nan])
    edges, rng = np.append(edges, -edges), np.random.default_rng(0)
    x, y = rng.integers(0, 2**32, (2, 200_000), "uint32").view("float32")
    x = np.concatenate([x, sample(50_000), edges.repeat(len(edges))])
    y = np.concatenate([y, sample(50_000)[::-1] / 9, np.tile(edges, len(edges))])
    text = (
        "(float[n] x, float[n] y) => (float[n] r, float[n] a) { r = Mod<fmod=1>(x, y) a = Atan(x) }"
    )
    got = verified(save_onnx(tmp_path, text), target=target)[1](x, y)
    with np.errstate(all="ignore"):
        wanted = np.fmod(x, y), np.arctan(x.astype("float64")).astype("float32")
    for ours, want, most_ulp in zip(got, wanted, (0, 3), strict=True):
        known = ~np.isnan(want)
        np.testing.assert_array_equal(np.isnan(ours), ~known)
        np.testing.assert_array_max_ulp(ours[known], want[known], most_ulp)
        np.testing.assert_array_equal(np.signbit(ours[known]), np.signbit(want[known]))


def test_log1p_over_all_floats(tmp_path):
    edges = np.float32([0, -1, np.inf, -np.inf, np.nan])
    x = np.concatenate([np.arange(0, 2**32, 40_999, "uint32").view("float32"), edges])
    _, run = verified(save_program(tmp_path, torch.log1p, torch.ones(x.shape)))
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(run(x)[0], np.log1p(x.astype("float64")), rtol=2.4e-7)


def test_gelu_fades_to_exactly_zero():
    x = -np.geomspace(6, 1e30, 1001, dtype="float32")
    assert not build(op.nn.gelu, x.shape)(x).any()


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("after_product", [False, True])
def test_one_inside_another(dtype, after_product):
    def make(x):
        x = op.matmul(x, constant(np.eye(24, dtype=dtype))) if after_product else x
        return op.tanh(op.exp(op.nn.gelu(x)))

    x = sample(5, 24, dtype=dtype)
    exact = x.astype("float64")
    want = np.tanh(np.exp(exact * special.ndtr(exact)))
    assert_close(build(make, x.shape, dtype=dtype)(x), want)


def test_behind_a_guard():
    x = sample(3, 16)
    model = build(lambda x: op.concat([op.exp(op.nn.pad(op.tanh(x), [0, 0, 8, 0])), x], 1), x.shape)
    assert_close(model(x), np.hstack([np.exp(np.pad(np.tanh(x), [(0, 0), (8, 0)])), x]))


def test_rounding_in_vectors_takes_ties_to_even(tmp_path):
    x = np.float32([*np.arange(-15, 15) / 2, 8388607.5, 1e30])
    _, run = verified(save_onnx(tmp_path, "(float[32] x) => (float y) { y = Round(x) }"))
    np.testing.assert_array_equal(run(x)[0], np.round(x))
