"""Kinds of ONNX model that ONNX's own operator tests leave out. Each is verified against ONNX
Runtime, at two sizes of every symbol."""

import numpy as np
import onnxruntime
import pytest
from onnxruntime import quantization

from tests.compiler.frontends.models import TARGETS, imported, operators, save_onnx, verified


@pytest.fixture(params=TARGETS)
def check(request, tmp_path):
    def compile_text(text, opset=20, inputs=None, **weights):
        report, run = verified(save_onnx(tmp_path, text, opset, **weights), inputs, request.param)
        assert report.verification.reference.startswith("ONNX Runtime")
        return report, run

    return compile_text


def ints(*numbers):
    return np.array(numbers, np.int64)


def test_recurrent_layers_with_symbolic_length_and_uneven_sequences(check):
    report, _ = check(
        """(float[steps, batch, 3] x, int32[batch] lengths) => (float a, float h, float c, float b,
            float r) {
            a, h, c = LSTM <hidden_size = 4, direction = "bidirectional", clip = 1.5> (x, w, u,
                bias, lengths, "", "", peep)
            b = GRU <hidden_size = 4, direction = "reverse"> (x, gw, gu, gb, lengths)
            r = RNN <hidden_size = 300, activations = ["LeakyRelu"], activation_alpha = [0.2]> (x,
                rw, ru)
        }""",
        w=(2, 16, 3), u=(2, 16, 4), bias=(2, 32), peep=(2, 12), gw=(1, 12, 3), gu=(1, 12, 4),
        gb=(1, 24),
        rw=(1, 300, 3), ru=np.eye(300, k=1, dtype="float32")[None] / 2,
    )  # fmt: skip
    assert len({run.dims["steps"] for run in report.verification.runs}) >= 2
    assert sum(kernel.calls for kernel in report.kernels) < 30


def test_a_loop_runs_until_the_data_says_stop_and_its_state_may_grow(check):
    _, run = check(
        """(float[n, 2] x, float limit) => (float last, float trail, float sums) {
            go = Constant <value = bool {1}> ()
            last, trail, sums = Loop ("", go, x, x) <body = step (int64 i, bool c, float[n, 2] y,
                float[m, 2] t)
                    => (bool again, float[n, 2] next, float[k, 2] longer, float total) {
                one = Constant <value = float {1}> ()
                next = Add(y, one)
                longer = Concat <axis = 0> (t, next)
                total = ReduceMax <keepdims = 0> (next)
                again = Less(total, limit)
            }>
        }""",
        inputs=[np.zeros((3, 2), "float32"), np.float32(5)],
    )
    last, trail, sums = run(np.zeros((1, 2), "float32"), np.float32(3000))
    assert (last.tolist(), trail.shape) == ([[3000, 3000]], (3001, 2))
    np.testing.assert_array_equal(sums, np.arange(1, 3001))


def test_a_branch_is_fused_and_may_find_sizes_in_the_data(check):
    report, _ = check(
        """(float[n] x) => (float y) {
            zero = Constant <value = float {0}> ()
            most = ReduceMax <keepdims = 0> (x)
            any = Greater(most, zero)
            y = If (any) <
                then_branch = yes () => (float kept) {
                    positive = Greater(x, zero)  picked = Compress(x, positive)
                    root = Sqrt(picked)  kept = Neg(root)
                },
                else_branch = no () => (float all) { all = Identity(x) }
            >
        }"""
    )
    assert any({"root", "kept"} <= set(kernel.nodes) for kernel in report.kernels)


def test_pools_that_round_up_on_an_image_of_any_size(tmp_path):
    pool = "MaxPool <kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>"
    text = f"""(float[1, 3, h, w] x) => (float y) {{
        a = Conv <strides = [2, 2]> (x, first)  b = {pool} (a)
        c = Conv(b, point)  d = Conv <pads = [1, 1, 1, 1]> (b, wide)
        e = Concat <axis = 1> (c, d)  y = {pool} (e)
    }}"""
    verified(save_onnx(tmp_path, text, first=(4, 3, 3, 3), point=(4, 4, 1, 1), wide=(4, 4, 3, 3)))


def test_a_scan_over_a_symbolic_length_with_a_branch_inside(check):
    check(
        """(float[b, 4] start, float[b, t, 4] x) => (float last, float all) {
            last, all = Scan (start, x) <num_scan_inputs = 1, scan_input_axes = [1],
                scan_input_directions = [1],
                scan_output_axes = [1], body = step (float[b, 4] h, float[b, 4] item) => (float[b,
                    4] next, float[b, 4] out) {
                    mixed = MatMul(h, w)
                    mean = ReduceMean <keepdims = 0> (item)
                    zero = Constant <value = float {0}> ()
                    positive = Greater(mean, zero)
                    sum = If (positive) <then_branch = yes () => (float a) { a = Add(mixed, item) },
                                         else_branch = no () => (float s) { s = Sub(mixed, item) }>
                    next = Tanh(sum)
                    out = Neg(next)
                }>
        }""",
        w=np.eye(4, dtype="float32") / 2,
    )


