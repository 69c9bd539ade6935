"""Experts, autocast, vmap, scans and effects: what PyTorch exports beyond plain operators."""

import json
import zipfile

import numpy as np
import pytest
import torch
from torch._higher_order_ops import scan

from tests.compiler.frontends.models import (
    TARGETS,
    Function,
    agrees_with_eager,
    refusal,
    save_program,
    verified,
)

FREE = {0: torch.export.Dim.DYNAMIC}


def ends(*numbers):
    return torch.tensor(numbers, dtype=torch.int32)


GROUPED = {
    "rows": ((24, 8), (6, 8, 16), lambda a, b, i, j, g: a[i:j] @ b[g], np.concatenate),
    "columns": ((6, 8, 16), (16, 24), lambda a, b, i, j, g: a[g] @ b[:, i:j], np.hstack),
    "depth": ((8, 24), (24, 16), lambda a, b, i, j, g: a[:, i:j] @ b[i:j], np.stack),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("case", GROUPED.values(), ids=GROUPED)
def test_a_grouped_product_with_empty_groups(tmp_path, case, target):
    *shapes, product, join = case
    a, b = (torch.randint(-2, 3, shape).float() for shape in shapes)

    def model(a, b, offsets):
        return torch._grouped_mm(a.bfloat16(), b.bfloat16(), offsets).float()

    first = a, b, ends(4, 8, 12, 16, 20, 24)
    _, run = verified(save_program(tmp_path, model, *first), first, target)
    for stops in ([0, 0, 1, 9, 9, 24], [24] * 6):
        groups = enumerate(zip([0, *stops], stops, strict=False))
        wanted = join([product(a, b, i, j, g) for g, (i, j) in groups])
        np.testing.assert_array_equal(run(a, b, ends(*stops))[0], wanted)
    with pytest.raises(RuntimeError, match="ends fall, or lie beyond"):
        run(a, b, ends(4, 2, 12, 16, 20, 25))


def edited(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            is_graph = name.endswith("models/model.json")
            archive.writestr(name, change(json.dumps(json.loads(data))) if is_graph else data)
    return path


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("weights", [torch.float32, torch.float16])
def test_an_autocast_region_for_cuda(tmp_path, weights, target):
    def model(x, first, second):
        with torch.autocast("cpu", torch.float16):
            hidden = first(x).relu()
            with torch.autocast("cpu", enabled=False):
                exact = x @ x.T
            return second(hidden) + x, second(hidden), exact

    torch.manual_seed(0)
    layers = {name: torch.nn.Linear(8, 8).to(weights) for name in ("first", "second")}
    module, x = Function(model, **layers), torch.randn(3, 8)
    path = save_program(tmp_path, module, x)
    edited(path, lambda text: text.replace('"as_string": "cpu"', '"as_string": "cuda"'))
    outputs = verified(path, [x], target)[1](x)
    for got, want, tolerance in zip(outputs, module(x), (5e-3, 5e-3, 1e-5), strict=True):
        np.testing.assert_allclose(got, want.detach().numpy(), atol=tolerance, strict=True)


def running(x):
    return scan(lambda total, row: (total * 0.5 + row, (total * row).clone()), x[0] * 0, x)


HARMLESS = {
    "vmap": lambda x: torch.vmap(lambda row: torch.vmap(lambda v: v * row.sum())(row))(x),
    "scan": running,
    "mask": lambda x: x[: x.shape[0] & ~1].sum(0) + (x.shape[0] & 3) + (x.shape[0] >> 1),
    "bits": lambda x: x * ((x.shape[0] | 4) + (1 << (x.shape[0] % 3))),
    "roots": lambda x: x[: torch.sym_int(torch.sym_sqrt(x.shape[0] * 3))],
}


@pytest.mark.parametrize("function", HARMLESS.values(), ids=HARMLESS)
def test_what_is_harmless_is_not_refused(tmp_path, function):
    others = [(torch.randn(n, 3),) for n in (5, 11)]
    agrees_with_eager(tmp_path, function, torch.randn(7, 3), dynamic=[FREE], others=others)


def test_an_associative_scan(tmp_path):
    def combine(decay, total, next_decay, item):
        return [decay * next_decay, total * next_decay + item]

    def model(x):
        # The public function keeps the operator whole only for tensors on a GPU.
        return torch.ops.higher_order.associative_scan(combine, [x.sigmoid(), x], ())[1]

    x = torch.randn(11, 3)
    wanted = [x[0]]
    for row in x[1:]:
        wanted.append(wanted[-1] * row.sigmoid() + row)
    (got,) = verified(save_program(tmp_path, model, x))[1](x)
    np.testing.assert_allclose(got, torch.stack(wanted), atol=1e-5)


@pytest.mark.parametrize(
    ("function", "fault"),
    [
        (torch.linalg.inv, "singular"),
        (lambda a: torch.linalg.solve(a, a[0] + 1), "singular"),
        (torch.linalg.cholesky, "not positive definite"),
    ],
)
def test_decomposed_linear_algebra_keeps_its_checks(tmp_path, function, fault):
    a = torch.eye(3) * 2 + 0.5
    program = torch.export.export(Function(function), (a,)).run_decompositions()
    torch.export.save(program, tmp_path / "model.pt2")
    _, run = verified(tmp_path / "model.pt2", [a])
    np.testing.assert_allclose(run(a)[0], function(a), atol=1e-5)
    with pytest.raises(RuntimeError, match=fault):
        run(torch.ones(3, 3))


def test_an_operator_with_effects_must_be_a_known_one(tmp_path):
    program = torch.export.export(Function(torch.linalg.inv), (torch.eye(3),)).run_decompositions()
    torch.export.save(program, tmp_path / "model.pt2")
    path = edited(
        tmp_path / "model.pt2", lambda text: text.replace("_linalg_check_errors", "_print")
    )
    assert "aten._print.default is not supported" in refusal(path).problem.detail


def test_a_region_that_gives_nothing_keeps_its_assertion(tmp_path):
    def model(x):
        with torch.no_grad():
            torch._assert_async((x < 100).all(), "too large")
        return x + 1

    _, run = verified(save_program(tmp_path, model, torch.ones(3)))
    with pytest.raises(RuntimeError, match="too large"):
        run(torch.full([3], 200.0))
