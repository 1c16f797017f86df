"""The commands and their options."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import medtta
from medtta.cli import display

app = typer.Typer(
    help="Adapt a lung segmentation model to each of a hospital's scanners, without labels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # They would print local variables, and so headers.
)
state_app = typer.Typer(help="See or forget what is saved in a state folder.", no_args_is_help=True)

Input = Annotated[
    Path, Argument(help="A folder at any depth, or one file: DICOM, a picture, a 2D volume or a zip archive.")
]
RunFolder = Annotated[Path, Argument(help="A run folder, made by `medtta adapt`.")]
StateFolder = Annotated[Path, Argument(help="The folder given to --state.")]
Labels = Annotated[Path, Option(help="A folder of lung masks: pictures, NIfTI, NRRD, MetaImage or DICOM SEG.")]
Ignore = Annotated[Path | None, Option(help="A folder of masks of the pixels to leave out of the score.")]
Model = Annotated[str, Option(help="A MONAI bundle's folder, or a shipped model: default or anatomy.")]
Trust = Annotated[bool, Option("--trust-model", help="Let the bundle run Python of its own.")]
Config = Annotated[Path | None, Option(help="A YAML file of settings. Options override it.")]
Device = Annotated[str | None, Option(help="cpu or cuda. By default, CUDA where there is one.")]
Tags = Annotated[str | None, Option(help="The DICOM keywords that name a scanner, with commas between.")]
Table = Annotated[Path | None, Option(help="A CSV with the columns file and scanner.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(medtta.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass


@app.command()
def demo(out: Annotated[Path, Option(help="The run folder to write.")] = Path("demo_run")) -> None:
    """Adapt, list flagged studies and evaluate, on synthetic phantoms."""
    display.line("This demo runs on synthetic phantoms. Its scores say nothing of real radiographs.")
    with display.progress() as advance:
        run, evaluation = medtta.demo(out, progress=advance)
    display.show_run(run)
    display.show_flagged(run.flagged)
    display.show_evaluation(evaluation, run.path)


@app.command()
def scan(input: Input, config: Config = None, scanner_tags: Tags = None, scanner_table: Table = None) -> None:
    """Show a folder's scanners, and what a run would skip. Reads headers only."""
    display.show_scan(medtta.scan(input, config=config, scanner_tags=scanner_tags, scanner_table=scanner_table))


@app.command()
def adapt(
    input: Input,
    out: Annotated[Path, Option(help="The run folder. The same command finishes or updates it.")],
    model: Model = "default",
    trust_model: Trust = False,
    method: Annotated[str | None, Option(help="auto (the default), none, adabn, tent, sar or itta.")] = None,
    config: Config = None,
    state: Annotated[Path | None, Option(help="A folder that keeps each scanner's state from run to run.")] = None,
    episode: Annotated[
        str | None, Option(help="Reset the state for each image, study or run, or never (the default).")
    ] = None,
    format: Annotated[str | None, Option(help="Any of png (the default), nifti and seg, with commas between.")] = None,
    probabilities: Annotated[bool | None, Option("--probabilities", help="Also write probability maps.")] = None,
    min_confidence: Annotated[
        float | None, Option(help="The lowest expected Dice to accept. A finished run takes a new one.")
    ] = None,
    scanner_tags: Tags = None,
    scanner_table: Table = None,
    device: Device = None,
    scheduler: Annotated[str | None, Option(help="The address of a Dask scheduler to run on.")] = None,
) -> None:
    """Adapt to each scanner, write masks, and flag the studies that can't be trusted."""
    with display.progress() as advance:
        run = medtta.adapt(
            input,
            out,
            model=model,
            trust_model=trust_model,
            method=method,
            config=config,
            state=state,
            episode=episode,
            format=format,
            probabilities=probabilities,
            min_confidence=min_confidence,
            scanner_tags=scanner_tags,
            scanner_table=scanner_table,
            device=device,
            scheduler=scheduler,
            progress=advance,
        )
    display.show_run(run)
    display.show_next_steps(run, out)
    if not (has_masks := run.counts["accepted"] + run.counts["abstained"]):
        display.error_line(f"no radiograph was read from {input}")
    raise typer.Exit(0 if has_masks and not run.counts["failed"] else 1)