def test_a_branch_on_a_size_may_change_the_shape(check):
    _, run = check(
        """(float[n] x) => (float y) {
            size = Size(x)
            long = Greater(size, ten)
            kept = If (long) <then_branch = yes () => (float a) { a = Slice(x, start, stop) },
                              else_branch = no () => (float b) { b = Concat <axis = 0> (x, x) }>
            y = Relu(kept)
        }""",
        ten=np.int64(10), start=ints(2), stop=ints(-3),
    )  # fmt: skip
    assert [run(np.ones(n, "float32"))[0].shape for n in (4, 20)] == [(8,), (15,)]


def test_positions_after_a_cache_of_any_length(check):
    report, run = check(
        """(float[b, s, 2] x, float[b, past, 2] cache, float[b, total] mask) => (float y,
            int64 places) {
            all = Concat <axis = 1> (cache, x)
            column = Unsqueeze(mask, two)
            y = Mul(all, column)
            old = Shape <start = 1, end = 2> (cache)
            new = Shape <start = 1, end = 2> (all)
            from = Squeeze(old)
            to = Squeeze(new)
            places = Range(from, to, one)
        }""",
        two=ints(2), one=np.int64(1),
    )  # fmt: skip
    assert all(
        run.dims["total"] == run.dims["s"] + run.dims["past"] for run in report.verification.runs
    )
    zeros = [np.zeros(shape, "float32") for shape in ((1, 3, 2), (1, 0, 2), (1, 3))]
    assert run(*zeros)[1].tolist() == [0, 1, 2]


def test_a_u_net_step_at_any_image_size(check):
    check(
        """(float[b, 2, h, w] x) => (float y) {
            down = Conv <strides = [2, 2], auto_pad = "SAME_UPPER"> (x, k)
            pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1> (down)
            up = ConvTranspose <strides = [2, 2]> (pooled, t)
            shape = Shape(x)
            back = Resize <mode = "linear"> (up, "", "", shape)
            y = Concat <axis = 1> (x, back)
        }""",
        k=(4, 2, 3, 3), t=(4, 2, 3, 3),
    )  # fmt: skip


def test_a_selection_may_be_empty(check):
    _, run = check(
        """(float[n, 3] x) => (float y, float total) {
            best = ReduceMax <keepdims = 0> (x, one)
            good = Greater(best, half)
            rows = Compress <axis = 0> (x, good)
            y = MatMul(rows, w)
            total = ReduceSum <keepdims = 0> (y)
        }""",
        one=ints(1), half=np.float32(0.5), w=(3, 2),
    )  # fmt: skip
    y, total = run(np.zeros((4, 3), "float32"))
    assert (y.shape, total) == ((0, 2), 0)


def test_local_functions_pass_attributes_down(check):
    check(
        """(float[2, 3] x) => (float y) { y = local.Outer <slope = 0.3> (x) }
        <domain: "local", opset_import: ["" : 20, "local" : 1]>
        Outer <slope> (a) => (b) { c = local.Inner <alpha: float = @slope> (a)  b = local.Inner(c) }
        <domain: "local", opset_import: ["" : 20]>
        Inner <alpha: float = 0.7> (a) => (b) { b = LeakyRelu <alpha: float = @alpha> (a) }"""
    )


def test_opset_7_attributes_and_its_softmax(check):
    check(
        """(float[2, 3, 4, 4] x) => (float y, float z) {
            p = Pad <pads = [0, 0, 1, 0, 0, 0, 0, 1], value = 2.0> (x)
            u = Upsample <scales = [1.0, 1.0, 2.0, 2.0], mode = "linear"> (p)
            s = Slice <starts = [1], ends = [-1], axes = [2]> (u)
            y = Softmax(s)
            c = Clip <min = -0.5> (x)
            z, _ = TopK <k = 2, axis = 2> (c)
        }""",
        opset=7,
    )


def test_random_operators_are_compared_on_the_librarys_numbers(check):
    report, run = check(
        """(float[n] x) => (float y, float u) {
            noise = RandomNormalLike <mean = 1.0, scale = 2.0> (x)
            y = Add(x, noise)
            u = RandomUniform <shape = [50000], low = -1.0> ()
        }""",
        opset=13,
    )
    assert "random numbers" in report.verification.reason
    y, u = run(np.zeros(50000, "float32"))
    assert np.allclose([y.mean(), y.std(), u.mean(), u.std()], [1, 2, 0, 3**-0.5], atol=0.03)
    assert abs(np.corrcoef(u[1:], u[:-1])[0, 1]) < 0.02


