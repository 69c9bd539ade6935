import json
import os
import time

import redis
from sqlalchemy import update

from tensorkiln import embedded_service
from tensorkiln_service.jobs import retention
from tensorkiln_service.tables import JobRow
from tests.servers import S3, until
from tests.service.driver import digest, problem, record

JSON = "application/json"


def found(api):
    return api.service.records.find("default", "cuda/sm_90", "t1", ["k1"])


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
    assert found(elsewhere) == [record(seconds=1)], "the look-up gave it back to Redis"
    api.ok("DELETE", "/v1/tuning")
    assert found(api) == []


def test_records_that_a_release_left_only_in_redis_are_found(start, redis_server):
    name, kept = 'tensorkiln:records:1:["default", "cuda/sm_90", "t1"]', record()
    fields = {json.dumps([kept.kernel, kept.device]): kept.model_dump_json(), "merged": 1}
    redis.Redis.from_url(redis_server.url).hset(name, mapping=fields)
    api = start(tuning_url=redis_server.url)
    api.put_records(other := record(device="another card"))
    assert sorted(found(api), key=lambda each: each.device) == [kept, other]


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
        key = api.service.blobs.key("default", digest(b"library"))
        api.service.blobs.storage._store.put(key, b"librarY")
        for asked in ({}, {"Range": "bytes=0-2"}):
            answer = api.call("GET", f"/v1/jobs/{job['id']}/artifact", asked)
            assert problem(answer, 410) == "blob_lost"
        api.ok("DELETE", f"/v1/jobs/{job['id']}")
        api.service.blobs.remove_unused(0)
        assert not stored(api, model)
    assert problem(api.post_job(), 503) == "unavailable"
    assert api.call("GET", "/readyz").json()["checks"]["blobs"] == "down"


def stored(api, data):
    return bool(api.service.blobs.storage.stamp(api.service.blobs.key("default", digest(data))))


def age_jobs(api, years):
    long_ago = time.time() - years * 365 * 86400
    with api.service.database.write() as session:
        session.execute(update(JobRow).values(created=long_ago, sent=long_ago, checked=long_ago))
        session.execute(update(JobRow).where(JobRow.finished > 0).values(finished=long_ago))


def test_by_default_a_job_is_kept_for_good(start):
    api = start(blob_grace_seconds=0)
    api.join()
    job = api.build()
    age_jobs(api, 10)
    retention.sweep(api.service)
    assert api.ok("GET", f"/v1/jobs/{job['id']}/artifact").startswith(b"library")
    assert api.submit(tuning={"records_from": job["id"]})["status"] == "queued"


def test_the_time_that_the_service_was_stopped_is_not_counted_as_waiting(api):
    job = api.submit()
    age_jobs(api, 1)
    api.http.app.state.dispatcher.resend()
    assert api.job(job)["status"] == "queued"


def test_an_embedded_service_applies_no_retention_quota_or_patience(api, tmp_path, monkeypatch):
    api.join()
    ended, waiting = api.build(), api.submit(b"other", verify="require")
    age_jobs(api, 1)
    monkeypatch.setenv("TENSORKILN_RETENTION_DAYS", "1")
    monkeypatch.setenv("tensorkiln_max_storage_bytes", "1")
    monkeypatch.setenv("TENSORKILN_MAX_QUEUE_SECONDS", "0.001")
    # Two settings that make it sweep and look at the queue several times a second.
    hurried = {"blob_grace_seconds": 0, "lease_seconds": 1}
    abandoned = tmp_path / "staging/abandoned"
    with embedded_service(data_dir=tmp_path, workers=0, **hurried) as client:
        for _ in range(4):  # Each sweep removes this, after the jobs.
            abandoned.touch()
            os.utime(abandoned, (0, 0))
            until(lambda: not abandoned.exists())
        assert [client.job(job["id"]).status for job in (ended, waiting)] == ["succeeded", "queued"]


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
