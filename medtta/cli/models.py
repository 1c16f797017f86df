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


def check(
    model: Annotated[str, Argument(help="A bundle's or an nnU-Net's folder, a checkpoint, TorchScript or ONNX.")],
    input: Input,
    out: Annotated[Path, Option(help="The YAML file to write, for --config. A contact sheet goes beside it.")],
    config: Annotated[Path | None, Option(help="The settings that you know. A checkpoint needs model.network.")] = None,
    labels: Annotated[Path | None, Option(help="Masks of the input, to give the model's Dice as it is.")] = None,
    trust_model: Trust = False,
) -> None:
    """Find or confirm a model's settings, by trying it on a few of your radiographs."""
    with display.working("Trying the model with one setting after another"):
        found = medtta.check(model, input, out=out, config=config, labels=labels, trust_model=trust_model)
    display.show_check(found)


def export(
    run: RunFolder,
    scanner: Annotated[str, Option(help="Its name, or a part that only it has.")],
    out: Annotated[Path, Option(help="The bundle to write.")],
    onnx: Annotated[bool, Option("--onnx", help="Also write models/model.onnx.")] = False,
    model: Annotated[str | None, Option(help="Where the run's model is now, if it has moved.")] = None,
    trust_model: Trust = False,
    steps: Annotated[int, Option(help="Of fitting, on four radiographs each.")] = 300,
    device: Device = None,
) -> None:
    """Write one scanner's adapted model as a bundle that runs in plain MONAI."""
    options: dict[str, Any] = {"model": model, "trust_model": trust_model, "steps": steps, "device": device}
    with display.working("Fitting a plain copy of the model, which takes a minute or two"):
        made = medtta.export(run, scanner=scanner, out=out, onnx=onnx, **options)
    display.show_export(made)


def train(
    out: Annotated[Path, Option(help="The bundle to write. The same command resumes a recipe.")],
    config: Annotated[Path | None, Option(help="A YAML recipe; with --from, the model's settings.")] = None,
    images: Annotated[Path | None, Option(help="A folder of radiographs.")] = None,
    labels: Annotated[Path | None, Option(help="Their masks.")] = None,
    from_model: Annotated[str | None, Option("--from", help="A model to fine-tune on a few labels.")] = None,
    trust_model: Trust = False,
    data: Annotated[Path | None, Option(help="The folder of the sets that the recipe lists.")] = None,
    teacher: Annotated[Path | None, Option(help="A bundle that labels whatever is unlabelled.")] = None,
    val_images: Annotated[Path | None, Option(help="Radiographs to choose the best epoch on.")] = None,
    val_labels: Annotated[Path | None, Option(help="Their masks.")] = None,
    device: Device = None,
) -> None:
    """Train a model from a recipe, or fine-tune one on a few labels, as a bundle that --model takes."""
    options: dict[str, Any] = dict(locals())
    result = medtta.train(**options, on_epoch=display.show_epoch, on_stage=display.line)
    if from_model:
        display.show_fine_tuning(result)
    else:
        display.line(f"Chose epoch {result.chosen.number}. Use it with --model {out}")
