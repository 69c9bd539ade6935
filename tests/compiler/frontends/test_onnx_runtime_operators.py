"""What ONNX Runtime's tools leave in language and diffusion models."""

import numpy as np
import onnxruntime
import pytest
from onnxruntime import quantization

from tensorkiln_compiler import pipeline
from tests.compiler.building import runner_of
from tests.compiler.frontends.models import (
    TARGETS,
    agrees_with_runtime,
    loaded,
    normal,
    refusal,
    request_with,
    save_onnx,
    verified,
)

rng = np.random.default_rng(0)

# As ONNX Runtime's model builder writes a decoder: the lengths follow from the mask.
DECODER = """(float[b, s, 64] x, int64[b, total] attention_mask, float[b, 2, past, 16] past_key,
    float[b, 2, past, 16] past_value) => (float y, float key, float value) {{
    seen = ReduceSum <keepdims = 0> (attention_mask, one)  before = Sub(seen, one)
    last = Cast <to = 6> (before)
    shape = Shape(attention_mask)  length = Gather(shape, second)  all = Cast <to = 6> (length)
    column = ReduceMean(x, two)  line = Cast <to = 1> (attention_mask)  steps = CumSum(line, second)
    row = Unsqueeze(steps, one)  grid = Mul(column, row)  bias = Unsqueeze(grid, one)
    count = Shape <start = 1, end = 2> (x)  back = Neg(count)
    tail = Slice(steps, back, many, one)  places = Cast <to = 7> (tail)
    k = MatMul(x, wk)  v = MatMul(x, wv)  packed = Concat <axis = 2> (x, k, v)
    y, key, value = com.microsoft.GroupQueryAttention <num_heads = 4, kv_num_heads = 2{settings}>
        ({operands}, past_key, past_value, last, all{more})
}}"""
VARIANTS = {
    "plain": ("", "x, k, v", ""),
    "packed": (", do_rotary = 1, scale = 0.1", 'packed, "", ""', ", cos, sin"),
    "window": (", local_window_size = 3, softcap = 2.0, smooth_softmax = 1", "x, k, v", ""),
    "sinks": (", do_rotary = 1, rotary_interleaved = 1", "x, k, v", ', cos, sin, "", "", sinks'),
    "given": (", do_rotary = 1", "x, k, v", ", cos, sin, places, bias"),
}


def save_decoder(folder, settings, operands, more):
    angles = np.outer(np.arange(600), 0.5 ** np.arange(8)).astype("float32")
    return save_onnx(
        folder, DECODER.format(settings=settings, operands=operands, more=more),
        one=[1], two=[2], many=[9999],
        second=np.int64(1), cos=np.cos(angles), sin=np.sin(angles), sinks=(4,),
        wk=rng.normal(0, 0.1, (64, 32)).astype("float32"), wv=(64, 32),
    )  # fmt: skip


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.long
def test_grouped_attention_through_a_whole_generation(tmp_path, variant, target):
    path = save_decoder(tmp_path, *VARIANTS[variant])
    report, run = verified(path, target=target)
    assert all(r.dims["total"] == r.dims["s"] + r.dims["past"] for r in report.verification.runs)
    session = onnxruntime.InferenceSession(path)
    steps = {
        "a prompt": (5, 0, [5]),
        "padded prompts": (5, 0, [5, 3]),
        "a step": (1, 5, [6]),
        "a step of uneven items": (1, 5, [6, 4]),
        "a later chunk": (3, 5, [8]),
        "a step in a cache with room to spare": (1, 16, [7]),
    }
    for step, (length, room, counts) in steps.items():
        mask = (np.arange(max(counts)) < np.array(counts)[:, None]).astype("int64")
        x = rng.normal(size=(len(counts), length, 64)).astype("float32")
        inputs = [x, mask, *rng.normal(size=(2, len(counts), 2, room, 16)).astype("float32")]
        wanted = session.run(
            None, dict(zip([i.name for i in session.get_inputs()], inputs, strict=True))
        )
        for got, want in zip(run(*inputs), wanted, strict=True):
            np.testing.assert_allclose(got, want, atol=1e-4, strict=True, err_msg=step)


