"""`medtta review`, in a real browser."""

import http.client
import json
import os
import subprocess
import sys
from contextlib import contextmanager
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest
from helpers import by_file, mask_of, rows, write_chest
from pacs import until
from playwright.sync_api import expect

import medtta

MARKUP = "<img src=x onerror=alert(1)>"


@contextmanager
def serving(run, env=None):
    """It ends with a kill, as in a crash."""
    command = [sys.executable, "-m", "medtta", "review", run, *["--no-browser"] * (not env)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.kill()


@pytest.fixture
def run(tmp_path):
    """Two flagged chests, one upside down and in a study with a good one, and a file that failed. No labels."""
    write_chest(
        tmp_path / "in/a_cut.dcm",
        1,
        lambda it: it[:90][::-1, ::-1],
        StudyInstanceUID="1.2",
        AccessionNumber="<b>7731</b>",
    )
    write_chest(tmp_path / "in/b_cut.dcm", 4, lambda it: it[:85])
    write_chest(tmp_path / "in/good.dcm", 2, StudyInstanceUID="1.2")
    (tmp_path / "in/broken.dcm").write_bytes(b"no DICOM")
    return medtta.adapt(tmp_path / "in", tmp_path / "run")


@pytest.fixture
def tab(browser):
    context, requests, errors = browser.new_context(viewport={"width": 1000, "height": 700}), [], []
    context.on("request", lambda request: requests.append(request.url))
    context.on("weberror", lambda error: errors.append(error.error))

    def opened(address):
        page = context.new_page()
        page.goto(address)
        return page

    yield opened
    context.close()
    assert errors == [] and all(url.startswith(("http://127.0.0.1:", "data:", "file:")) for url in requests)


def press(page, keys, then=None):
    for key in keys.split():
        if key in "ar":
            page.wait_for_function("() => performance.now() > lastDecision + LEAST_LOOK")
        page.keyboard.press(key)
    if then:
        page.wait_for_selector(f"#viewer[data-ready='{then}']")


def test_from_a_flagged_study_to_a_corrected_mask_through_a_restart_and_a_rerun(run, tab):
    own = mask_of(run, "a_cut.dcm")
    with serving(run.path) as address:
        page = tab(address)
        press(page, "v", then="broken.dcm")
        expect(page.locator("#stage-note")).to_contain_text("No picture: named like an image")
        press(page, "r", then="a_cut.dcm")
        expect(page.locator("#header")).to_have_text("Accession <b>7731</b>")
        expect(page.locator("#decided")).to_have_text("2 left")
        press(page, "s", then="good.dcm")
        press(page, "s", then="a_cut.dcm")

        press(page, "b ] ] Space ArrowRight Space")  # By keyboard, in the middle
        press(page, "e")
        page.mouse.move(2, 350)  # By mouse, along the upright picture's left half
        page.mouse.down()
        page.mouse.move(300, 350, steps=3)
        page.mouse.up()
        page.mouse.click(500, 350)
        press(page, "u c")
        page.keyboard.type(MARKUP)
        press(page, "Escape a", then="b_cut.dcm")
        press(page, "a")
        expect(page.locator("#message")).to_contain_text("last one")
        press(page, "", then="b_cut.dcm")
        press(page, "z")
        expect(page.locator("#message")).to_contain_text("taken back")
        expect(page.locator("#decided")).to_have_text("1 left")
        place = page.url.partition("#")[2]

    assert [it.file for it in medtta.flagged(run.path)] == ["b_cut.dcm"] and "open=b_cut.dcm" in place
    rerun = medtta.adapt(run.path.parent / "in", run.path)
    assert by_file(rerun)["a_cut.dcm"].mask == "masks/a_cut.dcm.png" and not (run.path / "masks/b_cut.dcm.png").exists()
    corrected = mask_of(rerun, "a_cut.dcm")
    assert corrected[45, 64] and not own[45, 64]
    erased = np.nonzero(own & ~corrected)
    assert erased[1].min() > 64 and erased[0].min() > 45  # The file is upside down.
    assert [it["decision"] for it in rows(run.path / "reviews.csv")] == ["rejected", "corrected", "accepted", "undone"]
    assert not any(b"7731</b>" in path.read_bytes() for path in run.path.rglob("*") if path.is_file())

    with serving(run.path) as address:
        first, second = tab(f"{address}#status=decided&open=a_cut.dcm"), tab(f"{address}#open=a_cut.dcm")
        for page in (first, second):
            press(page, "", then="a_cut.dcm")
            expect(page.locator("#history")).to_contain_text(f"corrected: {MARKUP}")
        press(first, "r")
        expect(first.locator("#message")).to_contain_text("Rejected")
        press(second, "a")
        expect(second.locator("#message")).to_contain_text("decided on elsewhere")
        expect(second.locator("#viewer .review")).to_have_text("rejected in review")
        assert not (run.path / "masks/a_cut.dcm.png").exists()


def test_the_browser_is_opened_without_the_secret_in_its_arguments(run, tmp_path, browser):
    (tmp_path / "browser").write_text(f'#!/bin/sh\necho "$@" > "{tmp_path}/arguments"')
    (tmp_path / "browser").chmod(0o700)
    with (
        serving(run.path, env=os.environ | {"BROWSER": str(tmp_path / "browser")}) as address,
        browser.new_page() as page,
    ):
        opened = until(lambda: (tmp_path / "arguments").read_text().strip())
        assert urlsplit(address).path.strip("/") not in opened
        page.goto(opened, wait_until="commit")
        page.wait_for_url(address)
        expect(page.locator("#to-do")).to_have_text("3 radiographs need a look")


def test_only_its_own_page_with_the_secret_is_answered_and_only_with_the_runs_files(run):
    (run.path.parent / "private.jpg").write_text("private")
    with serving(run.path) as address:
        url = urlsplit(address)

        def status(path, body=None, **headers):
            connection = http.client.HTTPConnection(url.hostname, url.port)
            connection.request("POST" if body else "GET", path, body, headers)
            return connection.getresponse().status

        study = json.load(build_opener(ProxyHandler({})).open(f"{address}study?file=b_cut.dcm"))
        body = json.dumps({"file": "b_cut.dcm", "decision": "accept", "seen": study["revision"]})
        assert url.hostname == "127.0.0.1" and status(f"{url.path}previews/good.dcm.jpg") == 200
        assert [status("/"), status("/wrong/"), status(url.path, Host=f"example.test:{url.port}")] == [403] * 3
        assert [status(f"{url.path}decide", body), status(f"{url.path}decide", body, Origin="http://example.test")] == [
            403
        ] * 2
        for path in (
            "previews/../../private.jpg",
            "previews/%2e%2e/%2e%2e/private.jpg",
            "picture?file=../private.jpg",
            "run.json",
        ):
            assert status(url.path + path) in (400, 404)
        assert status(f"{url.path}decide", "{", Origin=f"http://{url.netloc}") == 400
        assert not (run.path / "reviews.csv").exists()
        write_chest(run.path.parent / "in/b_cut.dcm", 5, lambda it: it[:85])
        medtta.adapt(run.path.parent / "in", run.path)
        assert status(f"{url.path}decide", body, Origin=f"http://{url.netloc}") == 409  # Nobody has seen the new one.
