"""What a browser still shows once its session has ended, with its back/forward cache on."""

from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from tensorkiln_service.settings import Settings
from tensorkiln_service.state import Service
from tests.servers import Api
from tests.service.driver import Driver, record

TOKEN = "an-admin-token-for-tests"
SECRET = "unreleased"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Two projects. `ours` has a job and a tuning record, each with the secret in its name."""
    folder = tmp_path_factory.mktemp("data")
    tokens = Service(Settings(data_dir=folder)).tokens
    ours, theirs, brief = (tokens.create("client", name, "") for name in ("ours", "theirs", "ours"))
    with Api(folder, admin_token=TOKEN, lease_seconds=600) as api:
        worker, client = Driver(api.client.http, None), Driver(api.client.http, None, ours)
        worker.join()
        client.put_records(record(name=SECRET))
        jobs = [client.submit(b"model", SECRET, verify=verify) for verify in ("off", "auto")]
        for job in jobs:
            worker.succeed(worker.claim(job))
        Driver(api.client.http, None, theirs).submit(b"model", "their-model")
        job = f"/jobs/{jobs[1]['id']}"
        yield SimpleNamespace(
            url=api.url, job=job, tokens=tokens, ours=ours, theirs=theirs, brief=brief
        )


def sign_in(page, token):
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Sign out")).to_be_visible()


def show(page, url, token=None):
    page.goto(url)
    if token:
        sign_in(page, token)
    expect(page.locator("main")).to_contain_text(SECRET)
    return page


def expect_signed_out(page):
    expect(page.get_by_role("dialog")).to_be_visible()
    assert SECRET not in page.content()


def sign_out(page):
    page.get_by_role("button", name="Sign out").click()
    expect_signed_out(page)


def back(page, url):
    """Playwright's own waits for a load, which a page from the browser's memory does not have."""
    with page.expect_event("framenavigated", lambda frame: frame.url == url):
        page.evaluate("history.back()")


def test_after_sign_out_no_tab_no_earlier_page_and_no_download_is_left(page, site):
    show(page, site.url + site.job, site.ours)
    download = "url => fetch(url, {cache: 'force-cache'}).then((answer) => answer.status)"
    files = [f"/v1{site.job}/{name}" for name in ("files/model.so", "report.html", "bundle")]
    assert [page.evaluate(download, file) for file in files] == [200] * 3
    with page.expect_download() as saved:
        page.get_by_role("link", name="Report").click()
    assert "<script" not in saved.value.path().read_text()
    paths = ("/tuning", f"/v1{site.job}/report.html")
    tabs = [show(page.context.new_page(), site.url + path) for path in paths]
    show(page, f"{site.url}/jobs")
    sign_out(page)
    for tab in tabs:
        expect_signed_out(tab)
    assert [page.evaluate(download, file) for file in files] == [401] * 3
    back(page, site.url + site.job)
    expect_signed_out(page)


def test_a_revoked_token_empties_the_page_and_those_in_the_browsers_memory(page, site):
    tuning = show(page, f"{site.url}/tuning", site.brief).url
    page.evaluate("addEventListener('pageshow', (e) => (sessionStorage.kept = e.persisted))")
    show(page, site.url + site.job)
    site.tokens.revoke(site.brief.split("_")[1])
    expect_signed_out(page)
    back(page, tuning)
    expect_signed_out(page)
    assert page.evaluate("sessionStorage.kept") == "true", "it did come from memory"


def test_a_tab_never_shows_one_projects_jobs_under_anothers_name(page, site):
    show(page, f"{site.url}/jobs", site.ours)
    page.evaluate(
        """new MutationObserver(() => {
            const text = document.body.textContent;
            if (text.includes("of ours") && text.includes("their-model")) sessionStorage.mixed = 1;
        }).observe(document.body, {childList: true, subtree: true})"""
    )
    # The cookie changes, and no other tab tells this one.
    page.request.post(f"{site.url}/v1/session", headers={"Authorization": f"Bearer {site.theirs}"})
    expect(page.get_by_role("link", name="their-model")).to_be_visible()
    expect(page.get_by_role("button", name="Sign out of theirs")).to_be_visible()
    assert not page.evaluate("sessionStorage.mixed")


def test_work_that_ends_after_the_session_shows_nothing(page, site):
    show(page, f"{site.url}/jobs", site.ours)
    # No content for the reload, so the emptied page stays, as it does until a slow one arrives.
    page.route(f"{site.url}/jobs", lambda route: route.fulfill(status=204))
    left = page.evaluate(
        """async () => {
            const script = document.querySelector("script[type=module]").src;
            const {guarded} = await import(new URL("api.js", script));
            await guarded(() => new Promise((resolve) => {
                new MutationObserver(resolve).observe(document.body, {childList: true});
                new BroadcastChannel(`${location.origin}/v1/session`).postMessage("signed out");
            }))();
            return document.body.innerHTML;
        }"""
    )
    assert left == ""


def test_a_sign_out_that_fails_says_so(page, site):
    show(page, f"{site.url}/jobs", site.ours)
    page.route("**/v1/session", lambda route: route.abort())
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_text("You are still signed in")).to_be_visible()
    page.unroute("**/v1/session")
    sign_out(page)


def test_a_library_that_could_not_be_verified_is_marked_even_on_a_phone(page, site):
    page.set_viewport_size({"width": 360, "height": 700})
    show(page, f"{site.url}/jobs", site.ours)
    wanted, turned_off = (page.get_by_role("row").nth(row) for row in (1, 2))
    expect(wanted.locator(".badge.error")).to_be_visible()
    expect(turned_off).to_contain_text("verification off")
    assert not turned_off.locator(".badge.error").count()
    show(page, site.url + site.job)
    expect(page.locator("#facts .badge.error")).to_have_text("not verified")
    expect(page.get_by_role("heading", name="could not be verified")).to_be_visible()