@pytest.mark.gpu
def test_grouped_attention_in_half_precision_is_one_kernel(tmp_path):
    path = save_decoder(tmp_path, *VARIANTS["packed"])
    report, _ = verified(path, target="cuda", precision="fp16")
    assert {"cuda.attention", "cuda.span_attention"} & {kernel.source for kernel in report.kernels}


def test_an_attribute_that_is_honoured_at_one_value_is_refused_at_another(tmp_path):
    path = save_decoder(tmp_path, ", qk_output = 1", "x, k, v", "")
    assert "'qk_output'" in refusal(path).problem.detail


@pytest.mark.parametrize("kind", ["NBits", "FP4", "NF4"])
def test_four_bit_weights_after_the_optimizer_has_saved_them(tmp_path, kind):
    node = "MatMulNBits" if kind == "NBits" else "MatMulBnb4"
    setting = "accuracy_level = 4" if kind == "NBits" else f"quant_type = {int(kind == 'NF4')}"
    text = f"""(float[n, 32] x) => (float y) {{
        y = com.microsoft.{node} <K = 32, N = 8, block_size = 16, {setting}> (x, packed, scales)
    }}"""
    packed = rng.integers(0, 256, (8, 2, 8) if kind == "NBits" else 128, "uint8")
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    onnxruntime.InferenceSession(save_onnx(tmp_path, text, packed=packed, scales=(16,)), options)
    (run, *_) = verified(tmp_path / "saved.onnx")[0].verification.runs
    assert run.outputs[0].relative_l2 < 1e-6


@pytest.mark.parametrize("target", TARGETS)
def test_a_quantized_network_that_the_optimizer_made_channels_last(tmp_path, target):
    class Samples(quantization.CalibrationDataReader):
        feeds = iter([{"x": rng.normal(size=(1, 3, 9, 9)).astype("float32")}])

        def get_next(self):
            return next(self.feeds, None)

    text = """(float[1, 3, 9, 9] x) => (float[1, 4, 3, 3] y) {
        a = Conv(x, first)  b = MaxPool <kernel_shape = [3, 3], strides = [2, 2]> (a)
        y = Conv(b, second)
    }"""
    source, unsigned = (
        save_onnx(tmp_path, text, first=(4, 3, 3, 3), second=(4, 4, 1, 1)),
        quantization.QuantType.QUInt8,
    )
    quantization.quantize_static(
        source, source, Samples(), activation_type=unsigned, weight_type=unsigned
    )
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    onnxruntime.InferenceSession(source, options)
    report, _ = verified(tmp_path / "saved.onnx", target=target)
    assert "com.microsoft::NhwcMaxPool" in report.model.operators


def test_an_inverse_and_a_product_of_16_bit_integers(tmp_path):
    text = """(float[n, 3, 3] x, int16[n, 4] a) => (float y, int32 z) {
        shifted = Add(x, diagonal)  y = com.microsoft.Inverse(shifted)
        z = com.microsoft.MatMulInteger16(a, b)
    }"""
    weights = {"diagonal": np.eye(3, dtype="float32") * 9, "b": np.int16([[30000, -7]] * 4)}
    verified(save_onnx(tmp_path, text, **weights))


# ONNX Runtime runs these only on a GPU, so each is beside what it stands for.
FOR_GPUS = """(float[2, 4, 4, 8] x, float[2, 5, 2, 3, 4] qkv) => (float conv, float norm,
    float soft, float outer, float gelu, float own, float cross) {"""
