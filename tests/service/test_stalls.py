"""Stores that stop answering, or are set up wrongly."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.listener import Listener
from tests.servers import S3, Api, Postgres, until
from tests.service.driver import Driver, problem


@contextmanager
def paused(server):
    server.process.send_signal(signal.SIGSTOP)  # First, so that it starts no further process.
    family = server.family()
    try:
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        yield
    finally:
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.resume()


def check_stall(server, api, store):
    user = Driver(api.client.http, None)
    assert user.submit(b"before")["status"] == "queued"
    with paused(server), ThreadPoolExecutor(60) as many:
        # More probes than the service has threads. The server stays paused until all are answered.
        for answer in many.map(lambda _: user.call("GET", "/readyz", timeout=60), range(60)):
            assert (
                problem(answer, 503) == "unavailable" and answer.json()["checks"][store] == "down"
            )
        for answer in many.map(lambda n: user.post_job(b"during %d" % n), range(4)):
            assert problem(answer, 503) == "unavailable"
        assert user.call("GET", "/healthz").is_success
    until(lambda: user.call("GET", "/readyz").is_success)
    assert user.submit(b"after")["status"] == "queued"


@pytest.mark.long
def test_a_paused_postgresql(tmp_path):
    with (
        Postgres() as server,
        Api(tmp_path, database_url=server.new_database(), store_timeout_seconds=2) as api,
    ):
        check_stall(server, api, "database")


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with S3(tmp_path_factory.mktemp("s3")) as server:
        yield server


def use(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@pytest.mark.long
def test_a_stalled_s3(s3, tmp_path, monkeypatch):
    use(monkeypatch, s3.variables)
    with Api(tmp_path, blob_url=s3.url, store_timeout_seconds=2) as api:
        check_stall(s3, api, "blobs")


def test_a_stalled_probe_is_not_started_again(api, monkeypatch):
    begun = []
    readiness = api.http.app.state.readiness
    monkeypatch.setitem(readiness._probes, "blobs", lambda: (begun.append(1), time.sleep(60)))
    monkeypatch.setattr("tensorkiln_service.readiness._PATIENCE_SECONDS", 0.05)
    for _ in range(3):
        assert "blobs (silent)" in api.call("GET", "/readyz").json()["detail"]
    assert begun == [1]


def test_wrong_credentials_are_named_and_not_worth_a_retry(s3, start, monkeypatch):
    use(monkeypatch, s3.variables | {"AWS_SECRET_ACCESS_KEY": "wrong"})
    api = start(blob_url=s3.url)
    answer = api.post_job()
    assert problem(answer, 500) == "bucket_denied" and "Retry-After" not in answer.headers
    assert "SignatureDoesNotMatch" in answer.json()["detail"]
    assert "blobs (bucket_denied)" in api.call("GET", "/readyz").json()["detail"]


def test_a_missing_bucket_is_named(start, monkeypatch):
    """SeaweedFS would make the bucket, so this answers as S3 does."""
    refusal = b"<Error><Code>NoSuchBucket</Code></Error>"
    with Listener(lambda asked: (404, {}, refusal * (asked.method != "HEAD"))) as s3:
        keys = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}
        use(monkeypatch, keys | {"AWS_ENDPOINT": s3.url})
        api = start(blob_url="s3://absent/blobs")
        assert problem(api.post_job(), 500) == "bucket_missing"
        assert "blobs (bucket_missing)" in api.call("GET", "/readyz").json()["detail"]
