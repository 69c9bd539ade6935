"""Seeded random requests: none may get a 5xx, and every refusal is a problem."""

import os
from pathlib import Path

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode

from tests.service.driver import digest, problem

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "15"))
SEEDED = {"derandomize": True, "database": None, "deadline": None}
SEEDED |= {"suppress_health_check": list(HealthCheck), "phases": [Phase.generate]}
SCHEMA = schemathesis.openapi.from_path(Path(__file__).parents[2] / "openapi/openapi.json")


@pytest.mark.parametrize("database", ["postgresql"], indirect=True)  # It refuses more than SQLite.
@pytest.mark.long
def test_requests_drawn_from_the_openapi_file(database, start):
    api = start(max_requests_per_minute=10**6)
    api.join()
    ended, running = api.build()["id"], api.claim(api.submit(b"other")).job
    real = {"id": ended, "job": running, "attempt": 1}
    operations = [result.ok() for result in SCHEMA.get_all_operations()]
    # These would wait for a worker. They read their bodies as POST /v1/jobs does.
    operations = [o for o in operations if o.path not in ("/v1/compile", "/v1/inspect")]
    statuses = set()
    # What is written comes first, so that it is also read, and all that is removed comes last.
    order = {"get": 1, "delete": 2}
    operations.sort(key=lambda o: (order.get(o.method, 0) + 2 * ("cancel" in o.path), -len(o.path)))
    for operation in operations:
        cases = st.one_of([operation.as_strategy(generation_mode=mode) for mode in GenerationMode])

        # Only about one submission in fifteen is valid in every part.
        @settings(
            max_examples=EXAMPLES * (10 if operation.label == "POST /v1/jobs" else 1), **SEEDED
        )
        @given(cases, st.booleans())
        def check(case, real_names):
            # Random ids and digests would all stop at the first look-up.
            if real_names:
                case.path_parameters |= {k: v for k, v in real.items() if k in case.path_parameters}
                if isinstance(case.body, dict) and isinstance(case.body.get("spec"), dict):
                    case.body["model"], case.body["spec"]["target"] = digest(b"model"), "h100"
                    for address in ("model_url", "webhook", "inputs", "more_inputs"):
                        case.body.pop(address, None)
            request = case.as_transport_kwargs(base_url="http://127.0.0.1")
            request.pop("cookies", None)
            if isinstance(request.get("data"), bytes | str):
                request["content"] = request.pop("data")
            request["headers"] = {k: str(v).encode() for k, v in request["headers"].items()}
            try:
                api.http.build_request(**request).read()
            except AttributeError:  # A number in place of a form's file, which httpx cannot send.
                return
            answer = api.http.request(**request, follow_redirects=False)
            statuses.add(answer.status_code)
            assert answer.status_code < 500, case.as_curl_command()
            if answer.status_code >= 400 and case.method != "HEAD":
                problem(answer, answer.status_code)

        check()
    assert {200, 202, 404, 422} <= statuses


def test_a_form_is_read_exactly_or_refused(api):
    near_boundaries = st.lists(st.sampled_from([b"\r\n", b"--", b"b", b"\r\n--bb", b"\0"]))

    @settings(max_examples=60, **SEEDED)
    @given(near_boundaries.map(b"".join), st.integers(0, 250), st.binary(max_size=3), st.booleans())
    def check(model, place, noise, damaged):
        body = b'--bbx\r\nContent-Disposition: form-data; name="target"\r\n\r\nh100\r\n--bbx\r\n'
        body += b'Content-Disposition: form-data; name="model"; filename="m"\r\n\r\n'
        body += model + b"\r\n--bbx--\r\n"
        if damaged:
            body = body[:place] + noise + body[place + 2 :]
        headers = {"Content-Type": "multipart/form-data; boundary=bbx"}
        answer = api.call("POST", "/v1/jobs", content=body, headers=headers)
        if not damaged:
            assert answer.json()["model"] == digest(model)
        elif not answer.is_success:
            problem(answer, 422)

    check()
