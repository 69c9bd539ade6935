"""The spec's shapes and ranges, and arithmetic on symbolic sizes."""

import operator
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorkiln_compiler.frontends.graph import dims
from tests.compiler.frontends.models import imported, refusal, save_onnx, save_program, verified

SUM = "(float[batch, 3] x, float[batch, 3] y) => (float z) { z = Add(x, y) }"


def shapes(model):
    return [tensor.shape for tensor in (*model.signature.inputs, *model.signature.outputs)]


def test_the_spec_fixes_renames_and_frees_sizes(tmp_path):
    path = save_onnx(tmp_path, SUM)
    assert shapes(imported(path, shapes={"x": [5, 3]})) == [[5, 3]] * 3
    report, _ = verified(
        path, shapes={"x": ["n", "m"], "y": ["n", "m"]}, dims={"n": {"typical": 7}}
    )
    assert (shapes(report), report.verification.runs[0].dims["n"]) == ([["n", "m"]] * 3, 7)


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"shapes": {"xx": [1, 3]}}, "Did you mean 'x'?"),
        ({"shapes": {"x": [3]}}, "has rank 2"),
        ({"shapes": {"x": [1, 3], "y": [2, 3]}}, "both 1 and 2"),
        ({"shapes": {"x": [1, 4]}}, "do not broadcast"),
        ({"dims": {"bach": {"max": 4}}}, "Did you mean 'batch'?"),
        ({"inputs": [np.ones((2, 3)), np.ones((4, 3))]}, "with batch = 2"),
        ({"inputs": [np.ones((2, 3))]}, "the model takes ['x', 'y']"),
    ],
)
def test_a_spec_or_sample_that_does_not_fit_is_explained(tmp_path, spec, words):
    assert words in str(refusal(save_onnx(tmp_path, SUM), **spec))


def test_unnamed_sizes_that_must_agree_become_one_symbol(tmp_path):
    model = imported(save_onnx(tmp_path, SUM.replace("batch", "?")))
    assert shapes(model) == [["x_0", 3]] * 3
    assert [diagnostic.code for diagnostic in model.diagnostics] == ["dimension_constrained"]


@pytest.mark.parametrize("read", ["Slice(table, zero, n)", "Gather(table, places)"])
def test_a_table_of_positions_bounds_the_length_and_the_library_holds_to_it(tmp_path, read):
    text = f"""(float[length] x) => (float y) {{
        n = Shape(x)  last = Squeeze(n)  places = Range(first, last, step)  p = {read}  y = Add(x,
            p)
    }}"""
    path = save_onnx(tmp_path, text, table=(20,), zero=[0], first=np.int64(0), step=np.int64(1))
    report, run = verified(path)
    assert report.signature.dims["length"].max == 20
    with pytest.raises(RuntimeError, match="length = 21, outside 1 to 20"):
        run(np.ones(21, "float32"))
    assert "' takes at most 20" in str(refusal(path, dims={"length": {"max": 21}}))


def test_a_program_keeps_the_range_and_step_that_it_was_exported_with(tmp_path):
    dynamic = [{0: 4 * torch.export.Dim("n", min=2, max=9)}]
    path = save_program(
        tmp_path, lambda x: x.reshape(-1, 4, 3).sum(1), torch.ones(12, 3), dynamic=dynamic
    )
    report, _ = verified(path)
    assert {run.dims["inputs_0_0"] % 4 for run in report.verification.runs} == {0}
    assert "steps of 4" in str(refusal(path, shapes={"inputs_0": [10, 3]}))
    assert "dynamic_shapes" in str(refusal(path, shapes={"inputs_0": [12, "wide"]}))


def test_a_range_beyond_the_exports_is_refused(tmp_path):
    dynamic = [{0: torch.export.Dim("n", min=4, max=9)}]
    path = save_program(tmp_path, torch.relu, torch.ones(5), dynamic=dynamic)
    for asked, words in [({"max": 10}, "exported for at most 9"), ({"min": 3}, "for at least 4")]:
        assert words in str(refusal(path, dims={"inputs_0_0": asked}))
    size = imported(path, dims={"inputs_0_0": {"max": 8}}).signature.dims["inputs_0_0"]
    assert (size.min, size.max) == (4, 8)


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        ("y = Reshape(x, whole)", ["n", 4, 6]),
        ("y = Reshape(x, whole)", ["n", "m", 6]),
        ("row = Reshape(x, rest)  y = MatMul(row, w)", ["n", 4, 6]),
        ("y = Add(x, offsets)", [1, "m", 6]),
    ],
)
def test_freeing_a_size_that_a_node_fixes_is_refused(tmp_path, body, wanted):
    text = f"(float[1, 4, 6] x) => (float y) {{ {body} }}"
    path = save_onnx(tmp_path, text, whole=[1, 24], rest=[1, -1], w=(24, 2), offsets=(4, 6))
    error = refusal(path, shapes={"x": wanted})
    assert error.problem.code == "bad_shape" and "ode 'y'" in error.problem.detail


