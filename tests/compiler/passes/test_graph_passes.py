"""The graph that a GPU gets: which kernels it has, and that it computes the original model."""

import numpy as np
import pytest

from tensorkiln.targets import resolve
from tensorkiln_compiler.backends.registry import backend_for
from tensorkiln_compiler.ir.anchor import find_anchor
from tensorkiln_compiler.packaging.assemble import Assembly
from tensorkiln_compiler.schedules.choice import Choice, Option
from tests.compiler.building import compile_ok, hardware, legalized, save_model, verify_on_cpu
from tests.compiler.frontends.models import verified
from tests.compiler.schedules.cuda.families import FAMILIES
from tests.compiler.schedules.cuda.fused_families import FUSED_FAMILIES


def checked_on_cpu(build):
    """Runs a GPU's kernels as they are defined, and compares with ONNX Runtime."""
    cpu = resolve("native", [hardware()])
    choices = [Choice(kernel, backend_for(cpu), [Option("serial")]) for kernel in build.kernels]
    Assembly(build.module, build.model.signature, cpu, build.library, None).build(choices)
    result = verify_on_cpu(build.library, build.model, build.request)
    assert result.status == "passed", result.reason
    return build


def checked_kernels(folder, text, weights, dtype="float32", target="h100", **spec):
    """The operator of each launch, after the GPU's graph has matched on the CPU."""
    build = checked_on_cpu(legalized(save_model(folder, text, dtype, **weights), target, **spec))
    anchors = [find_anchor(kernel) for kernel in build.kernels for _ in range(kernel.calls)]
    return sorted(anchor.operator.name if anchor else "copy" for anchor in anchors), build


@pytest.mark.parametrize("name", ["first conv", "grouped conv", "batched", "dense bf16"])
def test_weight_layouts_keep_the_result(name, tmp_path):
    family = FAMILIES[name]
    launches, _ = checked_kernels(
        tmp_path, family.text, family.weights, family.dtype, **family.spec
    )
    assert len([launch for launch in launches if launch != "copy"]) == 1


@pytest.mark.parametrize(
    ("name", "operators"),
    [
        ("gate", ["fused_dense"]),
        ("gate of one product", ["fused_dense"]),
        ("rotary", ["fused_dense", "span_attention"]),
        ("few rows with a norm and a gate", ["fused_dense"]),
        ("few long rows", ["fused_dense"]),
        ("few rows of four bits", ["fused_dense"]),
        ("upsampled", ["upsampled_conv"]),
        ("volume", ["volume_conv"]),
        ("padded attention", ["mask_spans", "span_attention"]),
        ("deep attention with a bias", ["span_attention"]),
        ("group norm", ["dense", "dense", "group_normalize"]),
        ("instance norm", ["dense", "dense", "group_normalize"]),
        ("real transform", ["fourier"]),
        ("complex transform", ["fourier"]),
    ],
)
def test_neighbours_are_joined_and_keep_the_result(name, operators, tmp_path):
    family = (FAMILIES | FUSED_FAMILIES)[name]
    launches, _ = checked_kernels(
        tmp_path, family.text, family.weights, family.dtype, **family.spec
    )
    assert [launch for launch in launches if launch != "copy"] == operators


def test_a_residual_block_stays_channels_last_with_its_norms_folded(tmp_path):
    text = """(T[2, 3, 16, 16] x) => (T[2, 10] y) {
        [stem] a = Conv<pads=[1, 1, 1, 1]>(x, w1)
        [norm] n = BatchNormalization(a, scale, shift, mean, variance)
        [act] r = Relu(n)
        p = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(r)
        c = Conv<pads=[1, 1, 1, 1]>(p, w2, shift)  s = Add(c, p)  t = Relu(s)
        g = GlobalAveragePool(t)  f = Flatten(g)  y = Gemm<transB=1>(f, w3) }"""
    weights = {"w1": (8, 3, 3, 3), "w2": (8, 8, 3, 3), "w3": (10, 8), "variance": [0.5] * 8}
    weights |= dict.fromkeys(("scale", "shift", "mean"), (8,))
    launches, build = checked_kernels(tmp_path, text, weights)
    assert launches == ["conv", "conv", "copy", "dense", "pool", "spatial_mean"]
    stem = next(
        kernel for kernel in build.kernels if "stem" in kernel.nodes and find_anchor(kernel)
    )
    assert {"stem", "norm", "act"} <= set(stem.nodes)
    assert len(stem.buffers) == 4  # image, weights, bias and result