@app.command()
def flagged(run: RunFolder) -> None:
    """List the studies that a person must look at, worst first."""
    display.show_flagged(medtta.flagged(run))


@app.command()
def evaluate(run: RunFolder, labels: Labels, ignore: Ignore = None) -> None:
    """Score a run against labels, for each scanner."""
    display.show_evaluation(medtta.evaluate(run, labels=labels, ignore=ignore), run)


@app.command()
def compare(
    input: Input,
    labels: Labels,
    out: Annotated[Path, Option(help="A folder for the table, the plot and each method's run.")],
    ignore: Ignore = None,
    methods: Annotated[str | None, Option(help="With commas between; by default all. none always runs.")] = None,
    model: Model = "default",
    trust_model: Trust = False,
    config: Config = None,
    device: Device = None,
) -> None:
    """Score several methods on one labelled folder."""
    options: dict[str, Any] = {"model": model, "trust_model": trust_model, "config": config, "device": device}
    with display.progress() as advance:
        result = medtta.compare(
            input, labels=labels, out=out, ignore=ignore, methods=methods, progress=advance, **options
        )
    display.show_comparison(result)


@app.command()
def calibrate(
    run: RunFolder,
    labels: Labels,
    state: Annotated[Path, Option(help="The state folder to store the threshold in.")],
    ignore: Ignore = None,
    dice: Annotated[float, Option(help="A mask under this Dice is a failure.")] = 0.85,
    rate: Annotated[float, Option(help="The share of accepted masks that may fail.")] = 0.05,
    confidence: Annotated[float, Option(help="How sure that promise must be.")] = 0.9,
    below_default: Annotated[bool, Option("--below-default", help="Allow a threshold under the default.")] = False,
) -> None:
    """Choose this site's threshold from labelled radiographs, with a guarantee."""
    result = medtta.calibrate(
        run,
        labels=labels,
        state=state,
        ignore=ignore,
        dice=dice,
        rate=rate,
        confidence=confidence,
        below_default=below_default,
    )
    display.show_calibration(result, state)


@app.command()
def train(
    config: Annotated[Path, Option(help="A YAML recipe.")],
    out: Annotated[Path, Option(help="The bundle to write. The same command resumes it.")],
    images: Annotated[Path | None, Option(help="A folder of radiographs.")] = None,
    labels: Annotated[Path | None, Option(help="Their lung masks.")] = None,
    data: Annotated[Path | None, Option(help="Instead, the folder of the sets that the recipe lists.")] = None,
    teacher: Annotated[Path | None, Option(help="A bundle that labels whatever is unlabelled.")] = None,
    val_images: Annotated[Path | None, Option(help="Radiographs to choose the best epoch on.")] = None,
    val_labels: Annotated[Path | None, Option(help="Their lung masks.")] = None,
    device: Device = None,
) -> None:
    """Train a source model, as a bundle that --model takes."""
    sets = {"images": images, "labels": labels, "data": data, "val_images": val_images, "val_labels": val_labels}
    result = medtta.train(config, out=out, teacher=teacher, device=device, on_epoch=display.show_epoch, **sets)
    display.line(f"Chose epoch {result.chosen.number}. Use it with --model {out}")


app.add_typer(state_app, name="state")


@state_app.command("list")
def list_state(folder: StateFolder) -> None:
    """List the scanners that have a saved state."""
    display.show_states(medtta.list_state(folder))


@state_app.command("reset")
def reset_state(folder: StateFolder, scanner: Annotated[str | None, Option(help="Only this scanner.")] = None) -> None:
    """Forget every scanner and the calibrated threshold, or one scanner."""
    count = medtta.reset_state(folder, scanner=scanner)
    display.line(f"Scanners forgotten: {count}." + ("" if scanner else " No calibrated threshold is kept."))
