"""The review page in Chromium, on films of 2,800 px in a list of 100,000: the next study, and the tools."""

import shutil
import subprocess
import time
from dataclasses import replace

import numpy as np
from common import Bench, row
from playwright.sync_api import sync_playwright
from speed import MEDTTA

import medtta
from medtta.store.opening import open_index
from medtta.store.rows import put_rows

ROWS, LOOK = 100_000, 1.5
"""A reviewer looks at each study for so many seconds."""
TIME_TO_NEXT = """() => {
    window.waits = [];
    addEventListener("keydown", ({ key, timeStamp }) => {
        const before = stage.image;
        const look = () => requestAnimationFrame(() => setTimeout(() =>
            stage.drawnImage && stage.drawnImage !== before ? waits.push(performance.now() - timeStamp) : look()));
        if (key === "a") look();
    }, true);
}"""
TIME_OF_FRAMES = """() => {
    window.frames_ = [];
    const tick = (last) => requestAnimationFrame((now) => { if (editor?.stroke) frames_.push(now - last); tick(now); });
    tick(performance.now());
}"""


def padded_run(bench: Bench) -> medtta.Run:
    """The other rows only fill the list."""
    films = bench.export("full-review", ["montgomery"], "--full-size", "--limit", "12") / "dicom"
    run = medtta.adapt(films, bench.fresh("review"), model="anatomy")
    with open_index(run.path, to_change=True) as index:
        like = index.approval(index.record(run.results[0].file))
        others = (replace(like.result, file=f"z/{it}", study_uid=f"1.{it}") for it in range(ROWS - len(run.results)))
        put_rows(index, (replace(like, result=it) for it in others))
    return run


if __name__ == "__main__":
    command = [*MEDTTA, "review", padded_run(Bench.from_command_line(__doc__)).path, "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, address = browser.new_page(viewport={"width": 1600, "height": 900}), server.stdout.readline().strip()
        started = time.perf_counter()
        page.goto(f"{address}#status=all&sort=file")
        page.wait_for_selector("article")
        row("the page", time.perf_counter() - started)
        page.evaluate(TIME_TO_NEXT), page.evaluate(TIME_OF_FRAMES)
        for key in "vaaaaaaaa":
            page.keyboard.press(key)
            time.sleep(LOOK)
        row("the next study: median and longest, in ms", *np.percentile(page.evaluate("waits"), [50, 100]))

        page.keyboard.press("b")
        page.mouse.move(400, 600), page.mouse.down(), page.mouse.move(900, 700, steps=120), page.mouse.up()
        row("a frame while painting: median and 95%, in ms", *np.percentile(page.evaluate("frames_"), [50, 95]))
        for name, key in (("smoothing", "m"), ("taking an outline", "t"), ("saving", "a")):
            started = time.perf_counter()
            page.keyboard.press(key)
            page.wait_for_function("() => !stage.pending && !unsaved")
            row(name, time.perf_counter() - started)
        server.kill()
