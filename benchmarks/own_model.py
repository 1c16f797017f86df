"""A model in and out: its formats, its classes, `export`, and `train --from`."""

import shutil
import time
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from common import Bench, row
from monai.bundle import ConfigParser
from PIL import Image
from torch.nn import functional as F

import medtta


def plain_monai(bundle: Path) -> tuple[torch.nn.Module, ConfigParser]:
    config = ConfigParser(ConfigParser.load_config_file(bundle / "configs/inference.json"))
    network = config.get_parsed_content("network_def")
    network.load_state_dict(torch.load(bundle / "models/model.pt"))
    return network.eval().requires_grad_(False), config


def formats(bench: Bench, out: Path) -> None:
    bundle, export = Path(bench.model("stock_batch")), bench.export("covid", ["covid"], "--limit", "60")
    (network, config), example = plain_monai(bundle), torch.zeros(1, 1, 256, 256)
    torch.jit.trace(network, example).save(out / "model.ts")
    torch.onnx.export(network, (example,), out / "model.onnx", dynamo=False)
    shutil.copy(bundle / "models/model.pt", out)
    described = {"model": {"network": config["network_def"], "size": 256, "normalisation": "min_max"}}
    first: list[np.ndarray] = []
    for model in (bundle, out / "model.pt", out / "model.ts", out / "model.onnx"):
        options = {"model": model, "trust_model": True, "config": None if model == bundle else described}
        none, *adapted = (
            medtta.adapt(export / "dicom", out / f"{model.name}-{it}", method=it, **options)
            for it in ("none", "auto", "input")
        )
        masks = [np.asarray(Image.open(none.path / it.mask)) for it in none.results]
        first = first or masks
        differing = sum((one != other).sum() for one, other in zip(first, masks, strict=True))
        dice = (medtta.evaluate(it.path, labels=export / "labels").overall.dice for it in (none, *adapted))
        row(model.name, "pixels that differ from the bundle's; Dice under none, auto, input", differing, *dice)


def classes(bench: Bench, out: Path) -> None:
    site = bench.data / "sites/wingspan_test"
    for method in ("none", "auto"):
        medtta.adapt(site / "images", out / method, model=bench.model("stock_three_class"), method=method)
        scores = medtta.evaluate(out / method, labels=site).overall.classes
        row("stock_three_class on Wingspan", method, *(f"{name} {dice:.4f}" for name, dice in scores.items()))


def export(bench: Bench, out: Path) -> None:
    run, started = bench.run("stock_batch", "auto")[0], time.perf_counter()
    made = medtta.export(run.path, scanner="covid", out=out / "bundle", onnx=True)
    row(
        "expected: exported, run",
        made.expected_dice,
        made.expected_dice_of_run,
        f"{time.perf_counter() - started:.0f} s",
    )
    (network, config), session = plain_monai(made.path), onnxruntime.InferenceSession(made.path / "models/model.onnx")
    preprocessing, scores, differing = config.get_parsed_content("preprocessing"), [], 0
    for path in sorted((bench.data / "sites/covid/images").iterdir()):
        image, truth = (
            preprocessing({"image": path})["image"][None].as_tensor(),
            np.asarray(Image.open(path.parents[1] / "masks" / path.name)) > 0,
        )
        logits = network(image)
        mask = F.interpolate(logits, truth.shape, mode="bilinear")[0].argmax(0).numpy() > 0
        scores.append(2 * (mask & truth).sum() / (mask.sum() + truth.sum()))
        differing += (session.run(None, {"image": image.numpy()})[0].argmax(1) != logits.argmax(1).numpy()).sum()
    row("Dice on covid by MONAI alone; pixels that differ in ONNX", float(np.mean(scores)), differing)


def few_labels(bench: Bench, out: Path) -> None:
    site = bench.data / "sites/hannover"
    labels = sorted((site / "masks").iterdir())
    chosen = {labels[index].name for index in np.random.default_rng(1).permutation(len(labels))[:10]}
    shutil.copytree(
        site / "masks", out / "labels", ignore=lambda _, names: set(names) - chosen, copy_function=shutil.copyfile
    )
    started = time.perf_counter()
    trained = medtta.train(from_model="default", images=site / "images", labels=out / "labels", out=out / "model")
    row(
        "ten labels, held out: before, after",
        trained.dice_before,
        trained.dice_after,
        f"{time.perf_counter() - started:.0f} s",
    )
    for name, model in (("shipped", "default"), ("fine-tuned", trained.model)):
        medtta.adapt(site / "images", out / name, model=model)
        files = medtta.evaluate(out / name, labels=site / "masks").files
        row(
            f"Hannover's other films, whole: {name}", float(np.mean([it.dice for it in files if it.file not in chosen]))
        )


if __name__ == "__main__":
    bench = Bench.from_command_line(__doc__)
    parts = {part.__name__: part for part in (formats, classes, export, few_labels)}
    for name in bench.parts(parts):
        parts[name](bench, bench.fresh(f"own-{name}"))
