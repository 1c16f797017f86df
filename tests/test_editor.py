"""Correcting each class in the review page, by real clicks and keys."""

import shutil

import numpy as np
import pydicom
import pytest
from helpers import by_file, dice, mask_of, program, rows, write_chest
from marionette_driver import By, Wait
from marionette_driver.marionette import Marionette
from pacs import free_port, until
from PIL import Image
from playwright.sync_api import expect
from scipy import ndimage
from test_review import press, serving, tab
from test_viewers import errors

import medtta
from medtta.io.thumbnail import COLOURS

__all__ = ["tab"]
ROWS, COLUMNS = np.indices((160, 128)) + 0.5
ON_STAGE = """const box = stage.box, corner = stage.node.getBoundingClientRect();
    return [corner.x + box.x, corner.y + box.y, box.scale]"""


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("editor")
    for name in "abc":
        write_chest(folder / f"in/{name}.dcm", ord(name))
    return medtta.adapt(folder / "in", folder / "run", model="anatomy", method="none", format="png,seg")


@pytest.fixture
def run(made, tmp_path):
    return medtta.open_run(shutil.copytree(made.path.parent, tmp_path / "copy") / "run")


@pytest.fixture
def page(run, tab):
    with serving(run.path) as address:
        page = tab(f"{address}#status=all&sort=file&open=a.dcm")
        press(page, "", then="a.dcm")
        yield page


def numbers(run, name="a.dcm"):
    return np.asarray(Image.open(run.path / f"labelmaps/{name}.png"))


def drag(page, *points):
    """Points are x and y in the film's pixels."""
    left, top, scale = page.evaluate(f"() => {{{ON_STAGE}}}")
    for place, (x, y) in enumerate(points):
        page.mouse.move(left + x * scale, top + y * scale)
        if not place:
            page.mouse.down()
    page.mouse.up()


def square(left, top, side):
    return (left, top), (left + side, top), (left + side, top + side), (left, top + side)


def save(page):
    press(page, "a")
    expect(page.locator("#message")).to_contain_text("Corrected: a.dcm")


def decisions(run):
    return (
        [(it["file"], it["decision"]) for it in rows(run.path / "reviews.csv")]
        if (run.path / "reviews.csv").exists()
        else []
    )


def test_what_was_shown_is_saved_in_every_format_and_on_the_card(run, page):
    own = numbers(run)
    page.click(".class-name:has-text('heart')")
    page.click("#brush")
    drag(page, (40, 140), (90, 140))
    page.click("#lasso")
    drag(page, *square(30, 60, 10))  # In the right lung, which gives way
    left, top, scale = page.evaluate(f"() => {{{ON_STAGE}}}".replace("corner.x + ", "").replace("corner.y + ", ""))
    press(page, "l")
    page.wait_for_function("() => !stage.pending")
    seen = (
        "([x, y]) => y.map(y => x.map(x => element('overlay').getContext('2d').getImageData(x, y, 1, 1).data[3] > 0))"
    )
    shown = page.evaluate(seen, [(left + scale * COLUMNS[0]).tolist(), (top + scale * ROWS[132:, 0]).tolist()])
    save(page)

    stroke = np.hypot(COLUMNS - COLUMNS.clip(40, 90), ROWS - 140) < 4
    expected = np.where(stroke | ((abs(COLUMNS - 35) < 5) & (abs(ROWS - 65) < 5)), 3, own)
    assert np.array_equal(numbers(run), expected) and np.array_equal(shown, expected[132:] > 0)
    assert np.array_equal(mask_of(run, "a.dcm"), np.isin(expected, [1, 2]))
    assert np.array_equal(pydicom.dcmread(run.path / "masks/a.dcm.seg.dcm").pixel_array[2], expected == 3)
    assert np.array_equal(np.asarray(Image.open(run.path / "corrected/heart/a.dcm.png")) > 0, expected == 3)
    card = np.asarray(Image.open(run.path / "previews/a.dcm.jpg").resize((128, 160)), int)
    assert np.abs(card[143:145, 50:80] - COLOURS[2]).max(2).min(0).mean() < 55

    until(lambda: '"corrected"' in (run.path / "report.html").read_text().partition('id="rows"')[2].partition("</")[0])
    page.goto(f"{(run.path / 'report.html').as_uri()}#status=all&open=a.dcm")
    press(page, "", then="a.dcm")
    assert page.evaluate("study.masks.heart[Math.round(study.size[1] * 140 / 160)].length") == 2


