"""The report, in a real browser."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

_BROWSERS = ("chromium", "chromium-browser", "google-chrome")
_OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
]


@pytest.fixture
def page():
    if not (path := next(filter(None, map(shutil.which, _BROWSERS)), None)):
        pytest.skip("needs Chromium or Chrome on PATH")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path, args=_OFFLINE) as browser,
    ):
        yield browser.new_page()


def test_reports_render_alone_and_keep_prompts_as_text(page, medseg, trained_run, phantoms, tmp_path):
    medseg("eval", trained_run, "--data", phantoms, "--set", "data.text=<b>x</b>", "--out", tmp_path)
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    reports = {
        (trained_run / "report.html").as_uri(): "Training loss by step",
        (tmp_path / "report.html").as_uri(): "Distribution of HD95 in px over the images",
    }
    for address, chart in reports.items():
        page.goto(address)
        widths = dict(page.evaluate("[...document.images].map(image => [image.alt, image.naturalWidth])"))
        assert {chart, "Prediction and truth", "Class activation"} <= widths.keys()
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert set(page.locator("q").all_inner_texts()) == {"<b>x</b>"} and not page.locator("b").count()
    assert [url for url in requests if not url.startswith("data:")] == list(reports) and not complaints
