"""Integers beyond 32 bits on WebGPU, whose language has none."""

import itertools

import numpy as np
import torch

from tests.compiler.codegen.models import build, parse
from tests.compiler.numerics.running import build_table, run

NUMBERS = [1, -1, 7, -33, 2**31 - 1, 2**31, -(2**31) - 1, 2**32 - 1, 2**32, -(2**40) - 12_345]
NUMBERS += [2**53 + 2**29 + 1, 0x1234_5678_9ABC_DEF1, 2**63 - 1, -(2**63) + 1]

TABLE = {
    "a constant": lambda x, y: x + 2**40,
    "product": lambda x, y: x * y - y,
    "floored quotient": lambda x, y: x // y,
    "truncated quotient": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    "remainder": lambda x, y: x % y,
    "comparisons": lambda x, y: (x < y) * 4 + (x >= y) * 2 + (x == y),
    "extremes": lambda x, y: torch.maximum(x, y) ^ ~torch.minimum(x, y) | (x & 5),
    "shifts": lambda x, y: (x << (y & 63)) + (x >> (y & 63)),
    "to float": lambda x, y: x.float(),
    "from float": lambda x, y: ((x >> 1).float() * 0.75).long(),
    "through narrow types": lambda x, y: x.int().long() * y.to(torch.uint8) + x.bool(),
    "sum": lambda x, y: x.sum(),
    "maximum": lambda x, y: (-x.abs() - 2**32).amax(),
    "running sum": lambda x, y: x.cumsum(0),
    "sort": lambda x, y: y.sort().values,
    "a hash of positions": lambda x, y: x[torch.arange(x.shape[0]) * 2_654_435_761 % 101],
}


def test_int64_is_exact(tmp_path):
    inputs = list(torch.tensor(list(itertools.product(NUMBERS, NUMBERS))).T.contiguous())
    length = {0: torch.export.Dim("length", min=101, max=1000)}
    library = build_table(tmp_path, TABLE, inputs, "webgpu", [length, length])
    for got, (name, function) in zip(run(library, "webgpu", inputs), TABLE.items(), strict=True):
        np.testing.assert_array_equal(got, function(*inputs).numpy(), name, strict=True)


def test_uint64_is_exact(tmp_path):
    text = """unsigned (uint64[196] x, uint64[196] y) => (uint64[196] z, float[196] real) {
        larger = Max(x, y)  quotient = Div(larger, y)  product = Mul(x, odd)
        high = BitShift<direction = "RIGHT">(product, count)  z = Add(quotient, high)
        real = Cast<to = 1>(x) }"""
    odd, count = np.uint64(0x9E37_79B9_7F4A_7C15), np.uint64(31)
    x, y = np.array(list(itertools.product(NUMBERS, NUMBERS))).T.astype("uint64")
    library = build(tmp_path / "out", parse(text, odd=odd, count=count), "webgpu")
    z, real = run(library, "webgpu", [x, y])
    np.testing.assert_array_equal(z, np.maximum(x, y) // y + (x * odd >> count))
    np.testing.assert_array_equal(real, x.astype("float32"))
