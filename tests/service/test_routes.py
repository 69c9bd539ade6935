import io
import json
import zipfile
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from tensorkiln_service.app import openapi_document
from tensorkiln_service.tables import Table
from tests.service.driver import digest, problem


def test_the_openapi_file_is_current():
    stored = json.loads((Path(__file__).parents[2] / "openapi/openapi.json").read_text())
    assert stored == openapi_document(), "run `make openapi`"


def test_migrations_give_the_tables_that_the_code_expects(database, api):
    with api.service.database.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Table.metadata) == []


def test_a_blob_is_stored_once_and_a_job_can_name_it(database, api):
    path = f"/v1/blobs/{digest(b'model')}"
    request = {"model": digest(b"model"), "spec": {"target": "h100"}}
    assert api.call("HEAD", path).status_code == 404
    assert problem(api.call("POST", "/v1/jobs", json=request), 422) == "blob_missing"
    assert problem(api.call("PUT", path, content=b"mod"), 422) == "digest_mismatch"
    assert [api.call("PUT", path, content=b"model").status_code for _ in "12"] == [201, 200]
    assert api.call("HEAD", path).headers["content-length"] == "5"
    answer = api.call("POST", "/v1/jobs", json=request)
    assert answer.status_code == 202
    assert api.ok("GET", answer.headers["location"])["status"] == "queued"
    assert not any((api.service.settings.data_dir / "staging").iterdir())


@pytest.mark.parametrize(
    ("data", "code", "hint"),
    [
        ({}, "invalid_request", "neither `spec` nor `target`"),
        ({"spec": "{"}, "invalid_spec", "Invalid JSON"),
        ({"spec": "[]", "target": "h100"}, "invalid_spec", "object"),
        ({"spec": '{"target": "h100", "precison": "fp16"}'}, "invalid_spec", "'precision'?"),
        ({"spec": '{"target": ' + "[" * 9999}, "invalid_spec", "recursion"),
        ({"spec": '{"target": "h100", "tuning": {"seconds": 1e9}}'}, "budget_too_large", "limit"),
        ({"target": "h100", "taget": "x"}, "invalid_request", "'taget'"),
        ({"target": "h100", "inputs": "x.npz"}, "invalid_request", "not a file"),
        ({"target": "rtx 4091"}, "unknown_target", "4090"),
    ],
)
def test_a_bad_form_is_told_why_and_leaves_nothing(api, data, code, hint):
    answer = api.call("POST", "/v1/jobs", files={"model": b"model"}, data=data)
    assert problem(answer, 422) == code
    assert hint in answer.json()["detail"] + answer.json()["fix"]
    assert api.ok("GET", "/v1/jobs") == [] and api.service.blobs.total_bytes() == 0


@pytest.mark.parametrize(
    ("data", "precision"),
    [
        ({"target": "sm_90"}, "model"),
        ({"target": '{"kind": "cuda", "arch": "sm_90"}'}, "model"),
        ({"target": "sm_90", "spec": '{"precision": "fp16"}'}, "fp16"),
        ({"target": "sm_80", "spec": '{"target": "sm_90"}'}, "model"),
    ],
)
def test_the_target_may_be_a_field_of_its_own(api, data, precision):
    job = api.ok("POST", "/v1/jobs", files={"model": ("../a/b.onnx", b"model")}, data=data)
    assert "sm_90" in str(job["spec"]["target"])
    assert (job["spec"]["precision"], job["name"]) == (precision, "b.onnx")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_spec_may_be_a_file_as_an_editor_saved_it(api, encoding):
    spec = '{"target": "h100",\r\n "precision": "fp16"}'.encode(encoding)
    answer = api.call("POST", "/v1/jobs", files={"model": ("m.onnx", b"m"), "spec": (None, spec)})
    assert answer.json()["spec"]["precision"] == "fp16"


def test_a_form_that_is_cut_off_makes_no_job(api):
    body = b'--b\r\nContent-Disposition: form-data; name="target"\r\n\r\nh100\r\n--b\r\n'
    body += b'Content-Disposition: form-data; name="model"; filename="m"\r\n\r\nhalf a mod'
    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    answer = api.call("POST", "/v1/jobs", content=body, headers=headers)
    assert problem(answer, 422) == "invalid_request" and "cut off" in answer.text


