"""A large output reuses the memory of one that was dropped, and never that of one in use."""

import tracemalloc

import numpy as np
import pytest
import torch

import tensorkiln
from tests.compiler.codegen.models import build, parse

ROWS, COLUMNS = 2048, 2100
BYTES = 4 * ROWS * COLUMNS


@pytest.fixture(scope="module", params=["y = Add(x, w)", "s = Add(x, w)  y = Reshape(s, all)"])
def library(request, tmp_path_factory):
    """The first output's shape is known before the call, and the second's only after it."""
    shape = "m" if "Reshape" in request.param else f"n, {COLUMNS}"
    text = f"large (float[n, 1] x, float[{COLUMNS}] w) => (float[{shape}] y) {{ {request.param} }}"
    return build(
        tmp_path_factory.mktemp("large") / "out", parse(text, all=np.int64([-1])), "native"
    )


def filled(model, value, rows=ROWS):
    return model(np.full((rows, 1), value, "float32"), np.zeros(COLUMNS, "float32"))


@pytest.fixture
def traced():
    tracemalloc.start()
    yield tracemalloc.get_traced_memory
    tracemalloc.stop()


@pytest.mark.parametrize(
    "keep",
    [lambda y: y, lambda y: y.reshape(-1)[5::7], memoryview, torch.from_numpy, torch.from_dlpack],
    ids=["array", "view", "buffer", "torch", "dlpack"],
)
def test_what_refers_to_an_output_keeps_its_values(library, keep):
    with tensorkiln.load(library) as model:
        kept = keep(filled(model, 1))
        for value in (2, 3, 4):
            assert (filled(model, value) == value).all()
    assert (np.asarray(kept) == 1).all()


def test_a_repeated_call_takes_no_new_memory_and_close_gives_it_back(library, traced):
    with tensorkiln.load(library) as model:
        filled(model, 1)
        before = traced()[0]
        second = filled(model, 2)
        assert traced()[0] - before < BYTES / 4
        filled(model, 3)
    assert traced()[0] < 1.25 * BYTES
    del second
    assert traced()[0] < BYTES / 4


def test_a_smaller_output_does_not_hold_a_much_larger_ones_memory(library, traced):
    with tensorkiln.load(library) as model:
        filled(model, 1)
        assert (filled(model, 2, 3 * ROWS) == 2).all()
        smaller = filled(model, 3)
        assert traced()[0] < 1.25 * BYTES
        assert (smaller == 3).all()
