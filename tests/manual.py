"""Running what the docs show."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

from helpers import ROOT, program
from pacs import free_port
from typer.testing import CliRunner

from medtta.cli.commands import app

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
NEVER_END = ("medtta review", "medtta serve")


def enter_clone(tmp_path, monkeypatch):
    """What the docs' commands need of a clone, as the working folder."""
    for folder in ("sample_data", "configs", "medtta/weights/default"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("BROWSER", "true")
    monkeypatch.setenv("PYTHONSAFEPATH", "1")  # The copy of the weights must not pass for the package.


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

    return re.sub(r"\b(8786|9112|11112|11113)\b", free, command + " --port 11112" * command.startswith("medtta serve"))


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
