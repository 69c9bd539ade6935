import pytest
from playwright.sync_api import expect, sync_playwright

from tests.servers import program

expect.set_options(timeout=90_000)


@pytest.fixture(scope="module")
def browser():
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as playwright:
        path = program("chromium", "Debian's chromium")
        # Users' browsers keep pages in memory for Back, which Playwright turns off.
        usual = ["--disable-back-forward-cache"]
        yield playwright.chromium.launch(
            executable_path=path, args=quiet, ignore_default_args=usual
        )


@pytest.fixture
def page(browser):
    """Fails the test if a script throws, the policy blocks anything, or another host is asked."""
    faults = []
    # The proxy in the tests has a certificate of its own making.
    with browser.new_context(ignore_https_errors=True) as context:
        context.set_default_timeout(90_000)
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda m: "Content Security" in m.text and faults.append(m.text))
        own = ("http://127.0.0.1:", "https://127.0.0.1:", "file:", "data:", "blob:")
        page.on("request", lambda r: r.url.startswith(own) or faults.append(r.url))
        yield page
    assert not faults
