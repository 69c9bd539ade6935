"""Seeded chains of pads, slices, reshapes and transposes, which fuse into one divided index."""

import random
from functools import partial, reduce

import pytest
import torch
from torch.nn import functional as F

from tests.compiler.frontends.models import TARGETS
from tests.compiler.numerics.running import check_table


def steps_of(seed):
    draw = random.Random(seed)
    for _ in range(draw.randint(2, 3)):
        yield partial(folded, draw.choice([2, 4, 8]), draw.random() < 0.5)
        yield partial(shifted, draw.randint(0, 1), draw.choice([-3, -1, 1, 2]), draw.random() < 0.5)


def folded(width, turned, x):
    x = x.reshape(-1, width)
    return x.T if turned else x + torch.arange(len(x))[:, None] * 1000.0


def shifted(axis, front, grows, x):
    """With a size that is still a multiple of 8."""
    front = max(min(front, x.shape[axis] - 1), 1 - x.shape[axis])
    widths = [front, -front + 8 * grows]
    return F.pad(x, widths if axis else [0, 0, *widths])


def window(start, x):
    return x.view(-1, 4, 4).mT.reshape(-1, 16)[:, start : start + 8].flatten()


def spread(x, count):
    return x[:, None].expand(-1, count).flatten()


def chain(seed, x):
    return reduce(lambda x, step: step(x), steps_of(seed), x)


@pytest.mark.parametrize("target", TARGETS)
def test_each_element_comes_from_its_place(tmp_path, target):
    table = {f"chain {seed}": partial(chain, seed) for seed in range(30)}
    table |= {f"window {start}": partial(window, start) for start in (1, 2, 4)}
    table["two offsets"] = lambda x: spread(spread(x[:24], 4)[1:], 8)[3:515]
    check_table(tmp_path, table, [torch.arange(1.0, 513)], target)
