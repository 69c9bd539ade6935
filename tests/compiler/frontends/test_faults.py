"""A call that the original refuses raises an error that names the cause, and the next one works."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import tensorkiln
from tensorkiln_compiler import pipeline
from tests.compiler.frontends.models import (
    TARGETS,
    Function,
    imported,
    operators,
    refusal,
    request_with,
    save_onnx,
    save_program,
    verified,
)

FREE = torch.export.Dim.DYNAMIC
TABLE = torch.arange(12.0).reshape(4, 3)


def holds_to_eager(folder, function, good, bad, target, dynamic=None):
    """`bad` pairs a change to the inputs, by their places, with the message that it must give."""
    _, run = verified(save_program(folder, function, *good, dynamic=dynamic), good, target)
    wanted = Function(function)(*good)
    for changes, message in bad:
        given = [torch.as_tensor(changes.get(place, x)) for place, x in enumerate(good)]
        with pytest.raises((RuntimeError, IndexError)):
            function(*given)
        with pytest.raises(RuntimeError, match=message):
            run(*given)
        for got, want in zip(run(*good), wanted, strict=True):
            np.testing.assert_allclose(got, want, 1e-4, 1e-5)


@pytest.mark.parametrize("target", TARGETS)
def test_one_wrong_index_among_many(tmp_path, target):
    words = torch.arange(100_001) % 4
    bad = [
        ({1: words.index_fill(0, torch.tensor(place), 9)}, "index 9")
        for place in (0, 33_333, 33_334, 100_000)
    ]
    holds_to_eager(tmp_path, lambda x, words: F.embedding(words, x), (TABLE, words), bad, target)


@pytest.mark.parametrize("target", TARGETS)
def test_pytorchs_indices(tmp_path, target):
    def model(x, words, picks, points, puts, spots, bags, classes, rows, copies):
        return (
            F.embedding(words, x),
            x.gather(0, picks[:, None]),
            x[points, points - 1],
            x.index_put((puts,), torch.tensor(1.0)),
            x[:, 0].scatter_add(0, spots, x[:2, 1]),
            F.embedding_bag(bags, x, torch.tensor([0, 1])),
            F.one_hot(classes, 3),
            x.index_select(1, rows),
            x.index_copy(1, copies, -x[:, :2]).index_add(0, copies, x[:2], alpha=3),
        )

    good = [TABLE, *[torch.tensor([2, 0]) for _ in range(9)]]
    bad = [
        ({1: [1, 4]}, "'embedding' has the index 4, outside 0 to 3"),
        ({1: [-1, 0]}, "'embedding' has the index -1"),
        ({1: [2**40, 0], 2: [9, 9]}, f"'embedding' has the index {2**40}"),
        ({2: [0, -1]}, "'gather' has the index -1"),
        ({3: [0, -5]}, "'index' has the index -5, which is out of range for a size of 4"),
        ({4: [4, 0]}, "'index_put' has the index 4"),
        ({5: [0, 7]}, "'scatter_add' has the index 7"),
        ({6: [0, 5]}, "'embedding_bag' has the index 5"),
        ({7: [3, 0]}, "'one_hot' has the index 3"),
        ({8: [3, 0]}, "'index_select' has the index 3, outside 0 to 2"),
        ({9: [-1, 0]}, "'index_copy' has the index -1"),
    ]
    holds_to_eager(tmp_path, model, good, bad, target)


@pytest.mark.parametrize("target", TARGETS)
def test_sizes_that_do_not_fit_an_index_or_a_mask(tmp_path, target):
    def model(x, mask, other):
        return x * mask[torch.arange(x.shape[0])], other[other.shape[0] // 2 + 2]

    good = [TABLE, torch.ones(5, 3), torch.arange(9.0)]
    bad = [
        ({1: torch.ones(3, 3)}, "'index' has the index 3, which is out of range for a size of 3")
    ]
    bad += [({2: torch.ones(3)}, "3")]
    holds_to_eager(tmp_path, model, good, bad, target, [{0: FREE}] * 3)


@pytest.mark.parametrize("target", TARGETS)
def test_onnx_indices(tmp_path, target):
    text = """(float[4, 3] x, int64[n] ids, int64[1, 2] at, int32[1, 3] rows, int64[1] k,
               int64[3] lengths) => (float a, float b, float c, float d, float e) {
        a = Gather(x, ids)  b = ScatterND(x, at, one)  c = GatherElements(x, rows)
        d, unused = TopK(x, k)  e = ReverseSequence(x, lengths)
    }"""
    good = [TABLE.numpy(), np.int64([3, -4]), np.int64([[1, -1]]), np.int32([[0, 1, 3]])]
    good += [np.int64([2]), np.int64([4, 1, 2])]
    _, run = verified(save_onnx(tmp_path, text, one=np.float32([1])), good, target)
    many = np.zeros(100_000, "int64")
    many[77_777] = 4
    for place, value, message in [
        (1, many, "'a' has the index 4, which is out of range for a size of 4"),
        (1, np.int64([-5]), "'a' has the index -5"),
        (2, np.int64([[1, 3]]), "'b' has the index 3, which is out of range for a size of 3"),
        (3, np.int32([[0, 2**31 - 1, 0]]), "'c' has the index 2147483647"),
        (4, np.int64([4]), "'d' wants the top 4 of only 3"),
        (4, np.int64([-1]), "'d' is given a size of -1"),
        (5, np.int64([5, 1, 1]), "'e' has a length of 5, outside 0 to 4"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            run(*good[:place], value, *good[place + 1 :])
        np.testing.assert_array_equal(run(*good)[0], TABLE[[3, 0]])


@pytest.mark.parametrize("target", TARGETS)
def test_a_fault_counts_only_on_the_path_that_is_taken(tmp_path, target):
    text = """(bool go, int64[2] ids, int64 steps) => (float y, float walked) {
        y = If <then_branch = yes () => (float a) { a = Gather(table, ids) },
                else_branch = no () => (float b) { b = Gather(table, zeros) }> (go)
        walked = Loop <body = step (int64 i, bool c) => (bool d, float item) {
            d = Identity(c)  item = Gather(table, i) }> (steps, "")
    }"""
    path = save_onnx(tmp_path, text, table=np.float32([5, 6, 7]), zeros=[0, 0])
    _, run = verified(path, [True, [1, 2], 2], target)
    assert [x.tolist() for x in run(False, [9, 9], 3)] == [[5, 5], [5, 6, 7]]
    with pytest.raises(RuntimeError, match="'a' has the index 9"):
        run(True, [9, 0], 3)
    with pytest.raises(RuntimeError, match="'item' has the index 3"):
        run(False, [0, 0], 4)


@pytest.mark.parametrize("target", TARGETS)
def test_integer_division(tmp_path, target):
    def model(a, b, c, d):
        return a // b, a % c, torch.div(a, d, rounding_mode="trunc"), torch.fmod(a, d)

    good = [torch.tensor([7, -7]), *[torch.tensor([2, -1]) for _ in range(3)]]
    bad = [({place: [1, 0]}, "divides an integer by zero") for place in (1, 2, 3)]
    holds_to_eager(tmp_path, model, good, bad, target)


def test_the_lowest_integer_over_minus_one_wraps_and_nothing_over_zero_is_nothing(tmp_path):
    text = "(int32[n] a, int32 b) => (int32 q, int32 r) { q = Div(a, b)  r = Mod(a, b) }"
    _, run = verified(save_onnx(tmp_path, text), [[6, 7], 2], dims={"n": {"min": 0}})
    assert [x.tolist() for x in run(np.int32([-(2**31)]), np.int32(-1))] == [[-(2**31)], [0]]
    assert run(np.int32([]), np.int32(0))[0].size == 0


@pytest.mark.parametrize("target", TARGETS)
def test_assertions_and_matrices_without_a_factor(tmp_path, target):
    def model(x, count, matrix, symmetric, chances):
        torch._assert_async((x >= 0).all(), "100% of x must be {positive}\x1b")
        n = count.item()
        torch._check(n >= 1)
        torch._check(n <= 3)
        picked = torch.multinomial(chances, 1)
        return x[:n].sqrt(), torch.linalg.inv(matrix), torch.linalg.cholesky(symmetric), picked

    good = [torch.ones(4), torch.tensor(2), torch.eye(2) * 2, torch.eye(2), torch.eye(2)]
    bad = [
        ({0: -torch.ones(4)}, r"fails its assertion: '100% of x must be \{positive\}\\x1b'"),
        ({1: 4}, "fails its assertion"),
        ({2: [[1.0, 2.0], [2.0, 4.0]]}, "'linalg_inv' is given a singular matrix"),
        ({3: [[1.0, 2.0], [2.0, 1.0]]}, "not positive definite"),
        ({4: [[1.0, 0.0], [0.0, 0.0]]}, "'multinomial' has chances that are"),
    ]
    holds_to_eager(tmp_path, model, good, bad, target)


def test_what_the_data_leaves_empty(tmp_path):
    def model(x, a, b):
        return x[x > 0].max(), torch.tensor(a.item() // b.item())

    good = [torch.ones(3), torch.tensor(7), torch.tensor(2)]
    _, run = verified(save_program(tmp_path, model, *good), good)
    with pytest.raises(RuntimeError, match=r"picks an element from none|assertion"):
        run(-good[0], *good[1:])
    with pytest.raises(RuntimeError, match=r"by zero|assertion"):
        run(*good[:2], 0)


def test_an_image_smaller_than_the_kernel_and_a_length_of_zero(tmp_path):
    text = "(float[n, 1, h, w] x) => (float y) { y = Conv(x, k) }"
    path = save_onnx(tmp_path, text, k=(2, 1, 5, 3))
    report, run = verified(path)
    assert [size.min for size in report.signature.dims.values()] == [1, 5, 3]
    assert run(np.ones((1, 1, 5, 3), "float32"))[0].shape == (1, 2, 1, 1)
    for shape, message in [((1, 1, 2, 9), "h = 2, outside 5"), ((0, 1, 9, 9), "n = 0")]:
        with pytest.raises(RuntimeError, match=message):
            run(np.ones(shape, "float32"))
    assert "'y' has a window of 5" in str(refusal(path, dims={"h": {"min": 4}}))


def test_indices_that_cannot_be_wrong_get_no_check(tmp_path):
    def model(x, ids):
        places = torch.arange(x.shape[0])
        return (
            x[places],
            x[places // 2],
            TABLE[ids.clamp(0, 3)],
            TABLE[ids % 4],
            TABLE[(ids > 0).long()],
            TABLE[torch.tensor([3, 0, 1])[ids % 3]],
        )

    path = save_program(tmp_path, model, TABLE, torch.tensor([1, 9]), dynamic=[{0: FREE}, None])
    module = imported(path).module
    assert "take" in operators(imported(path))
    assert not [name for name in module.get_global_vars() if "check_values" in name.name_hint]


@pytest.mark.parametrize("target", TARGETS)
def test_load_names_the_fault_and_keeps_its_state(tmp_path, target):
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(8))
            self.words = torch.nn.Embedding(5, 8)
            self.layers = torch.nn.Sequential(*[torch.nn.Linear(8, 8), torch.nn.Tanh()] * 5)

        def forward(self, ids):
            self.seen += 1
            return self.layers(self.words(ids)) + self.seen

    request = request_with(save_program(tmp_path, Counter(), torch.tensor([1, 2])), None, target)
    report = pipeline.compile_model(request)
    assert report.artifact.cuda_graph == (target == "cuda")
    model = tensorkiln.load(request.folder / "model.so")
    first = model([1, 2])
    for calls in range(1, 4):
        with pytest.raises(tensorkiln.KilnError, match="'embedding' has the index 5"):
            model([5, 2])
        np.testing.assert_allclose(model([1, 2]), first + calls, 1e-5)
