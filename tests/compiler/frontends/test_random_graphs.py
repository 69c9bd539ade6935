"""Random small graphs, with a symbolic first size, must match ONNX Runtime."""

import random

import numpy as np
import pytest

from tests.compiler.frontends.models import TARGETS, save_onnx, verified


class RandomGraph:
    """A shape holds None for the symbolic size."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.shapes = {"x": [None, *self.random.choices([1, 2, 3, 4, 6], k=3)]}
        self.lines, self.weights = [], {}
        steps = [self.unary, self.binary, self.transpose, self.reduce, self.cut, self.pad,
                 self.matmul, self.concat, self.gather, self.softmax, self.window,
                 self.merge]  # fmt: skip
        while len(self.lines) < 12:
            name = self.random.choice(list(self.shapes)[-2:])
            shape = list(self.shapes[name])
            axis = self.random.randrange(len(shape))
            if call := self.random.choice(steps)(name, shape, axis):
                self.shapes[f"v{len(self.lines)}"] = shape
                self.lines.append(f"v{len(self.lines)} = {call}")

    def weight(self, value):
        self.weights[f"w{len(self.weights)}"] = value
        return f"w{len(self.weights) - 1}"

    def unary(self, x, shape, axis):
        operators = ["Relu", "Tanh", "Sigmoid", "Neg", "Abs", "Erf", "Softsign"]
        return f"{self.random.choice(operators)}({x})"

    def binary(self, x, shape, axis):
        alike = [name for name, other in self.shapes.items() if other == shape]
        sizes = tuple(self.random.choice([1, size or 1]) for size in shape[axis:])
        other = self.random.choice([*alike, self.weight(sizes)])
        return f"{self.random.choice(['Add', 'Sub', 'Mul', 'Max', 'Min'])}({other}, {x})"

    def transpose(self, x, shape, axis):
        order = self.random.sample(range(len(shape)), len(shape))
        shape[:] = [shape[place] for place in order]
        return f"Transpose <perm = {order}> ({x})"

    def reduce(self, x, shape, axis):
        shape[axis] = 1
        return f"Reduce{self.random.choice(['Mean', 'Max', 'L2'])}({x}, {self.weight([axis])})"

    def cut(self, x, shape, axis):
        start, stop, step = self.random.choice([(1, 99, 2), (-1, -99, -1), (0, -1, 1), (-2, 99, 1)])
        shape[axis] = shape[axis] and len(range(shape[axis])[start:stop:step])
        bounds = ", ".join(self.weight([number]) for number in (start, stop, axis, step))
        return shape[axis] and f"Slice({x}, {bounds})"

    def pad(self, x, shape, axis):
        shape[axis] = shape[axis] and shape[axis] + 3
        mode = self.random.choice(["constant", "edge"])
        return (
            shape[axis]
            and f'Pad <mode = "{mode}"> ({x}, {self.weight([1, 2])}, "", {self.weight([axis])})'
        )

    def matmul(self, x, shape, axis):
        inner, shape[-1] = shape[-1], self.random.choice([1, 5, 16])
        return inner and f"MatMul({x}, {self.weight((inner, shape[-1]))})"

    def concat(self, x, shape, axis):
        shape[axis] = shape[axis] and 2 * shape[axis]
        return shape[axis] and f"Concat <axis = {axis}> ({x}, {x})"

    def gather(self, x, shape, axis):
        shape[axis] = 3
        return f"Gather <axis = {axis}> ({x}, {self.weight([-1, 0, -1])})"

    def softmax(self, x, shape, axis):
        return f"{self.random.choice(['Softmax', 'LogSoftmax'])} <axis = {axis}> ({x})"

    def window(self, x, shape, axis):
        if len(shape) < 3 or None in shape[1:]:
            return None
        rank, stride = len(shape) - 2, self.random.choice([1, 2])
        shape[2:] = [(size - 1) // stride + 1 for size in shape[2:]]
        settings = (
            f"<kernel_shape = {[3] * rank}, pads = {[1] * 2 * rank}, strides = {[stride] * rank}>"
        )
        if (kind := self.random.choice(["Conv", "MaxPool", "AveragePool"])) != "Conv":
            return f"{kind} {settings} ({x})"
        channels, shape[1] = shape[1], 4
        return f"Conv {settings} ({x}, {self.weight((4, channels, *[3] * rank))})"

    def merge(self, x, shape, axis):
        if len(shape) < 3 or None in shape[-2:]:
            return None
        shape[-2:] = [shape[-2] * shape[-1]]
        return f"Reshape({x}, {self.weight(np.array([*[0] * (len(shape) - 1), -1]))})"

    def text(self):
        sizes = ", ".join(str(size or "n") for size in self.shapes["x"])
        return (
            f"(float[{sizes}] x) => (float v11, float v10, float v6) {{ {'  '.join(self.lines)} }}"
        )


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("seed", range(16))
def test_a_random_graph_matches_onnx_runtime(tmp_path, seed, target):
    graph = RandomGraph(seed)
    report, _ = verified(save_onnx(tmp_path, graph.text(), **graph.weights), target=target)
    assert report.verification.reference.startswith("ONNX Runtime"), graph.text()
    assert len(report.verification.runs) >= 2
