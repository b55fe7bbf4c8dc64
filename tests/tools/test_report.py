"""`bertjob report`, rendered in a real browser."""

import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright
from support import run_cli, run_expecting_input_error, skip_unless

UNSAFE_NAME = "<img src=x onerror=alert(1)></title>\x1b[31m"  # HTML markup and a terminal escape sequence


def test_report_compares_runs_on_a_self_contained_escaped_page(write_job_file, reference_run, corpus_file):
    browser_path = shutil.which("chromium")
    skip_unless(browser_path, "needs chromium")
    changes = {"name": UNSAFE_NAME, "data.datasets": {UNSAFE_NAME: corpus_file}, "training.learning_rate": 0.01}
    result = run_cli("pretrain", write_job_file(changes), "--output-dir=other", "--stop-at-step=6", status=75)
    assert "\x1b" not in result.stderr
    run_cli("report", reference_run, "other", "--output", "page.html")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser_path).new_page()
        requested_urls = []
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto(Path("page.html").absolute().as_uri())
        assert len(requested_urls) == 1 and page.locator("img, script").count() == 0
        assert "<img src=x" in page.inner_text("h1") and "<img src=x" in page.locator("pre").last.inner_text()
        assert "training.learning_rate\t0.003\t0.01" in page.inner_text("#differences")
        assert "finished" in page.inner_text("#runs") and "stopped" in page.inner_text("#runs")
        assert page.locator("figure").count() == 7 and page.locator("figure").first.locator("polyline").count() == 4
        assert page.locator("polyline").first.bounding_box()["width"] > 200
        assert page.locator(".sample .incorrect").count() > 4
    assert "not a bertjob report" in run_expecting_input_error("report", reference_run, "--output", "job.json")
