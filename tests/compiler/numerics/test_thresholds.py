"""Each algorithm that works in pieces, on both sides of the sizes at which it changes.

The numbers are small and whole, so that every sum is exact and one misplaced element shows.
"""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tensorkiln_compiler.pipeline import compile_model
from tests.compiler.building import request_for
from tests.compiler.frontends.models import TARGETS, save_onnx
from tests.compiler.numerics.running import build_table, check_table, differences, run

each_target = pytest.mark.parametrize("target", TARGETS)


def whole(*shape, high=4):
    return torch.tensor(np.random.default_rng(0).integers(-high, high + 1, shape).astype("float32"))


def at_sizes(name, function, *sizes):
    """The function of the input's first elements, for each shape or length."""
    shapes = [np.atleast_1d(size).tolist() for size in sizes]
    return {
        f"{name} {shape}": lambda x, shape=shape: function(x[: int(np.prod(shape))].view(shape))
        for shape in shapes
    }


@each_target
def test_running_sums(tmp_path, target):
    # Pieces have 256 elements and are used beyond 2,048, so pieces of pieces beyond 524,288.
    # A GPU's have 32.
    lengths = (2048, 2049, 2304, 524_288, 524_289, 1_048_577)
    table = at_sizes("cumsum", lambda x: x.cumsum(-1), *lengths, (3, 2049), (257, 5))
    table |= at_sizes("cumsum of columns", lambda x: x.long().cumsum(0), (2049, 3))
    check_table(tmp_path, table, [whole(max(lengths))], target)


@each_target
def test_exclusive_and_reversed_sums(tmp_path, target):
    cases = [(2048, 1, 0), (2049, 1, 0), (2050, 1, 0), (4097, 1, 0), (2049, 0, 1), (4097, 1, 1)]
    inputs = ", ".join(f"float[{n}] x{i}" for i, (n, *_) in enumerate(cases))
    nodes = " ".join(
        f"y{i} = CumSum<exclusive = {exclusive}, reverse = {reverse}>(x{i}, axis)"
        for i, (_, exclusive, reverse) in enumerate(cases)
    )
    text = f"({inputs}) => ({inputs.replace('x', 'y')}) {{ {nodes} }}"
    request = request_for(save_onnx(tmp_path, text, axis=0), target, verify="off")
    assert compile_model(request).error is None
    arrays = [whole(length).numpy() for length, *_ in cases]
    outputs = run(request.folder / "model.so", target, arrays)
    for x, got, case in zip(arrays, outputs, cases, strict=True):
        _, exclusive, reverse = case
        sums = np.cumsum(x[::-1])[::-1] if reverse else np.cumsum(x)
        np.testing.assert_array_equal(got, sums - x * exclusive, err_msg=str(case))


@each_target
def test_indices_that_fall_and_are_divided(tmp_path, target):
    table = {
        "flip of a reshape": lambda x: x.view(12, 5).flatten().flip(0).view(5, 12).T,
        "flipped transpose": lambda x: x.view(12, 5).T.flatten().flip(0),
        "flipped repeat": lambda x: x[:5].repeat(4).flip(0)[:5],
        "flipped rows": lambda x: x.view(4, 15).T.reshape(6, 10).flip(1),
        "flipped columns": lambda x: x.view(4, 15).T.reshape(6, 10).flip(0),
        "shifted": lambda x: F.pad(
            (x.view(12, 5) + F.pad(x[:11], (1, 0))[:, None]).flatten().flip(0), (1, -3)
        ),
        "summed": lambda x: x.view(12, 5).T.flatten().flip(0).view(4, 15).sum(1),
    }
    check_table(tmp_path, table, [torch.arange(60.0)], target)


@each_target
def test_reductions_and_rows(tmp_path, target):
    # A CPU's lanes take over at 4 strips of 8 to 64. A GPU shares a reduction beyond 32 elements
    # among threads, splits one beyond 16,384 into rows of 64 to 4,096, and keeps a row of up to
    # 32,768 in registers.
    sizes = (32, 33, 255, 256, 16_384, 16_385, 16_448, 65_537, 131_072)
    table = at_sizes("sum", lambda x: x.sum(), *sizes)
    table |= at_sizes("argmax", lambda x: (x + torch.arange(len(x))).argmax(), 33, 16_384, 16_448)
    rows = [(2, length) for length in (63, 64, 129, 1025, 32_768, 32_769)]
    table |= at_sizes("softmax", lambda x: x.softmax(1) * x.shape[1], *rows)
    table |= at_sizes("layer norm", lambda x: F.layer_norm(x, x.shape[1:]), *rows[1::2])
    check_table(tmp_path, table, [whole(max(sizes))], target, 2e-4)


@each_target
def test_sorting_and_selection(tmp_path, target):
    # A team has 256 threads, and runs double in each round. One library takes every length.
    table = {
        "sort": lambda x: x.sort(stable=True),
        "topk": lambda x: (x * 4099 + torch.arange(x.shape[0])).topk(2),
        "nonzero": lambda x: x.nonzero(),
        "cummax": lambda x: x.cummax(0),
        "sum": lambda x: x.sum(),
    }
    library = build_table(tmp_path, table, [whole(9)], target, [{0: torch.export.Dim.DYNAMIC}])
    for length in (2, 3, 255, 256, 257, 512, 513, 2049, 4097):
        inputs = [whole(length, high=50)]
        assert not differences(table, inputs, run(library, target, inputs)), length


@each_target
def test_nonzero_of_a_fixed_length(tmp_path, target):
    table = at_sizes("nonzero", lambda x: x.nonzero(), 2048, 2049, 524_289)
    check_table(tmp_path, table, [whole(524_289)], target)


@each_target
def test_fourier_transforms(tmp_path, target):
    # Beyond 512 a length is split in two factors, unless it is prime. 1,042 is 2 * 521.
    table = at_sizes("rfft", lambda x: torch.fft.rfft(x, norm="ortho"), 512, 513, 521, 1042)
    table |= at_sizes("irfft", lambda x: torch.fft.irfft(x, norm="ortho"), 257, 258)
    check_table(tmp_path, table, [whole(1042)], target, 1e-4)


@pytest.mark.parametrize(
    ("target", "precision"),
    [
        ("native", "model"),
        *[pytest.param("cuda", each, marks=pytest.mark.gpu) for each in ("model", "tf32", "fp16")],
    ],
)
def test_tiles(tmp_path, target, precision):
    def product(x):
        return x @ whole(x.shape[1], x.shape[0], high=1)

    def convolution(x):
        return F.conv2d(x, whole(x.shape[1], x.shape[1], 3, 3, high=1), padding=1)

    def attention(x):
        return F.scaled_dot_product_attention(x / 4, x, x)

    table = at_sizes("product", product, (1, 65), (17, 63), (64, 64), (65, 129), (129, 513))
    table |= at_sizes("convolution", convolution, (1, 16, 8, 8), (1, 33, 9, 7), (1, 64, 17, 15))
    table |= at_sizes("attention", attention, *[(1, 2, length, 16) for length in (64, 65, 129)])
    check_table(tmp_path, table, [whole(129 * 513, high=1)], target, 2e-3, precision=precision)