def test_lasso_fill_island_smooth_and_taking_an_outline(run, page):
    own = numbers(run)
    press(page, "x")
    drag(page, *square(32, 60, 8))
    press(page, "f")
    drag(page, (5, 5))
    expect(page.locator("#message")).to_contain_text("no closed hole")
    drag(page, (36, 64))
    press(page, "l")
    drag(page, *square(2, 2, 8))
    press(page, "i")
    drag(page, (5, 5))
    expect(page.locator("#accept")).to_contain_text("Accept")  # All is as it was.

    drag(page, (36, 64))  # The whole right lung
    press(page, "g u y u t n l")
    drag(page, *square(100, 130, 1))
    press(page, "m")
    save(page)
    new = numbers(run)
    assert dice(new == 1, own == 1) > 0.97 and dice(new == 2, own == 2) > 0.97 and ndimage.label(new == 2)[1] == 1


def test_no_slip_loses_work_or_approves_what_was_not_seen(run, page):
    page.dblclick("#accept")
    press(page, "", then="b.dcm")
    expect(page.locator("#message")).to_have_text("Accepted: a.dcm")
    press(page, "b")
    drag(page, (60, 140))
    press(page, "u u u")
    expect(page.locator("#message")).to_have_text("There is no edit to undo")
    press(page, "y")
    page.once("dialog", lambda it: it.dismiss())
    press(page, "r")
    page.reload()
    press(page, "", then="b.dcm")
    expect(page.locator("#accept")).to_contain_text("Save")
    press(page, "h a")
    expect(page.locator("#message")).to_contain_text("were hidden")
    assert decisions(run) == [("a.dcm", "accepted")]

    place = page.locator("#accept").bounding_box()
    press(page, "a", then="c.dcm")
    press(page, "h k", then="b.dcm")
    assert not page.is_checked("#hide") and page.locator("#accept").bounding_box() == place
    press(page, "a", then="c.dcm")
    expect(page.locator("#message")).to_contain_text("Corrected: b.dcm")
    assert decisions(run) == [("a.dcm", "accepted"), ("b.dcm", "corrected")] and mask_of(run, "b.dcm")[140, 60]


@pytest.mark.stress
def test_a_lost_connection_is_said_and_the_old_tab_and_link_work_again(run, tab):
    with serving(run.path) as first:
        page = tab(link := f"{first}#status=all&open=a.dcm")
        press(page, "", then="a.dcm")
        press(page, "b")
        drag(page, (60, 140))
    press(page, "a")
    expect(page.locator("#connection")).to_be_visible()
    expect(page.locator("#message")).to_contain_text("Not saved")
    with serving(run.path) as second:
        assert second != first and "out of date" in tab(link).inner_text("body")
        expect(tab(f"{second}#status=all").locator("article:has(.draft:visible) .file")).to_have_text("a.dcm")
        press(tab(link), "", then="a.dcm")
        expect(page.locator("#connection")).to_be_hidden()
        press(page, "", then="a.dcm")
        save(page)
    assert mask_of(run, "a.dcm")[140, 60]


