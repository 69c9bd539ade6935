"""Behind a real nginx, over HTTPS and under a path prefix."""

import re

import pytest
from playwright.sync_api import expect

from tensorkiln import Client, KilnError
from tests.servers import Api, Nginx
from tests.service.driver import problem
from tests.tiny_models import linear
from tests.workspace import Workspace

TOKEN = "an-admin-token-for-tests"
LARGE = linear(seed=870, inputs=1024, outputs=512)  # Twice what nginx takes by default.


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with Api(tmp_path_factory.mktemp("data"), admin_token=TOKEN, workers=1) as server:
        yield server


@pytest.fixture
def proxy(api, tmp_path, monkeypatch, request):
    with Nginx(tmp_path, api, getattr(request, "param", ())) as server:
        monkeypatch.setenv("SSL_CERT_FILE", str(server.certificate))
        yield server


def choose(page, proxy, model):
    page.goto(proxy.url)
    page.get_by_label("Token").fill(TOKEN)
    page.keyboard.press("Enter")
    expect(page.locator("#target-note")).to_contain_text("runs and tunes")
    file = {"name": "model.onnx", "mimeType": "", "buffer": model}
    page.get_by_label("Model file").set_input_files(file)


def test_the_pages_and_their_commands(page, proxy, tmp_path):
    answers = []
    page.on("response", answers.append)
    choose(page, proxy, LARGE.model)
    expect(page.get_by_label("Shape of x")).to_be_visible()
    commands = [page.locator(f"#{kind}").text_content() for kind in ("cli", "curl")]
    page.get_by_role("button", name="Compile").click()
    with page.expect_download():
        page.get_by_role("link", name="Download model.so").click()
    for name, text in {
        "Jobs": "model.onnx",
        "Workers": "ready",
        "Tuning": "No record",
        "API": proxy.url,
    }.items():
        page.get_by_role("link", name=name, exact=True).click()
        expect(page.locator("main")).to_contain_text(text)
    assert all(answer.url.startswith(proxy.url) and answer.status != 404 for answer in answers)
    (cookie,) = page.context.cookies()
    assert (cookie["secure"], cookie["path"]) == (True, "/kiln/v1")

    user = Workspace(tmp_path, proxy)
    user.variables |= {"TENSORKILN_TOKEN": TOKEN, "CURL_CA_BUNDLE": str(proxy.certificate)}
    user.write_model(870, inputs=1024, outputs=512)
    for command in commands:
        user.run("sh", "-c", command)
        user.check_library("model.so")
        (tmp_path / "model.so").unlink()


def test_events_come_at_once_and_addresses_have_the_prefix(proxy):
    with Client(proxy.url, TOKEN) as client:
        form = {"spec": '{"target": "h100", "verify": "require"}'}
        answer = client.http.post("/v1/jobs", files={"model": b"model"}, data=form)
        job = answer.json()["id"]
        assert answer.headers["location"] == f"/kiln/v1/jobs/{job}"
        # This job never starts, so a proxy that waited for more would never pass this on.
        with client.http.stream("GET", f"/v1/jobs/{job}/events", timeout=60) as events:
            assert next(events.iter_lines()) == "id: 1"
        assert client.http.get("/v1/jobs?limit=1").links["next"]["url"].startswith("/kiln/v1/jobs?")
        assert client.http.get("/v1/jobs/").headers["location"] == f"{proxy.url}/v1/jobs"
        client.delete(job)


@pytest.mark.parametrize("proxy", [{"client_max_body_size 0;": ""}], indirect=True)
def test_the_proxys_own_limit_is_named(page, proxy):
    model = linear(seed=871, inputs=1024, outputs=512).model
    with Client(proxy.url, TOKEN) as client, pytest.raises(KilnError, match="client_max_body_size"):
        client.submit(model, "native")
    choose(page, proxy, model)
    expect(page.locator("#model-problem")).to_contain_text(
        re.compile("proxy.*client_max_body_size")
    )


def test_a_certificate_that_is_not_trusted_is_named(proxy, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    with (
        Client(proxy.url, TOKEN, patience=0) as client,
        pytest.raises(KilnError, match="SSL_CERT_FILE"),
    ):
        client.jobs()


@pytest.mark.parametrize("prefix", ["//elsewhere.example", "https://elsewhere.example", "/a/../b"])
def test_a_prefix_is_only_ever_a_path(api, prefix):
    answer = api.client.http.get("/", headers={"X-Forwarded-Prefix": prefix})
    assert problem(answer, 400) == "bad_request"