def test_a_gate_does_not_join_the_product_that_computes_it(tmp_path):
    text = """(T[2, 8, 5, 5] x) => (T[2, 8, 1, 1] y) {
        c = Conv(x, w)  m = GlobalAveragePool(c)  e = Conv(m, v)  g = Sigmoid(e)
        s = Mul(c, g)  y = GlobalAveragePool(s) }"""
    _, build = checked_kernels(tmp_path, text, {"w": (8, 8, 1, 1), "v": (8, 8, 1, 1)})
    choices = [Choice(kernel, backend_for(build.request.target)) for kernel in build.kernels]
    assert all(choice.option.source.startswith("cuda.") for choice in choices)


@pytest.mark.parametrize("name", ["attention", "masked attention"])
def test_attention_is_one_product_and_one_kernel(name, tmp_path):
    family = FAMILIES[name]
    launches, _ = checked_kernels(tmp_path, family.text, family.weights, "float16", **family.spec)
    assert [name.removeprefix("span_") for name in launches if name != "dense"] == ["attention"]
    assert launches.count("dense") == 1


def test_attention_reads_a_packed_projection_in_place(tmp_path):
    text = """(T[2, 9, 32] x) => (T[2, 9, 32] y) {
        p = MatMul(x, w)  r = Reshape(p, heads)  t = Transpose<perm=[2, 0, 3, 1, 4]>(r)
        q1, k1, v1 = Split<axis=0, num_outputs=3>(t)
        q = Squeeze(q1, zero)  k = Squeeze(k1, zero)  v = Squeeze(v1, zero)
        qs = Mul(q, scale)  kt = Transpose<perm=[0, 1, 3, 2]>(k)
        d = MatMul(qs, kt)  s = Softmax<axis=-1>(d)  o = MatMul(s, v)
        u = Transpose<perm=[0, 2, 1, 3]>(o)  y = Reshape(u, join) }"""
    weights = {"w": (32, 96), "heads": [2, 9, 3, 2, 16], "zero": [0], "join": [2, 9, 32]}
    launches, _ = checked_kernels(tmp_path, text, weights | {"scale": 0.25}, "float16")
    assert launches == ["attention", "dense"]


def test_reshapes_between_two_elementwise_branches_settle(tmp_path):
    text = """(T[4, 6] a, T[2, 12] b) => (T[2, 12] y) {
        e = Tanh(a)  r = Reshape(e, shape)  f = Sigmoid(b)  y = Add(r, f) }"""
    launches, _ = checked_kernels(tmp_path, text, {"shape": [2, 12]})
    assert launches == ["copy"]


def test_a_scale_that_would_overflow_fp16_weights_is_not_folded(tmp_path):
    text = "(T[3, 8] x) => (T[3, 8] y) { s = Mul(x, small)  p = MatMul(s, w)  y = Mul(p, big) }"
    weights = {"w": np.eye(8) * 300, "small": 1e-3, "big": 300.0}
    _, build = checked_kernels(tmp_path, text, weights, "float16")
    assert any("multiply" in kernel.name for kernel in build.kernels if find_anchor(kernel))


@pytest.mark.parametrize(("precision", "least"), [("fp16", 1e-5), ("bf16", 1e-4)])
def test_lowered_precision_keeps_the_interface_and_reports_its_cost(precision, least, tmp_path):
    text = """(T[5, 32] x) => (T[5, 32] y) {
        p = MatMul(x, w)  r = Relu(p)  q = MatMul(r, w)  b = Add(q, offset)  y = Exp(b) }"""
    model = save_model(tmp_path, text, w=(32, 32), offset=12.0)  # exp(12) overflows fp16
    report = compile_ok(model, precision=precision)
    assert report.verification.status == "passed"
    assert report.signature.outputs[0].dtype == "float32"
    error = report.verification.runs[0].outputs[0].relative_l2
    assert error > least
    cost = next(item for item in report.diagnostics if item.code == "precision_cost")
    assert f"{error:.1e}" in cost.message


