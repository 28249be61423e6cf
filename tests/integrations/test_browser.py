"""The report in Chromium: on a desktop, on a phone and in print."""

import shutil

import numpy as np
from playwright.sync_api import sync_playwright
from scipy.special import expit

import gpumetrics as gm

HTML_PAYLOAD = '<img src="http://127.0.0.1:9/x" onerror="document.title=1">'
OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


def test_large_report_fits_viewport_and_makes_no_requests(tmp_path):
    rng = np.random.default_rng(0)
    y_true, shop = rng.random(8000) < 0.3, rng.integers(0, 200, 8000)
    models = {f"run_{index}_" + "long" * 9: expit(rng.normal(y_true)) for index in range(40)}
    models |= {"prod": expit(rng.normal(y_true)), HTML_PAYLOAD: rng.random(8000)}
    result = gm.compare(y_true, models, by={HTML_PAYLOAD: shop}, baseline="prod")
    result.save_report(path := tmp_path / "report.html", HTML_PAYLOAD)

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=OFFLINE_FLAGS
        )
        page, requests = browser.new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
        assert page.title() == page.inner_text("h1") == HTML_PAYLOAD
        assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") >= 6
        for media, width in [("screen", 1280), ("screen", 360), ("print", 700)]:
            page.emulate_media(media=media)
            page.set_viewport_size({"width": width, "height": 740})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.locator(".decision").bounding_box()["y"] < 200
        browser.close()
