"""A stored file with one byte changed is neither served nor reused."""

import os

import pytest

from tensorkiln_service import blobs
from tests.service.driver import digest, problem

WEIGHTS = {"weights.safetensors": b"weights", "sources.json": b"{}"}


def damage(api, name):
    """Keeps the size and the time of the last change, as a fault of the disk would."""
    path = api.service.blobs.storage.local_path(api.service.blobs.key("default", name))
    before, data = path.stat(), path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def build(api, job):
    api.succeed(api.claim(job), others=WEIGHTS)
    return f"/v1/jobs/{job['id']}"


def report_digest(api, job):
    with api.service.database.read() as session:
        return session.get(blobs.FileRow, (job["id"], "report.json")).digest


@pytest.fixture
def api(api):
    api.join()
    return api


@pytest.mark.parametrize(
    ("data", "route"), [(b"library", "artifact"), (b"weights", "files/weights.safetensors")]
)
def test_a_damaged_result_is_refused_and_built_again(api, data, route):
    first = build(api, api.submit())
    assert api.ok("GET", f"{first}/{route}") == data
    damage(api, digest(data))
    for path, headers in [(route, {}), (route, {"Range": "bytes=0-1"}), ("bundle", {})]:
        assert problem(api.call("GET", f"{first}/{path}", headers), 410) == "blob_lost"
    second = build(api, api.submit())
    assert api.ok("GET", f"{second}/{route}") == api.ok("GET", f"{first}/{route}") == data
    assert api.submit()["cached"]


def test_damage_that_leaves_no_trace_in_the_files_times_is_found(api, monkeypatch):
    monkeypatch.setattr(blobs, "_TRUST_SECONDS", 0)
    monkeypatch.setattr(api.service.blobs.storage, "stamp", lambda key: "the same")
    job = build(api, api.submit())
    damage(api, digest(b"library"))
    assert problem(api.call("GET", f"{job}/artifact"), 410) == "blob_lost"


def test_a_damaged_model_is_asked_for_again_and_never_compiled(api):
    lease, blob = api.claim(api.submit()), f"/v1/blobs/{digest(b'model')}"
    damage(api, digest(b"model"))
    fetch = f"/v1/leases/{lease.job}/1/files/model"
    assert problem(api.call("GET", fetch), 410) == "blob_lost"
    assert api.call("HEAD", blob).status_code == 404
    by_digest = {"model": digest(b"model"), "spec": {"target": "a100"}}
    assert problem(api.call("POST", "/v1/jobs", json=by_digest), 422) == "blob_missing"
    assert api.call("PUT", blob, content=b"model").status_code == 201
    assert api.ok("GET", fetch) == b"model"


def test_a_damaged_report_is_not_shown_or_built_from(api):
    job = api.submit()
    path = build(api, job)
    damage(api, digest(b"{}"))
    assert b"Built" in api.ok("GET", f"{path}/report.html"), "the sources are only an extra"
    damage(api, report_digest(api, job))
    assert problem(api.call("GET", f"{path}/report"), 410) == "blob_lost"
    repeat = api.submit(tuning={"records_from": job["id"]})
    assert problem(api.try_claim(repeat), 409) == "lease_refused"
    assert api.job(repeat)["error"]["code"] == "blob_lost"


def test_an_idempotency_key_does_not_hold_on_to_a_damaged_build(api):
    def send():
        request = {"files": {"model": b"model"}, "data": {"target": "h100"}}
        return api.ok("POST", "/v1/jobs", headers={"Idempotency-Key": "nightly"}, **request)

    first = send()
    build(api, first)
    assert send()["id"] == first["id"]
    damage(api, digest(b"library"))
    second = send()
    assert second["status"] == "queued" and send()["id"] == second["id"]
