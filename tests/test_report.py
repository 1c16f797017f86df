"""report.html in a real browser."""

import shutil
from dataclasses import replace

import pytest

import medtta
from medtta.report.publish import write_tables
from medtta.store.opening import open_index
from medtta.store.rows import put_rows


@pytest.fixture
def run(sample_run, tmp_path):
    return medtta.open_run(shutil.copytree(sample_run.path, tmp_path / "a run #1"))


@pytest.fixture
def visit(browser):
    page, requests, errors = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: "ERR_FILE_NOT_FOUND" in message.text or errors.append(message.text))
    yield lambda run: page.goto((run.path / "report.html").as_uri()) and page
    page.close()
    assert errors == [] and all(url.startswith(("file:", "data:")) for url in requests)


def files(page):
    return page.locator("article .file").all_inner_texts()


def test_shows_flagged_studies_worst_first_with_pictures_and_filters(run, visit):
    page = visit(run)
    assert files(page) == [flag.file for flag in run.flagged]
    assert page.locator("#scanners li").count() == 3 and page.locator("#dice").count() == 0
    assert page.locator("article img").first.bounding_box()["y"] < 400  # On the first screen
    page.locator("article img").first.scroll_into_view_if_needed()
    page.wait_for_function("() => document.querySelector('article img').naturalWidth > 0")
    page.select_option("#scanner", label="Synthetic Plate")
    assert files(page) == ["plate/odd/limb.dcm"]
    page.select_option("#status", "accepted")
    assert sorted(files(page)) == [f"plate/chest{number}.dcm" for number in range(1, 7)]


def test_gains_dice_and_the_risk_coverage_plot(run, visit, sample):
    evaluation = medtta.evaluate(run.path, labels=sample / "labels")
    page = visit(run)
    page.click("#about-labels summary")
    assert f"{evaluation.scanners[0].dice:.3f}" in page.locator("#dice").inner_text()
    assert len(page.locator("#risk polyline").get_attribute("points").split()) == evaluation.overall.n


def test_ten_thousand_radiographs_are_paged_and_their_text_stays_text(run, visit):
    markup = "</script><img src=x onerror=console.log(1)>"
    worst = next(result for result in run.results if result.status == "abstained")
    results = [replace(worst, file=f"{index:05}{markup}", scanner=markup, reason=markup) for index in range(10_000)]
    with open_index(run.path) as index:
        index.query("DELETE FROM rows")
        approval = index.approval(replace(index.record(worst.file), trusts={}))
        put_rows(index, (replace(approval, result=it) for it in results))
        index.note(scanners=[index.fact("scanners")[0] | {"scanner": markup}], notes=[markup])
        write_tables(index)
    page = visit(run)
    page.click("#next")
    assert files(page)[0] == f"00048{markup}"
    assert page.locator("article").count() == 48 and page.locator("#shown").inner_text() == "49 to 96 of 10000"
    page.evaluate("scrollTo(0, document.body.scrollHeight)")
    page.click("#next")
    assert 0 <= page.locator("article").first.bounding_box()["y"] < 300  # No card is skipped.
    page.fill("#search", "09999")
    page.keyboard.press("Enter")
    assert page.locator("#viewer .file").inner_text() == f"09999{markup}"


def test_the_address_holds_the_filters_so_back_and_reloading_agree_with_the_cards(run, visit):
    page = visit(run)
    page.click(".totals a:has-text('accepted')")
    page.select_option("#sort", "-confidence")
    best = sorted((it for it in run.results if it.status == "accepted"), key=lambda it: -it.confidence)
    page.click("#about-scanners summary")
    page.click("#scanners a:text-is('Synthetic Plate')")
    page.wait_for_function("() => document.querySelectorAll('article').length == 7")
    page.go_back()
    for _ in range(2):
        page.wait_for_function(f"() => document.querySelectorAll('article').length == {len(best)}")
        assert files(page) == [it.file for it in best]
        assert [page.input_value(it) for it in ("#scanner", "#status", "#sort")] == ["", "accepted", "-confidence"]
        page.reload()


def test_the_viewer_opens_from_disk_with_the_outlines_that_there_are_and_takes_no_decision(run, visit, sample):
    medtta.evaluate(run.path, labels=sample / "labels")
    for path in (it for it in run.path.glob("*/") if it.name != "previews"):  # As when the page is sent to someone
        shutil.rmtree(path)
    page = visit(run)
    page.click("article:has-text('white_out') a")
    page.wait_for_selector("#viewer[data-ready$='white_out.dcm']")
    assert page.locator("#layers label:visible").count() == 5 and page.locator("#accept").count() == 0
    page.keyboard.press("ArrowRight")
    page.wait_for_selector("#viewer[data-ready$='blank.dcm']")
    assert not {"The built-in model's", "Your label"} & set(
        page.locator("#layers label:visible span").all_inner_texts()
    )


def test_missing_previews_say_why_and_a_narrow_window_needs_no_scrolling_sideways(run, visit):
    shutil.rmtree(run.path / "previews")
    page = visit(run)
    page.set_viewport_size({"width": 800, "height": 2000})
    page.click("#about-scanners summary")
    page.wait_for_selector("article :text('preview is missing')")
    assert page.evaluate(
        "[document.documentElement, element('scanners')].every(it => it.scrollWidth <= it.clientWidth)"
    )


def test_a_search_covers_all_scanners_and_the_viewer_says_what_is_shown(run, visit):
    page = visit(run)
    page.select_option("#scanner", label="Synthetic Plate")
    page.click("#start")
    assert page.inner_text("#filter") == "Showing: to review, of Synthetic Plate"
    page.click("#close")
    assert page.evaluate("document.activeElement.row.file") == "plate/odd/limb.dcm"
    page.fill("#search", "chest1")
    assert len(files(page)) == 3


def test_it_speaks_a_clinics_words_and_shows_no_confidence_for_what_was_ruled_out(run, visit):
    page = visit(run)
    assert "confidence" not in page.inner_text("article:has-text('white_out')")
    total, *parts = map(int, page.locator(".totals b").all_inner_texts())
    assert total == sum(parts) == len(run.results)
    for summary in page.locator("main summary").all():
        summary.click()
    page.select_option("#status", "all")
    assert not any(it in page.inner_text("main") for it in ("reference", "Manufacturer", "abstain", "0.500"))
    page.goto(f"{page.url}&open=gone.dcm")
    assert page.inner_text("#list-message") == "gone.dcm is not in this run any more."


def test_the_drift_plot_reaches_the_lowest_day(run, visit):
    days = {
        f"2027-01-0{day}": {"count": 5, "flagged": 0, "confidence": it} for day, it in enumerate([0.95, 0.75, 0.62], 1)
    }
    with open_index(run.path) as index:
        index.note(scanners=[index.fact("scanners")[0] | {"days": days}])
        write_tables(index)
    heights = [float(it.get_attribute("cy")) for it in visit(run).locator(".trend circle").all()]
    assert heights == pytest.approx([56 * it / 0.4 for it in (0.05, 0.25, 0.38)], abs=0.1)
