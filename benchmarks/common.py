"""What the benchmarks share. docs/benchmarks.md describes the data folder that each takes."""

import argparse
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
from medtta.io.labels import read_mask
from medtta.io.radiograph import read_radiograph
from medtta.models.loading import Model

TARGETS = ("montgomery", "hannover", "guangzhou")
HOME = "shenzhen_test"
CONFIGS = Path(__file__).parents[1] / "configs"


@dataclass(frozen=True)
class Bench:
    data: Path
    work: Path
    only: list[str]

    @classmethod
    def from_command_line(cls, description: str | None) -> "Bench":
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("data", type=Path, help="the folder with sites, models and tools")
        parser.add_argument("work", type=Path, help="a scratch folder; finished exports and runs in it are reused")
        parser.add_argument("only", nargs="*", help="the parts to run; by default all")
        torch.set_num_threads(1)
        arguments = parser.parse_args()
        return cls(arguments.data.resolve(), arguments.work.resolve(), arguments.only)

    def parts(self, names: Iterable[str]) -> list[str]:
        return self.only or list(names)

    def export(self, name: str, sites: Sequence[str], *options: str) -> Path:
        if not (self.work / name).exists():
            command = [sys.executable, self.data / "tools/export_dicom.py", *(self.data / "sites" / it for it in sites)]
            subprocess.run([*command, "--out", self.work / name, *options], check=True)
        return self.work / name

    def train(self, name: str, recipe: dict[str, Any] | Path) -> medtta.Training:
        source, validation = self.data / "sites/shenzhen_train", self.data / "sites/shenzhen_val"
        folders = {"val_images": validation / "images", "val_labels": validation / "masks", "out": self.work / name}
        return medtta.train(recipe, images=source / "images", labels=source / "masks", **folders)

    def model(self, name: str) -> str | Path:
        if name == "segresnet":
            return self.train(name, CONFIGS / "train_segresnet.yaml").model
        return "default" if name == "shipped" else self.data / "models" / name

    def run(self, model: str, method: str, **settings: Any) -> tuple[medtta.Run, medtta.Evaluation]:
        """On the three target sites and the source's test set, as one export of four scanners."""
        export = self.export("export", [*TARGETS, HOME])
        out = self.work / "runs" / "-".join([model, method, *(f"{key}{value}" for key, value in settings.items())])
        config = medtta.Settings.load(
            CONFIGS / f"{method}.yaml" if method != "none" else {"method": method}, **settings
        )
        run = medtta.adapt(export / "dicom", out, model=self.model(model), config=config, probabilities=True)
        return run, medtta.evaluate(out, labels=export / "labels", ignore=export / "ignore")

    def tensors(self, site: str, model: Model) -> tuple[Tensor, Tensor, Tensor]:
        """A site's model inputs, with its labels and its scored pixels at the same size."""
        cases = []
        for path in sorted((self.data / "sites" / site).glob("images/*.png")):
            image = model.preprocessing(read_radiograph(path).pixels)[0]
            truth, ignore = (path.parents[1] / folder / path.name for folder in ("masks", "ignore"))
            masks = np.stack([lungs := read_mask(truth), ~read_mask(ignore) if ignore.exists() else lungs | True])
            cases.append(
                (image, *(F.adaptive_avg_pool2d(torch.tensor(masks).float(), image.shape[-2:]) > 0.5).split(1))
            )
        return tuple(torch.stack(part) for part in zip(*cases, strict=True))


def row(*cells: Any) -> None:
    print("|", " | ".join(f"{cell:.4f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)
