import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorkiln.cli import main
from tensorkiln_service.app import openapi_document
from tests.servers import until
from tests.service.driver import Driver, digest, problem, record


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "rebound.example"},
        {"Host": "127.0.0.1.example"},
        {"Host": "[::1"},
        {"Origin": "https://page.example"},
        {"Origin": "http://127.0.0.1:3000"},
        {"Origin": "null"},
    ],
)
def test_without_tokens_foreign_pages_are_refused(api, headers):
    assert problem(api.call("GET", "/v1/jobs", headers=headers), 403) == "foreign_origin"
    own = {"Host": "localhost:8000", "Origin": "http://localhost:8000"}
    assert api.ok("GET", "/v1/jobs", headers=own) == []


def test_without_tokens_the_service_stays_on_loopback(tmp_path, capsys):
    assert main(["serve", "--host", "0.0.0.0", "--port", "0", "--data-dir", str(tmp_path)]) == 2
    assert "token_needed" in capsys.readouterr().err


def test_tokens_are_managed_from_the_command_line_and_stored_hashed(api, tmp_path, capsys):
    def command(*words):
        assert main(["token", *words, "--data-dir", str(tmp_path)]) == 0
        return capsys.readouterr().out.strip()

    secret = command("create", "--project", "vision", "--name", "laptop")
    holder = Driver(api.http, api.service, secret)
    until(lambda: api.call("GET", "/v1/jobs").status_code == 401)
    assert holder.ok("GET", "/v1/jobs", headers={"Host": "kiln.example"}) == []
    assert not any(secret.encode() in path.read_bytes() for path in tmp_path.glob("*.db*"))
    listing = command("list")
    assert "laptop" in listing and secret not in listing
    command("revoke", listing.splitlines()[1].split()[0])
    until(lambda: holder.call("GET", "/v1/jobs").status_code == 401)
    assert problem(api.call("GET", "/v1/jobs"), 401) == "unauthorized"


def test_every_route_needs_a_token_of_the_right_role(api):
    client, worker = api.acting_as("client"), api.acting_as("worker")
    for path, operations in openapi_document()["paths"].items():
        for method, operation in operations.items():
            if path in ("/healthz", "/readyz"):
                assert api.call(method, path).status_code == 200
                continue
            outsider = client if operation["tags"] == ["for workers"] else worker
            statuses = [caller.call(method, path).status_code for caller in (api, outsider)]
            assert statuses == [401, 403], f"{method} {path}"


def test_a_project_sees_nothing_of_another_not_even_by_digest(api):
    ours, theirs = api.acting_as("client", "ours"), api.acting_as("client", "theirs")
    worker, admin = api.acting_as("worker"), api.acting_as("admin")
    worker.join()
    theirs.put_records(record(model="their-model"))
    job = theirs.submit()
    worker.succeed(worker.claim(job))

    for path, operations in openapi_document()["paths"].items():
        for method in operations if path.startswith("/v1/jobs/{id}") else ():
            answer = ours.call(method, path.format(id=job["id"], name="model.so"))
            assert problem(answer, 404) == "job_not_found"
    assert ours.ok("GET", "/v1/jobs") == ours.ok("GET", "/v1/tuning") == []
    assert problem(ours.call("GET", "/v1/jobs?project=theirs"), 403) == "forbidden"
    for path in ("/v1/jobs?project=*", "/v1/tuning/origins?project=*"):
        assert problem(ours.call("GET", path), 403) == "forbidden"
        assert [each["project"] for each in admin.ok("GET", path)] == ["theirs"]
    assert problem(ours.call("GET", f"/v1/tuning?job={job['id']}"), 404) == "job_not_found"
    assert ours.ok("GET", "/v1/projects") == ["ours"]
    assert admin.ok("GET", "/v1/projects") == ["default", "ours", "theirs"]
    assert ours.call("HEAD", f"/v1/blobs/{digest(b'model')}").status_code == 404
    by_digest = {"model": digest(b"model"), "spec": {"target": "h100"}}
    assert problem(ours.call("POST", "/v1/jobs", json=by_digest), 422) == "blob_missing"
    assert worker.claim(ours.submit()).records == []

    assert problem(theirs.call("POST", "/v1/tuning/share"), 403) == "forbidden"
    assert admin.ok("POST", "/v1/tuning/share?project=theirs") == {"records": 1}
    assert worker.claim(ours.submit(b"next")).records == [record()]
    assert problem(ours.call("DELETE", "/v1/tuning?shared=true"), 403) == "forbidden"


