"""The release's library for a GPU, which runs through TVM."""

import lzma
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import tensorkiln

pytestmark = pytest.mark.gpu


@pytest.fixture
def library(tmp_path):
    packed = Path(__file__).with_name("0.1.0") / "cuda.so.xz"
    (tmp_path / "cuda.so").write_bytes(lzma.decompress(packed.read_bytes()))
    return tmp_path / "cuda.so"


def test_an_input_that_a_side_stream_is_still_writing(library, stored):
    model, (*_, x, y) = tensorkiln.load(library), np.load(stored / "symbolic.npz").values()
    source = torch.from_numpy(x).cuda()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            given = torch.zeros_like(source)
            torch.cuda._sleep(100_000_000)
            np.testing.assert_allclose(model(given.copy_(source)).numpy(), y, rtol=1e-4)


def test_threads_and_many_shapes(library, stored):
    x, y, *_ = np.load(stored / "symbolic.npz").values()

    def serve(sizes):
        model = tensorkiln.load(library)
        for size in sizes:
            np.testing.assert_allclose(model(x.repeat(size, 0)), y.repeat(size, 0), rtol=1e-4)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(serve, [range(start, 400, 4) for start in range(1, 5)]))
    before = psutil.Process().memory_info().rss
    serve(range(400, 2400))
    assert psutil.Process().memory_info().rss - before < 40 << 20
