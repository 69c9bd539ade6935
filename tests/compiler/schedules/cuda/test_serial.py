"""Sorting, scans and recurrences on CUDA: emulated here, and for real on a GPU."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch

import tensorkiln
from tensorkiln_compiler.backends.registry import backend_for
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.packaging.library import build_kernel
from tensorkiln_compiler.schedules.choice import Choice
from tests.compiler.building import compile_ok, legalized, save_model
from tests.compiler.schedules.cpu.building import sample
from tests.compiler.schedules.cpu.test_recurrence import GATES
from tests.compiler.schedules.cpu.test_selection import check, hard_rows
from tests.compiler.schedules.cuda.emulator import emulate_all

on_both = pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])


def emulated(model, source, folder):
    """A function of the kernel's inputs, which also says that NVRTC takes the kernel."""
    build = legalized(model, "h100")
    target, backend = build.request.target, backend_for(build.request.target)
    choices = [Choice(kernel, backend) for kernel in build.kernels if kernel.written_operator]
    (choice,) = [each for each in choices if each.option.source == source]
    build_kernel(choice.func, target, folder / "kernel.so", None)
    (rule,) = [each for each in backend.replacements if each.source == source]
    launches, buffers = rule.launches(choice.kernel, target), choice.kernel.buffers

    def run(*inputs):
        pairs = zip(buffers[0].shape, inputs[0].shape, strict=True)
        sizes = {size.name: value for size, value in pairs if not extents.is_static(size)}
        kernel = replace(choice.kernel, sizes=sizes)
        rest = [np.full([*map(kernel.size, b.shape)], -1).astype(str(b.dtype)) for b in buffers]
        return emulate_all(kernel, launches, [*inputs, *rest[len(inputs) :]], folder)[len(inputs) :]

    return run


def on_card(model, source):
    report = compile_ok(model, "cuda")
    assert source in {kernel.source for kernel in report.kernels}
    assert report.verification.status == "passed"
    return tensorkiln.load(next(model.parent.rglob("model.so")))


@on_both
@pytest.mark.parametrize(
    ("dtype", "length", "k", "largest", "tried"),
    [
        ("float32", 37, 37, True, [37]),
        ("int64", 10, 3, False, [10]),
        ("float32", 70, 70, False, [70]),
        ("float32", 3000, 3000, True, [3000]),
        ("float32", 1013, 8, True, [1013]),
        ("float64", 60, 16, False, [60]),
        ("int8", 700, 300, False, [700]),
        ("int32", 4100, 4100, False, [4100]),
        ("float32", "m", 9, True, [9, 1500, 17_000]),
        ("int64", "m", 300, True, [300, 2100]),
        ("float64", 2500, 7, False, [2500]),
    ],
)
def test_selection_is_stable_with_nan_last(tmp_path, on_gpu, dtype, length, k, largest, tried):
    kind = dtype.replace("float32", "float").replace("float64", "double")
    text = f"""({kind}[n, {length}] x) => ({kind}[n, {k}] y, int64[n, {k}] places) {{
        y, places = TopK<largest = {int(largest)}>(x, k) }}"""
    model = save_model(tmp_path, text, k=[k])
    source = "cuda.selection"
    run = on_card(model, source) if on_gpu else emulated(model, source, tmp_path)
    for size in tried + [300_001] * (on_gpu and length == "m"):
        x = hard_rows(dtype, size)[:: 1 if on_gpu or size < 1000 else 3].copy()
        places = run(x)[1 if on_gpu else 0]
        check([np.take_along_axis(x, places, 1), places], x, k, largest)


@on_both
@pytest.mark.parametrize(
    ("name", "dtype", "length", "tried"),
    [
        ("cumsum", "int64", None, [(1, 9000), (3, 1), (2, 2049), (3, 6)]),
        ("cumprod", "float32", 10, [(300, 10)]),
        ("logcumsumexp", "float64", 300, [(9, 300)]),
        ("cumsum", "int64", 1013, [(3, 1013)]),
        ("cumsum", "int64", 21_000, [(2, 21_000)]),
    ],
)
def test_a_scan_matches_pytorch(tmp_path, on_gpu, name, dtype, length, tried):
    class Model(torch.nn.Module):
        def forward(self, x):
            return getattr(torch, name)(x, 1)

    free = torch.export.Dim.DYNAMIC
    example = torch.ones(5, length or 7, dtype=getattr(torch, dtype))
    shapes = [{0: free, 1: None if length else free}]
    model = tmp_path / "model.pt2"
    torch.export.save(torch.export.export(Model(), (example,), dynamic_shapes=shapes), model)
    run = on_card(model, "cuda.scan") if on_gpu else emulated(model, "cuda.scan", tmp_path)
    for shape in tried + [(2, length or 3_000_001)] * on_gpu:
        x = (sample(*shape) * (100 if "int" in dtype else 1)).astype(dtype)
        got = run(x) if on_gpu else run(x)[0]
        np.testing.assert_allclose(got, Model()(torch.from_numpy(x)), rtol=2e-6)


@on_both
@pytest.mark.parametrize(("rows", "length"), [(600, 250), (1, 140_000)])
def test_many_short_rows_and_one_long_row_are_sorted(tmp_path, on_gpu, rows, length):
    shape = f"[{rows}, {length}]"
    text = f"(float{shape} x) => (float{shape} y, int64{shape} at) {{ y, at = TopK(x, k) }}"
    model, x = save_model(tmp_path, text, k=[length]), sample(rows, length).round(3)
    if on_gpu:
        places = on_card(model, "cuda.selection")(x)[1]
    else:
        places = emulated(model, "cuda.selection", tmp_path)(x)[0]
    np.testing.assert_array_equal(places, np.argsort(-x, 1, kind="stable"))


