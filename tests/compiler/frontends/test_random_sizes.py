"""Random graphs that compute with two symbolic sizes must match NumPy over the whole range."""

import random

import numpy as np
import pytest

from tests.compiler.frontends.models import TARGETS, loaded, normal, save_onnx

LARGEST = 21


class RandomResizing:
    """Each step adds nodes that make a matrix of the last one, and the same step in NumPy."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.lines, self.weights, self.steps, self.last = [], {}, [], "x"
        kinds = [self.cut, self.halve, self.pad, self.round_up, self.windows, self.roll,
                 self.transpose, self.join, self.centre]  # fmt: skip
        for _ in range(5):
            self.last, step = self.random.choice(kinds)(self.last, self.random.randrange(2))
            self.steps.append(step)

    def node(self, operator, *operands):
        """A number is a vector of one entry."""
        names = []
        for operand in operands:
            if not isinstance(operand, str):
                self.weights[f"w{len(self.weights)}"] = np.array([operand])
            names.append(operand if isinstance(operand, str) else f"w{len(self.weights) - 1}")
        self.lines.append(f"v{len(self.lines)} = {operator} ({', '.join(names)})")
        return f"v{len(self.lines) - 1}"

    def size(self, x, axis):
        return self.node(f"Shape <start = {axis}, end = {axis + 1}>", x)

    def vector(self, *entries):
        return self.node("Concat <axis = 0>", *entries)

    def cut(self, x, axis):
        """Never to nothing."""
        bounds = self.random.choice([(0, 999, 2), (-1, -999, -2), (-3, 999, 1), (0, 7, 3)])
        cut = self.node("Slice", x, *bounds[:2], axis, bounds[2])
        return cut, lambda a: a[(slice(None),) * axis + (slice(*bounds),)]

    def halve(self, x, axis):
        start = self.node("Div", self.size(x, axis), 2)
        cut = self.node("Slice", x, start, 999, axis)
        return cut, lambda a: np.split(a, [a.shape[axis] // 2], axis)[1]

    def padded(self, x, axis, before, after, mode="constant"):
        return self.node(f'Pad <mode = "{mode}">', x, self.vector(before, after), '""', axis)

    def pad(self, x, axis):
        mode = self.random.choice(["constant", "edge"])
        return self.padded(x, axis, 1, 2, mode), lambda a: padded(a, axis, 1, 2, mode)

    def to_multiple(self, x, axis, of):
        lacking = self.node("Sub", of, self.node("Mod", self.size(x, axis), of))
        return self.padded(x, axis, 0, self.node("Mod", lacking, of))

    def round_up(self, x, axis):
        of = self.random.choice([2, 3, 4])
        return self.to_multiple(x, axis, of), lambda a: padded(a, axis, 0, -a.shape[axis] % of)

    def windows(self, x, _):
        of = self.random.choice([2, 3])
        rows = self.node("Reshape", self.to_multiple(x, 1, of), self.vector(-1, of))
        return rows, lambda a: padded(a, 1, 0, -a.shape[1] % of).reshape(-1, of)

    def roll(self, x, axis):
        parts = self.node("Slice", x, -2, 999, axis), self.node("Slice", x, 0, -2, axis)
        rolled = self.node(f"Concat <axis = {axis}>", *parts)
        return rolled, lambda a: np.roll(a, min(2, a.shape[axis]), axis)

    def transpose(self, x, _):
        return self.node("Transpose", x), np.transpose

    def join(self, x, axis):
        joined = self.node(f"Concat <axis = {axis}>", x, self.node("Tanh", x))
        return joined, lambda a: np.concatenate([a, np.tanh(a)], axis)

    def centre(self, x, axis):
        centred = self.node("Sub", x, self.node("ReduceMax", x, axis))
        return centred, lambda a: a - a.max(axis, keepdims=True)

    def text(self):
        return f"(float[h, w] x) => (float {self.last}) {{ {'  '.join(self.lines)} }}"


def padded(array, axis, before, after, mode="constant"):
    return np.pad(array, [(before, after) if a == axis else (0, 0) for a in range(2)], mode)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("seed", [*range(11), 24])  # The last needs `hide_divided_indices`.
def test_random_resizing_is_right_at_each_size(tmp_path, seed, target):
    graph = RandomResizing(seed)
    model = save_onnx(tmp_path, graph.text(), **graph.weights)
    _, library = loaded(model, target=target, dims={name: {"max": LARGEST} for name in "hw"})
    for shape in [(h, w) for h in (1, 2, 5, 8, LARGEST) for w in (1, 3, 4, 11, LARGEST)]:
        wanted = x = normal(*shape)
        for step in graph.steps:
            wanted = step(wanted)
        np.testing.assert_allclose(library(x), wanted, atol=1e-5, strict=True, err_msg=graph.text())