def test_fused_operators_of_onnx_runtime(check):
    check(
        """(int32[b, s] ids, int32[b, s] mask) => (float y, float z) {
            e, lengths = com.microsoft.EmbedLayerNormalization(ids, "", words, places, "", g, h,
                mask)
            a = com.microsoft.Attention <num_heads = 2> (e, qkv, qkv_bias, lengths)
            n = com.microsoft.SkipLayerNormalization <epsilon = 1e-5> (a, e, g, h, h)
            m = com.microsoft.MultiHeadAttention <num_heads = 4, unidirectional = 1> (n, e, a,
                qkv_bias, mask)
            f = com.microsoft.FusedMatMul <transB = 1, alpha = 0.5> (m, square)
            u = com.microsoft.BiasGelu(f, h)
            v = com.microsoft.FastGelu(u)
            y = com.microsoft.SkipSimplifiedLayerNormalization(v, n, g)
            z = com.microsoft.MatMulNBits <K = 8, N = 2, bits = 4, block_size = 16> (y, packed,
                scales)
        }""",
        words=(30, 8), places=(200, 8), g=(8,), h=(8,), qkv=(8, 24), qkv_bias=(24,), square=(8, 8),
        packed=np.arange(3, 243, 15, dtype="uint8").reshape(2, 1, 8), scales=(2,),
    )  # fmt: skip


CNN = """(float[2, 3, 8, 8] x) => (float[2, 5] y) {
    a = Conv <pads = [1, 1, 1, 1]> (x, k, bias)
    b = Sigmoid(a)
    c = Mul(a, b)
    d = Add(c, a)
    e = Concat <axis = 1> (d, b)
    f = AveragePool <kernel_shape = [2, 2]> (e)
    g = GlobalAveragePool(f)
    h = Flatten(g)
    i = Gemm(h, w, shift)
    j = MatMul(i, v)
    y = Softmax(j)
}"""


def save_cnn(folder):
    return save_onnx(folder, CNN, 17, k=(4, 3, 3, 3), bias=(4,), w=(8, 6), shift=(6,), v=(6, 5))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("form", ["QOperator", "QDQ", "dynamic"])
def test_quantized_models(tmp_path, form, target):
    class Samples(quantization.CalibrationDataReader):
        feeds = iter([{"x": np.random.default_rng(1).normal(size=(2, 3, 8, 8)).astype("float32")}])

        def get_next(self):
            return next(self.feeds, None)

    source, path = save_cnn(tmp_path), tmp_path / "quantized.onnx"
    unsigned = quantization.QuantType.QUInt8
    if form == "dynamic":
        quantization.quantize_dynamic(source, path, weight_type=unsigned)
    else:
        options = {"per_channel": True, "activation_type": unsigned, "weight_type": unsigned}
        quantization.quantize_static(
            source, path, Samples(), quantization.QuantFormat[form], **options
        )
    report, _ = verified(path, target=target)
    assert {
        "QOperator": "com.microsoft::QLinearAdd",
        "QDQ": "DequantizeLinear",
        "dynamic": "MatMulInteger",
    }[form] in report.model.operators


def quantized_dynamically(folder, text, **weights):
    quantization.quantize_dynamic(
        save_onnx(folder, text, **weights),
        folder / "quantized.onnx",
        weight_type=quantization.QuantType.QUInt8,
        extra_options={"DefaultTensorType": 1},
    )
    return folder / "quantized.onnx"


def test_a_quantized_text_encoder_with_fused_layers(tmp_path):
    path = quantized_dynamically(
        tmp_path,
        """(int32[n, 5] ids, int32[n, 5] attention_mask) => (float y) {
            x, lengths = com.microsoft.EmbedLayerNormalization(ids, , words, places, , g, b,
                attention_mask)
            y = com.microsoft.Attention <num_heads = 2> (x, w, bias, lengths)
        }""",
        words=(20, 8), places=(6, 8), g=(8,), b=(8,), w=(8, 24), bias=(24,),
    )  # fmt: skip
    report, _ = verified(path)
    assert {"com.microsoft::QAttention", "com.microsoft::QEmbedLayerNormalization"} <= set(
        report.model.operators
    )


def test_a_quantized_lstm_whose_second_loop_sees_the_sizes_of_the_first(tmp_path):
    path = quantized_dynamically(
        tmp_path,
        """(float[steps, 1, 6] x) => (float y, float h, float c) {
            y, h, c = LSTM <hidden_size = 4, direction = "bidirectional"> (x, w, r, b)
        }""",
        w=(2, 16, 6), r=(2, 16, 4), b=(2, 32),
    )  # fmt: skip
    report, _ = verified(path)
    assert "com.microsoft::DynamicQuantizeLSTM" in report.model.operators
    assert max(o.relative_l2 for run in report.verification.runs for o in run.outputs) < 2e-3


