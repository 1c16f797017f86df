"""Every Python snippet and every command in the docs runs, in the order of its page."""

import re
import runpy
from contextlib import ExitStack

import pytest
import typer
from helpers import ROOT
from manual import PAGES, blocks, commands, enter_clone, run
from pacs import until

import medtta
from medtta.cli.commands import app

SLOW = ("tutorial.md", "training.md", "workflows.md", "methods.md")


@pytest.mark.parametrize(
    "page", [pytest.param(it, id=it.name, marks=[pytest.mark.stress] * (it.name in SLOW)) for it in PAGES]
)
def test_snippets_run(page, tmp_path, monkeypatch):
    enter_clone(tmp_path, monkeypatch)
    names, ports = {}, {}
    with ExitStack() as held:
        for language, code in blocks(page):
            if language == "python" and not code.startswith("# "):
                exec(code, names)
            elif language in ("yaml", "python"):  # A file, named in its first line
                (tmp_path / code.partition("\n")[0].removeprefix("# ")).write_text(code)
            elif language == "sh":
                for command in commands(code):
                    run(command, held, ports)
                    if command.startswith("storescu"):
                        until(lambda: any((tmp_path / "pacs").iterdir()), seconds=120)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_templates_name_real_options(page):
    """The `text` blocks. test_docs_templates.py runs them, but without their optional parts."""
    for code in (code for language, code in blocks(page) if language == "text"):
        for name, rest in re.findall(r"(?:^|/bin/)medtta (state \w+|\w+)(.*(?:\n +[-[].*)*)", code, re.M):
            command = typer.main.get_command(app)
            for word in name.split():
                command = command.commands[word]
            assert {*re.findall(r"--[a-z-]+", rest)} <= {it for each in command.params for it in each.opts}, name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings], (file, anchor)


def test_the_reference_names_every_setting_and_command():
    reference = (ROOT / "docs/reference.md").read_text()
    assert [name for name in medtta.Settings.model_fields if f"`{name}" not in reference] == []
    assert [it.callback for it in app.registered_commands if f"medtta {it.callback.__name__}" not in reference] == []


def test_the_benchmarks_that_the_docs_name_can_be_imported(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    for name in {*re.findall(r"`(?:benchmarks/)?(\w+\.py)`", (ROOT / "docs/benchmarks.md").read_text())}:
        assert runpy.run_path(ROOT / "benchmarks" / name), name
