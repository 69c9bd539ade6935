"""Ranks that depend on the call, paths that cannot run, and sizes of 1 that broadcast."""

import numpy as np
import pytest

from tensorkiln import KilnError
from tests.compiler.frontends.models import (
    TARGETS,
    agrees_with_runtime,
    imported,
    loaded,
    normal,
    refusal,
    save_onnx,
)

AFTER_SQUEEZE = {
    "at the end": "y = Identity(s)",
    "a layer": "p = MatMul(s, w)  q = Add(p, b)  y = Softmax <axis = -1> (q)",
    "an axis from the front": "y = Softmax <axis = 0> (s)",
    "a reshape": "r = Reshape(s, rows)  y = MatMul(r, w)",
    "its rank": "n = Shape(s) k = Size(n) f = CastLike(k, s) t = Mul(s, f) y = Reshape(t, rows)",
    "a broadcast": "y = Add(s, column)",
}
WEIGHTS = {"w": (4, 3), "b": (3,), "rows": [-1, 4], "column": (2, 1, 1)}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("rest", AFTER_SQUEEZE.values(), ids=AFTER_SQUEEZE)
def test_squeeze_without_axes_is_right_at_every_batch(tmp_path, rest, target):
    text = f"(float[n, 4, 1] x) => (float y) {{ s = Squeeze(x)  {rest} }}"
    model = save_onnx(tmp_path, text, **WEIGHTS)
    _, library = loaded(model, target=target)
    agrees_with_runtime(library, model, *[(normal(n, 4, 1),) for n in (1, 2, 5)])


@pytest.mark.parametrize("name", ["at the end", "a layer", "a reshape"])
def test_a_squeeze_that_changes_no_number_needs_no_branch(tmp_path, name):
    text = f"(float[n, 4, 1] x) => (float y) {{ s = Squeeze(x)  {AFTER_SQUEEZE[name]} }}"
    functions = imported(save_onnx(tmp_path, text, **WEIGHTS)).module.get_global_vars()
    assert not [each for each in functions if "branch" in each.name_hint]


@pytest.mark.parametrize("reader", ["Tanh", "Transpose"])
def test_every_symbolic_axis_may_be_squeezed(tmp_path, reader):
    text = f"(float[a, b, 1, c] x) => (float y) {{ s = Squeeze(x)  y = {reader}(s) }}"
    model = save_onnx(tmp_path, text)
    shapes = [(1, 1, 1, 1), (2, 1, 1, 3), (1, 2, 1, 1), (2, 3, 1, 4)]
    agrees_with_runtime(loaded(model)[1], model, *[(normal(*shape),) for shape in shapes])


@pytest.mark.parametrize("target", TARGETS)
def test_a_count_of_one_is_squeezed(tmp_path, target):
    model = save_onnx(
        tmp_path,
        """(float[6] x) => (float y) {
            m = Greater(x, zero)  i = NonZero(m)  s = Squeeze(i)  y = Gather(x, s) }""",
        zero=np.float32(0),
    )
    calls = [(np.arange(6, dtype="float32") - limit,) for limit in (5, 4, 2)]
    agrees_with_runtime(loaded(model, target=target)[1], model, *calls)


@pytest.mark.parametrize("target", TARGETS)
def test_branches_on_data_may_differ_in_rank_until_they_are_reshaped(tmp_path, target):
    model = save_onnx(
        tmp_path,
        """(float[n, 4] x, bool c) => (float y) {
            z = If(c) <then_branch = a () => (float p) { p = Unsqueeze(x, first) },
                       else_branch = b () => (float q) { q = Neg(x) }>
            t = Softmax <axis = 1> (z)
            y = Reshape(t, rows) }""",
        first=[0],
        rows=[-1, 2],
    )
    calls = [(normal(n, 4), np.array(c)) for n in (1, 3) for c in (True, False)]
    agrees_with_runtime(loaded(model, target=target)[1], model, *calls)


def test_an_output_whose_rank_depends_on_the_data_is_refused(tmp_path):
    text = """(float[4] x, bool c) => (float y) {
        [choice] y = If(c) <then_branch = a () => (float p) { p = Unsqueeze(x, first) },
                            else_branch = b () => (float q) { q = Neg(x) }> }"""
    error = refusal(save_onnx(tmp_path, text, first=[0]))
    assert "rank or type depends on the path taken (node 'choice')" in error.problem.detail


@pytest.mark.parametrize("target", TARGETS)
def test_a_branch_that_cannot_run_fails_only_the_call_that_takes_it(tmp_path, target):
    model = save_onnx(
        tmp_path,
        """(float[2, 4] x, int64 rate) => (float y) {
            c = Equal(rate, high)
            [choice] y = If(c) <then_branch = a () => (float p) { p = MatMul(x, w) },
                                else_branch = b () => (float q) { [low] q = MatMul(x, v) }> }""",
        high=16000,
        w=(4, 3),
        v=(2, 3),
    )
    report, library = loaded(model, target=target)
    assert [each.nodes for each in report.diagnostics if each.code == "path_left_out"] == [
        ["choice"]
    ]
    with pytest.raises(KilnError, match=r"'choice' takes a path on which .* cannot run.*'low'"):
        library(normal(2, 4), 8000)
    assert library(normal(2, 4), 16000).shape == (2, 3)


BROADCASTS = {
    "two names": ("float[n, 4] x, float[m, 4] t", "y = Sub(x, t)", (3, 4), (1, 4)),
    "one name": (
        "float[n, 2, 4] x, float[n, 4] t",
        "u = Unsqueeze(t, one)  y = Mul(x, u)",
        (3, 2, 4),
        (1, 4),
    ),
    "a later axis": ("float[2, n, 4] x, float[2, m, 1] t", "y = Max(t, x)", (2, 3, 4), (2, 1, 1)),
    "an expand": (
        "float[n, 4] x, float[n] t",
        "s = Shape <end = 1> (x)  e = Expand(t, s)  y = MatMul(e, x)",
        (3, 4),
        (1,),
    ),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("case", BROADCASTS.values(), ids=BROADCASTS)
def test_a_symbolic_size_of_one_is_broadcast(tmp_path, case, target):
    inputs, nodes, large, small = case
    model = save_onnx(tmp_path, f"({inputs}) => (float y) {{ {nodes} }}", one=[1])
    report, library = loaded(model, target=target)
    assert any(len(set(run.dims.values())) == 2 for run in report.verification.runs)
    axis = small.index(1)
    same, wrong = (normal(*small[:axis], size, *small[axis + 1 :]) for size in (3, 2))
    agrees_with_runtime(library, model, (normal(*large), normal(*small)), (normal(*large), same))
    with pytest.raises(KilnError, match="cannot broadcast a size of 2 to 3"):
        library(normal(*large), wrong)


def test_a_size_that_is_not_broadcast_keeps_its_symbol(tmp_path):
    text = """(float[n, 2] t, float[n, 2, 4] x) => (float y) {
        u = Unsqueeze(t, two)  y = Concat <axis = 2> (u, x) }"""
    model = imported(save_onnx(tmp_path, text, two=[2]))
    assert (list(model.signature.dims), model.diagnostics) == (["n"], [])


def test_sizes_that_both_branches_tie_together_are_one_symbol(tmp_path):
    text = """(float[a, 4] x, float[b, 4] state, bool c) => (float y) {
        y = If(c) <then_branch = t () => (float p) { p = Concat <axis = 1> (x, state) },
                   else_branch = e () => (float q) { q = Concat <axis = 1> (state, x) }> }"""
    assert list(imported(save_onnx(tmp_path, text)).signature.dims) == ["a"]