def test_a_symbol_of_the_file_that_a_node_fixes_becomes_that_number(tmp_path):
    text = "(float[n, 6] x) => (float y) { y = Reshape(x, whole) }"
    assert shapes(imported(save_onnx(tmp_path, text, whole=[3, 4]))) == [[2, 6], [3, 4]]


@pytest.mark.parametrize("unnamed", ["?", -1, "-1", None])
def test_each_unnamed_size_of_a_shape_is_its_own(tmp_path, unnamed):
    path = save_onnx(tmp_path, "(float[1, 8, 8] x) => (float y) { y = Relu(x) }")
    assert shapes(imported(path, shapes={"x": [1, unnamed, unnamed]})) == [[1, "x_1", "x_2"]] * 2


def test_a_size_may_be_checked_against_a_formula_in_itself(tmp_path):
    text = """(float[n] x) => (float y) {
        good = Greater(x, half)  kept = Compress(x, good)  pairs = Reshape(kept, two)
        flat = Reshape(pairs, all)  y = Add(flat, kept)
    }"""
    path = save_onnx(tmp_path, text, half=np.float32(0.5), two=[-1, 2], all=[-1])
    _, run = verified(path, [np.ones(4, "float32")])
    with pytest.raises(RuntimeError):
        run(np.ones(3, "float32"))


A, B = dims.Symbol("a"), dims.Symbol("b", 0, 40)
OPERATIONS = [operator.add, operator.sub, operator.mul, dims.minimum, dims.maximum, dims.less,
              lambda x, y: x // dims.maximum(y, 1), lambda x,
              y: x % dims.maximum(y, 1)]  # fmt: skip
FORMULAS = st.recursive(
    st.sampled_from(["a", "b"]) | st.integers(-6, 9),
    lambda inner: st.tuples(st.sampled_from(OPERATIONS), inner, inner),
    max_leaves=8,
)


def evaluate(formula, sizes):
    if isinstance(formula, tuple):
        return formula[0](*[evaluate(operand, sizes) for operand in formula[1:]])
    return sizes.get(formula, formula)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(FORMULAS, st.integers(1, 50), st.integers(0, 40))
def test_simplifying_a_size_never_changes_its_value(formula, a, b):
    size, value = evaluate(formula, {"a": A.size, "b": B.size}), evaluate(formula, {"a": a, "b": b})
    assert dims.substitute(size, {"a": a, "b": b}) == value
    assert dims.bounds(size)[0] <= value <= dims.bounds(size)[1]


def test_sizes_cancel_in_any_order():
    a, b = A.size, B.size
    assert (a * (b + 1) * 384) // ((b + 1) * a * 32) == 12
    assert ((a + 1) // 2 + 1) // 2 == (a + 3) // 4


def test_a_size_that_is_a_quotient_of_others_is_verified(tmp_path):
    text = """(float[a, b] x, float[c, d] mask) => (float y) {
        rows = Shape <end = 1> (x)  shape = Concat <axis = 0> (rows, rest)
        fitted = Reshape(mask, shape)  y = Add(x, fitted)
    }"""
    inputs = [np.ones((2, 6), "float32")] * 2
    report, run = verified(save_onnx(tmp_path, text, rest=[-1]), inputs)
    assert len(report.verification.runs) > 2
    with pytest.raises(RuntimeError, match="'b' is 5, but must be 6"):
        run(np.ones((2, 5), "float32"), inputs[1])


def test_arithmetic_on_sizes_agrees_with_that_on_numbers():
    rng, operations = random.Random(0), [operator.add, operator.sub, dims.minimum, dims.maximum]
    for _ in range(300):
        symbol = dims.Symbol("n", rng.choice([0, 1, 5]), 60)
        points = range(symbol.low, symbol.high + 1)
        sizes = [(symbol.size, list(points))]
        for _ in range(6):
            (a, xs), (b, ys), k = *rng.choices(sizes, k=2), rng.choice([2, 2, 3, 4, 8])
            if rng.random() < 0.5:
                b, ys = k, [k] * len(xs)
                apply = rng.choice([operator.floordiv, operator.mod, lambda x, y: -x // y])
            else:
                apply = rng.choice(operations)
            size, values = apply(a, b), list(map(apply, xs, ys))
            assert [dims.substitute(size, {"n": n}) for n in points] == values
            assert not dims.at_most(size, a) or all(map(operator.le, values, xs))
            assert not dims.at_most(1, size) or min(values) >= 1
            sizes.append((size, values))
