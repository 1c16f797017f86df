"""Every Python snippet and every `medtta` command in the docs runs, in the order of its page."""

import re
import shlex
import shutil

import pytest
from helpers import ROOT
from typer.testing import CliRunner

import medtta
from medtta.cli.commands import app

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets_run(page, tmp_path, monkeypatch):
    for folder in ("sample_data", "configs", "medtta/weights/default"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.S | re.M):
        if language == "python" and not code.startswith("# "):
            exec(code, names)
        elif language in ("yaml", "python"):  # A file, named in its first line
            (tmp_path / code.partition("\n")[0].removeprefix("# ")).write_text(code)
        elif language == "sh":
            for command in re.findall(r"^medtta (.*)", code.replace("\\\n", ""), re.M):
                done = CliRunner().invoke(app, shlex.split(command, comments=True), catch_exceptions=False)
                assert done.exit_code == 0, command
    for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / link).exists(), link


def test_the_reference_names_every_setting_and_command():
    reference = (ROOT / "docs/reference.md").read_text()
    assert [name for name in medtta.Settings.model_fields if f"`{name}" not in reference] == []
    assert [it.callback for it in app.registered_commands if f"medtta {it.callback.__name__}" not in reference] == []
