"""report.html in a real browser."""

import shutil
from dataclasses import replace

import pytest
from helpers import program
from playwright.sync_api import sync_playwright

import medtta
from medtta.report.page import write_report


@pytest.fixture(scope="module")
def browser():
    path = program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-background-networking"])


@pytest.fixture
def run(sample_run, tmp_path):
    return medtta.open_run(shutil.copytree(sample_run.path, tmp_path / "a run #1"))


@pytest.fixture
def visit(browser):
    page, requests, errors = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))
    yield lambda run: page.goto((run.path / "report.html").as_uri()) and page
    page.close()
    assert errors == [] and all(url.startswith(("file:", "data:")) for url in requests)


def files(page):
    return page.locator("article .file").all_inner_texts()


def test_shows_flagged_studies_worst_first_with_pictures_and_filters(run, visit):
    page = visit(run)
    assert files(page) == [flag.file for flag in run.flagged]
    assert page.locator("#scanners tr").count() == 4 and page.locator("#dice").count() == 0
    page.locator("article img").first.scroll_into_view_if_needed()
    page.wait_for_function("() => document.querySelector('article img').naturalWidth > 0")
    page.select_option("#scanner", label="Synthetic Plate")
    assert files(page) == ["plate/odd/limb.dcm"]
    page.select_option("#status", "accepted")
    assert sorted(files(page)) == [f"plate/chest{number}.dcm" for number in range(1, 7)]


def test_gains_dice_and_the_risk_coverage_plot(run, visit, sample):
    evaluation = medtta.evaluate(run.path, labels=sample / "labels")
    page = visit(run)
    assert f"{evaluation.scanners[0].dice:.3f}" in page.locator("#dice").inner_text()
    assert len(page.locator("#risk polyline").get_attribute("points").split()) == evaluation.overall.n


def test_ten_thousand_radiographs_are_paged_and_their_text_stays_text(run, visit):
    markup = "</script><img src=x onerror=console.log(1)>"
    worst = next(result for result in run.results if result.status == "abstained")
    results = [replace(worst, file=f"{index:05}{markup}", scanner=markup, reason=markup) for index in range(10_000)]
    write_report(replace(run, results=results, scanners=[replace(run.scanners[0], scanner=markup)], notes=[markup]))
    page = visit(run)
    page.click("#next")
    assert files(page)[0] == f"00048{markup}"
    assert page.locator("article").count() == 48 and page.locator("#shown").inner_text() == "49 to 96 of 10000"
