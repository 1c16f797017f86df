"""The commands in the docs' `text` blocks run too, once their placeholders are filled in."""

import re
import shutil
from contextlib import ExitStack
from pathlib import Path
from runpy import run_module

import numpy as np
import pytest
import yaml
from helpers import ROOT, write_png
from manual import PAGES, blocks, commands, enter_clone, run

import medtta
from medtta.imaging.phantoms import chest

stress = pytest.mark.stress


def templates(page):
    """Each command on one line, without its optional parts."""
    text = "".join(code for language, code in blocks(page) if language == "text")
    lines = [" ".join(it.split()) for it in commands(re.sub(r"\s+\[[^]]*]", "", text))]
    return [it for it in lines if re.match(r"medtta |python|git |useradd |ExecStart", it)]


def filled_in(command, values):
    for placeholder, value in values.items():
        command = command.replace(placeholder, str(value))
    return command


def run_all(*each):
    for command in each:
        with ExitStack() as held:
            run(command, held, {})


@pytest.fixture
def clone(tmp_path, monkeypatch):
    enter_clone(tmp_path, monkeypatch)


def write_films(folder, count, *labels, first=0):
    for seed in range(first, first + count):
        picture, lungs = chest(seed, (200, 200))
        left = np.arange(200) >= 100
        heart = np.pad(np.ones((30, 24), bool), ((110, 60), (92, 84)))
        own = {"masks": lungs, "right_lung": lungs & ~left, "left_lung": lungs & left, "heart": heart, "ignore": heart}
        for name in ("images", *labels):
            write_png(folder / name / f"{seed}.png", own.get(name, picture))


def test_these_are_all_the_pages_with_templates():
    found = {it.name for it in PAGES if templates(it)}
    assert found == {"reference.md", "pacs.md", "CHANGELOG.md", "model-card.md", "benchmarks.md"}


def test_the_settings_in_text_blocks_are_valid():
    shown = [code for page in PAGES for _, code in blocks(page) if code.startswith(("model:", "service:"))]
    assert shown and all(medtta.Settings.load(yaml.safe_load(it)).model_fields_set for it in shown)


@stress
def test_each_synopsis_of_the_reference(clone, bundle):
    write_films(Path("films"), 64, "masks")  # `calibrate` needs 50 that are accepted.
    recipe = yaml.safe_load(Path("configs/train_default.yaml").read_text()) | {"epochs": 1, "itta_epochs": 0}
    Path("recipe.yaml").write_text(yaml.safe_dump(recipe))
    values = {
        "(--images DIR --labels DIR | --data DIR) --out MODEL": "--images INPUT --labels DIR --out trained",
        "--labels DIR": "--labels films/masks",
        "--masks DIR": "--masks RUN/masks",
        "--images DIR": "--images INPUT",
        "--state DIR": "--state state",
        "list DIR": "list state",
        "reset DIR": "reset state",
        "serve --out RUN": "serve --out served",
        "--out YAML": "--out checked.yaml",
        "--config YAML": "--config recipe.yaml",
        "FILE accept|reject|undo|comment": "0.png accept",
        "--count N": "--count 4",
        "NAME": "images",
        "BUNDLE": "DIR --steps 2",
        "MODEL": bundle,
        "INPUT": "films/images",
        "RUN": "run",
    }
    for number, command in enumerate(templates(ROOT / "docs/reference.md")):
        run_all(filled_in(command, values | {"DIR": f"out{number}"}))
    assert medtta.open_run("run").results[0].review == "accepted"


@stress
def test_the_services_unit_file(clone):
    """The two steps before it would change the machine. test_install.py installs the extra."""
    account, installation, service = templates(ROOT / "docs/pacs.md")
    assert account.startswith("useradd") and installation.endswith('pip install ".[pacs]"')
    here = {"10.0.0.7": "127.0.0.1", "10.0.0.5:104": "127.0.0.1:11113", "/var/lib/medtta/": ""}
    run_all(filled_in(service, here | {"ExecStart=/opt/medtta/bin/": ""}))
    assert medtta.open_run("run").results == []


@stress
def test_going_on_with_the_first_releases_weights(clone, monkeypatch):
    monkeypatch.setenv("GIT_DIR", str(ROOT / ".git"))
    values = {"INPUT": "sample_data/dicom/room", "RUN": "run", "STATE": "state"}
    run_all(*(filled_in(it, values) for it in templates(ROOT / "CHANGELOG.md")))
    assert medtta.open_run("run").counts["accepted"]


@stress
@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_training_the_built_in_model_again(clone, monkeypatch):
    """On drawn chests, for one epoch, and without the pretrained encoders."""
    write_films(Path("DATA/wingspan"), 4, "masks", "right_lung", "left_lung", "heart")
    write_films(Path("DATA/guangzhou"), 4, "masks", "ignore", first=4)
    write_films(Path("DATA/nih"), 4, first=8)
    for path in Path("configs").glob("train_*.yaml"):
        recipe = yaml.safe_load(path.read_text()) | {"epochs": 1, "pretrained": None}
        path.write_text(yaml.safe_dump(recipe, sort_keys=False))
    *training, shipping = templates(ROOT / "docs/model-card.md")
    run_all(*training)
    _, _, module, *arguments = shipping.split()
    monkeypatch.setattr("shipping.view_check.ROUNDS", 6)
    monkeypatch.setattr("shipping.view_check.CORONAL_SLICES", 8)
    monkeypatch.setattr("sys.argv", [module, *arguments])
    run_module(module, run_name="__main__")
    assert medtta.load_model("medtta/weights/default").hash != medtta.load_model().hash
    assert Path("medtta/weights/view_check.safetensors").exists()


@stress
def test_a_benchmark(clone, bundle, capfd, monkeypatch):
    """One of its rows, on drawn chests."""
    shutil.copytree(ROOT / "benchmarks", "benchmarks")
    monkeypatch.setenv("PYTHONPATH", "benchmarks")
    shutil.copytree(bundle, "DATA/models/stock_batch")
    for number, site in enumerate(("montgomery", "hannover", "guangzhou", "covid", "wingspan_test", "shenzhen_test")):
        write_films(Path("DATA/sites", site), 2, "masks", "ignore", first=2 * number)
    (command,) = templates(ROOT / "docs/benchmarks.md")
    run_all(f"{command} stock_batch:auto")
    assert re.search(r"\| dice \| stock_batch \| auto( \| 0\.[89]\d+){7}", capfd.readouterr().out)
