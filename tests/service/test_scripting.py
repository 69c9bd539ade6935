"""What scripts and browsers rely on: idempotency, labels, downloads, waiting and the cookie."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.servers import S3, until
from tests.service.driver import digest, problem


def post(api, path="/v1/jobs", model=b"model", key=None, **fields):
    headers = {"Idempotency-Key": key} if key else {}
    data = {"target": "h100"} | fields
    return api.call("POST", path, headers, files={"model": ("a_b.onnx", model)}, data=data)


def test_one_key_makes_one_job_even_at_once_and_from_two_processes(database, start):
    apis = [start(), start()]
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda i: post(apis[i % 2], key="k"), range(6)))
    (job,) = apis[0].ok("GET", "/v1/jobs")
    assert {answer.json()["id"] for answer in answers} == {job["id"]}
    assert problem(post(apis[0], model=b"other", key="k"), 422) == "idempotency_key_reused"
    assert post(apis[0], key="k2").json()["id"] != job["id"]
    assert post(apis[0].acting_as("client", "theirs"), key="k").json()["id"] != job["id"]


def test_labels_filter_and_the_link_header_pages(database, start):
    api = start()
    labels = [["team=a", "git.commit/x=1=2"], ["team=b"], ["team=a"], [], ["team=a", "nightly"]]
    ids = [post(api, label=each).json()["id"] for each in labels]

    def listed(**query):
        return [ids.index(job["id"]) for job in api.ok("GET", "/v1/jobs", params=query)]

    assert listed(label="team") == [4, 2, 1, 0] and listed(label="nightly") == [4]
    assert listed(label=["team=a", "git.commit/x=1=2"]) == [0]
    assert listed(name="A_B", model=digest(b"model")) == [4, 3, 2, 1, 0] and not listed(name="%")
    first = api.call("GET", "/v1/jobs?label=team=a&limit=2")
    second = api.call("GET", first.links["next"]["url"])
    assert [job["id"] for job in first.json() + second.json()] == [ids[4], ids[2], ids[0]]
    assert not second.links
    assert problem(post(api, label="bad key=1"), 422) == "invalid_request"


def check_downloads(api):
    api.join()
    job = api.submit()
    api.succeed(api.claim(job), b"0123456789")
    path, tag = f"/v1/jobs/{job['id']}/artifact", f'"{digest(b"0123456789")}"'
    for headers, status, body in [
        ({}, 200, b"0123456789"),
        ({"If-None-Match": f'"other", W/{tag}'}, 304, b""),
        ({"Range": "bytes=2-4"}, 206, b"234"),
        ({"Range": "bytes=7-", "If-Range": tag}, 206, b"789"),
        ({"Range": "bytes=-2"}, 206, b"89"),
        ({"Range": "bytes=8-99"}, 206, b"89"),
        ({"Range": "bytes=7-", "If-Range": '"other"'}, 200, b"0123456789"),
    ]:
        answer = api.call("GET", path, headers)
        assert (answer.status_code, answer.content, answer.headers["etag"]) == (status, body, tag)
    assert api.call("GET", path, {"Range": "bytes=10-"}).status_code == 416
    assert api.call("HEAD", path).headers["content-length"] == "10"


def test_downloads_from_disk_are_conditional_and_partial(api):
    check_downloads(api)


def test_a_bucket_serves_ranges_and_models(start, tmp_path_factory, monkeypatch):
    with S3(tmp_path_factory.mktemp("s3")) as bucket:
        for name, value in bucket.variables.items():
            monkeypatch.setenv(name, value)
        api = start(blob_url=bucket.url, model_url_prefixes=f"{bucket.url}/models")
        check_downloads(api)
        api.service.blobs.storage._store.put("models/net.onnx", b"from the bucket")

        def submit(key):
            body = {"model_url": f"{bucket.url}/{key}", "spec": {"target": "h100"}}
            return api.call("POST", "/v1/jobs", json=body)

        assert submit("models/net.onnx").json()["model"] == digest(b"from the bucket")
        assert problem(submit("models/absent.onnx"), 422) == "model_url_failed"
        assert problem(submit("default/net.onnx"), 422) == "model_url_not_allowed"


@pytest.mark.parametrize("ending", ["succeeded", "failed"])
def test_compile_answers_with_the_library_or_with_422(api, ending):
    api.join()
    with ThreadPoolExecutor() as pool:
        call = pool.submit(post, api, "/v1/compile", b"x" * 500_000)
        (job,) = until(lambda: api.ok("GET", "/v1/jobs"))
        if ending == "succeeded":
            api.succeed(api.claim(job), b"library")
            assert call.result().content == b"library"
        else:
            crash = {"code": "compiler_crashed", "detail": "d", "fix": "f", "status": 500}
            api.conclude(api.claim(job), "failed", error=crash)
            assert problem(call.result(), 422) == "compiler_crashed"
    assert call.result().headers["tensorkiln-job"] == job["id"]


def test_an_inspection_with_no_worker_says_so_and_leaves_no_job(api):
    assert problem(post(api, "/v1/inspect"), 503) == "no_worker"
    assert 'tensorkiln_jobs{status="queued"} 0.0' in api.ok("GET", "/metrics").decode()


def test_the_cookie_changes_nothing_without_the_pages_own_header(api):
    answer = api.acting_as("client").call("POST", "/v1/session")
    assert "HttpOnly" in answer.headers["set-cookie"] and "strict" in answer.headers["set-cookie"]
    assert api.ok("GET", "/v1/jobs") == []
    assert problem(post(api), 401) == "unauthorized"
    ours = {"X-Requested-With": "tensorkiln"}
    assert api.ok("POST", "/v1/blobs", headers=ours, content=b"abc")["digest"] == digest(b"abc")
    api.ok("DELETE", "/v1/session", headers=ours)
    assert problem(api.call("GET", "/v1/jobs"), 401) == "unauthorized"


def test_a_models_escape_codes_do_not_reach_a_terminal_through_the_log(api):
    api.join()
    job = api.submit()
    api.beat(api.claim(job), log="node \x1b[2Jname\nnext\n")
    log = api.ok("GET", f"/v1/jobs/{job['id']}/log").decode()
    assert "\x1b" not in log and log.endswith("name\nnext\n")