def send_endlessly(api, method, path, headers):
    """The status of the answer, and how many kilobytes of the body the service asked for."""
    taken, answers = 0, []

    async def receive():
        nonlocal taken
        taken += 1
        assert taken < 10_000
        return {"type": "http.request", "body": b" " * 1000, "more_body": True}

    async def send(message):
        answers.append(message.get("status"))

    headers = {"host": "127.0.0.1"} | api.headers | headers
    scope = {"type": "http", "method": method, "path": path, "query_string": b""}
    scope["headers"] = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
    asyncio.run(api.http.app(scope, receive, send))
    return answers[0], taken


def test_refusals_come_before_the_body_is_read(start):
    api = start(max_upload_bytes="50kB", max_queued_jobs=1)
    client, blob = api.acting_as("client"), f"/v1/blobs/{digest(b'')}"
    form = {"content-type": "multipart/form-data; boundary=b"}
    assert send_endlessly(api, "POST", "/v1/jobs", form) == (401, 0)
    assert send_endlessly(client, "PUT", blob, {"content-length": "50001"}) == (413, 0)
    assert send_endlessly(client, "PUT", blob, {}) == (413, 51)
    assert send_endlessly(client, "POST", "/v1/jobs", form) == (413, 51)
    assert send_endlessly(client, "POST", "/v1/jobs", {}) == (413, 263)
    client.submit()
    assert send_endlessly(client, "POST", "/v1/jobs", form) == (429, 0)
    assert problem(client.post_job(b"other"), 429) == "queue_full"
    assert not any((api.service.settings.data_dir / "staging").iterdir())


def test_the_rate_limit_is_for_each_token_and_spares_reads(start):
    api = start(max_requests_per_minute=2)
    eager, other = api.acting_as("client"), api.acting_as("client")
    answers = [eager.post_job() for _ in "123"]
    assert [answer.status_code for answer in answers[:2]] == [202, 202]
    assert problem(answers[2], 429) == "rate_limited" and answers[2].headers["retry-after"]
    assert other.submit() and len(eager.ok("GET", "/v1/jobs")) == 3


def test_a_revoked_token_gets_no_more_from_a_request_that_waits(api):
    client, worker = api.acting_as("client"), api.acting_as("worker")
    worker.join()
    job, watcher = client.submit(), api.http.app.state.watcher
    with ThreadPoolExecutor() as pool:
        paths = [f"/v1/jobs/{job['id']}{rest}" for rest in ("?wait=60", "/events")]
        waiting, events = (pool.submit(client.call, "GET", path) for path in paths)
        until(lambda: len(watcher._waiters.get(job["id"], ())) == 2)
        api.service.tokens.revoke(client.ok("GET", "/v1/session")["id"])
        api.service.tokens.refresh()
        worker.succeed(worker.claim(job))
        assert problem(waiting.result(), 401) == "unauthorized"
        assert "running" not in events.result().text


def test_an_unconfined_worker_gets_only_its_own_users_files(start):
    shared, own = start(), start(embedded=True)
    theirs = shared.submit(b"theirs")
    own.join(own_files_only=True)
    guests = own.acting_as("client").submit(b"a guest's")
    owner = own.acting_as("admin")
    for job in (theirs, guests):
        assert problem(owner.try_claim(job), 409) == "lease_refused"
    assert owner.claim(owner.submit(b"mine")).model == digest(b"mine")
