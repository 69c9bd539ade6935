import numpy as np
import onnx
import pytest

import tensorkiln
from tests.compiler.codegen.models import compile_to, parse
from tests.compiler.frontends.models import save_onnx, verified


def top_k(folder, dtype, shape, k, largest, source="cpu.selection", target="native"):
    """With no `k`, it is the model's second input."""
    name = {"float32": "float", "float64": "double"}.get(dtype, dtype)
    inputs = f"{name}{list(shape)} x".replace("'", "") + ", int64[1] k" * (k is None)
    text = f"top ({inputs}) => ({name}[a, b] y, int64[a, b] places) "
    text += f"{{ y, places = TopK<largest = {int(largest)}>(x, k) }}"
    model = parse(text, **({} if k is None else {"k": np.int64([k])}))
    onnx.checker.check_model(model)
    report = compile_to(folder / "out", model, target)
    assert source in {kernel.source for kernel in report.kernels}, report.error
    return tensorkiln.load(folder / "out/model.so")


def hard_rows(dtype, length):
    random, kind = np.random.default_rng(length), np.dtype(dtype).kind
    if kind == "f":
        spread = random.standard_normal(length) * 10.0 ** random.integers(-30, 30, length)
        ends = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-45, -1e-45]
    else:
        limits = np.iinfo(dtype)
        spread = random.integers(limits.min, limits.max, length, dtype, endpoint=True)
        ends = [limits.min, limits.max, limits.min + 1, limits.max - 1, 0, 1]
    ends, steps = np.array(ends, dtype), np.arange(length)
    rows = [spread, np.sort(spread), np.sort(spread)[::-1], random.choice(ends, length)]
    # Few values, and then the best all in one of the interleaved groups.
    rows += [steps % 3, steps % 32 == 0, steps % 32 != 0, *(np.full(length, x) for x in ends[:4])]
    return np.stack([np.asarray(row).astype(dtype) for row in rows])


def check(results, x, k, largest):
    ranks = np.stack([np.unique(row, return_inverse=True)[1] for row in x])
    wanted = np.argsort(-ranks if largest else ranks, kind="stable")[:, :k]
    np.testing.assert_array_equal(results[1], wanted)
    np.testing.assert_array_equal(results[0], np.take_along_axis(x, wanted, 1))


@pytest.mark.parametrize(
    ("dtype", "length", "k", "largest"),
    [
        ("float32", 1, 1, True),
        ("float32", 13, 2, True),
        ("float32", 1013, 5, True),
        ("float32", 5003, 200, False),
        ("float32", 5003, 5003, True),
        ("float64", 300, 300, False),
        ("int64", 4100, 4100, True),
        ("uint64", 700, 3, False),
        ("uint32", 129, 129, False),
        ("int8", 999, 1, True),
    ],
)
def test_the_order_is_stable_with_nan_on_top(tmp_path, dtype, length, k, largest):
    x = hard_rows(dtype, length)
    check(top_k(tmp_path, dtype, x.shape, k, largest)(x), x, k, largest)


@pytest.mark.parametrize(
    ("dtype", "length", "k", "largest", "target"),
    [
        ("float32", 2, 2, False, "native"),
        ("float32", 9, 9, True, "native"),
        ("float32", 100, 2, True, "native"),
        ("float32", 256, 32, False, "x86-64-v2"),
        ("float64", 25, 13, True, "native"),
        ("uint64", 17, 17, False, "x86-64-v3"),
        ("int8", 64, 8, True, "native"),
    ],
)
def test_many_short_rows_take_a_lane_each(tmp_path, dtype, length, k, largest, target):
    x = np.tile(hard_rows(dtype, length), (7, 1))
    model = top_k(tmp_path, dtype, x.shape, k, largest, "cpu.lane_selection", target)
    check(model(x), x, k, largest)


def test_lanes_serve_any_number_of_short_rows(tmp_path):
    model = top_k(tmp_path, "float32", ["rows", 12], 3, True, "cpu.lane_selection")
    x = np.tile(hard_rows("float32", 12), (100, 1))
    for count in (1, 15, 16, 17, 1100):
        check(model(x[:count]), x[:count], 3, True)


@pytest.mark.parametrize(
    ("kind", "largest"),
    [("float", True), ("float", False), ("int32", False), ("int32", True), ("float16", True)],
)
def test_a_few_of_each_column_need_no_sort(tmp_path, kind, largest):
    x = np.tile(hard_rows({"float": "float32"}.get(kind, kind), 21), (77, 1))
    text = f"""({kind}[21, n] x) => ({kind}[4, n] y, int64[4, n] places) {{
        y, places = TopK<axis = 0, largest = {int(largest)}>(x, k) }}"""
    report, run = verified(save_onnx(tmp_path, text, k=[4]))
    assert not any("selection" in kernel.source for kernel in report.kernels)
    for rows in (x, x[:5]):
        check([each.T for each in run(rows.T.copy())], rows, 4, largest)


def test_one_kernel_serves_every_length_and_k(tmp_path):
    model = top_k(tmp_path, "float32", ["rows", "length"], None, True)
    for length in (1, 7, 127, 128, 129, 500, 6000):
        x = hard_rows("float32", length)
        for k in {0, 1, length // 17, length // 2, length}:
            check(model(x, [k]), x, k, True)
