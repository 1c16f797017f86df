"""The settings that `medtta check` finds from each stock model's weights and network, against the bundle's own.

Also whether the quick check stops a run with swapped axes, and with another normalisation.
"""

import json
import shutil
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

import medtta
from medtta.imaging.dice import dice
from medtta.models.loading import channel_names

SITES = {
    "stock_batch": ["shenzhen_test", "hannover"],
    "stock_instance": ["shenzhen_test", "hannover"],
    "stock_attention": ["montgomery", "hannover"],
    "stock_three_class": ["wingspan_test", "covid"],
    "stock_behind_heart": ["guangzhou", "hannover"],
    "stock_clavicles": ["jsrt", "jsrt_bedside"],
    "stock_clavicles_softmax": ["jsrt", "jsrt_bedside"],
    "stock_no_lungs": ["jsrt", "jsrt_bedside"],
    "stock_infection": ["infection", "infection_bedside"],
}
FILMS = 40


def scores(site, films, out, names, **options):
    """The Dice of the lungs and of each other class, over the films that have it."""
    run, found = medtta.adapt(films, out, method="none", **options), {}
    for result in run.results:
        masks = {"masks": np.asarray(Image.open(run.path / result.mask)) > 0} if "lung" in " ".join(names) else {}
        for number, name in enumerate([it for it in names if it != "background"], 1):
            if "lung" not in name and (site / name).is_dir():
                masks[name] = np.asarray(Image.open(run.path / result.labelmap)) == number
        for name, mask in masks.items():
            if (truth := np.asarray(Image.open(site / name / result.file).convert("L")) > 0).any():
                found.setdefault(name, []).append(dice(mask, truth))
    return np.array([np.mean(it) for it in found.values()])


def stops(films, out, **options):
    try:
        medtta.adapt(films, out, method="none", **options)
    except medtta.MedttaError:
        return "stops"
    return "runs"


def main(data, work, *only):
    for model, name in ((it, site) for it in only or SITES for site in SITES[it]):
        bundle, site, folder = Path(data, "models", model), Path(data, "sites", name), Path(work, "check")
        shutil.rmtree(folder, ignore_errors=True)
        (films := folder / "films").mkdir(parents=True)
        for path in (paths := sorted(site.glob("images/*")))[:: max(len(paths) // FILMS, 1)][:FILMS]:
            shutil.copy(path, films)
        weights = shutil.copy(bundle / "models/model.pt", folder / "weights.pt")
        network = {"network": json.loads((bundle / "configs/inference.json").read_text())["network_def"]}
        started = time.perf_counter()
        found = medtta.check(weights, films, out=folder / "found.yaml", config={"model": network})
        seconds, true = time.perf_counter() - started, medtta.load_model(bundle)
        names = channel_names(true)
        own = scores(site, films, folder / "own", names, model=bundle)
        ours = scores(site, films, folder / "found", names, model=weights, config=found.settings)
        is_z = "NormalizeIntensity" in true.preprocessing.kinds
        right = network | {"size": true.example.shape[-1], "normalisation": "z_score" if is_z else "min_max"}
        right |= {"columns_first": true.preprocessing.turn.transpose, "classes": names}
        wrong = [{"columns_first": not right["columns_first"]}, {"normalisation": "min_max" if is_z else "z_score"}]
        verdicts = [
            stops(films, folder / f"{n}", model=weights, config={"model": right | it}) for n, it in enumerate(wrong)
        ]
        said = [it for key, it in found.model.items() if key != "network"]
        print(
            f"| {model} | {name} | {own.round(3)} | {(ours - own).round(3)} | {seconds:.0f} s | {said} | {verdicts} |",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
