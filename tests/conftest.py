import gc
import os
import subprocess
import sys
from functools import lru_cache

import pytest
import torch
from blobs import BLOB
from helpers import ROOT, program, write_bundle, write_export, write_png
from phantom_models import CONFIG, trained
from playwright.sync_api import sync_playwright

import medtta
from medtta.anatomy.reference import Reference, load_reference
from medtta.io.memory import keep_freed_memory

gc.freeze()  # Each full collection would walk PyTorch's and MONAI's million objects.
keep_freed_memory(256)
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"  # For subprocesses too: spinning threads crawl while tests share the cores.


@pytest.fixture(scope="session", autouse=True)
def remembered_passes():
    """Hundreds of tests show the built-in model the same few phantoms, and its weights never change."""
    segment = Reference._segment

    @lru_cache(800)
    def remembered(values, shape, mixed):
        with torch.inference_mode(False), torch.no_grad():
            pictures = torch.frombuffer(bytearray(values), dtype=torch.float32).view(shape)
            return segment(load_reference().on(torch.device("cpu"), mixed), pictures)

    def quicker(self, pictures):
        if self.own or self.device != torch.device("cpu") or torch.overrides.has_torch_function([pictures]):
            return segment(self, pictures)
        mixed = self.mixed and torch.cpu.get_capabilities().get("avx512_bf16", False)
        features, logits = remembered(pictures.numpy().tobytes(), pictures.shape, mixed)
        return features, logits.clone()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Reference, "_segment", quicker)
        yield


@pytest.fixture(scope="session")
def sample():
    return ROOT / "sample_data"


@pytest.fixture(scope="session")
def sample_run(sample, tmp_path_factory):
    """Shared, so copy it before changing it."""
    return medtta.adapt(sample / "dicom", tmp_path_factory.mktemp("sample") / "run")


@pytest.fixture
def export(tmp_path):
    """Two scanners with three labelled chests each."""
    return write_export(tmp_path / "export", scanners=("A", "B"), each=3)


@pytest.fixture(scope="session")
def source():
    """A lung model of phantoms."""
    return trained(lambda _, lungs: lungs)


@pytest.fixture(scope="session")
def bundle(source, tmp_path_factory):
    return write_bundle(tmp_path_factory.mktemp("bundle"), CONFIG, source.state_dict())


@pytest.fixture(scope="module")
def blob(tmp_path_factory):
    path = tmp_path_factory.mktemp("blob") / "blob.png"
    write_png(path, BLOB)
    return path


@pytest.fixture(scope="module")
def browser():
    path = program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-background-networking"])


@pytest.fixture(scope="session")
def shared():
    if not (ROOT.parent / "shared" / "sites").is_dir():
        pytest.skip("the real radiographs are not here")
    return ROOT.parent / "shared"


@pytest.fixture(scope="session")
def cli():
    def run(*arguments, **options):
        command = [sys.executable, "-m", "medtta", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
        assert "Traceback" not in done.stderr, done.stderr
        return done

    return run
