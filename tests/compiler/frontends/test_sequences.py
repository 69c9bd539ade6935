"""Sequences and optionals that only a call knows the length of."""

import numpy as np
import onnxruntime
import pytest
import torch

from tensorkiln import KilnError
from tests.compiler.frontends.models import (
    TARGETS,
    agrees_with_runtime,
    loaded,
    normal,
    refusal,
    save_onnx,
)

NUMBERS = {"zero": 0, "one": 1, "last": -1, "first": [0], "on": True, "limit": np.float32(0)}


def looping(body, start="s = SequenceEmpty()", end="y = ConcatFromSequence <axis = 0> (r)"):
    """`body` makes the sequence `after` of `before` and `row`, which is x[i]."""
    return f"""(float[n, 3] x) => (float y) {{
        shape = Shape(x)  count = Gather(shape, zero)  {start}
        r = Loop(count, on, s) <body = step (int64 i, bool c, seq(float[]) before)
                => (bool d, seq(float) after) {{ d = Identity(c)  row = Gather(x, i)  {body} }}>
        {end} }}"""


APPEND = "after = SequenceInsert(before, row)"
FROM_A_ROW = "a = Gather(x, zero)  s = SequenceConstruct(a)"
LOOPS = {
    "stacked": looping(APPEND, end="y = ConcatFromSequence <axis = 1, new_axis = 1> (r)"),
    "after a first item": looping(APPEND, FROM_A_ROW),
    "at the front": looping("after = SequenceInsert(before, row, zero)"),
    "reading the last": looping(
        "p = SequenceAt(before, last)  t = Add(p, row)  after = SequenceInsert(before, t)",
        FROM_A_ROW,
    ),
    "a window": looping(
        "e = SequenceErase(before, zero)  after = SequenceInsert(e, row)", FROM_A_ROW
    ),
    "on a condition": looping(
        """v = Gather(row, zero)  k = Greater(v, limit)
        after = If(k) <then_branch = t () => (seq(float) p) { p = SequenceInsert(before, row) },
                       else_branch = e () => (seq(float) q) { q = Identity(before) }>""",
        FROM_A_ROW,
    ),
    "of growing items": looping(
        "j = Add(i, one)  k = Unsqueeze(j, first)  t = Slice(x, first, k)  "
        "after = SequenceInsert(before, t)"
    ),
    "of filtered items": looping(
        "k = Greater(row, limit)  t = Compress(row, k)  after = SequenceInsert(before, t)",
        end="a = SequenceAt(r, last)  b = ConcatFromSequence <axis = 0> (r)  "
        "y = Concat <axis = 0> (a, b)",
    ),
    "from a split": looping(
        "t = SequenceAt(columns, i)  u = Mul(t, row)  after = SequenceInsert(before, u)",
        "s = SequenceEmpty()  columns = SplitToSequence <keepdims = 0> (x)",
    ),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("text", LOOPS.values(), ids=LOOPS)
def test_a_sequence_grows_in_a_loop(tmp_path, text, target):
    model = save_onnx(tmp_path, text, **NUMBERS)
    agrees_with_runtime(
        loaded(model, target=target)[1], model, *[(normal(n, 3),) for n in (1, 2, 9)]
    )


def test_a_long_known_loop_may_keep_tensors_of_any_shapes(tmp_path):
    text = looping(APPEND, "s = SequenceConstruct(x)", "y = SequenceAt(r, last)")
    model = save_onnx(tmp_path, text.replace("float[n, 3]", "float[40, 3]"), **NUMBERS)
    agrees_with_runtime(loaded(model)[1], model, (normal(40, 3),))


def test_a_split_into_parts_that_the_data_sizes(tmp_path):
    model = save_onnx(
        tmp_path,
        """(float[2, n] x, int64[k] sizes, int64 at) => (float y) {
            s = SplitToSequence <axis = 1> (x, sizes)  y = SequenceAt(s, at) }""",
    )
    call = normal(2, 6), np.array([1, 3, 2])
    _, library = loaded(model, [*call, 1])
    agrees_with_runtime(library, model, *[(*call, np.array(at)) for at in (0, 1, -1)])
    with pytest.raises(KilnError, match="has the index 3"):
        library(*call, 3)
    with pytest.raises(KilnError, match="do not add up"):
        library(call[0], [1, 3], 0)


def test_a_sequence_comes_in_and_goes_out_stacked(tmp_path):
    model = save_onnx(
        tmp_path,
        """(seq(float[3]) items, float[3] x) => (seq(float) y) {
            y = SequenceMap(items, x)
                <body = f (float[3] a, float[3] b) => (float c) { c = Mul(a, b) }> }""",
    )
    calls = [(list(normal(n, 3)), normal(3)) for n in (1, 4)]
    agrees_with_runtime(loaded(model)[1], model, *calls)


def test_a_sequence_of_known_length_is_an_output_for_each_item(tmp_path):
    text = "(float[5] x) => (seq(float) y) { y = SplitToSequence(x, sizes) }"
    outputs = loaded(save_onnx(tmp_path, text, sizes=[2, 3]))[1].run({"x": np.arange(5, dtype="f")})
    assert {name: list(value) for name, value in outputs.items()} == {
        "y.0": [0, 1],
        "y.1": [2, 3, 4],
    }


def test_a_ragged_sequence_is_no_output(tmp_path):
    text = "(float[n] x, int64[k] sizes) => (seq(float) y) { y = SplitToSequence(x, sizes) }"
    assert "may differ in shape" in refusal(save_onnx(tmp_path, text)).problem.detail


OPTIONAL = """(float[n, 3] x, optional(float[n, 3]) extra) => (float y, optional(float) z) {
    has = OptionalHasElement(extra)
    y, z = If(has) <
        then_branch = t () => (float a, optional(float) b) {
            e = OptionalGetElement(extra)  a = Add(x, e)  m = Mul(x, e)  b = Optional(m) },
        else_branch = f () => (float c, optional(float) d) {
            c = Neg(x)  d = Optional <type = float[]> () }> }"""


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("given", [1, 2])
def test_an_optional_input_or_output_may_be_absent(tmp_path, given, target):
    model, x, extra = save_onnx(tmp_path, OPTIONAL), normal(2, 3), normal(3, 2).T.copy()
    report, library = loaded(model, [x, extra][:given], target)
    assert {run.dims["extra_given"] for run in report.verification.runs} == {0, 1}
    assert "input   extra: float32 [n, 3], optional" in library.signature.lines()
    agrees_with_runtime(library, model, (x, extra), (x, None))
    y, z = library(x)
    assert (y == -x).all() and z is None
    y, z = library(torch.tensor(x), torch.tensor(extra))
    np.testing.assert_array_equal(z.numpy(), x * extra, strict=True)


def test_a_loop_without_cond_ends_as_in_onnx_runtime_and_says_so(tmp_path):
    model = save_onnx(
        tmp_path,
        """(float[1] x) => (float y) {
            y = Loop(most, "", x) <body = b (int64 i, bool c, float[1] a) => (bool d, float e) {
                e = Add(a, a)  d = Less(i, three) }> }""",
        most=20,
        three=3,
    )
    report, library = loaded(model)
    assert library([1.0]) == onnxruntime.InferenceSession(model).run(None, {"x": [1.0]})[0] == 16
    assert "follows_onnx_runtime" in [each.code for each in report.diagnostics]
