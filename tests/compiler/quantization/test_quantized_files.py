"""Models that arrive quantized run as integers, and keep their weights and images in bytes."""

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from onnxruntime.quantization import QuantFormat, QuantType

from tensorkiln_compiler import pipeline
from tensorkiln_compiler.ir.anchor import find_anchor
from tensorkiln_compiler.ir.arrays import as_array
from tensorkiln_compiler.ir.relax_code import bindings, is_tensor_constant, operands
from tests.compiler.building import legalized, request_for, save_model
from tests.compiler.entry.programs import call_from_c
from tests.compiler.frontends.models import (
    TARGETS,
    Function,
    request_with,
    save_onnx,
    save_program,
    verified,
)
from tests.compiler.passes.test_graph_passes import checked_on_cpu
from tests.compiler.quantization.models import by_onnxruntime, cnn, normal

IMAGES = normal(8, 3, 12, 12)
SHAPES = {"x": [8, 3, 12, 12]}
UNSIGNED = {"activation_type": QuantType.QUInt8}
FORMS = {
    "qdq": UNSIGNED | {"per_channel": True},
    "qdq, signed": {},
    "qdq, unsigned weights": UNSIGNED | {"weight_type": QuantType.QUInt8},
    "qoperator": UNSIGNED | {"quant_format": QuantFormat.QOperator, "per_channel": True},
    "qoperator, signed": {"quant_format": QuantFormat.QOperator},
}


def products(build):
    """The types of each product's operands."""
    anchors = filter(None, map(find_anchor, build.kernels))
    chosen = (each for each in anchors if any(x in each.operator.name for x in ("conv", "dense")))
    return [tuple(str(buffer.dtype) for buffer in each.operands()) for each in chosen]


def constant_bytes(build):
    values = (x for each in bindings(build.module["main"].body) for x in operands(each.value))
    return sum(as_array(x.value).nbytes for x in values if is_tensor_constant(x))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("target", "steps"), [("cascadelake", "uint8"), ("graviton2", "int8")])
def test_every_form_becomes_the_same_products_of_bytes(tmp_path, form, target, steps):
    build = legalized(by_onnxruntime(cnn(tmp_path), {"x": IMAGES}, **FORMS[form]), target)
    assert set(products(build)) == {(steps, "int8")}
    results = [kernel.buffers[-1] for kernel in build.kernels]
    real_images = [x for x in results if x.dtype == "float32" and list(x.shape[1:3]) == [6, 6]]
    assert len(real_images) == 1  # What the last pooling averages.


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("form", FORMS)
def test_every_form_matches_onnx_runtime(tmp_path, form, target):
    model = by_onnxruntime(cnn(tmp_path), {"x": IMAGES}, **FORMS[form])
    report, _ = verified(model, [IMAGES], target, shapes=SHAPES)
    assert not [note for note in report.diagnostics if note.code == "schedule_replaced"]


@pytest.mark.parametrize(
    ("target", "steps"), [("h100", {"int8", "uint8"}), ("t4", {"float16"}), ("opencl", {"float32"})]
)
def test_each_gpu_gets_the_operands_that_it_multiplies(tmp_path, target, steps):
    model = by_onnxruntime(cnn(tmp_path), {"x": IMAGES}, **FORMS["qdq, signed"])
    build = checked_on_cpu(legalized(model, target, shapes=SHAPES))
    assert {left for left, _ in products(build)} == steps


@pytest.mark.parametrize(
    ("target", "cpu", "instruction"),
    [("x86-64-v3", "Haswell", "pmadd"), ("graviton2", "neoverse-n1", "sdot")],
)
def test_the_largest_bytes_do_not_saturate(tmp_path, target, cpu, instruction):
    text = """(uint8[1, 20, 5, 5] x) => (int32[1, 24, 5, 5] y) {
        y = ConvInteger<pads=[1, 1, 1, 1]>(x, w, zero) }"""
    rng = np.random.default_rng(0)
    x, w = rng.choice(np.uint8([0, 255]), (1, 20, 5, 5)), rng.choice([-128, 127], (24, 20, 3, 3))
    model = save_model(tmp_path, text, w=np.int8(w), zero=np.uint8(3))
    request = request_for(model, target, verify="off")
    assert pipeline.compile_model(request).error is None
    assert instruction in (request.folder / "files/sources.json").read_text()
    status, (got,) = call_from_c(request.folder / "model.so", [x], cpu)
    want = torch.conv2d(torch.tensor(x - 3.0), torch.tensor(w * 1.0), padding=1)
    assert status == 0
    np.testing.assert_array_equal(got, want.numpy())


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("zero", [np.uint8(0), np.uint8(7), np.int8(-128), np.int8(5)])
def test_ties_go_to_the_even_step_whatever_the_zero_point(tmp_path, zero, target):
    text = f"(float[1200] x) => ({zero.dtype}[1200] y) {{ y = QuantizeLinear(x, step, zero) }}"
    x, limits = np.arange(-600, 600, dtype="float32"), np.iinfo(zero.dtype)
    _, run = verified(save_onnx(tmp_path, text, step=np.float32(2), zero=zero), [x], target)
    np.testing.assert_array_equal(run(x)[0], np.clip(np.rint(x / 2) + zero, limits.min, limits.max))


