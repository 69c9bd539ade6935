"""A CUDA library inside a PyTorch program: streams, threads, captures, faults and memory."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import tensorkiln
from tensorkiln import KilnError
from tensorkiln.cli import main
from tensorkiln.loading.model import Opening
from tensorkiln.loading.opening import open_model
from tests.compiler.entry.models import deep, running_total
from tests.compiler.entry.programs import run_script
from tests.compiler.frontends.models import loaded, save_program
from tests.tiny_models import linear

pytestmark = pytest.mark.gpu
# About a second of a card's clock.
LONG = 2_000_000_000


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return deep(tmp_path_factory.mktemp("deep"), "cuda")


@pytest.fixture
def total(tmp_path):
    library = running_total(tmp_path, target="cuda")
    shutil.copy(next(library.parent.glob("*/weights.safetensors")), library.parent)
    return library


def rows(count):
    return torch.randn(count, 256, device="cuda", dtype=torch.float16)


def right(y, x):
    """The model's six layers each rotate a row by one place."""
    return torch.equal(torch.from_dlpack(y), x.roll(6, 1))


class Foreign:
    """A tensor of some other framework, which speaks only DLPack."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


@pytest.mark.parametrize("wrap", [lambda x: x, Foreign], ids=["torch", "dlpack"])
def test_an_input_that_a_side_stream_is_still_writing(library, wrap):
    model, source, results = tensorkiln.load(library), rows(64), []
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for scale in (1, 2, 4, 8):
            x = torch.zeros_like(source)
            torch.cuda._sleep(LONG // 20)
            results.append((model(wrap(x.copy_(source * scale))), source * scale))
        model.close()
        assert all(right(*each) for each in results)
    np.testing.assert_array_equal(results[0][0].numpy(), source.roll(6, 1).cpu())


def test_no_call_waits_for_another_stream(library):
    model, inputs = tensorkiln.load(library), [rows(n) for n in (8, 8, 8, 900, 900, 900, 3)]
    outputs, other, own = list(map(torch.empty_like, inputs)), *(torch.cuda.Stream() for _ in "ab")
    torch.cuda.synchronize()
    with torch.cuda.stream(other):
        torch.cuda._sleep(4 * LONG)
    with torch.cuda.stream(own):
        for x, y in zip(inputs, outputs, strict=True):
            model.run({"h0": x}, out={"h6": y})
    model(np.ones((5, 256), "float16"))
    assert not other.query()
    assert all(map(right, outputs, inputs))


def test_calls_that_are_not_waited_for_on_changing_streams(library):
    model, inputs = tensorkiln.load(library, wait=False), [rows(32) for _ in range(12)]
    streams, results = [torch.cuda.Stream() for _ in range(3)], []
    torch.cuda.synchronize()
    for number, x in enumerate(inputs):
        with torch.cuda.stream(streams[number % 3]):
            torch.cuda._sleep(LONG * (number == 6))
            results.append(model(x))
    assert not streams[0].query()
    assert all(map(right, reversed(results), reversed(inputs)))


def test_threads_with_a_model_each_beside_a_capture(library):
    def serve(seed):
        random = np.random.default_rng(seed)
        with tensorkiln.load(library) as model:
            for count in random.integers(1, 40, 400):
                x = random.standard_normal((count, 256)).astype("float16")
                np.testing.assert_array_equal(model(x), np.roll(x, 6, 1))

    keeper, x, graph = tensorkiln.load(library), rows(4), torch.cuda.CUDAGraph()
    with ThreadPoolExecutor(4) as threads, torch.cuda.graph(graph):
        y = keeper(x * 2)
        list(threads.map(serve, range(4)))
    graph.replay()
    assert right(y, x * 2)


@pytest.mark.parametrize("warmed", [False, True])
def test_a_callers_graph_outlasts_larger_calls(library, warmed):
    model, x, graph = tensorkiln.load(library), rows(16), torch.cuda.CUDAGraph()
    for _ in range(3 * warmed):
        model(x)
    with torch.cuda.graph(graph):
        y = torch.from_dlpack(model(x))
    for count in (4000, 4000, 9000, 9000):
        larger = rows(count)
        assert right(model(larger), larger)
        x.copy_(rows(16))
        graph.replay()
        assert right(y, x)


def test_calls_that_come_back_to_the_same_addresses(library):
    model, pairs = tensorkiln.load(library), [(rows(8), rows(8)) for _ in range(3)]
    for x, y in pairs[:2] * 8 + pairs * 4:
        model.run({"h0": x.normal_()}, out={"h6": y})
        assert right(y, x)


def test_odd_tensors(library):
    model, x = tensorkiln.load(library), rows(9)
    shifted = torch.cat([x[0, :1], x.flatten()])[1:].view(9, 256)
    for _ in range(3):
        assert right(model(shifted), x) and right(model(x.T.contiguous().T), x)
        assert right(model(x.cpu()), x) and right(model(model(x)), x.roll(6, 1))
    in_place = x.clone()
    assert right(model.run({"h0": in_place}, out={"h6": in_place})["h6"], x)
    with pytest.raises(KilnError, match=r"'h0'.*has the type float32"):
        model(x.float())
    with pytest.raises(KilnError, match="cannot be written in place"):
        model.run({"h0": x}, out={"h6": x.T.contiguous().T})


def test_memory_is_flat_over_many_shapes_and_is_given_back(library):
    text = """
    import pynvml
    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByIndex(0)
    tensorkiln.load(sys.argv[1]).close()  # Leaves the context.
    on_card = lambda: pynvml.nvmlDeviceGetMemoryInfo(card).used
    empty, model, x = on_card(), tensorkiln.load(sys.argv[1]), np.ones((2000, 256), "float16")

    def sweep():
        for count in range(1, 2001):
            for _ in range(1 + 9 * (count % 25 == 0)):
                model(x[:count])

    model(x), sweep()
    before = memory(), on_card()
    sweep(), sweep()
    print(memory() - before[0], on_card() - before[1])
    model.close()
    print(on_card() - empty)
    """
    on_host, on_card, left = map(int, run_script(text, library).split())
    assert on_host < 8 << 20
    # Other tests would be using the card too.
    assert "PYTEST_XDIST_WORKER" in os.environ or max(on_card, left) < 8 << 20


def test_state_weights_and_faults(total):
    model, good, bad = tensorkiln.load(total), *(torch.tensor([1, n]).cuda() for n in (2, 5000))
    wanted = np.float32([10, 20, 30, 40])
    for _ in range(12):
        np.testing.assert_array_equal(model(good)[1].numpy(), wanted)
        wanted += [12, 14, 16, 18]
        with pytest.raises(KilnError, match="index 5000"):
            model(bad)
    model.set_weights({"table": np.ones((1024, 4), "float32")})
    for _ in range(3):
        model(good)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        model(good)
    graph.replay(), graph.replay(), torch.cuda.synchronize(), model(good), graph.replay()
    torch.cuda.synchronize()
    np.testing.assert_array_equal(*model.state.values(), wanted + 2 * 7)


def test_a_fault_that_was_not_waited_for_is_returned_once(tmp_path):
    table, ids = torch.arange(64.0).view(16, 4), torch.tensor([1, 0])
    path = save_program(tmp_path, lambda ids, table: table[ids].cumsum(0), ids, table)
    _, verified = loaded(path, [ids, table], "cuda")
    model = tensorkiln.load(verified._path, wait=False)
    ids, table, graph = ids.cuda(), table.cuda(), torch.cuda.CUDAGraph()
    for index in (1, 1, 1, 99):
        model(ids * index, table)
    with pytest.raises(KilnError, match="index 99"):
        model.wait()
    with torch.cuda.graph(graph):
        y = model(ids, table)
    graph.replay(), torch.cuda.synchronize(), model.wait()
    assert torch.equal(torch.from_dlpack(y), table[ids].cumsum(0))
    ids.fill_(77), graph.replay(), ids.fill_(0), graph.replay(), torch.cuda.synchronize()
    with pytest.raises(KilnError, match="index 77"):
        model(ids, table)
    model(ids, table), model.wait()


def test_a_capture_that_would_repeat_random_numbers_is_refused(tmp_path):
    x = torch.zeros(64, 64)
    path = save_program(
        tmp_path, lambda x: (x + torch.rand_like(x)) @ x @ x @ x @ x + torch.rand_like(x), x
    )
    model, x = loaded(path, [x], "cuda")[1], x.cuda()
    assert len({model(x).numpy().tobytes() for _ in range(6)}) == 6
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(KilnError, match="random"):
        model(x + 1)


def test_an_output_whose_size_depends_on_the_data(tmp_path):
    x = torch.tensor([0.0, 2, 0, 3])
    model = loaded(save_program(tmp_path, lambda x: x[x > 0], x), [x], "cuda")[1]
    results = [model(each) for each in (x.cuda(), x.cuda() + 1, -x.cuda(), Foreign(x.cuda()))]
    assert [each.numpy().tolist() for each in results] == [[2, 3], [1, 3, 1, 4], [], [2, 3]]


def test_each_kernel_is_timed_within_a_call(library):
    times = []
    model = open_model(Path(library), Opening(on_kernel=lambda _, seconds: times.append(seconds)))
    x = rows(512)
    assert right(model(x), x) and len(times) == 6 and min(times) > 0


def test_the_bundle_is_checked_and_profiled_on_this_host(service, tmp_path, capsys):
    job = service.compile(linear().model, "cuda", output=tmp_path / "model.so").job
    (tmp_path / "bundle.zip").write_bytes(service.http.get(f"/v1/jobs/{job.id}/bundle").content)
    assert main(["verify", str(tmp_path / "bundle.zip")]) == 0
    assert main(["run", str(tmp_path / "model.so"), "--profile"]) == 0
    assert "dense" in capsys.readouterr().out
    shutil.unpack_archive(tmp_path / "bundle.zip", folder := tmp_path / "bundle")
    subprocess.run(["cc", "example.c", "-o", "example", "./model.so"], cwd=folder, check=True)
    done = subprocess.run("./example", cwd=folder, capture_output=True, text=True, check=True)
    assert "matches the original" in done.stderr
