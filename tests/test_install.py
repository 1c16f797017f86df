"""Installing as users do, outside the checkout. Each needs a package index."""

import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT

pytestmark = pytest.mark.stress
EXTRAS = [f"--extra={it}" for it in ("cluster", "onnx", "pacs", "train")]
UV = Path(sys.executable).with_name("uv")


@pytest.mark.parametrize("how", ["git", "wheel with the lowest versions"])
def test_the_demo_runs_after_installing(how, tmp_path):
    def run(*command):
        subprocess.run(command, cwd=tmp_path, check=True)

    run(UV, "venv", "--python", sys.executable, "env")
    install = UV, "pip", "install", "--python", "env"
    if how == "git":
        run(*install, f"medtta @ git+{ROOT.as_uri()}")
    else:
        run("git", "clone", ROOT, "clone")
        run(UV, "build", "--wheel", "clone", "--out-dir", "built")
        run(*install, "--resolution", "lowest-direct", "-r", "clone/pyproject.toml", *EXTRAS)
        run(*install, "--no-deps", *(tmp_path / "built").glob("*.whl"))
    run("env/bin/medtta", "demo")
    assert (tmp_path / "demo_run/acceptance.html").exists()
    options = "--model", "anatomy", "--method", "tent", "--format", "nifti,seg,overlay,crop", "--state", "state"
    run("env/bin/medtta", "adapt", "demo_run_input/dicom", "--out", "run", *options)
    run("env/bin/medtta", "export", "run", "--scanner", "Room", "--out", "bundle", "--steps", "2")
