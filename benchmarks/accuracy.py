"""Dice of every method on every model, the default's spread over seeds, and its abstention."""

import numpy as np
from common import HOME, TARGETS, Bench, row

import medtta
from medtta.evaluation.measures import normalised_aurc
from medtta.evaluation.scoring import FAILURE_DICE
from medtta.io.labels import read_mask

METHODS = {
    "stock_batch": ("none", "adabn", "tent_reference", "tent", "sar", "itta", "auto"),
    "stock_instance": ("none", "tent", "sar", "itta", "auto"),
    "shipped": ("none", "adabn", "tent", "sar", "itta", "auto"),
    "segresnet": ("none", "auto"),
}


def by_site(evaluation: medtta.Evaluation) -> list[float]:
    home, *targets = (next(it.dice for it in evaluation.scanners if site in it.scanner) for site in (HOME, *TARGETS))
    return [home, *targets, float(np.mean(targets))]


def abstention(evaluation: medtta.Evaluation) -> list[float]:
    """Coverage, failures, failures among accepted and normalised AURC on the targets, then coverage at home."""
    cases = [(it.dice, it.confidence, it.accepted) for it in evaluation.files if HOME not in it.scanner]
    dice, confidence, accepted = map(np.array, zip(*cases, strict=True))
    failed, home = dice < FAILURE_DICE, next(it.coverage for it in evaluation.scanners if HOME in it.scanner)
    return [accepted.mean(), failed.mean(), failed[accepted].mean(), normalised_aurc(dice, confidence), home]


def uncertain_pixels(bench: Bench, run: medtta.Run) -> list[float]:
    """The share of wrong pixels that the abstention mask covers, and its size over the lungs', pooled."""
    totals = np.zeros(4)
    for result in (it for it in run.results if HOME not in it.scanner):
        truth, ignore = (
            bench.work / "export" / it / result.file.replace(".dcm", ".png") for it in ("labels", "ignore")
        )
        mask, uncertain, lungs = map(read_mask, (run.path / result.mask, run.path / result.abstention_mask, truth))
        scored = ~read_mask(ignore) if ignore.exists() else True
        totals += [(part & scored).mean() for part in ((mask ^ lungs) & uncertain, mask ^ lungs, uncertain, lungs)]
    return [totals[0] / totals[1], totals[2] / totals[3]]


if __name__ == "__main__":
    bench = Bench.from_command_line(__doc__)
    for model in bench.parts(METHODS):
        for method in METHODS[model]:
            run, evaluation = bench.run(model, method)
            row("dice", model, method, *by_site(evaluation))
            row("abstention", model, method, *abstention(evaluation))
        row("uncertain pixels", model, *uncertain_pixels(bench, run))
        for seed in (1, 2):
            evaluation = bench.run(model, "auto", seed=seed)[1]
            row("dice", model, f"auto, seed {seed}", *by_site(evaluation))
            row("abstention", model, f"auto, seed {seed}", *abstention(evaluation))
