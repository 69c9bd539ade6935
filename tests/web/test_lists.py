"""The pages of jobs, workers and tuning records, and signing in. The test plays the workers."""

import re
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect
from sqlalchemy import update

from tensorkiln.cli.records_file import parse_records
from tensorkiln_service.settings import Settings
from tensorkiln_service.state import Service
from tensorkiln_service.tables import WorkerRow
from tests.servers import Api
from tests.service.driver import H100, Driver, record

TOKEN = "an-admin-token-for-tests"


@pytest.fixture
def site(page, tmp_path):
    """A service with a GPU worker, and a page that is signed in as its admin."""
    stores = Service(Settings(data_dir=tmp_path))
    worker = stores.tokens.create("worker", "default", "")
    vision = stores.tokens.create("client", "vision", "")
    with Api(tmp_path, admin_token=TOKEN, lease_seconds=600) as api:
        admin = Driver(api.client.http, None)
        admin.join("gpu", H100)
        page.request.post(f"{api.url}/v1/session", headers={"Authorization": f"Bearer {TOKEN}"})
        vision = Driver(api.client.http, None, vision)
        yield SimpleNamespace(url=api.url, admin=admin, vision=vision, worker=worker, stores=stores)


def rows(page):
    return page.locator("tbody tr")


def test_a_record_leads_to_its_job_and_back_and_can_be_exported_and_deleted(page, site):
    admin = site.admin
    admin.put_records(*(record(kernel=f"a{n}") for n in range(150)))
    lease = admin.claim(admin.submit(tuning={"seconds": 9}), "gpu", "tune")
    tuned = record(kernel="z", model="D\u00e9tecteur.onnx", shapes="float16[8, 64]")
    admin.beat(lease, records=[tuned])
    admin.succeed(lease)
    page.goto(f"{site.url}/tuning")
    expect(page.locator("#count")).to_have_text("The first 100 records")
    page.get_by_role("searchbox").fill("D\u00c9TECT")
    expect(rows(page)).to_have_text([re.compile(r"float16\[8, 64\]")])
    page.get_by_role("link", name=tuned.model).click()
    page.get_by_role("link", name="Its records").click()
    expect(page.locator("#count")).to_have_text("1 record")
    with page.expect_download() as saved:
        page.get_by_role("button", name="Export these").click()
    assert parse_records(saved.value.path().read_text()) == [tuned]

    page.once("dialog", lambda question: question.dismiss())
    page.get_by_role("button", name="Delete these").click()
    page.once("dialog", lambda question: question.accept())
    page.get_by_role("button", name="Delete the record").click()
    expect(page.get_by_text("No record matches")).to_be_visible()
    assert len(admin.ok("GET", "/v1/tuning")) == 150
    page.get_by_role("link", name="Show all").click()
    page.get_by_role("searchbox").fill("a14")
    expect(page.locator("#count")).to_have_text("11 records")
    page.once("dialog", lambda question: question.accept())
    page.get_by_role("button", name="Delete these").click()
    expect(page.get_by_text("No record matches")).to_be_visible()
    assert len(admin.ok("GET", "/v1/tuning")) == 139


def test_an_admin_chooses_a_project_or_all(page, site):
    site.admin.submit(b"a", "of-default")
    theirs = site.vision.submit(b"b", "of-vision")
    site.vision.put_records(record(name="their-kernel"))
    page.goto(f"{site.url}/jobs")
    expect(rows(page)).to_have_text([re.compile("of-default")])
    page.get_by_role("combobox", name="Project").select_option("vision")
    expect(rows(page)).to_have_text([re.compile("of-vision")])
    page.get_by_role("combobox", name="Project").select_option(label="All projects")
    expect(rows(page)).to_have_text([re.compile("in vision"), re.compile("in default")])
    page.get_by_role("link", name="Tuning").click()
    expect(rows(page)).to_have_text([re.compile("their-kernel.*in vision")])

    page.goto(f"{site.url}/?from={theirs['id']}")
    expect(page.locator("#cli")).to_contain_text("--project vision")
    page.get_by_role("button", name="Compile in vision").click()
    page.wait_for_url("**/jobs/*")
    assert len(site.vision.ok("GET", "/v1/jobs")) == 2


