"""The tiled product and the short reduction, at each setting and at awkward sizes."""

import numpy as np
import pytest

from tensorkiln.contract.records import TuningRecord
from tensorkiln.loading.host_memory import aligned_copy
from tensorkiln_compiler.backends.registry import backend_for
from tensorkiln_compiler.execution.trials import Trial
from tensorkiln_compiler.lowering.lower import compile_here
from tensorkiln_compiler.packaging.library import build_kernel
from tensorkiln_compiler.schedules.choice import Option, apply_option
from tensorkiln_compiler.versions import tuning_toolchain
from tests.compiler.building import compile_ok, hardware, legalized, save_model
from tests.compiler.portable.devices import need
from tests.compiler.test_tuning import Collector

PRODUCT = "portable.product"
MODELS = {
    "dense with a residual": (
        """(T[2, 67, 150] x, T[2, 67, 70] r) => (T[2, 67, 70] y) {
            p = MatMul(x, w)  q = Add(p, b)  s = Add(q, r)  y = Tanh(s) }""",
        {"w": (150, 70), "b": (70,)},
    ),
    "symbolic batches": ("(T[b, n, 9] x, T[b, 9, m] z) => (T[b, n, m] y) { y = MatMul(x, z) }", {}),
    "padded convolution": (
        """(T[n, 6, 13, 11] x) => (T[n, 10, 7, 9] y) {
            c = Conv<strides=[2, 1], dilations=[1, 2], pads=[1, 2, 1, 0], group=2>(x, w, b)
            y = Relu(c) }""",
        {"w": (10, 3, 3, 3), "b": (10,)},
    ),
    "depthwise and pool": (
        """(T[2, 5, 9, 8] x) => (T[2, 5, 5, 4] y) {
            c = Conv<pads=[1, 1, 1, 1], group=5>(x, w, b)  r = Relu(c)
            y = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(r) }""",
        {"w": (5, 1, 3, 3), "b": (5,)},
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_our_kernels_are_chosen_and_verify(tmp_path, kind, name):
    text, weights = MODELS[name]
    report = compile_ok(save_model(tmp_path, text, **weights), kind)
    assert report.verification.status == "passed"
    sources = [each.source for each in report.kernels if each.source.startswith("portable.")]
    assert sources == (["portable.short_reduction"] * 2 if "pool" in name else [PRODUCT])


@pytest.mark.parametrize("name", ["dense with a residual", "padded convolution"])
@pytest.mark.long
def test_every_tile_and_a_split_depth(tmp_path, name):
    text, weights = MODELS[name]
    build = legalized(save_model(tmp_path, text, **weights), need("vulkan"))
    kernel, target = max(build.kernels, key=lambda each: each.flops), build.request.target
    backend, random = backend_for(target), np.random.default_rng(0)
    shapes = [[kernel.size(size) for size in buffer.shape] for buffer in kernel.buffers]
    arrays = [aligned_copy(random.standard_normal(shape, "float32")) for shape in shapes]
    compile_here(kernel.func)["main"](*(wanted := list(map(aligned_copy, arrays))))
    tiles = {each["tile"] for each in backend.candidates[0].space(kernel, target)}
    assert len(tiles) == 5
    for number, tile in enumerate(sorted(tiles)):
        option = Option(PRODUCT, {"tile": tile, "split": 1 + number % 3})
        build_kernel(apply_option(kernel, backend, option), target, tmp_path / "kernel.so")
        arrays[-1][...] = np.nan
        with Trial(tmp_path / "kernel.so", arrays) as trial:
            trial.run()
            np.testing.assert_allclose(trial.result(len(arrays) - 1), wanted[-1], atol=1e-4)


def test_a_product_tunes_on_opencl_and_its_record_is_reused(tmp_path):
    text = "(T[512, 512] a, T[512, 512] b) => (T[512, 512] y) { y = MatMul(a, b) }"
    model, heard = save_model(tmp_path, text), Collector()
    tuned = compile_ok(model, need("opencl"), heard, tuning={"trials": 2})
    (record,) = heard.stored
    assert (tuned.tuning.trials, tuned.verification.status) == (2, "passed")
    assert record.device == hardware().devices_of("opencl")[0].label
    again = compile_ok(model, "opencl", records=[record], verify="off")
    assert (again.tuning.trials, again.tuning.reused) == (0, 1)


@pytest.mark.parametrize(("device", "reused"), [("A card", 1), ("Another (software)", 0)])
def test_a_software_devices_record_serves_no_other(tmp_path, device, reused):
    text, weights = MODELS["dense with a residual"]
    model = save_model(tmp_path, text, **weights)
    (kernel,) = legalized(model, "opencl").kernels
    record = TuningRecord(
        target="opencl",
        toolchain=tuning_toolchain(),
        device=device,
        kernel=kernel.key,
        name=kernel.name,
        source=PRODUCT,
        settings={"tile": "64x64", "split": 1},
        seconds=1e-6,
        default_seconds=2e-6,
    )
    assert compile_ok(model, "opencl", records=[record], verify="off").tuning.reused == reused
