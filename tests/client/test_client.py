import asyncio
import inspect
import json

import numpy as np
import onnx
import pytest

import tensorkiln
from tests.listener import Listener
from tests.service.driver import digest
from tests.tiny_models import linear, unsupported


def test_a_module_is_exported_compiled_and_saved_with_its_weights(service, tmp_path):
    import torch

    module, example = torch.nn.Linear(4, 3), torch.randn(2, 4)
    build = service.compile(
        module,
        {"target": "native", "weights": "separate"},
        example_inputs=example,
        dynamic_shapes=[{0: torch.export.Dim("batch")}],
        output=tmp_path / "layer.so",
    )
    assert (build.job.name, build.report.verification.status) == ("Linear.pt2", "passed")
    assert {path.name for path in tmp_path.iterdir()} == {"layer.so", "layer.weights.safetensors"}
    other = torch.randn(5, 4)
    got = tensorkiln.load(build.library)(other.numpy())
    np.testing.assert_allclose(got, module(other).detach().numpy(), atol=1e-5)
    assert service.inspect(torch.export.export(module, (example,))).inputs[0].shape == [2, 4]
    with pytest.raises(tensorkiln.KilnError, match="example_inputs"):
        service.submit(module, "native")


def test_the_async_client_compiles_follows_and_raises(service, tmp_path):
    layer, x = linear(seed=810), np.ones((1, 8), np.float32)

    async def scenario():
        async with tensorkiln.AsyncClient(service.url) as client:
            model, output = onnx.load_from_string(layer.model), tmp_path / "model.so"
            build, failure = await asyncio.gather(
                client.compile(model, "native", output=output, inputs={"x": x}),
                client.compile(unsupported(), "native"),
                return_exceptions=True,
            )
            with pytest.raises(tensorkiln.NotFoundError):
                await client.job("no/such")
            return build, failure, [event.status async for event in client.events(build.job)]

    build, failure, statuses = asyncio.run(scenario())
    got = tensorkiln.load(build.library)(x)
    np.testing.assert_allclose(got, x @ layer.weight + layer.bias, atol=1e-5)
    assert build.report.verification.runs[0].inputs == "given"
    assert (statuses[0], statuses[-1]) == ("queued", "succeeded")
    assert isinstance(failure, tensorkiln.JobError) and failure.job.status == "failed"
    assert failure.report.diagnostics[0].nodes == ["mystery"]


def test_both_clients_have_the_same_methods():
    def methods(kind):
        found = inspect.getmembers(kind, inspect.isfunction)
        return {n: list(inspect.signature(f).parameters) for n, f in found if n[0] != "_"}

    assert methods(tensorkiln.Client) == methods(tensorkiln.AsyncClient)


def test_an_inspection_builds_nothing_and_names_what_is_wrong(service):
    before = service.jobs(limit=1)
    found = service.inspect(linear(rows="batch").model)
    assert [(t.name, t.shape) for t in found.inputs] == [("x", ["batch", 8])]
    assert found.model.operators == {"Gemm": 1} and not found.unsupported
    assert service.inspect(unsupported()).unsupported[0].nodes == ["mystery"]
    with pytest.raises(tensorkiln.RefusedError, match="empty"):
        service.inspect(b"")
    assert [job.id for job in service.jobs(limit=1)] == [job.id for job in before]


def through(service, meddle):
    """A proxy before the service, which may spoil each answer."""

    def answer(request):
        passed = {n: v for n, v in request.headers.items() if n != "host"}
        real = service.http.request(
            request.method, request.path, headers=passed, content=request.body
        )
        headers = {"ETag": real.headers.get("etag", "")}
        return meddle(request, real.status_code, headers, real.content)

    return Listener(answer)


def test_lost_answers_make_one_job_and_a_cut_download_is_resumed(service, tmp_path):
    spoiled = set()

    def spoil_each_once(request, status, headers, body):
        if (call := (request.method, request.path.partition("?")[0])) in spoiled:
            return status, headers, body
        spoiled.add(call)
        if request.path.endswith("/artifact"):
            return status, headers | {"Content-Length": len(body)}, body[:1000]
        return 502, {}, b"Bad gateway"

    with through(service, spoil_each_once) as proxy, tensorkiln.Client(proxy.url) as client:
        model, labels = linear(seed=811).model, {"case": "lossy"}
        build = client.compile(model, "native", output=tmp_path / "m.so", labels=labels)
        assert proxy.requests[-1].headers["range"] == "bytes=1000-"
        proxy.requests.clear()
        client.upload(model)
        assert [request.method for request in proxy.requests] == ["HEAD"]
    assert [job.id for job in service.jobs(label="case=lossy")] == [build.job.id]
    assert digest(build.library.read_bytes())[7:] == build.report.artifact.sha256


def test_a_damaged_download_leaves_the_old_file(service, tmp_path):
    def damage(request, status, headers, body):
        return status, headers, body[::-1] if request.path.endswith("/artifact") else body

    job, path = service.compile(linear(seed=811).model, "native").job, tmp_path / "m.so"
    path.write_text("old")
    with through(service, damage) as proxy, pytest.raises(tensorkiln.KilnError, match="digest"):
        tensorkiln.Client(proxy.url).download(job, path)
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("m.so", "old")]


@pytest.mark.parametrize(
    ("status", "kind"), [(401, "AccessError"), (413, "RefusedError"), (503, "UnavailableError")]
)
def test_a_problem_becomes_the_error_of_its_kind(status, kind):
    body = json.dumps({"status": status, "code": "c", "detail": "d", "fix": "f"}).encode()
    with Listener(lambda _: (status, {}, body)) as server, pytest.raises(Exception) as caught:
        tensorkiln.Client(server.url, patience=0).jobs()
    assert caught.type is getattr(tensorkiln, kind) and caught.value.problem.code == "c"