FUSED = """
    kernel = Transpose <perm = [0, 2, 3, 1]> (w)
    conv = com.microsoft.NhwcConv <pads = [1, 0, 1, 0]> (x, kernel, g)
    norm = com.microsoft.SkipGroupNorm <groups = 2, activation = 1> (x, g, h, skip, h)
    soft = com.microsoft.BiasSoftmax <axis = 3, is_inner_broadcast = 1> (x, rows)
    outer = com.microsoft.BiasSoftmax <axis = 3, is_inner_broadcast = 0> (x, columns)
    gelu = com.microsoft.GemmFastGelu(x, square, g)
    own = com.microsoft.MultiHeadAttention <num_heads = 2> (qkv)
    first = Gather <axis = 3> (qkv, zero)  q = Reshape(first, flat)
    kv = Gather <axis = 3> (qkv, rest)
    cross = com.microsoft.MultiHeadAttention <num_heads = 2> (q, kv)
}"""
PLAIN = """
    image = Transpose <perm = [0, 3, 1, 2]> (x)  c = Conv <pads = [1, 0, 1, 0]> (image, w, g)
    conv = Transpose <perm = [0, 2, 3, 1]> (c)
    total = Sum(x, rows, h)  t = Transpose <perm = [0, 3, 1, 2]> (total)
    n = GroupNormalization <num_groups = 2> (t, g, h)  m = Transpose <perm = [0, 2, 3, 1]> (n)
    gate = Sigmoid(m)  norm = Mul(m, gate)
    a = Add(x, rows)  soft = Softmax(a)  b = Add(x, columns)  outer = Softmax(b)
    p = MatMul(x, square)  shifted = Add(p, g)  gelu = Gelu <approximate = "tanh"> (shifted)
    q0, k0, v0 = Split <axis = 3, num_outputs = 3> (qkv)
    q = Reshape(q0, flat)  k = Reshape(k0, flat)  v = Reshape(v0, flat)
    own = com.microsoft.MultiHeadAttention <num_heads = 2> (q, k, v)  cross = Identity(own)
}"""


def test_operators_that_only_a_gpu_runs_compile_and_the_report_says_why_not_verified(tmp_path):
    skip = rng.normal(size=(2, 8)).astype("float32")
    weights = {
        "w": (8, 8, 3, 3), "g": (8,), "h": (8,), "square": (8, 8), "columns": (4, 8), "skip": skip,
        "rows": skip[:, None, None], "zero": np.int64(0), "rest": [1, 2], "flat": [2, 5, 8],
    }  # fmt: skip
    inputs = {"x": (2, 4, 4, 8), "qkv": (2, 5, 2, 3, 4)}
    inputs = {name: rng.normal(size=shape).astype("float32") for name, shape in inputs.items()}
    plain = onnxruntime.InferenceSession(save_onnx(tmp_path, FOR_GPUS + PLAIN, 21, **weights))
    request = request_with(save_onnx(tmp_path, FOR_GPUS + FUSED, 21, **weights))
    verification = pipeline.compile_model(request).verification
    assert verification.status == "not_run" and "before it was optimized" in verification.reason
    outputs = runner_of(request)(list(inputs.values()))
    for got, want in zip(outputs, plain.run(None, inputs), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4, strict=True)


ACTIVATIONS = [
    "Elu <alpha = 0.7>", "Selu", "Selu <alpha = 1.2, gamma = 0.8>", "Softplus", "Softsign",
    "ThresholdedRelu <alpha = 0.3>", "HardSigmoid", "LeakyRelu",
]  # fmt: skip


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_activation_that_the_optimizer_fuses_into_a_product(tmp_path, activation):
    text = f"(float[3, 4] x) => (float y) {{ p = Gemm(x, w, b)  q = {activation} (p)  y = Neg(q) }}"
    model, options = save_onnx(tmp_path, text, 17, w=(4, 5), b=(5,)), onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(model, options)
    report, library = loaded(tmp_path / "fused.onnx")
    assert "com.microsoft::FusedGemm" in report.model.operators
    agrees_with_runtime(library, model, (normal(3, 4),))


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
def test_a_transposed_kernel_smaller_than_its_stride_follows_onnx_runtime(tmp_path, mode):
    text = f"""(float[1, 2, n, 3] x) => (float y) {{
        y = ConvTranspose <auto_pad = "{mode}", strides = [4, 2]> (x, w) }}"""
    model = save_onnx(tmp_path, text, w=(2, 3, 2, 3))
    report, library = loaded(model)
    agrees_with_runtime(library, model, (normal(1, 2, 5, 3),))
    assert "follows_onnx_runtime" in [each.code for each in report.diagnostics]
