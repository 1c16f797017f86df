"""Dice and abstention of each model and method, and how well a run states its gain. Parts are MODEL:METHOD."""

import numpy as np
from common import SITES, UNSEEN, Bench, row, site_of

import medtta
from medtta.evaluation.measures import normalised_aurc
from medtta.evaluation.scoring import FAILURE_DICE

MODELS = ("shipped", "stock_batch", "stock_instance", "stock_attention", "stock_three_class", "stock_behind_heart")
PUBLISHED = ("adabn", "tent_reference", "tent", "sar_reference", "sar", "itta_reference", "itta")
RUNS = [f"{model}:{method}" for model in MODELS for method in ("none", "auto")]
RUNS += [f"stock_batch:{method}" for method in PUBLISHED]


def by_site(evaluation: medtta.Evaluation) -> dict[str, float]:
    return {site_of(it.scanner): it.dice for it in evaluation.scanners}


def abstention(evaluation: medtta.Evaluation) -> list[float]:
    """Failures, coverage, failures among accepted, normalised AURC and the confidence's error, without Shenzhen."""
    cases = [(it.dice, it.confidence, it.accepted) for it in evaluation.files if "shenzhen" not in it.scanner]
    dice, confidence, accepted = map(np.array, zip(*cases, strict=True))
    failed = dice < FAILURE_DICE
    error = np.abs(dice - confidence).mean()
    return [failed.mean(), accepted.mean(), failed[accepted].mean(), normalised_aurc(dice, confidence), error]


def gain_errors(run: medtta.Run, before: dict[str, float], after: dict[str, float]) -> list[float]:
    stated = {site_of(it.scanner): it.expected_dice_after - it.expected_dice_before for it in run.scanners}
    return [abs(stated[site] - (after[site] - before[site])) for site in after]


if __name__ == "__main__":
    bench = Bench.from_command_line(__doc__)
    row("dice", "model", "method", *SITES, "mean")
    for model, method in (part.split(":") for part in bench.parts(RUNS)):
        run, evaluation = bench.run(model, method)
        dice = by_site(evaluation)
        mean = float(np.mean([dice[site] for site in UNSEEN])) if dice.keys() >= set(UNSEEN) else ""
        row("dice", model, method, *(dice.get(site, "") for site in SITES), mean)
        row("abstention", model, method, *abstention(evaluation), f"{len(evaluation.problems)} not scored")
        if method == "auto":
            errors = gain_errors(run, by_site(bench.run(model, "none")[1]), dice)
            row("error of the stated gain: mean, largest", model, float(np.mean(errors)), max(errors))