def test_the_errors_of_the_framework_are_problems_too(api):
    assert problem(api.call("GET", "/nowhere"), 404) == "not_found"
    assert problem(api.call("PUT", "/v1/jobs"), 405) == "method_not_allowed"
    assert problem(api.call("GET", "/v1/jobs/%00"), 404) == "job_not_found"
    assert problem(api.call("GET", "/v1/jobs?limit=0"), 422) == "invalid_request"


def test_the_list_is_paged_and_filtered(database, api):
    ids = [api.submit(bytes([number]))["id"] for number in range(5)][::-1]
    api.ok("POST", f"/v1/jobs/{ids[1]}/cancel")

    def listed(**query):
        return [job["id"] for job in api.ok("GET", "/v1/jobs", params=query)]

    assert listed(limit=2) + listed(before=ids[1]) == ids
    assert listed(status="cancelled") == [ids[1]]


def test_everything_that_a_job_leaves_can_be_fetched(database, api):
    api.join()
    job = api.submit()
    path = f"/v1/jobs/{job['id']}"
    assert problem(api.call("GET", f"{path}/artifact"), 409) == "job_not_finished"
    lease = api.claim(job)
    for _ in "12":  # The worker did not hear the first answer.
        api.beat(lease, steps=[{"stage": "build", "progress": 0.5}], log="a line\n")
    api.succeed(lease, node="<script>alert(1)</script>")

    assert api.call("GET", f"{path}/artifact").headers["etag"] == f'"{digest(b"library")}"'
    assert api.ok("GET", f"{path}/artifact", headers={"Range": "bytes=3-"}) == b"rary"
    assert api.ok("GET", f"{path}/log").count(b"a line") == 1
    assert b"<script>alert" not in api.ok("GET", f"{path}/report.html")
    assert problem(api.call("GET", f"{path}/files/.model"), 404) == "not_found"
    bundle = zipfile.ZipFile(io.BytesIO(api.ok("GET", f"{path}/bundle")))
    assert bundle.read("model.so") == b"library"
    assert json.loads(bundle.read("report.json")) == api.ok("GET", f"{path}/report")

    def events(after):
        lines = api.ok("GET", f"{path}/events", headers={"Last-Event-ID": after}).splitlines()
        found = [json.loads(line[5:]) for line in lines if line.startswith(b"data:")]
        return [(event["status"], event["progress"]) for event in found]

    assert events("0") == [("queued", 0), ("running", 0), ("running", 0.5), ("succeeded", 1)]
    assert events("3") == [("succeeded", 1)]
    api.ok("DELETE", path)
    assert problem(api.call("GET", path), 404) == "job_not_found"


def test_a_job_that_never_ran_has_a_report_and_no_library(api):
    path = f"/v1/jobs/{api.submit()['id']}"
    assert api.ok("POST", f"{path}/cancel")["status"] == "cancelled"
    report = api.ok("GET", f"{path}/report")
    assert (report["error"]["code"], report["verification"]["status"]) == ("cancelled", "not_run")
    assert problem(api.call("GET", f"{path}/artifact"), 409) == "no_artifact"
    assert "report.json" in zipfile.ZipFile(io.BytesIO(api.ok("GET", f"{path}/bundle"))).namelist()


def test_metrics_count_jobs_and_name_routes_not_ids(api):
    api.join()
    job = api.build()
    api.submit(b"other")
    text = api.ok("GET", "/metrics").decode()
    assert 'tensorkiln_jobs{status="queued"} 1.0' in text
    assert 'tensorkiln_jobs_ended_total{cached="false",status="succeeded"} 1.0' in text
    assert 'route="/v1/jobs/{id}"' in text and job["id"] not in text


def test_the_catalogue_and_the_fleet_are_listed(api):
    api.join()
    assert [worker["id"] for worker in api.ok("GET", "/v1/workers")] == ["cpu"]
    runnable = {entry["name"] for entry in api.ok("GET", "/v1/targets") if entry["can_run"]}
    assert "native" in runnable and "cuda" not in runnable
