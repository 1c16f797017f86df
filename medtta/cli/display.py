"""Results in the terminal. Text from files and headers is never read as markup or control codes."""

import json
import shlex
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from medtta.io.text import printable

if TYPE_CHECKING:
    from medtta.evaluation.calibration import Calibration
    from medtta.evaluation.check import Check
    from medtta.evaluation.compare import Comparison
    from medtta.evaluation.evaluate import Evaluation
    from medtta.evaluation.sampling import Sample
    from medtta.evaluation.scoring import LabelProblem
    from medtta.pipeline.scan import Scan
    from medtta.store.results import Flag, Result, Run
    from medtta.store.state_file import ScannerState
    from medtta.training.export import Export
    from medtta.training.few_labels import FineTuning
    from medtta.training.trainer import Epoch

MOST_LINES = 12


def line(text: str = "") -> None:
    print(printable(text), flush=True)


def error_line(text: str) -> None:
    print(f"medtta: {printable(text)}", file=sys.stderr)


def table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    drawn = Table(
        *(Column(Text(heading), overflow="fold") for heading in headings), box=box.SIMPLE_HEAD, pad_edge=False
    )
    for row in rows:
        drawn.add_row(*(Text(_cell(value)) for value in row))
    Console(width=None if sys.stdout.isatty() else 200).print(drawn)


def _cell(value: Any) -> str:
    return "-" if value is None else f"{value:.3f}" if isinstance(value, float) else printable(str(value))


def show_json(result: Any) -> None:
    """The dataclasses that the Python call returns."""
    print(json.dumps(result, default=lambda it: {name: getattr(it, name) for name in it.__dataclass_fields__}))


def show_run_as_json(run: Run) -> None:
    show_json(json.loads((run.path / "run.json").read_bytes()) | {"path": str(run.path), "flagged": run.flagged})


def _some(lines: Sequence[str], rest: str) -> None:
    for text in lines[:MOST_LINES]:
        line(text)
    if len(lines) > MOST_LINES:
        line(f"... and {len(lines) - MOST_LINES} more {rest}")


def _left_out(results: Iterable[Result]) -> None:
    files = defaultdict(list)
    for result in results:
        if result.status in ("skipped", "failed"):
            files[result.status, result.reason].append(result.file)
    if files:
        table(
            ["Status", "Files", "Reason", "For example"],
            [(s, len(it), why, it[0]) for (s, why), it in sorted(files.items())],
        )


def show_scan(scan: Scan) -> None:
    rows = [
        (
            it.name,
            it.radiographs,
            it.other_views,
            ", ".join(f"{tag}={value}" for tag, value in it.identified_by.items()),
        )
        for it in scan.scanners
    ]
    table(["Scanner", "Radiographs", "Not frontal by header", "Identified by"], rows)
    _left_out(scan.left_out)
    for note in scan.notes:
        line(note)


def show_run(run: Run) -> None:
    rows = [
        (it.scanner, *it.counts.values(), it.expected_dice_before, it.expected_dice_after, _share(it.flagged_share))
        for it in run.scanners
    ]
    headings = ["Scanner", *map(str.capitalize, run.counts), "Expected Dice, before", "after", "Chests flagged"]
    table(headings, [*rows, ("all files", *run.counts.values(), "", "", "")])
    by_class = [
        (it.scanner, name, each["expected_dice_before"], each["expected_dice_after"], _share(each["flagged_share"]))
        for it in run.scanners
        for name, each in it.classes.items()
    ]
    if by_class:
        table(["Scanner", "Class", "Expected Dice, before", "after", "Chests flagged"], by_class)
    _some([f"{it.scanner}: {it.account}{_commonest(it.reasons)}" for it in run.scanners], "scanners in the report")
    _some([f"Warning, {it.scanner}: {warning}" for it in run.scanners for warning in it.warnings], "in the report")
    _left_out(run.results)
    for note in run.notes:
        line(note)


def _share(share: float | None) -> str | None:
    return None if share is None else f"{share:.0%}"