@on_both
@pytest.mark.parametrize(("length", "tried"), [(1, [1]), (4099, [4099]), ("n", [31, 2048, 70_001])])
def test_true_positions_are_listed_in_order(tmp_path, on_gpu, length, tried):
    model = save_model(tmp_path, f"(bool[{length}] x) => (int64[1, m] y) {{ y = NonZero(x) }}")
    source = "cuda.true_positions"
    run = on_card(model, source) if on_gpu else emulated(model, source, tmp_path)
    for size in tried + [5_000_011] * (on_gpu and length == "n"):
        for share in (0, 0.3, 1):
            mask = np.random.default_rng(0).random(size) < share
            if on_gpu:
                got = run(mask)[0]
            else:
                positions, (count,) = run(mask.astype("uint8"))
                got = positions[:count]
            np.testing.assert_array_equal(got, np.flatnonzero(mask))


@on_both
@pytest.mark.parametrize(
    ("dtype", "width", "by_row"), [("float32", 12, True), ("int64", 3, True), ("float32", 4, False)]
)
def test_many_updates_are_added_at_once(tmp_path, on_gpu, dtype, width, by_row):
    class Model(torch.nn.Module):
        def forward(self, x, at, new):
            return x.scatter_add(1, at.expand_as(new), new)

    x, new = ((sample(2, rows, width) * 100).round().astype(dtype) for rows in (9, 300))
    at = np.random.default_rng(0).integers(9, size=(2, 300, 1 if by_row else width))
    given, model = tuple(map(torch.from_numpy, (x, at, new))), tmp_path / "model.pt2"
    torch.export.save(torch.export.export(Model(), given), model)
    wanted = Model()(*given)
    if on_gpu:
        np.testing.assert_array_equal(on_card(model, "cuda.scatter_add")(x, at, new), wanted)
        return
    run = emulated(model, "cuda.scatter_add", tmp_path)
    np.testing.assert_array_equal(run(x, at, new)[0], wanted)
    np.testing.assert_array_equal(run(x, np.where(at % 2, -1, 9 + 2**32 * at), new)[0], x)


@on_both
@pytest.mark.parametrize(
    ("kind", "attributes", "size", "batch"),
    [
        ("LSTM", 'direction = "reverse", clip = 0.7', 50, "n"),
        ("GRU", 'activations = ["HardSigmoid", "Softsign"]', 64, 41),
        ("GRU", "linear_before_reset = 1", 57, 1),
        ("GRU", "linear_before_reset = 1", 250, 2),
        ("RNN", 'activations = ["Elu"]', 532, 1),
        ("LSTM", 'direction = "forward"', 400, 2),
    ],
)
@pytest.mark.long
def test_a_recurrence_matches_onnx_runtime(tmp_path, on_gpu, kind, attributes, size, batch):
    is_lstm, width = kind == "LSTM", GATES[kind] * size
    outputs = ["y", "last", "cell"][: 2 + is_lstm]
    text = f"""(T[t, {batch}, 5] x, int32[{batch}] lengths, T[1, {batch}, {size}] h)
        => ({", ".join(f"T[] {name}" for name in outputs)}) {{ {", ".join(outputs)} =
        {kind}<hidden_size = {size}, {attributes}>(x, w, r, b, lengths, h{", h, p" * is_lstm}) }}"""
    shapes = {"w": (width, 5), "r": (width, size), "b": (2 * width,), "p": (3 * size,)}
    weights = {name: sample(1, *shape) / size**0.5 for name, shape in shapes.items()}
    model = save_model(tmp_path, text, **weights)
    w, r, b, p = (each[0] for each in weights.values())
    if on_gpu:
        run = on_card(model, "cuda.recurrence")
    else:
        kernel = emulated(model, "cuda.recurrence", tmp_path)

        def run(x, lengths, h):
            given = x @ w.T + b[:width], r.T, b[width:], p * is_lstm, h[0], h[0]
            return kernel(*given, lengths.astype("int64"))

    session = onnxruntime.InferenceSession(model)
    for steps, rows in [(3, 3), *[(1, 1), (40, 7), (40, 7), (40, 7), (40, 7)] * on_gpu]:
        rows = rows if batch == "n" else batch
        lengths = (steps - np.arange(rows) % steps).astype("int32")
        given = {"x": sample(steps, rows, 5), "lengths": lengths, "h": sample(1, rows, size)}
        for got, wanted in zip(run(*given.values()), session.run(None, given), strict=False):
            np.testing.assert_allclose(got.reshape(wanted.shape), wanted, rtol=1e-4, atol=2e-5)


@on_both
@pytest.mark.long
@pytest.mark.parametrize(("size", "batch"), [(24, 3), (500, 15)])
def test_a_16_bit_lstm_on_tensor_cores(tmp_path, on_gpu, size, batch):
    text = f"(T[3, {batch}, 8] x) => (T[] y) {{ y = LSTM<hidden_size = {size}>(x, w, r) }}"
    w, r = ((sample(1, 4 * size, n) / n**0.5).astype("float16") for n in (8, size))
    model, x = (
        save_model(tmp_path, text, "float16", w=w, r=r),
        sample(3, batch, 8).astype("float16"),
    )
    (wanted,) = onnxruntime.InferenceSession(model).run(None, {"x": x})
    if on_gpu:
        got = on_card(model, "cuda.recurrence")(x)
    else:
        zeros = [np.zeros(shape, "float32") for shape in (4 * size, 3 * size, *[(batch, size)] * 2)]
        given = x.astype("float32") @ w[0].T, r[0].T.astype("float32"), *zeros, np.full(batch, 3)
        got = emulated(model, "cuda.recurrence", tmp_path)(*given)[0]
    np.testing.assert_allclose(got.reshape(wanted.shape), wanted, atol=2e-3)