def test_a_long_fp16_sum_is_accumulated_in_fp32(tmp_path):
    text = "(T[2, 4096] x) => (T[2, 1] y) { s = Abs(x)  y = MatMul(s, ones) }"
    report = compile_ok(save_model(tmp_path, text, "float16", ones=np.ones((4096, 1))))
    assert report.verification.runs[0].outputs[0].relative_l2 < 1e-3


def test_an_input_used_throughout_does_not_split_the_cuda_graph(tmp_path):
    layers = "".join(f" p{i} = MatMul(h{i}, w)  h{i + 1} = Mul(p{i}, gate)" for i in range(5))
    text = f"(T[n, 8] h0, T[n, 8] gate) => (T[n, 8] h5) {{ {layers} }}"
    model = save_model(tmp_path, text, w=(8, 8))
    for weights in ("embedded", "separate"):
        report = compile_ok(model, "h100", weights=weights)
        assert report.artifact.cuda_graph
        assert sum(each.calls for each in report.kernels if "stage_input" in each.name) == 1


def test_integer_products_reach_the_fp16_kernels_only_where_that_is_exact(tmp_path):
    """The second's sums pass 2^24, so it takes two products; the third's would even so."""
    rng, depths = np.random.default_rng(0), {"a": 64, "b": 1024, "c": 12000}
    inputs = ", ".join(f"uint8[n, {depth}] {name}" for name, depth in depths.items())
    text = f"""({inputs}, uint8[1, 8, 6, 6] image) => (int32[n, 8] ya, int32[n, 8] yb,
        int32[n, 8] yc, int32[1, 8, 6, 6] z) {{
        ya = MatMulInteger(a, wa, zero)  yb = MatMulInteger(b, wb)  yc = MatMulInteger(c, wc)
        z = ConvInteger <pads = [1, 1, 1, 1]> (image, filters, zero) }}"""
    weights = {f"w{name}": rng.choice([217, 233, 247], (k, 8)) for name, k in depths.items()}
    weights |= {"filters": rng.integers(0, 256, (8, 8, 3, 3)), "zero": 131}
    weights = {name: np.uint8(values) for name, values in weights.items()}
    launches, _ = checked_kernels(tmp_path, text, weights, target="t4")
    assert [launch for launch in launches if launch != "copy"] == ["conv", *["dense"] * 3]


def test_a_long_reduction_in_float64_is_shared_out(tmp_path):
    text = """(double[300, 200] x, double[3, 20000] rows) => (double[1, 1] a, double[3, 1] b) {
        a = ReduceSum(x)  b = ReduceMean(rows, one) }"""
    _, build = checked_kernels(tmp_path, text, {"one": [1]})
    reduced = [block for k in build.kernels for block in k.blocks if block.init is not None]
    lengths = [int(block.iter_vars[-1].dom.extent) for block in reduced]
    assert max(lengths) <= 4096
    assert compile_ok(tmp_path / "model.onnx", "h100", verify="off").kernels


@pytest.mark.gpu
@pytest.mark.parametrize("depth", [256, 2048])
def test_tensor_cores_add_integers_exactly_up_to_the_limit(tmp_path, depth):
    text = f"(uint8[n, {depth}] x) => (int32[n, 64] y) {{ y = MatMulInteger(x, w) }}"
    rng = np.random.default_rng(0)
    weights, x = (rng.integers(250, 256, shape, "uint8") for shape in ((depth, 64), (130, depth)))
    weights[::7], x[:, ::5] = 1, 1
    report, run = verified(save_model(tmp_path, text, w=weights), target="cuda")
    assert "cuda.gemm" in {kernel.source for kernel in report.kernels}
    np.testing.assert_array_equal(run(x)[0], x.astype("int64") @ weights)
