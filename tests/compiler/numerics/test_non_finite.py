"""NaN and the infinities come out of each operator as they do in PyTorch."""

import itertools
from math import inf, nan

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.compiler.building import hardware
from tests.compiler.frontends.models import TARGETS
from tests.compiler.numerics.running import build_table, check_table
from tests.servers import program

SPECIAL = [nan, inf, -inf, 0.0, 0.75, -1.5, 7.0, -4.0]
# A NaN with every bit of its payload set is what CUDA's arithmetic gives.
FULL_NANS = torch.from_numpy(np.uint32([0x7FFFFFFF, 0xFFFFFFFF]).view("float32"))

CLAMPS = {
    "relu": lambda x, y: x.relu(),
    "relu6": lambda x, y: F.relu6(x),
    "clamp": lambda x, y: x.clamp(-1, 2),
    "clamp by tensors": lambda x, y: x.clamp(y, y + 1),
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "hardsigmoid": lambda x, y: F.hardsigmoid(x),
    "erf": lambda x, y: x.erf(),
}
ELEMENTWISE = {
    "fmax": torch.fmax,
    "fmin": torch.fmin,
    "hardswish": lambda x, y: F.hardswish(x),
    "leaky_relu": lambda x, y: F.leaky_relu(x),
    "elu": lambda x, y: F.elu(x),
    "softplus": lambda x, y: F.softplus(x),
    "logsigmoid": lambda x, y: F.logsigmoid(x),
    "mish": lambda x, y: F.mish(x),
    "silu": lambda x, y: F.silu(x),
    # PyTorch's own two implementations disagree on what infinity gives.
    "gelu": lambda x, y: F.gelu(x.clamp(max=9)),
    "gelu_tanh": lambda x, y: F.gelu(x, approximate="tanh"),
    "threshold": lambda x, y: F.threshold(x, 0.5, 3),
    "hardshrink": lambda x, y: F.hardshrink(x),
    "softshrink": lambda x, y: F.softshrink(x),
    "sign": lambda x, y: x.sign(),
    "exp": lambda x, y: x.exp(),
    "tanh": lambda x, y: x.tanh(),
    "sigmoid": lambda x, y: x.sigmoid(),
    "logit": lambda x, y: x.logit(1e-3),
    "logaddexp": torch.logaddexp,
    "nan_to_num": lambda x, y: x.nan_to_num(1, 2, 3),
    "to bool": lambda x, y: x.bool(),
    "equal to itself": lambda x, y: torch.where(x == x, x, 5),
    "at least itself": lambda x, y: x >= x,
    "not less": lambda x, y: ~(x < y),
    "neither": lambda x, y: torch.where(x > y, 1, torch.where(x <= y, 2, 3)),
    "times zero": lambda x, y: x * 0,
    "zero over": lambda x, y: 0 / x,
    "over zero": lambda x, y: x / 0,
    "minus itself": lambda x, y: x - x,
}
REDUCTIONS = {
    "amax": lambda x: x.amax(1),
    "amin": lambda x: x.amin(1),
    "amax of columns": lambda x: x.amax(0),
    "max of all": lambda x: x.max(),
    "max with index": lambda x: x.max(1),
    "argmin": lambda x: x.argmin(1),
    "largest magnitude": lambda x: x.norm(inf, 1),
    "least magnitude": lambda x: x.norm(-inf, 1),
    "softmax": lambda x: x.softmax(1),
    "max_pool1d": lambda x: F.max_pool1d(x[None], 3, 2, 1),
    "max_pool2d": lambda x: F.max_pool2d(x.view(1, -1, 8, 8), 3, 2, 1),
    "adaptive_max_pool2d": lambda x: F.adaptive_max_pool2d(x.view(1, -1, 8, 8), 3),
}
ORDERS = {
    "logsumexp": lambda x: x.logsumexp(1),
    "log_softmax": lambda x: x.log_softmax(1),
    "softmax of columns": lambda x: x.softmax(0),
    "sort": lambda x: x.sort(stable=True),
    "sort down": lambda x: x.sort(descending=True, stable=True),
    "topk": lambda x: x.topk(3).values,
    "kthvalue": lambda x: x.kthvalue(63).values,
    "median": lambda x: x.median(1).values,
    "cummax": lambda x: x.cummax(1),
    "cummin": lambda x: x.cummin(1),
    "logcumsumexp": lambda x: x.logcumsumexp(1),
    "bucketize": lambda x: torch.bucketize(x, torch.tensor([-1.0, 0, 1])),
    "scatter amax": lambda x: x[:, :4].scatter_reduce(
        1, torch.arange(64).expand_as(x) % 4, x, "amax"
    ),
    "scatter amin": lambda x: x[:, :4].scatter_reduce(
        1, torch.arange(64).expand_as(x) % 4, x, "amin"
    ),
}


def pairs():
    return list(torch.tensor(list(itertools.product(SPECIAL, SPECIAL))).T.contiguous())


