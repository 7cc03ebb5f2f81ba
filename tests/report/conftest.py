import shutil
from importlib.util import find_spec

import pytest

from tests.processes import require


@pytest.fixture(scope="module")
def browser():
    chromium = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    advice = "needs chromium on the PATH (apt-get install chromium) and playwright (pip install playwright)"
    require(chromium and find_spec("playwright"), advice)
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def visit(browser):
    """visit(path) opens a page offline. The test fails on any request, console error or warning, or exception."""
    context, faults = browser.new_context(offline=True, has_touch=True), []
    context.set_default_timeout(120_000)

    def open_page(path, width=1280):
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 800})
        page.on("request", lambda request: request.url.startswith((path.as_uri(), "data:")) or faults.append(request))
        page.on("console", lambda message: message.type in ("error", "warning") and faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(error))
        page.goto(path.as_uri())
        return page

    yield open_page
    context.close()
    assert not faults
