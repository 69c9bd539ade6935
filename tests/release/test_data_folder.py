"""Today's service, started on the release's data folder, has all that was in it."""

import hashlib
import io
import json
import sqlite3
import zipfile
from contextlib import closing

import numpy as np
import pytest

import tensorkiln
from tensorkiln.contract.job import JobRequest
from tensorkiln_service.jobs.idempotency import Key
from tests.client.bundles import run_example
from tests.servers import Api
from tests.tiny_models import linear

TIMES = {
    "jobs": ["checked", "sent"],
    "blobs": ["used"],
    "workers": ["seen"],
    "records": ["updated"],
    "tokens": ["created"],
}


@pytest.fixture(scope="module")
def notes(stored):
    """The release's own answers about the folder."""
    return json.loads((stored / "service.json").read_text())


@pytest.fixture(scope="module")
def user(stored, notes):
    # The folder has lain for years, whatever today's date is.
    with closing(sqlite3.connect(stored / "data/tensorkiln.db")) as database, database:
        for table, columns in TIMES.items():
            changes = ", ".join(f"{column} = {column} - 3e8" for column in columns)
            database.execute(f"UPDATE {table} SET {changes}")
    with (
        Api(stored / "data", workers=1) as api,
        tensorkiln.Client(api.url, notes["token"]) as user,
    ):
        yield user


def as_released(answer, released):
    """The answer without the fields that were added since."""
    if isinstance(answer, dict) and isinstance(released, dict):
        return {key: as_released(answer[key], released[key]) for key in released if key in answer}
    if isinstance(answer, list) and isinstance(released, list) and len(answer) == len(released):
        return list(map(as_released, answer, released))
    return answer


def with_status(notes, *statuses):
    found = [job for job in notes["jobs"] if job["status"] in statuses]
    assert {job["status"] for job in found} == set(statuses)
    return found


def test_jobs_reports_logs_and_tuning_records_read_as_they_did(user, notes):
    assert [job.id for job in user.jobs()] == [job["id"] for job in notes["jobs"]]
    assert len(user.jobs(label="case=plain")) == 1
    for path, released in notes["answers"].items():
        answer = user.http.get(path).raise_for_status()
        today = answer.text if isinstance(released, str) else answer.json()
        assert as_released(today, released) == released, path


def test_the_token_still_works_and_a_revoked_one_still_does_not(user, notes):
    assert user.jobs()
    for token in (notes["revoked"], None):
        with tensorkiln.Client(user.url, token) as other, pytest.raises(tensorkiln.AccessError):
            other.jobs()


def test_files_download_unchanged(user, notes, stored, tmp_path):
    for job in with_status(notes, "succeeded"):
        for file in notes["answers"][f"/v1/jobs/{job['id']}/files"]:
            content = user.http.get(f"/v1/jobs/{job['id']}/files/{file['name']}").content
            assert f"sha256:{hashlib.sha256(content).hexdigest()}" == file["digest"]
        for path in user.save(job["id"], tmp_path / f"{job['labels']['case']}.so"):
            assert path.read_bytes() == (stored / path.name).read_bytes()


def test_report_pages_draw(user, notes):
    for job in with_status(notes, "succeeded", "failed"):
        page, report = user.report_html(job["id"]), user.report(job["id"])
        shown = [report.error.code] if report.error else [each.name for each in report.kernels]
        assert shown and all(text in page for text in (job["name"], *shown))


def test_a_new_bundle_of_an_old_job_runs(user, tmp_path):
    (job,) = user.jobs(label="case=separate")
    bundle = user.http.get(f"/v1/jobs/{job.id}/bundle").content
    zipfile.ZipFile(io.BytesIO(bundle)).extractall(tmp_path)
    printed = run_example(tmp_path)
    expected = tensorkiln.load(tmp_path / "model.so")(np.zeros((1, 3, 8, 8), "float32"))
    np.testing.assert_allclose(np.float32(printed.split()[-4:]), expected[0, :4], rtol=1e-5)


def test_the_queued_job_runs(user, notes, tmp_path):
    (queued,) = with_status(notes, "queued")
    job = user.wait(queued["id"], timeout=300)
    assert (job.status, job.verification) == ("succeeded", "passed"), job.error
    layer, x = linear(), np.ones((1, 8), "float32")
    result = tensorkiln.load(user.download(job, tmp_path / "model.so"))(x)
    np.testing.assert_allclose(result, x @ layer.weight + layer.bias, atol=1e-5)


def test_a_request_keeps_the_fingerprint_that_its_idempotency_key_was_stored_with():
    def fingerprint(**more):
        spec = {"target": "h100", "precision": "fp16", "dims": {"n": {"max": 8}}} | more
        return Key.of("", JobRequest(model="sha256:" + "a" * 64, spec=spec)).fingerprint

    released = "cd7a23a70ae6343854846e53116fd7b39a5c8708ad7ffcaa0c1d6de39e5f23d3"
    assert fingerprint() == fingerprint(cache="use") == released != fingerprint(cache="refresh")
