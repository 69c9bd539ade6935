"""Four kinds of model, each also in a form whose further inputs turn faults on."""

from dataclasses import dataclass, field

import numpy as np
import onnx

from tests.compiler.building import save_model

WIDTH, DEPTH, CLASSES = 32, 4, 40
# Each knob's type in the graph, and the value at which it changes nothing.
KNOBS = {
    "gain": ("T[1]", np.ones(1)),
    "bias": ("T[1]", np.ones(1)),
    "residual": ("T[1]", np.ones(1)),
    "mask": ("T[1]", np.ones(1)),
    "tile": (f"T[{WIDTH}]", np.ones(WIDTH)),
    "order": (f"int64[{WIDTH}]", np.arange(WIDTH)),
}
FAULTS = {
    "zeroed output": {"gain": np.zeros(1)},
    "output 20% too small": {"gain": np.full(1, 0.8)},
    "dropped bias": {"bias": np.zeros(1)},
    "dropped residual": {"residual": np.zeros(1)},
    "ignored mask": {"mask": np.zeros(1)},
    "wrong last tile": {"tile": np.arange(WIDTH) < WIDTH - 4},
    "swapped channels": {"order": np.array([1, 0, *range(2, WIDTH)])},
}


@dataclass
class Writer:
    """Writes a graph as text. Each method gives the name of the value that it made."""

    dtype: str
    has_knobs: bool
    lines: list = field(default_factory=list)
    weights: dict = field(default_factory=dict)
    knobs: list = field(default_factory=list)

    def node(self, operator, *inputs):
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {operator}({', '.join(inputs)})")
        return name

    def weight(self, value):
        name = f"w{len(self.weights)}"
        self.weights[name] = value
        return name

    def knob(self, name, value, applies=True, axis=-1):
        if not (self.has_knobs and applies):
            return value
        self.knobs.append(name)
        if name == "order":
            return self.node(f"Gather<axis = {axis}>", value, name)
        if name == "tile" and axis == 1:
            self.lines.append(
                "column_shape = Constant<value_ints = [-1, 1, 1]>()  "
                "column = Reshape(tile, column_shape)"
            )
            name = "column"
        return self.node("Mul", value, name)

    def bias(self, shape, is_faulty):
        rng = np.random.default_rng(len(self.weights))
        return self.knob("bias", self.weight(rng.normal(0, 0.4, shape)), is_faulty)

    def dense(self, x, columns=WIDTH, is_faulty=False):
        product = self.node("MatMul", x, self.weight((WIDTH, columns)))
        return self.node("Add", product, self.bias(columns, is_faulty))

    def conv(self, x, channels=WIDTH, is_faulty=False):
        product = self.node("Conv<pads = [1, 1, 1, 1]>", x, self.weight((WIDTH, channels, 3, 3)))
        return self.node("Add", product, self.bias((WIDTH, 1, 1), is_faulty))

    def residual(self, x, branch, is_faulty, axis=-1):
        total = self.node("Add", self.knob("residual", x, is_faulty), branch)
        return self.knob("order", self.knob("tile", total, is_faulty, axis), is_faulty, axis)

    def norm(self, x):
        return self.node("LayerNormalization", x, self.weight(np.linspace(0.5, 1.5, WIDTH)))

    def attention(self, x, mask):
        def heads(order):
            split = self.node("Reshape", self.dense(x), self.weight([0, 0, 2, WIDTH // 2]))
            return self.node(f"Transpose<perm = {order}>", split)

        scores = self.node("MatMul", heads([0, 2, 1, 3]), heads([0, 2, 3, 1]))
        scores = self.node("Add", self.node("Mul", scores, self.weight(0.25)), mask)
        mixed = self.node("MatMul", self.node("Softmax", scores), heads([0, 2, 1, 3]))
        mixed = self.node("Transpose<perm = [0, 2, 1, 3]>", mixed)
        return self.dense(self.node("Reshape", mixed, self.weight([0, 0, WIDTH])))

    def quantized(self, x):
        step, zero = self.weight(0.04), self.weight(np.uint8(128))
        return self.node("DequantizeLinear", self.node("QuantizeLinear", x, step, zero), step, zero)


def cnn(w):
    x = w.node("Relu", w.conv("image", 3))
    for layer in range(DEPTH):
        branch = w.conv(w.node("Relu", w.conv(x)), is_faulty=layer == 1)
        x = w.node("Relu", w.residual(x, branch, layer == 1, axis=1))
    pooled = w.node("Flatten", w.node("GlobalAveragePool", x))
    return "T[2, 3, 18, 18] image", w.dense(pooled, CLASSES)


def encoder(w):
    element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(w.dtype))
    hidden = w.node("Sub", w.weight(1.0), w.node(f"Cast<to = {element}>", "attention_mask"))
    mask = w.node("Unsqueeze", w.node("Mul", hidden, w.weight(-1e4)), w.weight([1, 2]))
    x, mask = _embedded(w), w.knob("mask", mask)
    for layer in range(DEPTH):
        x = w.norm(w.node("Add", x, w.attention(x, mask)))
        branch = w.dense(w.node("Gelu", w.dense(x)), is_faulty=layer == 1)
        x = w.norm(w.residual(x, branch, layer == 1))
    return "int64[3, 24] ids, int64[3, 24] attention_mask", x


def decoder(w):
    x, mask = _embedded(w), w.knob("mask", w.weight(np.triu(np.full((24, 24), -1e4), 1)))
    for layer in range(DEPTH):
        x = w.node("Add", x, w.attention(w.norm(x), mask))
        branch = w.dense(w.node("Gelu", w.dense(w.norm(x))), is_faulty=layer == 1)
        x = w.residual(x, branch, layer == 1)
    return "int64[2, 24] ids", w.node("Softmax", w.dense(w.norm(x), CLASSES))


def quantized(w):
    x = "features"
    for layer in range(DEPTH):
        inner = w.quantized(w.node("Relu", w.dense(w.quantized(x))))
        x = w.residual(x, w.dense(inner, is_faulty=layer == 1), layer == 1)
    return f"T[48, {WIDTH}] features", w.dense(w.quantized(x), CLASSES)


def _embedded(w):
    table = np.random.default_rng(0).normal(size=(500, WIDTH))
    return w.node("Gather", w.weight(table), "ids")


MODELS = {make.__name__: make for make in (cnn, encoder, decoder, quantized)}


def save(folder, name, dtype, has_knobs):
    """The file, and the knobs that follow its own inputs."""
    writer = Writer(dtype, has_knobs)
    inputs, result = MODELS[name](writer)
    result = writer.knob("gain", result)
    inputs += "".join(f", {KNOBS[knob][0]} {knob}" for knob in writer.knobs)
    rank = {"encoder": 3, "decoder": 3}.get(name, 2)
    text = f"({inputs}) => (T[{', '.join('?' * rank)}] {result}) {{ {'  '.join(writer.lines)} }}"
    folder.mkdir(parents=True)
    return save_model(folder, text, dtype, **writer.weights), writer.knobs
