"""Reductions on CUDA share their work among the card's threads, whichever axes they take."""

from dataclasses import replace

import numpy as np
import pytest

from tensorkiln_compiler.backends.cuda.reduction import CudaReduction
from tensorkiln_compiler.backends.registry import backend_for
from tensorkiln_compiler.schedules.choice import Choice
from tests.compiler.building import compile_ok, legalized, save_model
from tests.compiler.frontends.models import verified
from tests.compiler.schedules.cpu.test_selection import hard_rows
from tests.compiler.schedules.cuda.emulator import emulate_all

AXES = {"zero": [0], "one": [1], "middle": [1, 2]}
EVERY_KIND = """(T[n, 40, 96] x, T[m] line, T[300, 200] fixed, int64[k, 70] whole,
        T[n, 90, 70, 6] image, T[3, 200000] long)
    => (T[] a, T[] b, T[] c, T[] d, int64[] e, T[] y, int64[] first, int64[] last, T[] rows,
        T[] columns, T[] channels, T[] f, int64[] g, T[] h) {
    a = ReduceMax(x)  b = ReduceMin(line)  squares = Mul(fixed, fixed)  c = ReduceMean(squares)
    d = ReduceL2(fixed)  e = ReduceSum(whole)  y = Sub(x, a)
    first = ArgMax <axis = 1> (whole)  last = ArgMin <axis = 1, select_last_index = 1> (whole)
    rows = ReduceMax(fixed, one)  columns = ReduceMin(fixed, zero)
    channels = ReduceSumSquare(image, middle)  f = ReduceMean(long, one)
    g = ArgMin <axis = 1> (long)  h = ReduceProd(x, zero) }"""


def reductions_in(model):
    build = legalized(model, "h100")
    target = build.request.target
    kernels = [k for k in build.kernels if any(block.init is not None for block in k.blocks)]
    return [Choice(kernel, backend_for(target)) for kernel in kernels], target


def test_no_thread_is_left_a_long_reduction(tmp_path):
    choices, target = reductions_in(save_model(tmp_path, EVERY_KIND, **AXES))
    assert {choice.option.source for choice in choices} == {"cuda.reduction"}
    for choice in choices:
        kernel = choice.kernel
        first, *_ = CudaReduction().launches(kernel, None, target, choice.option.settings)
        threads = kernel.size(first.grid[0]) * first.block[0]
        assert max(np.prod([*map(kernel.size, b.shape)]) for b in kernel.buffers) <= 64 * threads


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_every_kind_verifies_on_a_gpu(tmp_path, dtype):
    report = compile_ok(save_model(tmp_path, EVERY_KIND, dtype, **AXES), "cuda")
    assert report.verification.status == "passed"


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("name", "dtype"), [("ArgMax", "float32"), ("ArgMin", "int32")])
def test_the_first_extreme_is_found_in_one_pass(tmp_path, on_gpu, name, dtype):
    kind = dtype.replace("float32", "float")
    text = f"({kind}[n, m] x) => (int64[n] y) {{ y = {name}<axis = 1, keepdims = 0>(x) }}"
    model = save_model(tmp_path, text)
    (choice,), target = reductions_in(model)

    def emulated(x):
        kernel = replace(choice.kernel, sizes=dict(zip("nm", x.shape, strict=True)))
        launches = CudaReduction().launches(choice.kernel, None, target, choice.option.settings)
        packed = emulate_all(kernel, launches, [x, np.zeros(len(x), "int64")], tmp_path)[-1]
        return [~packed & 0xFFFFFFFF]

    run = verified(model, target="cuda")[1] if on_gpu else emulated
    for length in (1, 7, 3000):
        x = hard_rows(dtype, length)
        np.testing.assert_array_equal(run(x)[0], getattr(np, name.lower())(x, 1))
