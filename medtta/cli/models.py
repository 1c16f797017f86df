"""The commands that check or write a model."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import medtta
from medtta.cli import display
from medtta.cli.options import (
    Device,
    Input,
    RunFolder,
    Trust,
)
from medtta.cli.progress import counting, working
from medtta.progress import tell_of_loading


def check(
    model: Annotated[str, Argument(help="A bundle's or an nnU-Net's folder, a checkpoint, TorchScript or ONNX.")],
    input: Input,
    out: Annotated[Path, Option(help="The settings file to write. A picture of the masks is saved beside it.")],
    config: Annotated[Path | None, Option(help="The settings that you know. A checkpoint needs model.network.")] = None,
    labels: Annotated[
        Path | None, Option(help="Labels for the input. The unadapted model's Dice is then printed.")
    ] = None,
    trust_model: Trust = False,
) -> None:
    """Find or confirm a model's settings, by trying it on a few of your radiographs."""
    with working("Trying the model with one setting after another"):
        tell_of_loading()
        found = medtta.check(model, input, out=out, config=config, labels=labels, trust_model=trust_model)
    display.show_check(found)


def export(
    run: RunFolder,
    scanner: Annotated[str, Option(help="The scanner's name, or a part of it that no other scanner has.")],
    out: Annotated[Path, Option(help="The bundle to write.")],
    onnx: Annotated[bool, Option("--onnx", help="Also write models/model.onnx.")] = False,
    model: Annotated[str | None, Option(help="Where the run's model is now, if it has moved.")] = None,
    trust_model: Trust = False,
    steps: Annotated[int, Option(help="How many training steps to take, of four radiographs each.")] = 300,
    device: Device = None,
) -> None:
    """Write one scanner's adapted model as a bundle that runs in plain MONAI."""
    options: dict[str, Any] = {"model": model, "trust_model": trust_model, "steps": steps, "device": device}
    with counting("Training: step") as advance:
        tell_of_loading()
        made = medtta.export(run, scanner=scanner, out=out, onnx=onnx, progress=advance, **options)
    display.show_export(made)


def train(
    out: Annotated[Path, Option(help="The bundle to write. Give the same command to resume a recipe.")],
    config: Annotated[
        Path | None, Option(help="A YAML training recipe. With --from, the model's settings instead.")
    ] = None,
    images: Annotated[Path | None, Option(help="A folder of radiographs.")] = None,
    labels: Annotated[Path | None, Option(help="The labels for --images.")] = None,
    from_model: Annotated[str | None, Option("--from", help="A model to fine-tune on a few labels.")] = None,
    steps: Annotated[int | None, Option(help="With --from: how many training steps to take.")] = None,
    trust_model: Trust = False,
    data: Annotated[Path | None, Option(help="The folder of the sets that the recipe lists.")] = None,
    teacher: Annotated[Path | None, Option(help="A bundle whose masks stand in for missing labels.")] = None,
    val_images: Annotated[Path | None, Option(help="Radiographs to choose the best epoch on.")] = None,
    val_labels: Annotated[Path | None, Option(help="The labels for --val-images.")] = None,
    device: Device = None,
) -> None:
    """Train a model from a recipe, or fine-tune one on a few labels, as a bundle that --model takes."""
    options: dict[str, Any] = dict(locals())
    if from_model:
        with counting("Training: step") as advance:
            tell_of_loading()
            result = medtta.train(**options, on_stage=display.line, progress=advance)
        display.show_fine_tuning(result)
    else:
        with working("Training"):
            tell_of_loading()
            result = medtta.train(**options, on_epoch=display.show_epoch)
        display.line(f"Chose epoch {result.chosen.number}. Use it with --model {out}")
