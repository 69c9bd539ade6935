"""Operators that are restated to run faster get the kernels meant for them, and stay right."""

import pytest

from tensorkiln_compiler.backends.cpu.backend import Cpu
from tensorkiln_compiler.passes.restate_products import split_deep_product
from tests.compiler.building import compile_ok, legalized, save_model

TARGETS = ["native", pytest.param("cuda", marks=pytest.mark.gpu)]
_DEEP = "(T[2, 5, {0}] x, T[2, {0}, 7] w) => (T[2, 5, 7] y) {{ y = MatMul(x, w) }}"


def verified(model, target="native", **spec):
    report = compile_ok(model, target, **spec)
    assert report.verification.status == "passed"
    return report.kernels


@pytest.mark.parametrize("weights", ["embedded", "separate"])
@pytest.mark.parametrize(
    "geometry",
    ["pads=[1, 1, 1, 1, 1, 1]", "pads=[2, 0, 1, 0, 1, 1], strides=[2, 1, 2], dilations=[2, 1, 1]"],
)
def test_a_depthwise_convolution_of_a_volume_is_a_sum_of_flat_ones(tmp_path, geometry, weights):
    text = f"(T[2, 6, 7, 5, 9] x) => (T[] y) {{ y = Conv<group=6, {geometry}>(x, w, b) }}"
    kernels = verified(save_model(tmp_path, text, w=(6, 1, 3, 3, 3), b=(6,)), weights=weights)
    assert sum(kernel.calls for kernel in kernels if kernel.source == "cpu.window") == 3


@pytest.mark.parametrize("copies", [2, 3])
def test_a_few_filters_for_each_channel_are_depthwise(tmp_path, copies):
    text = """(T[n, 7, 9, 11] x) => (T[] y) {
        y = Conv<group=7, strides=[2, 1], pads=[1, 0, 1, 2]>(x, w) }"""
    kernels = verified(save_model(tmp_path, text, w=(7 * copies, 1, 3, 3)))
    assert "cpu.window" in {kernel.source for kernel in kernels}


@pytest.mark.parametrize("order", ["bchw,bnc->bnhw", "bnc,bchw->bnhw"])
def test_an_einsum_takes_its_operands_in_the_order_that_needs_no_transpose(tmp_path, order):
    operands = "x, w" if order.startswith("bchw") else "w, x"
    text = f"""(T[2, 24, 5, 6] x, T[2, 9, 24] w) => (T[] y) {{
        y = Einsum<equation="{order}">({operands}) }}"""
    assert [kernel.source for kernel in verified(save_model(tmp_path, text))] == ["cpu.product"]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("depth", [8192, 10007])
def test_a_very_long_sum_of_products(tmp_path, monkeypatch, target, dtype, depth):
    own = Cpu.passes
    monkeypatch.setattr(Cpu, "passes", lambda *given: [(split_deep_product,), *own(*given)])
    kernels = verified(save_model(tmp_path, _DEEP.format(depth), dtype), target)
    assert any("sum" in kernel.name for kernel in kernels)


@pytest.mark.parametrize(("depth", "is_split"), [(4096, False), (100_000, True)])
def test_a_card_shares_a_very_long_sum_among_many_blocks(tmp_path, depth, is_split):
    kernels = legalized(save_model(tmp_path, _DEEP.format(depth)), "h100").kernels
    assert any("sum" in kernel.name for kernel in kernels) == is_split


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("queries", [1, 19])
def test_heads_that_share_their_keys_read_them_in_place(tmp_path, target, dtype, queries):
    text = f"""(T[2, 6, {queries}, 16] q, T[2, 2, 37, 16] k, T[2, 2, 37, 16] v) => (T[] y) {{
        k5 = Unsqueeze(k, axis)  kk = Expand(k5, wide)  kh = Reshape(kk, heads)
        v5 = Unsqueeze(v, axis)  vv = Expand(v5, wide)  vh = Reshape(vv, heads)
        t = Transpose<perm=[0, 1, 3, 2]>(kh)  d = MatMul(q, t)  s = Mul(d, scale)
        p = Softmax(s)  y = MatMul(p, vh) }}"""
    sizes = {"axis": [2], "wide": [2, 2, 3, 37, 16], "heads": [2, 6, 37, 16], "scale": 0.25}
    kernels = verified(save_model(tmp_path, text, dtype, **sizes), target)
    assert not any("broadcast" in kernel.name for kernel in kernels)