def _commonest(reasons: dict[str, int]) -> str:
    return f" Flagged most for: {'; '.join(f'{why} ({count})' for why, count in reasons.items())}." if reasons else ""


def show_next_steps(run: Run, out: Path) -> None:
    folder = shlex.quote(str(out))
    line(f"Accepted masks are in {out / 'masks'}. Next:" if run.counts["accepted"] else "No mask was accepted. Next:")
    line(f"  open {out / 'report.html'}")
    if run.flagged:
        line(f"  medtta review {folder}    (studies to review: {len(run.flagged)}; `medtta flagged` lists them)")
    line(f"  medtta evaluate {folder} --labels DIR    (if you have labels)")


def show_flagged(flags: Sequence[Flag]) -> None:
    if flags:
        table(
            ["File", "Scanner", "Status", "Confidence", "Reason"],
            [(it.file, it.scanner, it.status, it.confidence, it.reason) for it in flags],
        )
    line(f"Studies to review: {len(flags)}." + (" flagged.csv has their UIDs." if flags else ""))


def show_check(check: Check) -> None:
    table(
        ["Setting", "Value"],
        [
            (name, json.dumps(it, ensure_ascii=False).replace('"', ""))
            for name, it in check.model.items()
            if name != "network"
        ],
    )
    table(["Class", f"Dice against the built-in model, on {check.films} films"], [*check.classes.items()])
    for note in check.notes:
        line(note)
    if check.evaluation:
        line("Against your labels, unadapted:")
        _scores(check.evaluation)
    line(f"Look at {check.sheet}. If its outlines and names are right, go on with --config {check.settings}")


def show_evaluation(evaluation: Evaluation, folder: Path) -> None:
    _scores(evaluation)
    if groups := evaluation.groups:
        rows = [
            (
                it.tag,
                it.value,
                it.score.n,
                it.score.dice,
                f"{it.score.dice_low:.3f} to {it.score.dice_high:.3f}",
                f"{it.score.coverage:.0%}",
            )
            for it in groups
        ]
        table(["By", "Group", "n", "Dice", "95% interval", "Coverage"], rows)
    for it in (it for it in groups if it.clearly_worse):
        line(f"Clearly worse than the rest: {it.tag} {it.value}, in {it.clearly_worse}.")
    if asked := evaluation.requirements:
        limits = [
            (it.name, f"{'at least' if it.is_least else 'at most'} {it.limit:g}", it.value, it.bound, it.verdict)
            for it in asked
        ]
        table(["Requirement", "Limit", "Mean", "95% bound", "Verdict"], limits)
    line(f"Wrote {folder / 'evaluation.csv'} and {folder / 'acceptance.html'}")


def _scores(evaluation: Evaluation) -> None:
    rows = [
        (
            *(it.scanner, it.n, it.dice, f"{it.dice_low:.3f} to {it.dice_high:.3f}"),
            None if it.hd95 is None else f"{it.hd95:.1f} {it.hd95_unit}",
            *(f"{it.coverage:.0%}", it.dice_accepted),
            *map(it.classes.get, evaluation.overall.classes),
            *(_share(it.false_alarms.get(name)) for name in evaluation.overall.false_alarms),
        )
        for it in [*evaluation.scanners, evaluation.overall]
    ]
    aurc = evaluation.overall.normalised_aurc
    table(
        [
            "Scanner",
            "n",
            "Dice",
            "95% interval",
            "HD95",
            "Coverage",
            "Dice, accepted",
            *map(printable, evaluation.overall.classes),
            *(f"False alarms, {printable(name)}" for name in evaluation.overall.false_alarms),
        ],
        rows,
    )
    line(f"Mean of scanners {evaluation.mean_of_scanners:.3f}; normalised AURC {_cell(aurc)}.")
    readings = Counter(it.label_read_as for it in evaluation.files if it.label_read_as)
    _some([f"Labels read as {how} ({count})" for how, count in readings.most_common()], "in evaluation_files.csv")
    _label_problems(evaluation.problems)


