import os
import shutil

import pytest
from report.made import contest, mixed, save

from floorline.results import store


@pytest.fixture
def no_recorded_run(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "RECORDED", tmp_path / "builtin")


@pytest.fixture
def recorded_run(no_recorded_run):
    save(store.RECORDED, mixed())
    save(store.RECORDED.with_name("published"), contest(10, 30, 5, name="outside"))


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
    names = (os.environ.get("FLOORLINE_TEST_BROWSER", ""), "chromium", "chromium-browser", "google-chrome")
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("no Chromium on PATH (or set FLOORLINE_TEST_BROWSER)")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path)


@pytest.fixture
def visit(browser):
    """Opens a file. The test fails if its page raises an error or asks for anything but a file."""
    context, faults = browser.new_context(viewport={"width": 1280, "height": 900}, offline=True), []
    page = context.new_page()
    page.on("pageerror", faults.append)
    page.on("requestfailed", faults.append)
    page.on("request", lambda request: request.url.startswith("file:") or faults.append(request))

    def open_file(path):
        page.goto(path.as_uri())
        return page

    yield open_file
    context.close()
    assert not faults