@pytest.mark.parametrize(("dtype", "columns"), [("uint8", 16), ("int4", 32)])
def test_an_embedding_table_in_four_bits(tmp_path, dtype, columns):
    table = np.random.default_rng(0).integers(-8, 8, (9, columns)).astype(dtype)
    text = """(int64[n, 3] ids) => (float y) {
        y = com.microsoft.GatherBlockQuantized <block_size = 16> (table, ids, scales)
    }"""
    verified(save_onnx(tmp_path, text, 21, table=table, scales=(9, 2)))


def test_a_model_saved_by_onnx_runtimes_optimizer(tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    text = """(float[n, 4] x) => (float y) {
        a = Gemm(x, w)  b = Relu(a)  s = Sigmoid(b)  y = Mul(b, s)
    }"""
    onnxruntime.InferenceSession(save_onnx(tmp_path, text, w=(4, 3)), options)
    report, _ = verified(tmp_path / "optimized.onnx")
    assert set(report.model.operators) == {"com.microsoft::FusedGemm", "com.microsoft::QuickGelu"}


@pytest.mark.parametrize(
    ("half", "wanted"),
    [(0.5, ["nn.layer_norm", "nn.gelu"]), (0.51, ["nn.layer_norm", "divide", "erf"])],
)
def test_formulas_become_operators_only_when_they_are_exactly_those(tmp_path, half, wanted):
    path = save_onnx(
        tmp_path,
        """(float[n, 8] x) => (float y) {
            m = ReduceMean <axes = [-1]> (x)  d = Sub(x, m)  q = Pow(d, two)
                v = ReduceMean <axes = [-1]> (q)
            e = Add(v, epsilon)  r = Sqrt(e)  n = Div(d, r)  s = Mul(n, g)  t = Add(s, h)
            a = Div(t, root)  b = Erf(a)  c = Add(b, one)  p = Mul(t, c)  y = Mul(p, half)
        }""",
        11, g=(8,), h=(8,),
        **{k: np.float32(v) for k,
           v in {"two": 2, "epsilon": 1e-5, "root": 2**0.5, "one": 1, "half": half}.items()},
    )  # fmt: skip
    assert operators(imported(path))[:3] == wanted
    verified(path)


def test_mish_takes_one_exponential_however_it_is_written(tmp_path):
    text = """(float[n] x) => (float y, float z) {
        s = Softplus(x)  t = Tanh(s)  y = Mul(x, t)  z = Mish(x)
    }"""
    path, x = save_onnx(tmp_path, text), np.linspace(-80, 100, 1801, dtype="float32")
    assert "tanh" not in operators(imported(path))
    for got in verified(path, [x])[1](x):
        np.testing.assert_allclose(got, x * np.tanh(np.logaddexp(0, x.astype("float64"))), 1e-6)


def test_operators_that_left_the_standard(check):
    check(
        """(float[n, 3, 6, 7] x) => (float y, float z) {
            a = ImageScaler <scale = 0.5, bias = [1.0, 2.0, 3.0]> (x)
            b = Crop <border = [1, 2, 0, 1]> (a)
            c = Affine <alpha = 2.0, beta = -3.0> (b)
            d = ScaledTanh <alpha = 2.0, beta = 0.3> (c)
            e = ParametricSoftplus <alpha = 0.5, beta = 3.0> (d)
            f = Scale <scale = 3.0> (e)
            y = DynamicSlice(f, starts, ends, axes)
            z = Crop <border = [2, 1, 0, 0], scale = [3, 4]> (x)
        }""",
        opset=9, starts=ints(1), ends=ints(-1), axes=ints(3),
    )  # fmt: skip


def test_classes_are_drawn_with_their_chances(check):
    _, run = check("(float[n, 3] x) => (int32 y) { y = Multinomial <sample_size = 9000> (x) }")
    (drawn,) = run(np.log(np.float32([[0.2, 0.7, 0.1]])) + 5)
    np.testing.assert_allclose(np.bincount(drawn[0]) / 9000, [0.2, 0.7, 0.1], atol=0.02)


def test_regions_that_overhang_the_image_or_miss_it(check):
    image = np.random.default_rng(0).normal(size=(2, 3, 9, 11)).astype("float32")
    regions = np.float32(
        [[0, 1, 3, 14, 12], [1, -5, 4, 30, 9], [1, 40, 40, 50, 50], [0, 4, 4, 4, 4]]
    )
    text = """(float[2, 3, 9, 11] x, float[4, 5] r) => (float y) {
        y = MaxRoiPool <pooled_shape = [2, 3], spatial_scale = 0.5> (x, r)
    }"""
    check(text, inputs=[image, regions])
