"""The commands that pick radiographs to label, or need labels."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import medtta
from medtta.cli import display
from medtta.cli.options import Config, Device, Ignore, Input, Json, Labels, Model, RunFolder, Trust
from medtta.cli.progress import counting, working
from medtta.progress import tell_of_loading


def sample(
    run: RunFolder,
    count: Annotated[int, Option(help="How many radiographs to pick.")],
    out: Annotated[Path, Option(help="The folder to write their pictures to.")],
    with_masks: Annotated[
        bool, Option("--with-masks", help="Also write the model's masks. Labels drawn from them inflate its score.")
    ] = False,
    seed: Annotated[int, Option(help="Give another number to pick other radiographs.")] = 0,
) -> None:
    """Pick the radiographs to label: at random within each scanner, one a patient."""
    with working("Picking radiographs, and writing their pictures"):
        picked = medtta.sample(run, count=count, out=out, with_masks=with_masks, seed=seed)
    display.show_sample(picked, run)


def evaluate(
    labels: Labels,
    run: Annotated[Path | None, Argument(help="A run folder, made by `medtta adapt`.")] = None,
    ignore: Ignore = None,
    out: Annotated[Path | None, Option(help="A folder for the scores. By default they go into the run.")] = None,
    by: Annotated[str, Option(help="Also score groups: DICOM keywords, age or FILE.csv:COLUMN, with commas.")] = "",
    require: Annotated[str, Option(help="Such as dice=0.95,coverage=0.9,failures=0.02. A miss exits with 1.")] = "",
    masks: Annotated[Path | None, Option(help="Score this folder of another tool's masks, in place of a run.")] = None,
    images: Annotated[Path | None, Option(help="With --masks: the radiographs that they belong to.")] = None,
    classes: Annotated[str, Option(help="With --masks: their classes in order, unless they are lungs alone.")] = "",
    json: Json = False,
) -> None:
    """Score masks against labels, for each scanner, and write an acceptance report."""
    options = {name: value for name, value in locals().items() if name != "json"}
    with working("Scoring each mask against its label"):
        evaluation = medtta.evaluate(**options)
    if json:
        display.show_json(evaluation)
    else:
        display.show_evaluation(evaluation, out or run or Path())
    raise typer.Exit(0 if evaluation.meets_requirements else 1)


def compare(
    input: Input,
    labels: Labels,
    out: Annotated[Path, Option(help="A folder for the table, the plot and each method's run.")],
    ignore: Ignore = None,
    methods: Annotated[
        str | None,
        Option(help="Method names or FILE.py:CLASS, with commas. By default, all. The unadapted model always runs."),
    ] = None,
    seeds: Annotated[int, Option(help="How many times to run each method, with other random draws.")] = 1,
    model: Model = "default",
    trust_model: Trust = False,
    config: Config = None,
    device: Device = None,
) -> None:
    """Score several methods on one labelled folder."""
    options: dict[str, Any] = {"model": model, "trust_model": trust_model, "config": config, "device": device}
    with counting() as advance:
        tell_of_loading()
        result = medtta.compare(
            input, labels=labels, out=out, ignore=ignore, methods=methods, seeds=seeds, progress=advance, **options
        )
    display.show_comparison(result)


def calibrate(
    run: RunFolder,
    labels: Labels,
    state: Annotated[Path, Option(help="The state folder to store the threshold in.")],
    ignore: Ignore = None,
    dice: Annotated[float, Option(help="A lung mask under this Dice counts as bad.")] = 0.85,
    class_dice: Annotated[str | None, Option(help="The same for other classes, as heart=0.85,clavicles=0.7.")] = None,
    rate: Annotated[float, Option(help="The share of accepted masks that may be bad.")] = 0.05,
    confidence: Annotated[float, Option(help="The probability with which that must hold.")] = 0.9,
    below_default: Annotated[bool, Option("--below-default", help="Allow a threshold under the default.")] = False,
) -> None:
    """Choose this site's threshold from labelled radiographs, with a guarantee."""
    options: dict[str, Any] = dict(locals())
    with working("Scoring each mask against its label"):
        result = medtta.calibrate(**options)
    display.show_calibration(result, state)