def rows():
    x = torch.randn(12, 64, generator=torch.Generator().manual_seed(0))
    x[1, 0] = x[2, 37] = x[3, 63] = x[4, 9] = x[4, 50] = x[5, 3] = nan
    x[5, 20] = x[6, 11] = x[7] = inf
    x[8, 30] = x[9] = -inf
    x[10] = nan
    return x


@pytest.mark.parametrize("target", TARGETS)
def test_elementwise_operators(tmp_path, target):
    check_table(tmp_path, CLAMPS | ELEMENTWISE, pairs(), target, 1e-5)


@pytest.mark.parametrize("target", TARGETS)
def test_reductions_and_orders(tmp_path, target):
    check_table(tmp_path, REDUCTIONS | ORDERS, [rows()], target, 1e-5)


def in_type(function, dtype):
    def converted(*inputs):
        results = torch.utils._pytree.tree_leaves(function(*[x.to(dtype) for x in inputs]))
        return [each.float() for each in results]

    return converted


@pytest.mark.parametrize("target", TARGETS)
def test_other_float_types(tmp_path, target):
    table = {
        f"{name} in {dtype}": in_type(function, dtype)
        for dtype in (torch.float16, torch.bfloat16, torch.float64)
        for name, function in {
            "clamp": lambda x: x.clamp(-1, 2),
            "maximum": lambda x: torch.maximum(x, x.flip(0)),
            "amin": REDUCTIONS["amin"],
            "max_pool2d": REDUCTIONS["max_pool2d"],
        }.items()
    }
    check_table(tmp_path, table, [rows()], target, 1e-2)


@pytest.mark.parametrize("target", ["opencl", "vulkan", "webgpu"])
@pytest.mark.long
def test_other_gpus(tmp_path, target):
    table = CLAMPS | {
        name: lambda x, y, function=function: function(x) for name, function in REDUCTIONS.items()
    }
    table["relu of a product"] = lambda x, y: (x @ torch.ones(64, 64)).relu()
    check_table(tmp_path, table, [rows(), rows().flip(0)], target, 1e-4)


@pytest.mark.parametrize("target", [*TARGETS, pytest.param("sm_75", marks=pytest.mark.gpu)])
def test_rounding_to_16_bits_keeps_every_nan(tmp_path, target):
    table = {
        "bfloat16": lambda x: x.bfloat16(),
        "float16": lambda x: x.half(),
        "bfloat16 of a function": lambda x: x.tan().bfloat16(),
        "maximum": lambda x: x.tan().relu(),
    }
    check_table(tmp_path, table, [torch.cat([FULL_NANS, torch.tensor(SPECIAL)] * 4)], target, 1e-2)


PRECISIONS = [
    ("native", "model"),
    ("native", "bf16"),
    *[
        pytest.param("cuda", each, marks=pytest.mark.gpu)
        for each in ("model", "tf32", "fp16", "bf16")
    ],
]


@pytest.mark.parametrize(("target", "precision"), PRECISIONS)
def test_layers_spoil_only_the_items_that_hold_a_nan(tmp_path, target, precision):
    torch.manual_seed(0)
    first, second, taps = (
        torch.randn(64, 64) / 8,
        torch.randn(64, 16) / 8,
        torch.randn(16, 16, 1, 1) / 4,
    )
    keys, mask = torch.randn(1, 2, 24, 32), torch.rand(12, 24) > 0.3
    mask[0] = False

    def queries(x):
        return x.view(1, 12, 2, 32).transpose(1, 2)

    table = {
        "perceptron": lambda x: ((x @ first).relu() @ second).softmax(1),
        "convolution": lambda x: F.max_pool2d(F.relu6(F.conv2d(x.view(12, 16, 2, 2), taps)), 2),
        "layer norm": lambda x: F.layer_norm(x, [64]).relu(),
        "attention": lambda x: F.scaled_dot_product_attention(queries(x), keys, keys, mask),
        # Values of another depth keep the products and the softmax apart.
        "attention in steps": lambda x: F.scaled_dot_product_attention(
            queries(x), keys, keys[..., :8], mask
        ),
    }
    x = torch.randn(12, 64)
    x[2, 5], x[7, 63], x[9, 30] = *FULL_NANS, nan
    check_table(
        tmp_path, table, [x], target, 1e-4 if precision == "model" else 5e-2, precision=precision
    )


@pytest.mark.parametrize("target", ["sm_75", "sm_90", "gfx90a", "apple/m2-gpu"])
def test_each_type_compiles_for_gpus_that_are_not_here(tmp_path, target):
    if target == "gfx90a" and "rocm-gfx90a" not in hardware().tools:
        program("ROCm's device libraries", "rocm-device-libs")
    table = {
        dtype: lambda x, dtype=dtype: x.tan().to(dtype).clamp(-1, 2).amax(1)
        for dtype in (torch.float32, torch.float16, torch.bfloat16)[: 2 if "apple" in target else 3]
    }
    assert build_table(tmp_path, table, [rows()], target).stat().st_size
