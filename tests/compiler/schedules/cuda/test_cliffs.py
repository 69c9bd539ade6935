"""Shapes at which the obvious kernel leaves a card idle get another, with the same result."""

import numpy as np
import onnxruntime
import pytest

import tensorkiln
from tensorkiln_compiler.backends.cuda.gemm import Gemm
from tensorkiln_compiler.backends.cuda.gemm_space import Tiling
from tensorkiln_compiler.backends.cuda.source_kernel import attached
from tensorkiln_compiler.backends.registry import backend_for
from tensorkiln_compiler.frontends import conversion
from tensorkiln_compiler.schedules.choice import Choice
from tests.compiler.building import compile_ok, legalized, save_model

_ACROSS_PIXELS = "(T[1, 50, 200, 200] x) => (T[] y) { y = Softmax<axis=1>(x) }"
_SCATTER = """(T[2, 50, 3] x, int64[2, {count}, {width}] places, T[2, {count}, 3] new)
    => (T[2, 50, 3] y) {{ shape = Shape(new)  at = Expand(places, shape)
    y = ScatterElements<axis=1, reduction="{combine}">(x, at, new) }}"""


def sources_of(model):
    build = legalized(model, "h100")
    backend = backend_for(build.request.target)
    return {Choice(kernel, backend).option.source for kernel in build.kernels}


def test_a_softmax_across_many_pixels_in_float64_gets_a_thread_for_each(tmp_path):
    assert "thread_reduction" in sources_of(save_model(tmp_path, _ACROSS_PIXELS, "float64"))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_a_softmax_across_many_pixels_verifies_on_a_gpu(tmp_path, dtype):
    report = compile_ok(save_model(tmp_path, _ACROSS_PIXELS, dtype), "cuda")
    assert report.verification.status == "passed"


def test_a_pool_of_planes_gives_adjacent_threads_adjacent_pixels(tmp_path):
    text = """(T[2, 64, 112, 112] x) => (T[] y) {
        y = MaxPool<kernel_shape=[3, 3], strides=[2, 2]>(x) }"""
    build = legalized(save_model(tmp_path, text, "float32"), "h100")
    (kernel,) = build.kernels
    option = Choice(kernel, backend_for(build.request.target)).option
    assert (option.source, option.settings["pixels"]) == ("cuda.window", 1)


@pytest.mark.parametrize("rows", [128, 2048])
def test_a_product_to_an_odd_vocabulary_stores_adjacent_results_together(tmp_path, rows):
    text = f"(T[{rows}, 256] x) => (T[] y) {{ y = MatMul(x, w) }}"
    build = legalized(save_model(tmp_path, text, "float16", w=(256, 50257)), "h100")
    (kernel,) = build.kernels
    tiling = Tiling(**Choice(kernel, backend_for(build.request.target)).option.settings)
    assert tiling.staged or tiling.math != "persistent"


_ATTENDS = """(T[4, {queries}, 64] q, T[4, 64, {keys}] k, T[4, {keys}, 64] v) => (T[] y) {{
    s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, v) }}"""


@pytest.mark.parametrize(
    ("queries", "keys", "is_fused"),
    [(700, 700, True), ("n", "n", True), (1, 77, True), (1, 1500, False), ("n", 1500, False)],
)
def test_fp32_attention_is_one_kernel_unless_few_queries_meet_many_keys(
    tmp_path, queries, keys, is_fused
):
    model = save_model(tmp_path, _ATTENDS.format(queries=queries, keys=keys))
    assert ("cuda.fma_attention" in sources_of(model)) == is_fused


@pytest.mark.parametrize(("count", "expected"), [(100, False), (5000, True)])
def test_a_long_scatter_sorts_its_places(tmp_path, count, expected):
    model = save_model(tmp_path, _SCATTER.format(count=count, width=1, combine="max"))
    assert ("cuda.selection" in sources_of(model)) == expected


@pytest.mark.parametrize("target", ["native", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("count", "width", "combine"), [(400, 1, "mul"), ("n", 3, "none"), (300, 3, "max")]
)
def test_a_sorted_scatter_keeps_the_order_of_its_updates(
    tmp_path, monkeypatch, target, count, width, combine
):
    monkeypatch.setattr(conversion, "ON_CPUS", conversion.ON_CPUS | {"sort"})
    model = save_model(tmp_path, _SCATTER.format(count=count, width=width, combine=combine))
    report = compile_ok(model, target, verify="off")
    assert any("argsort" in kernel.name for kernel in report.kernels)
    rng, session = np.random.default_rng(0), onnxruntime.InferenceSession(model)
    with tensorkiln.load(next(tmp_path.rglob("model.so"))) as loaded:
        for size in (1, 700) if count == "n" else (count,):
            given = {
                "x": rng.standard_normal((2, 50, 3), "float32"),
                "places": rng.integers(-20, 25, (2, size, width)),
                "new": rng.standard_normal((2, size, 3), "float32"),
            }
            np.testing.assert_array_equal(loaded.run(given)["y"], session.run(None, given)[0])


_MASKED = """(float{shape} x, float[5, 7] scores) => (float[] picked, float{shape} y) {{
    zero = Constant<value_float=0.0>()  mask = Greater(scores, zero)
    found = NonZero(mask)  at = Transpose(found)
    picked = GatherND(x, at)  new = Neg(picked)  y = ScatterND(x, at, new) }}"""


@pytest.mark.parametrize("target", ["native", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("shape", [[5, 7], [5, 7, 3], [6, 9]])
def test_a_mask_picks_and_replaces_elements(tmp_path, target, shape):
    model = save_model(tmp_path, _MASKED.format(shape=shape))
    report = compile_ok(model, target, verify="off")
    is_checked = any(kernel.name.startswith("check_values") for kernel in report.kernels)
    assert is_checked == (shape[:2] != [5, 7])
    rng = np.random.default_rng(0)
    x, scores = (rng.normal(size=size).astype("float32") for size in (shape, (5, 7)))
    wanted = onnxruntime.InferenceSession(model).run(None, {"x": x, "scores": scores})
    with tensorkiln.load(next(tmp_path.rglob("model.so"))) as loaded:
        for got, want in zip(loaded(x, scores), wanted, strict=True):
            np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize(
    ("rows", "depth", "is_alone"), [(2048, 512, True), (2048, 32, False), (1 << 20, 512, False)]
)
def test_a_few_long_blocks_cannot_share_a_multiprocessor(tmp_path, rows, depth, is_alone):
    text = f"(float[{rows}, {depth}] x) => (float[{rows}, 64] y) {{ y = MatMul(x, w) }}"
    build = legalized(save_model(tmp_path, text, w=(depth, 64)), "h100")
    tiling = Tiling("fma", 32, 32, 2, 1, False)
    (kernel,) = attached(Gemm().apply(*build.kernels, build.request.target, tiling.settings))
    assert (kernel.shared_bytes > 227 * 1024 / 2) == is_alone