def _label_problems(problems: Sequence[LabelProblem]) -> None:
    ordered = sorted(problems, key=lambda problem: problem.kind == "missing")
    _some([f"Not scored ({it.kind}): {it.file}: {it.detail}" for it in ordered], "in label_problems.csv")


def show_comparison(comparison: Comparison) -> None:
    from medtta.evaluation.ranking import difference

    order = {row.scanner: index for index, row in enumerate(comparison.rows)}
    rows = [
        (
            *(it.scanner, it.method, it.n, "yes" if it.adapted else "no", it.dice),
            difference(it.gain, it.gain_low, it.gain_high),
            "best" if it.best == it.method else difference(it.from_best, it.from_best_low, it.from_best_high),
            f"{it.seconds:.1f}" if it.scanner == comparison.rows[-1].scanner else "",
        )
        for it in sorted(comparison.rows, key=lambda row: order[row.scanner])
    ]
    table(
        ["Scanner", "Method", "n", "Adapted", "Dice", "Gain over none (95% interval)", "From the best", "Seconds"], rows
    )
    _label_problems(comparison.problems)
    line(f"Wrote comparison.csv, comparison.md and comparison.png in {comparison.path}. The first two have each class.")


def show_sample(sample: Sample, run: Path) -> None:
    table(["Scanner", "Picked", "Of"], [(name, *counts) for name, counts in sample.scanners.items()])
    for note in sample.notes:
        line(note)
    line(f"Label the pictures in {sample.path / 'images'}. Save each label under its picture's name, and then:")
    line(f"  medtta evaluate {run} --labels {sample.path / 'labels'}")


def show_calibration(it: Calibration, state: Path) -> None:
    _some([f"Not used: {note}" for note in it.notes], "that `medtta evaluate` lists")
    line(f"Threshold {it.threshold:g} accepts {it.accepted} of {it.labelled} labelled patients; {it.failures} fail.")
    limits = [f"{it.dice:g}" + " in the lungs" * bool(it.classes)] if it.dice else []
    limits += [f"{dice:g} in the {name}" for name, dice in it.classes.items() if dice != it.dice]
    limit = " or ".join(limits)
    line(f"At most {it.rate:.1%} of accepted masks are under Dice {limit}, with {it.confidence:.0%} confidence.")
    line(f"New runs with --state {state} will use it for these scanners, and say so if a change ends the promise.")


def show_states(states: Sequence[ScannerState]) -> None:
    table(
        ["Scanner", "Learned from", "Confidence: baseline", "now", "State"],
        [
            (it.scanner, it.radiographs, it.history.baseline or it.confidence, it.history.present, it.account)
            for it in states
        ],
    )


def show_review_address(address: str) -> None:
    line(address)
    line("Keep this address to yourself: it opens the pictures. Each decision is saved at once, and Ctrl+C stops.")


def show_export(it: Export) -> None:
    line(f"{it.scanner}: trained on {it.learned_from} radiographs. The Dice to expect, on {it.held_out} others:")
    figures = it.classes or {"lung": (it.expected_dice_unadapted, it.expected_dice, it.expected_dice_of_run)}
    table(["Class", "Unadapted", "This bundle", "The run"], [(name, *each) for name, each in figures.items()])
    for note in it.notes:
        line(note)
    line(f"Wrote {it.path}. Run alone, it neither adapts further nor flags a bad mask.")


def show_fine_tuning(it: FineTuning) -> None:
    figures = f"Dice on the {it.held_out} held out went from {it.dice_before:.3f} to {it.dice_after:.3f}"
    if it.helped:
        line(f"It helped: {figures}. Use it with --model {it.model}")
    else:
        line(f"It did not help: {figures}. {it.model} holds the model as it was.")


def show_epoch(epoch: Epoch) -> None:
    scores = f"validation Dice {epoch.dice:.4f}, perturbed {epoch.perturbed_dice:.4f}"
    line(f"Epoch {epoch.number}: loss {epoch.loss:.4f}, {scores}")
