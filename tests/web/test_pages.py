"""The pages and the report, in Chromium."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from playwright.sync_api import expect

import tensorkiln
from tensorkiln.contract.host_check import HostCheck
from tests.servers import Api
from tests.service.driver import Driver, record
from tests.tiny_models import linear, unsupported

MARKUP = "<img id=injected src=x onerror=alert(1)>'\";&amp;"
TOKEN = "an-admin-token-for-tests"


@pytest.fixture(scope="module")
def marked():
    """A model with markup in its node's and its input's name."""
    model = onnx.load_from_string(linear(seed=820, rows="batch").model)
    node = model.graph.node[0]
    node.name, node.input[0], model.graph.input[0].name = MARKUP, f"x{MARKUP}", f"x{MARKUP}"
    return model.SerializeToString()


def choose(page, name, data):
    page.get_by_label("Model file").set_input_files({"name": name, "mimeType": "", "buffer": data})


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_from_a_dropped_file_to_a_running_library(page, service, marked, tmp_path):
    name = f"{MARKUP}.onnx"
    page.goto(service.url)
    expect(page.locator("#target-note")).to_contain_text("runs and tunes")
    dropped = page.evaluate_handle(
        "([bytes, name]) => { const t = new DataTransfer();"
        " t.items.add(new File([new Uint8Array(bytes)], name)); return t }",
        [list(marked), name],
    )
    page.dispatch_event("#drop", "drop", {"dataTransfer": dropped})
    expect(page.get_by_label("Shape of x")).to_have_value("batch, 8")
    page.get_by_label("Shape of x").fill("rows, 8")
    page.get_by_label("max of rows").fill("4")
    commands = [page.locator(f"#{kind}").text_content() for kind in ("cli", "curl")]
    assert not page.locator("#injected").count()
    page.get_by_role("button", name="Compile").click()

    expect(page.get_by_role("heading", name="Built and verified")).to_be_visible()
    expect(page.locator("h1")).to_have_text(name)
    page.locator(".kernel summary").first.click()
    expect(page.locator(".kernel .chips").first).to_have_text(MARKUP)
    expect(page.locator(".kernel pre").first).to_contain_text("prim_func")
    assert not page.locator("#injected").count()
    for link, file in (("Download model.so", "model.so"), ("Report", "report.html")):
        with page.expect_download() as download:
            page.get_by_role("link", name=link).click()
        download.value.save_as(tmp_path / file)
    layer, x = linear(seed=820), np.ones((3, 8), np.float32)
    got = tensorkiln.load(tmp_path / "model.so")(x)
    np.testing.assert_allclose(got, x @ layer.weight + layer.bias, atol=1e-5)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        exec(page.locator("#loading").text_content(), scope := {})
    np.testing.assert_allclose(scope["outputs"][0], layer.bias)

    # The commands that the form showed make the very same request, which the cache answers.
    (tmp_path / name).write_bytes(marked)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    for command in commands:
        subprocess.run(["sh", "-c", command], cwd=tmp_path, env={"PATH": path}, check=True)
    assert [job.cached for job in service.jobs(limit=3)] == [True, True, False]

    page.get_by_role("link", name="Build again with changes").click()
    expect(page.get_by_label("max of rows")).to_have_value("4")
    page.get_by_label("Shape of x").fill("2x8")
    page.keyboard.press("Enter")
    expect(page.get_by_text("float32 [2, 16]")).to_be_visible()

    page.get_by_role("link", name="Jobs").click()
    for index in (0, 3):
        page.get_by_role("checkbox").nth(index).check()
    assert not page.locator("#injected").count()
    page.get_by_role("button", name="Compare").click()
    expect(page.locator("#summary")).to_contain_text("timed at different sizes")

    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator("h2").first).to_have_text("Built and verified")
    assert not page.locator("#injected, script, link, img").count()


def test_a_model_that_cannot_be_built_is_explained_before_and_after(page, service):
    page.goto(service.url)
    choose(page, "empty.onnx", b"")
    expect(page.locator("#model-problem")).to_contain_text("empty")
    choose(page, "odd.onnx", unsupported(MARKUP))
    expect(page.locator("#model-problem")).to_contain_text("Mystery")
    page.get_by_role("combobox", name="Target").fill("h1000")
    page.get_by_role("button", name="Compile").click()
    expect(page.locator("#submit-problem")).to_contain_text("h100")
    page.get_by_role("combobox", name="Target").fill("native")
    page.get_by_role("button", name="Compile").click()
    expect(page.get_by_role("heading", name="Failed in the import stage")).to_be_visible()
    expect(page.locator("#diagnostics")).to_contain_text(MARKUP)
    assert not page.locator("#injected").count() and not page.get_by_text("Download").count()


def test_the_form_works_by_keyboard(page, service):
    # Playwright starts to intercept the dialog only a moment after it gets a listener.
    page.on("filechooser", lambda _: None)
    page.goto(service.url)
    expect(page.locator("#target-note")).to_contain_text("runs and tunes")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")  # Skips to the content.
    page.wait_for_url("**/#main")
    page.keyboard.press("Tab")
    expect(page.get_by_label("Model file")).to_be_focused()
    with page.expect_file_chooser() as chooser:
        page.keyboard.press("Space")
    chooser.value.set_files({"name": "a.onnx", "mimeType": "", "buffer": linear().model})
    expect(page.get_by_label("Shape of x")).to_be_visible()
    page.keyboard.press("Tab")
    page.keyboard.press("Tab")
    page.keyboard.type("RTX 40")
    expect(page.get_by_role("listbox").get_by_role("option").last).to_contain_text("builds")
    page.keyboard.press("ArrowUp")
    page.keyboard.press("Enter")
    expect(page.locator("#cli")).to_contain_text("--target rtx-4090")


def test_sign_in_then_a_live_job_and_its_cancel(page, tmp_path):
    with Api(tmp_path, admin_token=TOKEN) as api:
        worker = Driver(api.client.http, None)
        worker.join(MARKUP[1:4])
        worker.put_records(record(name=MARKUP))
        job = worker.submit(target="native", tuning={"seconds": 60})
        page.goto(f"{api.url}/jobs/{job['id']}")
        for token in ("wrong", TOKEN):
            page.get_by_label("Token").fill(token)
            page.keyboard.press("Enter")
            shown = "unknown or revoked" if token == "wrong" else "Waiting for a worker"
            expect(page.get_by_text(shown)).to_be_visible()

        lease = worker.claim(job, "img", "tune")
        messages = [f"{n} trials, {us} us in the tuned kernels" for n, us in ((1, 900), (2, 300))]
        steps = [{"stage": "tune", "progress": 0.5, "message": text} for text in messages]
        worker.beat(lease, steps=steps, log=MARKUP)
        expect(page.locator("[aria-current=step]")).to_contain_text("tune")
        expect(page.locator("#chart")).to_contain_text(re.compile("900 µs .*now 300 µs"))
        expect(page.locator("#log")).to_have_text(MARKUP)
        page.get_by_role("button", name="Cancel").click()
        expect(page.get_by_role("heading", name="Cancelled")).to_be_visible()

        page.get_by_role("link", name="Tuning").click()
        expect(page.get_by_role("cell").first).to_have_text(MARKUP)
        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_role("dialog")).to_be_visible()


def test_every_page_fits_a_phone_and_follows_dark_mode(page, service, marked):
    job = service.compile(marked, {"target": "native", "dump_ir": True}, name="long" * 40).job.id
    page.set_viewport_size({"width": 360, "height": 700})
    page.emulate_media(color_scheme="dark")
    for path, loaded in {
        f"/?from={job}": "#signature table",
        "/jobs": "table",
        f"/jobs/{job}": "#ir",
        f"/v1/jobs/{job}/report.html": "#ir",
        f"/compare?a={job}&b={job}": "table",
        "/workers": "#list .facts",
        "/tuning": "#list > *",
        "/docs": ".method",
    }.items():
        page.goto(service.url + path)
        page.wait_for_selector(loaded)
        page.evaluate("document.querySelectorAll('details').forEach((fold) => (fold.open = true))")
        assert fits(page), path
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert max(map(int, re.findall(r"\d+", colour))) < 40


def test_a_job_shows_what_hosts_said_and_is_measured_again(page, service):
    build = service.compile(linear(seed=231).model, "native")
    said = {"host": "<b>edge-7</b>", "device": "Neoverse", "findings": ["'y' differs"]}
    library = f"sha256:{build.report.artifact.sha256}"
    service.attach_check(build.job, HostCheck(library=library, passed=False, **said))
    page.goto(f"{service.url}/jobs/{build.job.id}")
    expect(page.locator("#hosts")).to_contain_text("<b>edge-7</b>Neoversefailed 'y' differs")
    page.get_by_role("button", name="Measure again").click()
    page.wait_for_url(lambda url: build.job.id not in url)
    again = service.wait(page.url.rpartition("/")[2])
    assert (again.status, again.cached, again.model) == ("succeeded", False, build.job.model)


def test_other_sizes_get_no_verdict_and_kernels_are_paired_by_node(page, service):
    a, b = (service.compile(linear(rows=n).model, "native", name=f"n{n}").job for n in (1, 430))
    page.goto(f"{service.url}/compare?a={a.id}&b={b.id}")
    expect(page.locator("#summary")).to_contain_text(re.compile("n430.*n1.*different sizes"))
    rows = page.locator("section", has_text="Time by kernel").locator("tbody tr")
    expect(rows).to_have_count(1)
    expect(rows).to_have_text(re.compile(r"^linear.*\d µs.*\d [µm]s$"))
