"""What an export assumed about its inputs' sizes, and everything that it returns."""

import json
import math
import zipfile
from itertools import product

import numpy as np
import pytest
import torch

from tests.compiler.frontends.models import imported, refusal, save_program, verified

AUTO = torch.export.Dim.AUTO


def rewritten(path, **fields):
    """The same archive with other top-level fields in its graph's file."""
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(path.with_name("new.pt2"), "w") as new:
        for name in old.namelist():
            data = old.read(name)
            is_graph = name.endswith("models/model.json")
            new.writestr(name, json.dumps(json.loads(data) | fields) if is_graph else data)
    return path.with_name("new.pt2")


class Branching(torch.nn.Module):
    def forward(self, batch, *more, extra):
        x, y, z = batch["images"][0], more[1], extra
        wide = x.shape[0] ** 0.5 > 2.5 and math.floor(x.shape[0] * 0.7) != 7
        if wide and y.shape[0] % 3 != 1 and min(z.shape[0], 6) < y.shape[0]:
            return x.sum() + y.sum() + z.sum()
        return -x.sum()


def test_a_library_runs_exactly_where_the_exported_program_does(tmp_path):
    def arguments(a, b, c):
        return ({"images": [torch.ones(a)]}, 3, torch.ones(b)), {"extra": torch.ones(c)}

    free = torch.export.ShapesCollection()
    args, kwargs = arguments(8, 9, 4)
    for tensor in (args[0]["images"][0], args[2], kwargs["extra"]):
        free[tensor] = {0: AUTO}
    path = save_program(tmp_path, Branching(), *args, dynamic=free, **kwargs)
    report, run = verified(path)
    accepts, outcomes = imported(path).traits.accepts, []
    for sizes in product(range(5, 13), range(3, 9), (2, 5, 9)):
        args, kwargs = arguments(*sizes)
        outcomes.append(Branching()(*args, **kwargs) > 0)
        assert accepts(dict(zip(report.signature.dims, sizes, strict=True))) == outcomes[-1]
        if outcomes[-1]:
            assert run(*map(torch.ones, sizes))[0] == sum(sizes)
        else:
            with pytest.raises(RuntimeError, match=r"exported only for sizes with|outside"):
                run(*map(torch.ones, sizes))
    assert 20 < sum(outcomes) < 120


@pytest.fixture(scope="module")
def even(tmp_path_factory):
    def model(x):
        return x + 1 if x.shape[0] % 2 == 0 else x

    return save_program(tmp_path_factory.mktemp("even"), model, torch.ones(6), dynamic=[{0: AUTO}])


def test_a_spec_or_sample_that_a_guard_excludes_is_refused(even):
    for options in (
        {"shapes": {"inputs_0": [5]}},
        {"dims": {"inputs_0_0": {"typical": 5}}},
        {"inputs": [np.ones(5)]},
    ):
        assert "inputs_0.shape[0] is 5" in str(refusal(even, **options))


@pytest.mark.parametrize(
    "guard",
    [
        "open({marker!r}, 'w') is None",
        "L['inputs'][0].size()[0].__class__ == 1",
        "L['absent'].size()[0] > 1",
        "L['inputs'][0].size()[3] > 1",
        "L['inputs'][0].size()[0] >",
    ],
)
def test_a_guard_that_is_not_arithmetic_fails_the_build_unrun(even, tmp_path, guard):
    marker = tmp_path / "marker"
    error = refusal(rewritten(even, guards_code=[guard.format(marker=str(marker))]))
    assert error.problem.code == "guard_not_understood"
    assert not marker.exists()


def test_a_part_of_the_file_that_is_not_known_is_refused(even):
    assert "'promises'" in str(refusal(rewritten(even, promises=["x"])))


def test_sizes_that_derive_from_one_dim_are_held_to_it_with_no_guard(tmp_path):
    n = torch.export.Dim("n", max=40)
    inputs, dynamic = (torch.ones(6), torch.ones(7)), [{0: 2 * n}, {0: 2 * n + 1}]
    path = save_program(tmp_path, lambda x, y: x.sum() + y.sum(), *inputs, dynamic=dynamic)
    _, run = verified(rewritten(path, guards_code=[]))
    assert run(torch.ones(10), torch.ones(11))[0] == 21
    for sizes, message in [
        ((9, 9), "must be a multiple of 2"),
        ((10, 13), "is 13, but must be 11"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            run(*map(torch.ones, sizes))


def test_python_numbers_keep_their_places_among_the_outputs(tmp_path):
    class Model(torch.nn.Module):
        def __init__(self, *extra):
            super().__init__()
            self.extra = extra

        def forward(self, x):
            x[0] = 2  # So that PyTorch traces it again.
            return 0.1, x + 1, None, 2**40, True, *self.extra

    _, run = verified(save_program(tmp_path, Model(), torch.ones(2)))
    outputs = [(x.dtype.name, x.tolist()) for x in run(torch.ones(2))[:4]]
    assert outputs == [("float64", 0.1), ("float32", [3, 2]), ("int64", 2**40), ("bool", True)]
    assert "'string'" in str(refusal(save_program(tmp_path, Model("label"), torch.ones(2))))