def test_a_class_is_rejected_alone_and_can_be_kept_again(run, page):
    own = numbers(run)
    page.click("li:has-text('left lung') .drop")
    save(page)
    seg = pydicom.dcmread(path := run.path / "masks/a.dcm.seg.dcm")
    assert [it.SegmentLabel for it in seg.SegmentSequence] == ["Right lung", "Heart"] and not errors(path)
    assert np.array_equal(seg.pixel_array, [own == 1, own == 3]) and np.array_equal(numbers(run), own * (own != 2))
    assert not (run.path / "masks/a.dcm.png").exists()
    reviews = {name: it.review for name, it in by_file(medtta.open_run(run.path))["a.dcm"].classes.items()}
    assert reviews == {"right lung": "corrected", "left lung": "rejected", "heart": "corrected"}
    press(page, "k", then="a.dcm")
    page.click("li:has-text('left lung') .drop")
    save(page)
    assert np.array_equal(numbers(run), own) and np.array_equal(mask_of(run, "a.dcm"), np.isin(own, [1, 2]))


def test_a_pen_paints(run, page):
    left, top, scale = page.evaluate(f"() => {{{ON_STAGE}}}")
    press(page, "b")
    protocol = page.context.new_cdp_session(page)
    for kind, x in (("mousePressed", 40), ("mouseMoved", 80), ("mouseReleased", 80)):
        place = {"x": left + scale * x, "y": top + scale * 140}
        protocol.send(
            "Input.dispatchMouseEvent", {"type": kind, "button": "left", "buttons": 1, "pointerType": "pen"} | place
        )
    save(page)
    assert (numbers(run)[140, 40:80] == 1).all()


def test_a_spot_check_counts_only_what_it_offered(run, tab):
    medtta.decide(run.path, "c.dcm", "reject")
    with serving(run.path) as address:
        page = tab(address)
        page.click("#spot-check a")
        expect(page.locator("article")).to_have_count(2)
        first, second = page.locator("article .file").all_inner_texts()
        press(page, "v", then=first)
        press(page, "r", then=second)
        press(page, "a")
        expect(page.locator("#message")).to_contain_text("last one")
        said = "of 2 accepted at random, people rejected 1 and corrected 0. So 9% to 91%"  # As SciPy's Wilson interval
        expect(tab(address).locator("#spot-check")).to_contain_text(said)


@pytest.mark.stress
def test_firefox_corrects_a_class_in_a_narrow_window(run, tmp_path):
    own = numbers(run)
    (tmp_path / "firefox").mkdir()
    firefox = Marionette(
        bin=program("firefox-esr"),
        headless=True,
        port=free_port(),
        workspace=str(tmp_path / "firefox"),
        gecko_log=str(tmp_path / "log"),
    )
    try:
        with serving(run.path) as address:
            firefox.start_session()
            firefox.set_window_rect(width=800, height=760)
            firefox.navigate(f"{address}#status=all&sort=file")
            firefox.find_element(By.ID, "start").click()
            Wait(firefox, 20).until(lambda it: it.find_elements(By.CSS_SELECTOR, "#viewer[data-ready='a.dcm']"))
            firefox.actions.sequence("key", "keys").send_keys("nnl").perform()
            box = firefox.find_element(By.ID, "stage").rect
            scale = min(box["width"] / 128, box["height"] / 160)
            left, top = box["x"] + box["width"] / 2 - 64 * scale, box["y"] + box["height"] / 2 - 80 * scale
            mouse = firefox.actions.sequence("pointer", "mouse", {"pointerType": "mouse"})
            for place, (x, y) in enumerate(square(50, 135, 20)):
                mouse.pointer_move(round(left + scale * x), round(top + scale * y))
                if not place:
                    mouse.pointer_down()
            mouse.pointer_up().perform()
            firefox.refresh()
            Wait(firefox, 20).until(lambda it: "Save" in it.find_element(By.ID, "accept").text)
            (tmp_path / "firefox.png").write_bytes(firefox.screenshot(format="binary", full=False))
            firefox.find_element(By.ID, "accept").click()
            Wait(firefox, 20).until(lambda it: "Corrected" in it.find_element(By.ID, "message").text)
    finally:
        firefox.cleanup()
    assert np.array_equal(numbers(run), np.where((abs(COLUMNS - 60) < 10) & (abs(ROWS - 145) < 10), 3, own))
