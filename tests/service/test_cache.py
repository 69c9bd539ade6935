import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorkiln.contract.spec import Spec
from tensorkiln_service.fleet import digest_of
from tensorkiln_service.jobs.cache import request_key
from tensorkiln_service.tables import JobRow
from tests.service.driver import H100, record

ERROR = {"code": "bad_model", "detail": "It is bad.", "fix": "Mend it."}


@pytest.fixture
def api(database, api):
    api.join()
    return api


def test_the_same_request_in_other_words_is_answered_at_once(api):
    first = api.build(target="rtx 4090")
    answer = api.post_job(b"model", "other.onnx", target="nvidia/geforce-rtx-4090")
    job = answer.json()
    assert (answer.status_code, job["status"], job["cached"]) == (200, "succeeded", True)
    api.ok("DELETE", f"/v1/jobs/{first['id']}")
    api.service.blobs.remove_unused(0)
    assert api.ok("GET", f"/v1/jobs/{job['id']}/artifact") == b"library of " + first["id"].encode()
    report = api.ok("GET", f"/v1/jobs/{job['id']}/report")
    assert (report["model"]["name"], report["target"]["given"]) == (
        "other.onnx",
        "nvidia/geforce-rtx-4090",
    )


def test_another_model_spec_input_or_toolchain_is_built_anew(api):
    api.build()
    files = {"model": b"model", "inputs": b"inputs"}
    others = [api.submit(b"other"), api.submit(precision="fp16"), api.submit(target="a100")]
    others.append(api.ok("POST", "/v1/jobs", files=files, data={"target": "h100"}))
    assert api.submit()["cached"]
    api.join(version="2")
    assert [job["status"] for job in [*others, api.submit()]] == ["queued"] * 5


def test_only_records_that_change_the_builds_own_kernels_make_it_stale(api):
    api.put_records(record(seconds=2))
    api.build()
    api.build(tuning={"mode": "off"})
    api.put_records(record(kernel="another"), record("cuda/sm_80"), record(seconds=2, trials=50))
    assert api.submit()["cached"]
    api.put_records(record(seconds=1))
    assert not api.submit()["cached"]
    assert api.submit(tuning={"mode": "off"})["cached"]


def test_a_record_that_arrives_during_the_build_makes_it_stale(api):
    lease = api.claim(api.submit())
    api.put_records(record())
    api.succeed(lease)
    assert not api.submit()["cached"]


def test_a_tuning_job_is_not_made_stale_by_its_own_records(api):
    api.join("gpu", H100)
    lease = api.claim(api.submit(tuning={"trials": 4}), "gpu", "tune")
    api.beat(lease, records=[record()])
    api.succeed(lease, tuned=[record()])
    assert api.submit(tuning={"trials": 4})["cached"]


def test_a_build_that_could_not_be_run_does_not_hide_one_that_can(api):
    api.build()
    api.join("gpu", H100)
    assert not api.build(worker="gpu")["cached"]
    assert api.submit()["cached"]


def test_a_library_that_the_store_has_lost_is_built_again(api):
    first = api.build()
    library = api.ok("GET", f"/v1/jobs/{first['id']}/files")[0]
    api.service.blobs.storage.delete(api.service.blobs.key("default", library["digest"]))
    assert api.call("GET", f"/v1/jobs/{first['id']}/artifact").json()["code"] == "blob_lost"
    assert not api.submit()["cached"]


def test_identical_requests_at_once_compile_once(api, start):
    apis = [api, start()]
    with ThreadPoolExecutor(8) as pool:
        jobs = list(pool.map(lambda n: apis[n % 2].submit(), range(8)))
    (leader,) = [job for job in jobs if not job["message"]]
    assert all(api.try_claim(job).status_code == 409 for job in jobs if job != leader)
    api.succeed(api.claim(leader))
    ends = sorted((api.job(job)["status"], api.job(job)["cached"]) for job in jobs)
    assert ends == [("succeeded", False)] + [("succeeded", True)] * 7


def test_cancelling_one_of_identical_jobs_leaves_the_others(api):
    first, second, third = (api.submit() for _ in "123")
    api.claim(first)
    api.ok("DELETE", f"/v1/jobs/{first['id']}")
    api.conclude(api.claim(second), "failed", error=ERROR)
    assert api.job(third)["error"]["code"] == "bad_model"
    assert api.submit()["status"] == "queued", "a failure is not cached"


def test_calibration_samples_are_part_of_the_key(api):
    def submit(samples, **spec):
        files, spec = {"model": b"model", "calibration": samples}, {"target": "h100"} | spec
        return api.ok("POST", "/v1/jobs", files=files, data={"spec": json.dumps(spec)})

    first = submit(b"one", precision="int8")
    api.succeed(lease := api.claim(first))
    assert lease.calibration == first["calibration"]
    assert api.ok("GET", f"/v1/jobs/{first['id']}/calibration") == b"one"
    assert submit(b"one", precision="int8")["cached"]
    others = [
        submit(b"two", precision="int8"),
        submit(b"one", precision="int8", keep_precision=["a"]),
    ]
    others.append(submit(b"one", precision="int8", accuracy={"metric": "top1", "limit": 1}))
    assert [job["status"] for job in others] == ["queued"] * 3


def test_a_stored_job_from_before_the_newer_fields_keeps_its_key():
    spec = Spec(target="h100").model_dump(mode="json")
    older = {name: spec[name] for name in spec.keys() - {"keep_precision", "accuracy"}}
    keys = [request_key(JobRow(project="p", model="m", spec=x, target={})) for x in (spec, older)]
    del older["cache"]
    assert keys == [digest_of(["p", "m", None, older | {"target": {}}])] * 2


@pytest.mark.parametrize(
    ("spec", "code"),
    [
        ({"precision": "fp8"}, "invalid_calibration"),
        ({"accuracy": {"metric": "cosine", "limit": 0.9}}, "invalid_calibration"),
        ({"accuracy": {"metric": "top1", "limit": 99}}, "invalid_spec"),
        ({"precision": "int8", "weights": "separate"}, "invalid_spec"),
    ],
)
def test_a_build_that_could_not_be_calibrated_is_refused_at_once(api, spec, code):
    answer = api.post_job(b"model", **spec)
    assert (answer.status_code, answer.json()["code"]) == (422, code)
