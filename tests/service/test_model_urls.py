import pytest

from tests.listener import Listener
from tests.service.driver import digest, problem

ANSWERS = {
    "/models/net.onnx": (200, {}, b"weights"),
    "/models/latest": (302, {"Location": "/models/net.onnx"}, b""),
    "/models/outside": (302, {"Location": "/private/net.onnx"}, b""),
    "/models/loop": (302, {"Location": "/models/loop"}, b""),
    "/models/cut": (200, {"Content-Length": 99}, b"part"),
    "/models/large": (200, {}, b"x" * 5000),
}


@pytest.fixture
def store():
    with Listener(lambda r: ANSWERS.get(r.path.partition("?")[0], (404, {}, b""))) as listener:
        yield listener


def submit(api, url, **headers):
    form = {"model_url": (None, url), "target": (None, "h100")}
    return api.call("POST", "/v1/jobs", headers, files=form)


def test_a_model_is_fetched_once_and_named_after_its_address(start, store):
    api, url = start(model_url_prefixes=f"{store.url}/models"), f"{store.url}/models/net.onnx?sig=1"
    job, again = (submit(api, url, **{"Idempotency-Key": "k"}).json() for _ in range(2))
    assert (job["model"], job["name"], job["id"]) == (digest(b"weights"), "net.onnx", again["id"])
    assert [request.path for request in store.requests] == ["/models/net.onnx?sig=1"]
    assert submit(api, f"{store.url}/models/latest").json()["model"] == digest(b"weights")


def test_nothing_outside_the_prefixes_is_asked_for(start, store):
    assert problem(submit(start(), f"{store.url}/models/net.onnx"), 422) == "model_url_not_allowed"
    api = start(model_url_prefixes=f"{store.url}/models")
    outside = ["private/x", "models-2/x", "models/../x", "models/%2e%2e/x", "models/..%2Fx"]
    with Listener(None) as other:
        urls = [f"{store.url}/{path}" for path in (*outside, "models/outside")]
        for url in (*urls, f"{other.url}/models/x", f"http://{store.host}@{other.host}/models/x"):
            assert problem(submit(api, url), 422) == "model_url_not_allowed", url
    assert [request.path for request in store.requests + other.requests] == ["/models/outside"]


def test_a_fetch_that_fails_makes_no_job_and_tells_no_signature(start, store):
    api = start(model_url_prefixes=store.url, max_upload_bytes=2000)
    for name in ("absent", "loop", "cut"):
        answer = submit(api, f"{store.url}/models/{name}?sig=secret")
        assert problem(answer, 422) == "model_url_failed" and "secret" not in answer.text
    assert problem(submit(api, f"{store.url}/models/large"), 413) == "too_large"
    assert api.ok("GET", "/v1/jobs") == []