@pytest.mark.parametrize("form", ["qdq", "qdq, unsigned weights"])
def test_a_transposed_convolution_is_of_bytes_too(tmp_path, form):
    text = """(T[8, 3, 12, 12] x) => (T[8, 20, 24, 24] y) {
        y = ConvTranspose<strides=[2, 2], pads=[1, 1, 0, 0]>(x, w, b) }"""
    model = save_model(tmp_path, text, w=(3, 20, 3, 3), b=(20,))
    model = by_onnxruntime(model, {"x": IMAGES}, **FORMS[form])
    assert set(products(legalized(model, "cascadelake"))) == {("uint8", "int8")}
    verified(model, [IMAGES])


def test_a_scalar_stays_a_scalar(tmp_path):
    text = """(float x) => (float y, uint8 z) {
        q = QuantizeLinear(x, step, zero)  y = DequantizeLinear(q, step, zero)
        s = Add(y, y)  z = QuantizeLinear(s, step, zero) }"""
    model = save_onnx(tmp_path, text, step=np.float32(0.25), zero=np.uint8(9))
    _, run = verified(model, [x := np.array(0.8, "float32")])
    assert [each.tolist() for each in run(x)] == [0.75, 15]


def test_pytorchs_quantizers_give_the_same_products(tmp_path):
    def layers(x, conv, linear):
        def weights(module):
            scales = module.weight.detach().flatten(1).abs().amax(1) / 127
            zeros = torch.zeros(len(scales), dtype=torch.int32)
            return torch.fake_quantize_per_channel_affine(
                module.weight, scales, zeros, 0, -127, 127
            )

        x = torch.fake_quantize_per_tensor_affine(x, 0.03, 3, -128, 127)
        x = torch.conv2d(x, weights(conv), conv.bias, padding=1).relu()
        x = torch.fake_quantize_per_tensor_affine(x, 0.02, 0, 0, 127)
        return torch.nn.functional.linear(x.flatten(1), weights(linear), linear.bias)

    torch.manual_seed(0)
    module = Function(layers, conv=torch.nn.Conv2d(3, 8, 3), linear=torch.nn.Linear(1152, 20))
    model = save_program(tmp_path, module, torch.tensor(IMAGES))
    assert products(legalized(model, "cascadelake")) == [("uint8", "int8")] * 2
    verified(model, [IMAGES])


@pytest.mark.parametrize(("block", "bits"), [(0, 8), (32, 4)])
def test_weights_alone_and_tables_stay_narrow(tmp_path, block, bits):
    text = f"""(int64[n] ids) => (float[n, 128] y) {{
        table = DequantizeLinear<axis=0>(rows, row_steps)  x = Gather(table, ids)
        w = DequantizeLinear<axis={0 if block else 1}, block_size={block}>(codes, steps)
        y = MatMul(x, w) }}"""
    rng, half = np.random.default_rng(0), 2 ** (bits - 1)
    weights = {
        "rows": rng.integers(-128, 128, (300, 256), "int8"),
        "row_steps": rng.uniform(0.01, 0.02, 300).astype("float32"),
        "codes": rng.integers(-half, half, (256, 128), "int8"),
        "steps": rng.uniform(0.01, 0.02, (8, 128) if block else 128).astype("float32"),
    }
    model = save_onnx(tmp_path, text, opset=21, **weights)
    stored = sum(array.nbytes for array in weights.values())
    assert constant_bytes(legalized(model, "native")) < 1.1 * stored
    verified(model)


def float8_model(folder):
    layers = "".join(
        f"""q{n} = QuantizeLinear(v{n}, step, zero)  d{n} = DequantizeLinear(q{n}, step, zero)
        w{n} = DequantizeLinear(codes, scale, zero)  p{n} = MatMul(d{n}, w{n})
        v{n + 1} = Relu(p{n})
        """
        for n in range(3)
    )
    text = f"(float[40, 64] v0) => (float[40, 64] v3) {{ {layers} }}"
    float8 = ml_dtypes.float8_e4m3fn
    numbers = {"step": np.float32(0.01), "scale": np.float32(0.002), "zero": float8(0)}
    path = save_onnx(folder, text, codes=(normal(64, 64) * 90).astype(float8), **numbers)
    onnx.checker.check_model(path)
    return path


@pytest.mark.parametrize("target", TARGETS)
def test_a_float8_model_matches_onnx_runtime(tmp_path, target):
    x = normal(40, 64) * np.float32(10.0) ** np.arange(-5, 3).repeat(5)[:, None]
    verified(float8_model(tmp_path), [x.astype("float32")], target)


@pytest.mark.parametrize(("target", "dtype"), [("h100", "float8_e4m3fn"), ("a100", "float32")])
def test_float8_goes_to_the_tensor_cores_that_take_it(tmp_path, target, dtype):
    model = float8_model(tmp_path)
    assert set(products(legalized(model, target))) == {(dtype, dtype)}
    report = pipeline.compile_model(request_with(model, target=target, verify="off"))
    assert {kernel.source for kernel in report.kernels} == {"cuda.gemm", "cuda.elementwise"}
