"""What `tensorkiln triton` writes is served by Triton, and answers `tritonclient`."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import psutil
import pytest
from tritonclient.http import InferenceServerClient
from tritonclient.utils import InferenceServerException

from benchmarks.triton_server import infer, install, serve
from tensorkiln.cli import main
from tests.compiler.frontends.models import save_onnx
from tests.end_to_end.pages import blocks
from tests.servers import free_port
from tests.workspace import REPOSITORY, Workspace

TABLE = np.arange(40, dtype="float32").reshape(10, 4)
LOOKUP = "(int64[n] ids) => (float[n, 4] rows, int64[n] y) { rows = Gather(t, ids)  y = Neg(ids) }"
SCALED = """(float[2, n] x, float by, optional(float[1]) more) => (float[2, n] y, bool has) {
    y = Mul(x, by)  has = OptionalHasElement(more)
}"""
ODD = 'y" } é\\'


@pytest.fixture(scope="module")
def address(service, tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    for name, text, weights in ("lookup", LOOKUP, "separate"), ("scaled", SCALED, "embedded"):
        model = onnx.load(save_onnx(folder, text, t=TABLE))
        if name == "lookup":
            model.graph.output[1].name = model.graph.node[1].output[0] = ODD
        spec = {"target": "native", "weights": weights, "dims": {"n": {"min": 0}}}
        library = service.compile(model, spec, output=folder / f"{name}.so").library
        assert main(["triton", str(library), "-o", str(folder / "models" / name)]) == 0
    config = folder / "models/lookup/config.pbtxt"
    waiting = "dynamic_batching { max_queue_delay_microseconds: 50000 }"
    config.write_text(config.read_text().replace("dynamic_batching {}", waiting))
    with serve(folder / "models") as address:
        yield address


def test_each_client_of_a_batch_gets_its_own_rows_or_its_own_error(address):
    def ask(ids):
        with InferenceServerClient(address) as client:
            try:
                return infer(client, "lookup", {"ids": np.int64(ids)[:, None]})
            except InferenceServerException as error:
                return error

    good = [[n % 10] * (1 + n % 3) for n in range(24)]
    with ThreadPoolExecutor(8) as threads, InferenceServerClient(address) as client:
        failed, *answers = threads.map(ask, [[99], *good])
        (counts,) = client.get_inference_statistics("lookup")["model_stats"]
    assert "index 99" in failed.message() and failed.status() == "400"
    for ids, answer in zip(good, answers, strict=True):
        np.testing.assert_array_equal(answer["rows"], TABLE[ids])
        np.testing.assert_array_equal(answer[ODD], np.negative(ids)[:, None])
    assert counts["execution_count"] < len(good)


def test_scalars_and_optional_inputs(address):
    feed = {"x": TABLE[:2], "by": np.float32([3])}
    with InferenceServerClient(address) as client:
        for more in ({}, {"more": np.float32([1])}):
            answer = infer(client, "scaled", feed | more)
            np.testing.assert_array_equal(answer["y"], 3 * TABLE[:2])
            assert answer["has"].item() == bool(more)


def test_empty_tensors_pass_and_large_ones_are_freed(address):
    def held():
        stubs = (x for x in psutil.Process().children(True) if "triton_python" in x.name())
        return sum(stub.memory_info().rss for stub in stubs)

    feed, sizes = {"by": np.float32([2])}, []
    with InferenceServerClient(address) as client:
        assert infer(client, "scaled", feed | {"x": TABLE[:2, :0]})["y"].shape == (2, 0)
        for _ in range(60):
            answer = infer(client, "scaled", feed | {"x": np.ones((2, 1 << 19), "float32")})
            sizes.append(held())
    assert (answer["y"] == 2).all() and sizes[10] > 0 and sizes[-1] - sizes[10] < 50 << 20


def test_the_tutorial_from_a_ci_job_to_a_served_model(service, tmp_path):
    user, port = Workspace(tmp_path, service), str(free_port())
    user.write_model(850, rows="batch")
    (tools := tmp_path / "tools").mkdir()
    user.variables["PATH"] += f":{install(tools).parent}"
    try:
        for _, _, text in blocks(REPOSITORY / "docs/serving.md"):
            user.run("bash", "-euo", "pipefail", "-c", text.replace("8001", port))
    finally:
        if (started := tmp_path / "triton.pid").exists():
            psutil.Process(int(started.read_text())).terminate()
    (output,) = json.loads((tmp_path / "answer.json").read_text())["outputs"]
    wanted = user.layer.weight.sum(0) + user.layer.bias
    np.testing.assert_allclose(output["data"], wanted, atol=1e-5)
