"""What the benchmarks share. docs/benchmarks.md describes the data folder that each takes."""

import argparse
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

import medtta
from medtta.io.labels.reading import read_mask
from medtta.io.radiograph import read_radiograph
from medtta.models.loading import Model

SITES = ("montgomery", "hannover", "guangzhou", "covid", "wingspan_test", "shenzhen_test")
UNSEEN = ("montgomery", "hannover", "covid")
"""No shipped weight has seen these hospitals. Mean Dice is their mean."""
FIRST_THREE = SITES[:3]
TOOLS = Path(__file__).parent / "tools"
CONFIGS = Path(__file__).parents[1] / "configs"


@dataclass(frozen=True)
class Bench:
    data: Path
    work: Path
    only: list[str]

    @classmethod
    def from_command_line(cls, description: str | None) -> Bench:
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("data", type=Path, help="the folder with sites, not_frontal and models")
        parser.add_argument("work", type=Path, help="a scratch folder; finished exports and runs in it are reused")
        parser.add_argument("only", nargs="*", help="the parts to run; by default all")
        torch.set_num_threads(1)
        arguments = parser.parse_args()
        return cls(arguments.data.resolve(), arguments.work.resolve(), arguments.only)

    def parts(self, names: Iterable[str]) -> list[str]:
        return self.only or list(names)

    def fresh(self, name: str) -> Path:
        shutil.rmtree(self.work / name, ignore_errors=True)
        (self.work / name).mkdir(parents=True)
        return self.work / name

    def export(self, name: str, sites: Sequence[str], *options: str) -> Path:
        if not (self.work / name).exists():
            command = [sys.executable, TOOLS / "export_dicom.py", *(self.data / "sites" / it for it in sites)]
            subprocess.run([*command, "--out", self.work / name, *options], check=True)
        return self.work / name

    def train(self, name: str, recipe: dict[str, Any] | Path) -> medtta.Training:
        source, validation = self.data / "sites/shenzhen_train", self.data / "sites/shenzhen_val"
        folders = {"val_images": validation / "images", "val_labels": validation / "masks", "out": self.work / name}
        return medtta.train(recipe, images=source / "images", labels=source / "masks", **folders)

    def model(self, name: str) -> str | Path:
        return "default" if name == "shipped" else self.data / "models" / name

    def run(self, model: str, method: str) -> tuple[medtta.Run, medtta.Evaluation]:
        """On the six sites as one export. The model that includes the area behind the heart is scored whole."""
        is_whole = model == "stock_behind_heart"
        export = self.export("whole", ["hannover", "guangzhou"]) if is_whole else self.export("export", SITES)
        out = self.work / "runs" / f"{model}-{method}"
        config = CONFIGS / f"{method}.yaml" if method != "none" else {"method": method}
        run = medtta.adapt(export / "dicom", out, model=self.model(model), config=config)
        return run, medtta.evaluate(out, labels=export / "labels", ignore=None if is_whole else export / "ignore")

    def films(self, site: str) -> Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Each radiograph, its lungs and its scored pixels, in a shuffled order."""
        paths = sorted((self.data / "sites" / site).glob("images/*.png"))
        for path in (paths[index] for index in np.random.default_rng(0).permutation(len(paths))):
            truth, ignore = (path.parents[1] / folder / path.name for folder in ("masks", "ignore"))
            lungs = read_mask(truth)
            yield read_radiograph(path).pixels, lungs, ~read_mask(ignore) if ignore.exists() else lungs | True

    def tensors(self, site: str, model: Model) -> tuple[Tensor, Tensor, Tensor]:
        """A site's model inputs, with its labels and its scored pixels at the same size."""
        cases = []
        for pixels, *masks in self.films(site):
            image = model.preprocessing(pixels)[0]
            small = F.adaptive_avg_pool2d(torch.tensor(np.stack(masks)).float(), image.shape[-2:]) > 0.5
            cases.append((image, *small.split(1)))
        return tuple(torch.stack(part) for part in zip(*cases, strict=True))


def site_of(scanner: str) -> str:
    return next(site for site in SITES if site in scanner)


def row(*cells: Any) -> None:
    print("|", " | ".join(f"{cell:.4f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)
