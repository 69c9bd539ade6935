"""The arithmetic that Vulkan kernels do themselves, against PyTorch's."""

import math

import numpy as np
import pytest
import torch

from tests.compiler.numerics.running import check_table
from tests.compiler.portable.devices import need

EDGES = [
    0.0,
    1.0,
    -1.0,
    0.5,
    2.0,
    -3.0,
    1e-20,
    -1e-6,
    1e4,
    80.0,
    -80.0,
    math.inf,
    -math.inf,
    math.nan,
]
UNARY = [
    *("exp", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "sqrt", "rsqrt", "sigmoid"),
    *("round", "floor", "ceil", "trunc"),
]


def pairs(values):
    return [each.flatten() for each in torch.meshgrid(values, values, indexing="ij")]


def test_functions(tmp_path):
    x = torch.cat([torch.tensor(EDGES), torch.linspace(-7.3, 7.1, 40), torch.linspace(-1, 1.3, 23)])
    table = {name: lambda x, y, name=name: getattr(torch, name)(x) for name in UNARY}
    table |= {"atan2": torch.atan2, "divide": torch.div, "copysign": torch.copysign}
    table["pow"] = lambda x, y: x.clamp(-9, 9) ** y.clamp(-4, 4)
    table["fmod"] = lambda x, y: torch.fmod(x.clamp(-9, 9), y.abs().clamp(min=0.01))
    check_table(tmp_path, table, pairs(x), need("vulkan"), 5e-6)


def test_64_bit_integers(tmp_path):
    sizes = [
        1,
        2,
        7,
        31,
        32,
        33,
        63,
        2**31 - 1,
        2**31,
        2**32,
        2**32 + 5,
        3**25,
        2**52 + 3,
        2**62 + 9,
    ]
    values = torch.tensor([*sizes, *(-size for size in sizes)])
    table = {
        "sum": torch.add,
        "difference": torch.sub,
        "product": torch.mul,
        "quotient": lambda a, b: a // b,
        "remainder": torch.remainder,
        "towards zero": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
        "order": lambda a, b: (a < b).long() + 2 * (a <= b) + 4 * (a == b),
        "least": torch.minimum,
        "left": lambda a, b: a << (b & 63),
        "right": lambda a, b: a >> (b & 63),
        "bits": lambda a, b: ~a ^ b | a & 5,
        "narrowed": lambda a, b: a.to(torch.int8).long() + a.to(torch.uint8) + a.int(),
        "through doubles": lambda a, b: (a >> 11).double().long(),
        "through floats": lambda a, b: ((a >> 40) << 30).float().long(),
    }
    # In halves, as they are compared as doubles.
    halves = {
        name: lambda a, b, f=f: (f(a, b) >> 32, f(a, b) & (2**32 - 1)) for name, f in table.items()
    }
    check_table(tmp_path, halves, pairs(values), need("vulkan"))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rounding_to_16_bits(tmp_path, dtype):
    bits = np.random.default_rng(0).integers(0x32000000, 0x48000000, 4001, "uint32")
    ties = bits[:500] & ~np.uint32(0x1FFF) | 0x1000
    x = torch.cat([torch.tensor(EDGES), torch.from_numpy(np.append(bits, ties).view("float32"))])
    table = {"rounded": lambda x: x.to(dtype), "negative": lambda x: (-x).to(dtype)}
    check_table(tmp_path, table, [x], need("vulkan"))
