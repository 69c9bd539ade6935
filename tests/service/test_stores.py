import json
import os

import redis

from tensorkiln_service.jobs import retention
from tests.servers import S3
from tests.service.driver import digest, problem, record

JSON = "application/json"


def found(api):
    return api.service.records.find("default", "cuda/sm_90", "t1")


def test_the_fastest_record_is_kept_and_records_can_be_pruned(database, api):
    assert api.put_records(record(seconds=2), record(seconds=1), record(seconds=3)) == 2
    api.put_records(record("cuda/sm_80"))
    assert found(api) == [record(seconds=1)]
    assert api.ok("DELETE", "/v1/tuning?older_than_days=1") == {"records": 0}
    assert api.ok("DELETE", "/v1/tuning?target=cuda/sm_90") == {"records": 1}
    assert [kept["target"] for kept in api.ok("GET", "/v1/tuning")] == ["cuda/sm_80"]
    for fault in ({"format": 99}, {"seconds": float("inf")}, {"settings": {"a": "\ud800"}}):
        body = json.dumps([record().model_dump() | fault])
        answer = api.call("POST", "/v1/tuning", content=body, headers={"Content-Type": JSON})
        assert problem(answer, 422) == "invalid_request"


def test_records_in_redis_outlive_either_store(start, redis_server, tmp_path):
    api = start(tuning_url=redis_server.url)
    api.put_records(record(seconds=2))
    elsewhere = start(tuning_url=redis_server.url, data_dir=tmp_path / "empty")
    assert found(elsewhere) == [record(seconds=2)]

    redis_server.kill()
    api.put_records(record(seconds=1))
    assert found(api) == [record(seconds=1)]
    assert problem(api.call("DELETE", "/v1/tuning"), 503) == "unavailable"
    redis_server.start()
    assert found(api) == [record(seconds=1)]
    assert redis.Redis.from_url(redis_server.url).dbsize() == 1
    api.ok("DELETE", "/v1/tuning")
    assert found(api) == []


def test_readiness_names_what_is_down_and_jobs_are_still_accepted(start, redis_server):
    api = start(broker_url=redis_server.url, tuning_url=redis_server.url)
    api.join()
    assert set(api.ok("GET", "/readyz").values()) == {"ok"}
    redis_server.kill()
    answer = api.call("GET", "/readyz")
    assert problem(answer, 503) == "unavailable"
    down = {name for name, state in answer.json()["checks"].items() if state != "ok"}
    assert down == {"broker", "tuning"}
    assert api.submit()["status"] == "queued"


def test_blobs_in_s3(start, tmp_path, tmp_path_factory, monkeypatch):
    with S3(tmp_path_factory.mktemp("s3")) as s3:
        for name, value in s3.variables.items():
            monkeypatch.setenv(name, value)
        api, model = start(blob_url=s3.url), os.urandom(12 << 20)
        api.join()
        job = api.submit(model)
        lease = api.claim(job)
        assert api.ok("GET", f"/v1/leases/{lease.job}/1/files/model") == model
        api.succeed(lease)
        assert api.ok("GET", f"/v1/jobs/{job['id']}/artifact") == b"library"
        assert not (tmp_path / "blobs").exists() and api.ok("GET", "/readyz")["blobs"] == "ok"
        api.ok("DELETE", f"/v1/jobs/{job['id']}")
        api.service.blobs.remove_unused(0)
        assert not api.service.blobs.storage.has(api.service.blobs.key("default", digest(model)))
    assert problem(api.post_job(), 503) == "unavailable"
    assert api.call("GET", "/readyz").json()["checks"]["blobs"] == "down"


def stored(api, data):
    return api.service.blobs.storage.has(api.service.blobs.key("default", digest(data)))


def test_retention_removes_old_jobs_and_no_blob_in_use(database, api):
    api.join()
    api.build(b"old")
    api.build(b"both")
    queued = api.submit(b"both", precision="fp16")
    api.ok("PUT", f"/v1/blobs/{digest(b'loose')}", content=b"loose")
    retention.sweep(api.service)
    assert len(api.ok("GET", "/v1/jobs")) == 3 and stored(api, b"loose")
    api.service.settings.retention_days = api.service.settings.blob_grace_seconds = 0
    retention.sweep(api.service)
    assert [job["id"] for job in api.ok("GET", "/v1/jobs")] == [queued["id"]]
    assert [stored(api, data) for data in (b"old", b"both", b"loose")] == [False, True, False]


def test_the_quota_takes_the_oldest_ended_jobs_and_then_refuses(database, start):
    api = start(max_storage_bytes=350_000)
    api.join()
    queued = api.submit(b"q" * 100_000)
    _, newer = api.build(b"a" * 100_000), api.build(b"b" * 100_000)
    assert problem(api.post_job(b"c" * 100_000), 507) == "storage_full", "all is too recent"
    api.service.settings.blob_grace_seconds = 0
    assert problem(api.post_job(b"c" * 300_000), 507) == "storage_full"
    assert len(api.ok("GET", "/v1/jobs")) == 3
    last = api.submit(b"c" * 100_000)
    assert [job["id"] for job in api.ok("GET", "/v1/jobs")] == [
        last["id"],
        newer["id"],
        queued["id"],
    ]


def test_only_uploads_whose_process_died_are_swept(api):
    live, dead = api.service.blobs.begin(), api.service.settings.data_dir / "staging/dead"
    dead.touch()
    for path in (live.path, dead):
        os.utime(path, (0, 0))
    retention.sweep(api.service)
    assert live.path.exists() and not dead.exists()
    live.close()
