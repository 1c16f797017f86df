"""Every Python snippet and every command in the docs runs, in the order of its page."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
import typer
from helpers import ROOT, program
from pacs import free_port, until
from typer.testing import CliRunner

import medtta
from medtta.cli.commands import app

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
SLOW = ("tutorial.md", "training.md", "workflows.md", "methods.md")
NEVER_END = ("medtta review", "medtta serve")


def blocks(page):
    return re.findall(r"^ *```(\w+)\n(.*?)^ *```", page.read_text(), re.S | re.M)


def commands(code):
    return [re.sub(r" +#.*", "", it) for it in code.replace("\\\n", "").splitlines()]


def start(command, held):
    """In the background, until it is ready."""
    log = Path(f"log-{time.monotonic_ns()}")
    process = subprocess.Popen(shlex.split(command), stdout=held.enter_context(log.open("w")), stderr=subprocess.STDOUT)
    held.callback(lambda: (process.terminate(), process.wait(60)))
    while program_name(command) != "storescp" and not re.search(
        "http://|Listening|Scheduler at|Registered", log.read_text()
    ):
        assert process.poll() is None, log.read_text()
        time.sleep(0.1)


def program_name(command):
    return Path(program(command.split()[0])).name


def with_free_ports(command, ports):
    def free(found):
        return ports.setdefault(found[0], str(free_port()))

    return re.sub(r"\b(8786|11112|11113)\b", free, command + " --port 11112" * command.startswith("medtta serve"))


def run(command, held, ports):
    if command.startswith("pip install"):  # tests/test_install.py does that.
        return
    is_lasting = command.endswith("&") or command.startswith(NEVER_END)
    command = with_free_ports(command.removesuffix("&"), ports)
    if is_lasting:
        start(command, held)
    elif command.startswith("medtta "):
        assert CliRunner().invoke(app, shlex.split(command)[1:], catch_exceptions=False).exit_code == 0, command
    else:
        subprocess.run(["bash", "-ec", command], check=True, timeout=300)


@pytest.mark.parametrize(
    "page", [pytest.param(it, id=it.name, marks=[pytest.mark.stress] * (it.name in SLOW)) for it in PAGES]
)
def test_snippets_run(page, tmp_path, monkeypatch):
    for folder in ("sample_data", "configs", "medtta/weights/default"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("BROWSER", "true")
    monkeypatch.setenv("PYTHONSAFEPATH", "1")  # The copy of the weights must not pass for the package.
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
def test_commands_that_need_a_hospital_or_its_data_name_real_options(page):
    """The `text` blocks: synopses, the service's unit file, and training the built-in model."""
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