def test_filters_forgive_and_ticks_outlast_paging(page, site):
    form = {"target": "rtx-4090", "label": "team=vision"}
    jobs = [site.admin.ok("POST", "/v1/jobs", files={"model": ("\u00c9t\u00e9", b"")}, data=form)]
    jobs += [site.admin.submit(b"%d" % n, f"model-{n}") for n in range(31)]
    for job in (jobs[0], jobs[-1]):
        site.admin.ok("POST", f"/v1/jobs/{job['id']}/cancel")
    page.goto(f"{site.url}/jobs")
    page.get_by_role("checkbox").first.check()
    for field, typed in [
        ("search", " team = VISION"),
        ("search", "\u00e9T\u00c9"),
        ("search", jobs[0]["id"]),
        ("target", "GeForce 4090"),
    ]:
        page.locator(f"[name={field}]").fill(typed)
        expect(rows(page)).to_have_text([re.compile("team=vision")])
        expect(page.locator("#ticked")).to_contain_text("model-30")
        page.locator(f"[name={field}]").fill("")
        expect(rows(page)).to_have_count(30)
    page.get_by_role("link", name="Older").click()
    expect(rows(page)).to_have_count(2)
    page.get_by_role("checkbox").last.check()
    expect(page.locator("#compare")).to_be_enabled()
    page.get_by_role("button", name="Untick model-30").click()
    expect(page.locator("#compare")).to_be_disabled()


def test_what_is_waited_for_and_who_has_died(page, site):
    site.admin.claim(site.admin.submit(b"first"), "gpu")
    site.admin.submit(b"second")
    page.goto(f"{site.url}/jobs")
    expect(rows(page).first).to_contain_text("The build lane is busy on gpu.")
    page.get_by_role("link", name="Workers").click()
    expect(page.locator("#waits")).to_have_text("1 jobThe build lane is busy on gpu.")
    expect(page.locator("#list")).to_contain_text(
        re.compile(r"ready.*Last contact.*build \(busy\)")
    )
    for said in (f"TENSORKILN_SERVER={site.url}", "TENSORKILN_TOKEN", "--role worker"):
        expect(page.locator("#start")).to_contain_text(said)
    for _ in range(2):  # First it is overdue, and then it takes no more jobs.
        with site.stores.database.write() as session:
            session.execute(update(WorkerRow).values(seen=WorkerRow.seen - 400))
        page.reload()
        expect(page.locator("#list .badge")).to_have_text("not responding")


def test_a_cancelled_job_keeps_its_curve_and_a_deleted_one_stops_asking(page, site):
    job = site.admin.submit(tuning={"seconds": 60})
    steps = [{"stage": "tune", "progress": 0.5, "message": f"{us} us"} for us in (900, 300)]
    site.admin.beat(site.admin.claim(job, "gpu", "tune"), steps=steps)
    site.admin.ok("POST", f"/v1/jobs/{job['id']}/cancel")
    page.goto(f"{site.url}/jobs/{job['id']}")
    expect(page.get_by_role("heading", name="Cancelled")).to_be_visible()
    expect(page.get_by_text("now 300 \u00b5s")).to_be_visible()

    job = site.admin.submit(b"other")
    page.goto(f"{site.url}/jobs/{job['id']}")
    expect(page.get_by_role("button", name="Cancel")).to_be_visible()
    site.admin.ok("DELETE", f"/v1/jobs/{job['id']}")
    expect(page.get_by_text("This job has been deleted")).to_be_visible()
    assert not page.get_by_role("button", name="Cancel").count()
    with page.expect_request(lambda asked: "/v1/" in asked.url) as following:
        pass
    assert following.value.url.endswith("/v1/session")


def test_a_long_name_leaves_each_status_in_view_on_a_phone(page, site):
    form = {"target": "h100", "label": f"{'k' * 60}={'v' * 190}"}
    site.admin.ok("POST", "/v1/jobs", files={"model": ("n" * 250, b"")}, data=form)
    site.admin.submit()
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(f"{site.url}/jobs")
    expect(rows(page)).to_have_count(2)
    for badge in page.locator("#list .badge").all():
        box = badge.bounding_box()
        assert box["x"] + box["width"] <= 360
    assert page.locator("#list").evaluate("(list) => list.scrollWidth <= list.clientWidth")


def test_a_token_is_taken_as_people_paste_it(page, site):
    page.context.clear_cookies()
    page.goto(f"{site.url}/jobs")
    for typed, said in {"tk_\u2026": "not a token", "wrong": "unknown or revoked"}.items():
        page.get_by_label("Token").fill(typed)
        page.keyboard.press("Enter")
        expect(page.locator("#sign-in-problem")).to_contain_text(said)
        assert not re.search("Authorization|Bearer", page.get_by_role("dialog").text_content())
    for typed in (f"\u201c{TOKEN}\u201d", f' export TENSORKILN_TOKEN="{TOKEN}"', f"Bearer {TOKEN}"):
        page.get_by_label("Token").fill(typed)
        page.keyboard.press("Enter")
        page.get_by_role("button", name="Sign out").click()
    page.get_by_label("Token").fill(site.worker)
    page.keyboard.press("Enter")
    expect(page.locator("#sign-in-problem")).to_contain_text("a worker's")
