"""The application, and the commands of a site audit."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import medtta
from medtta.cli import display
from medtta.cli.daily import decide, review, serve, withdrawn
from medtta.cli.labelled import calibrate, compare, evaluate, sample
from medtta.cli.models import check, export, train
from medtta.cli.options import (
    Classes,
    Config,
    Device,
    Formats,
    Input,
    Json,
    Method,
    Model,
    RunFolder,
    StateFolder,
    Table,
    Tags,
    Threshold,
    Trust,
)
from medtta.cli.progress import counting, working
from medtta.cli.start_up import collect_rarely_until, skip_unused_imports

app = typer.Typer(
    help="Adapt a chest X-ray segmentation model to each of a hospital's scanners, without labels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # They would print local variables, and so headers.
)
state_app = typer.Typer(help="See or forget what is saved in a state folder.", no_args_is_help=True)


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
    """Try medtta on drawn chests: adapt, list the flagged studies, and score the masks."""
    display.line("This demo runs on synthetic phantoms. Its scores say nothing of real radiographs.")
    with counting() as advance:
        run, evaluation = medtta.demo(out, progress=advance)
    display.show_run(run)
    display.show_flagged(run.flagged)
    display.show_evaluation(evaluation, run.path)


@app.command()
def scan(
    input: Input, config: Config = None, scanner_tags: Tags = None, scanner_table: Table = None, json: Json = False
) -> None:
    """Show a folder's scanners, and what a run would skip. Reads headers only."""
    with working("Reading headers"):
        found = medtta.scan(input, config=config, scanner_tags=scanner_tags, scanner_table=scanner_table)
    (display.show_json if json else display.show_scan)(found)


@app.command()
def adapt(
    input: Input,
    out: Annotated[Path, Option(help="The folder to write. Give the same command to finish or update a run.")],
    model: Model = "default",
    trust_model: Trust = False,
    method: Method = None,
    config: Config = None,
    state: Annotated[Path | None, Option(help="A folder that keeps each scanner's state from run to run.")] = None,
    episode: Annotated[
        str | None, Option(help="Forget what was learned after each image, study or run; or never (the default).")
    ] = None,
    format: Formats = None,
    probabilities: Annotated[bool | None, Option("--probabilities", help="Also write probability maps.")] = None,
    min_confidence: Threshold = None,
    classes: Classes = None,
    scanner_tags: Tags = None,
    scanner_table: Table = None,
    device: Device = None,
    scheduler: Annotated[str | None, Option(help="The address of a Dask scheduler to run on.")] = None,
    json: Json = False,
) -> None:
    """Adapt to each scanner, write masks, and flag the studies that can't be trusted."""
    if not trust_model:
        skip_unused_imports()
    with counting() as advance:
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
            classes=classes,
            scanner_tags=scanner_tags,
            scanner_table=scanner_table,
            device=device,
            scheduler=scheduler,
            progress=collect_rarely_until(advance),
        )
    if json:
        display.show_run_as_json(run)
    else:
        display.show_run(run)
        display.show_next_steps(run, out)
    if not (has_masks := run.counts["accepted"] + run.counts["abstained"]):
        display.error_line(f"no radiograph was read from {input}")
    raise typer.Exit(0 if has_masks and not run.counts["failed"] else 1)


@app.command()
def flagged(run: RunFolder, json: Json = False) -> None:
    """List the studies that a person has yet to look at, worst first."""
    (display.show_json if json else display.show_flagged)(medtta.flagged(run))


for command in (sample, evaluate, compare, calibrate, check, review, decide, serve, withdrawn, export, train):
    app.command()(command)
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
