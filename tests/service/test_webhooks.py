import base64
import os

import pytest
from standardwebhooks import Webhook

from tensorkiln.contract.problem import KilnError
from tensorkiln_service.settings import Settings
from tests.listener import Listener
from tests.servers import until
from tests.service.driver import problem

OLD, NEW = (f"whsec_{base64.b64encode(os.urandom(24)).decode()}" for _ in range(2))
QUICK = {"webhook_secret": f"{NEW} {OLD}", "webhook_retry_seconds": 0.01, "lease_seconds": 1}


def submit(api, url):
    data = {"target": "h100", "webhook": url, "label": "team=a"}
    return api.call("POST", "/v1/jobs", files={"model": b"model"}, data=data)


def ended(api, url):
    return api.ok("POST", f"/v1/jobs/{submit(api, url).json()['id']}/cancel")


def settled(api, job):
    until(lambda: api.job(job)["webhook"]["status"] != "pending")
    return api.job(job)["webhook"]


def test_a_delivery_is_signed_and_retried_and_sent_by_one_process_at_a_time(database, start):
    statuses = iter([500, 204])
    with Listener(lambda _: (next(statuses), {}, b"")) as listener:
        api, _ = (start(webhook_hosts=listener.host, **QUICK) for _ in range(2))
        job = ended(api, f"{listener.url}/hook")
        assert settled(api, job)["status"] == "delivered"
    first, second = listener.requests
    assert first.headers["webhook-id"] == second.headers["webhook-id"]
    for secret in (OLD, NEW):
        event = Webhook(secret).verify(second.body, second.headers)
        assert (event["type"], event["data"]["id"]) == ("job.cancelled", job["id"])
        assert event["data"]["labels"] == {"team": "a"}


def test_a_delivery_that_is_owed_outlives_the_process(start):
    with Listener(lambda _: (200, {}, b"")) as listener:
        # This process would first look after a day, so only a later one can send it.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Settings, "tick_seconds", 86400)
            job = ended(start(webhook_hosts=listener.host, **QUICK), listener.url)
        assert job["webhook"]["status"] == "pending" and not listener.requests
        assert settled(start(webhook_hosts=listener.host, **QUICK), job)["status"] == "delivered"


@pytest.mark.parametrize(("status", "attempts"), [(307, 2), (410, 1)])
def test_no_redirect_is_followed_and_gone_ends_the_retries(start, status, attempts):
    with Listener(lambda _: (status, {"Location": "/elsewhere"}, b"")) as listener:
        api = start(webhook_hosts=listener.host, webhook_attempts=2, **QUICK)
        hook = settled(api, ended(api, f"{listener.url}/hook"))
    assert (hook["status"], hook["last_answer"]) == ("abandoned", f"HTTP {status}")
    assert [request.path for request in listener.requests] == ["/hook"] * attempts


def test_only_allowed_hosts_are_taken(start):
    with Listener(None) as allowed, Listener(None) as other:
        assert problem(submit(start(), allowed.url), 422) == "webhook_not_allowed"
        api = start(webhook_hosts=allowed.host, **QUICK)
        for url in (other.url, f"http://{allowed.host}@{other.host}/", f"ftp://{allowed.host}/"):
            assert problem(submit(api, url), 422) == "webhook_not_allowed"
        assert api.ok("GET", "/v1/jobs") == allowed.requests == other.requests == []


@pytest.mark.parametrize("secret", ["whsec_c2hvcnQ=", "not base64!"])
def test_a_weak_secret_is_refused(secret):
    with pytest.raises(KilnError, match="TENSORKILN_WEBHOOK_SECRET"):
        Settings.load(webhook_secret=secret)
