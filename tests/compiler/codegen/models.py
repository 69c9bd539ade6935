"""The three small models that every family of targets must build, and how to compile them."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime

from tensorkiln.contract.spec import Spec
from tensorkiln.targets import resolve
from tensorkiln.targets.probe import probe
from tensorkiln_compiler.pipeline import compile_model
from tensorkiln_compiler.request import Request

HEADER = '<ir_version: 9, opset_import: ["": 18]>'
hardware = cache(probe)

CNN = """
cnn (float[1, 3, 16, 16] image) => (float[1, 10] scores) {
    a = Conv<pads = [1, 1, 1, 1]>(image, w1, b1)
    b = Relu(a)
    c = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)
    d = Conv<strides = [2, 2]>(c, w2)
    e = Sigmoid(d)
    f = GlobalAveragePool(e)
    g = Flatten(f)
    h = Gemm(g, w3, b3)
    scores = Softmax(h)
}"""
SUM = """
sum (float[1, 64, a, b] x, float[1, 64, a, b] y) => (float[1, 64, a, b] z) { z = Add(x, y) }"""


def _rms_norm(out, x, scale):
    return f"""
    {out}_2 = Mul({x}, {x})
    {out}_m = ReduceMean({out}_2, last)
    {out}_e = Add({out}_m, epsilon)
    {out}_r = Sqrt({out}_e)
    {out}_n = Div({x}, {out}_r)
    {out} = Mul({out}_n, {scale})"""


def _heads(out, weight):
    return f"""
    {out}_p = MatMul(n1, {weight})
    {out}_s = Reshape({out}_p, split)
    {out} = Transpose<perm = [0, 2, 1, 3]>({out}_s)"""


def _rotate(out, x):
    return f"""
    {out}_a, {out}_b = Split<axis = -1, num_outputs = 2>({x})
    {out}_n = Neg({out}_b)
    {out}_t = Concat<axis = -1>({out}_n, {out}_a)
    {out}_c = Mul({x}, cos)
    {out}_s = Mul({out}_t, sin)
    {out} = Add({out}_c, {out}_s)"""


# One Llama block: RMS norm, rotary attention whose two heads share keys and values, and SwiGLU.
DECODER = f"""
decoder (int64[1, n] tokens) => (float[1, n, 48] logits, int64[1, n] best)
<int64[1] last = {{-1}}, int64[4] split = {{0, 0, -1, 16}}, int64[3] join = {{0, 0, 32}},
 int64 zero = {{0}}, int64 one = {{1}}, float epsilon = {{0.00001}}, float scale = {{0.25}},
 float never = {{-1000000000.0}}>
{{
    x = Gather(embedding, tokens)
    shape = Shape(tokens)
    length = Gather(shape, one)
    positions = Range(zero, length, one)
    column = Unsqueeze(positions, last)
    steps = Cast<to = 1>(column)
    angles = Mul(steps, frequencies)
    cos = Cos(angles)
    sin = Sin(angles)
    {_rms_norm("n1", "x", "g1")}
    {_heads("q0", "wq")} {_heads("k0", "wk")} {_heads("v", "wv")}
    {_rotate("q", "q0")} {_rotate("k", "k0")}
    kt = Transpose<perm = [0, 1, 3, 2]>(k)
    products = MatMul(q, kt)
    scaled = Mul(products, scale)
    visible = LessOrEqual(positions, column)
    masked = Where(visible, scaled, never)
    weights = Softmax(masked)
    mixed = MatMul(weights, v)
    by_token = Transpose<perm = [0, 2, 1, 3]>(mixed)
    joined = Reshape(by_token, join)
    attended = MatMul(joined, wo)
    y = Add(x, attended)
    {_rms_norm("n2", "y", "g2")}
    gate = MatMul(n2, wg)
    opening = Sigmoid(gate)
    silu = Mul(gate, opening)
    up = MatMul(n2, wu)
    hidden = Mul(silu, up)
    down = MatMul(hidden, wd)
    z = Add(y, down)
    logits = MatMul(z, head)
    best = ArgMax<axis = -1, keepdims = 0>(logits)
}}"""
WEIGHTS = {
    "cnn": {"w1": (8, 3, 3, 3), "b1": (8,), "w2": (16, 8, 3, 3), "w3": (16, 10), "b3": (10,)},
    "sum": {},
    "decoder": {
        "embedding": (48, 32),
        "frequencies": (16,),
        "g1": (32,),
        "g2": (32,),
        "head": (32, 48),
        "wq": (32, 32),
        "wk": (32, 16),
        "wv": (32, 16),
        "wo": (32, 32),
        "wg": (32, 64),
        "wu": (32, 64),
        "wd": (64, 32),
    },
}


@dataclass
class Case:
    model: onnx.ModelProto
    inputs: list[np.ndarray]

    def expected(self):
        session = onnxruntime.InferenceSession(self.model.SerializeToString())
        names = [each.name for each in session.get_inputs()]
        return session.run(None, dict(zip(names, self.inputs, strict=True)))

    def check(self, outputs):
        for actual, expected in zip(outputs, self.expected(), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def parse(text, **weights):
    model = onnx.parser.parse_model(HEADER + text)
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(value, name) for name, value in weights.items()
    )
    return model


@cache
def case(name):
    random = np.random.default_rng(0)

    def normal(shape):
        return (0.3 * random.standard_normal(shape)).astype("float32")

    text, inputs = {
        "cnn": (CNN, [normal((1, 3, 16, 16))]),
        "sum": (SUM, [normal((1, 64, 5, 7)), normal((1, 64, 5, 7))]),
        "decoder": (DECODER, [random.integers(0, 48, (1, 7))]),
    }[name]
    return Case(parse(text, **{key: normal(size) for key, size in WEIGHTS[name].items()}), inputs)


def compile_to(folder: Path, model, target, cache=None, **spec):
    """Returns the report. The library is `folder / "model.so"`."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder.with_suffix(".onnx")
    onnx.save(model, path)
    request = Request(
        model=path,
        model_name="model.onnx",
        spec=Spec(target=target, **({"verify": "off"} | spec)),
        target=resolve(target, [hardware()]),
        hardware=hardware(),
        folder=folder,
        cache=cache,
    )
    return compile_model(request)


def build(folder: Path, model, target, **spec):
    report = compile_to(folder, model, target, **spec)
    assert report.error is None, report.error.detail
    return folder / "model.so"
