"""Writes into slices are seen by every alias, and by no earlier reader."""

import pytest
import torch

from tests.compiler.frontends.models import agrees_with_eager

FREE = {0: torch.export.Dim.DYNAMIC}


def through_an_earlier_slice(x):
    y = x * 2
    top, before = y[:2], y.sum(0)
    y[1:, 1] = 7
    y[0] = x[-1]
    return top + 1, before, y


def from_itself_and_another(x):
    y, z = x + 1, torch.zeros_like(x)
    for column in range(1, 3):
        y[:, column] = y[:, column - 1] * 3
        z[1:, column] = y[:-1, column]
        y[0, :column] = z[1, 1]
    return y, z.t()


def through_a_view(x):
    y = x * 2
    flat = y.view(-1)
    y[1:, 1] = 7
    return flat + 1


def then_in_place(x):
    y = x * 2
    y[1:, 1] = 7
    row = y[1]
    y.t().mul_(3)
    return row + 1


def rolled(x):
    return x.roll((2, -4), (0, 1)), x.roll(-9, 0), x.roll(1), x.roll(x.shape[0] // 2, 0)


@pytest.mark.parametrize(
    ("function", "is_direct"),
    [
        (through_an_earlier_slice, True),
        (from_itself_and_another, True),
        (rolled, True),
        (through_a_view, False),
        (then_in_place, False),
    ],
)
def test_writes_into_slices(tmp_path, monkeypatch, function, is_direct):
    if is_direct:
        monkeypatch.delattr(torch.export.ExportedProgram, "run_decompositions")
    others = [(torch.randn(n, 3),) for n in (4, 11)]
    agrees_with_eager(tmp_path, function, torch.randn(6, 3), dynamic=[FREE], others=others)
