"""Fit the weights in medtta/abstention/confidence.py, and score them on sites that the fit never saw."""

import numpy as np
import torch
from common import HOME, TARGETS, Bench, row
from PIL import Image

from medtta.abstention.confidence import features
from medtta.abstention.evidence import gather_evidence
from medtta.anatomy.reference import second_opinion
from medtta.evaluation.measures import normalised_aurc
from medtta.evaluation.scoring import FAILURE_DICE
from medtta.io.radiograph import read_radiograph
from medtta.settings import MIN_CONFIDENCE

RUNS = [
    (model, method)
    for model in ("shipped", "stock_batch", "stock_instance", "segresnet")
    for method in ("auto", "none")
]


def collect(bench: Bench) -> tuple[list[str], dict[str, np.ndarray]]:
    cases, opinions = [], {}
    for number, (model, method) in enumerate(RUNS):
        run, evaluation = bench.run(model, method)
        for result, score in zip(run.results, evaluation.files, strict=True):
            image = torch.from_numpy(read_radiograph(bench.work / "export/dicom" / result.file).pixels)[None]
            if result.file not in opinions:
                opinions[result.file] = second_opinion(image, torch.device("cpu"))
            logit = (torch.tensor(np.array(Image.open(run.path / result.probabilities)))[None] / 255).logit(1e-4)
            evidence = gather_evidence(logit, image, opinions[result.file])
            site = next(index for index, name in enumerate((*TARGETS, HOME)) if name in result.scanner)
            cases.append((list(features(evidence).values()), score.dice, site, number, evidence.lungs == 2))
    columns = map(np.array, zip(*cases, strict=True))
    return list(features(evidence)), dict(zip(("features", "dice", "site", "run", "pair"), columns, strict=True))


def fit(inputs: np.ndarray, dice: np.ndarray) -> np.ndarray:
    """Least squares on log(1 - Dice). The constant then moves so that predictions are means, not medians."""
    weights = np.linalg.lstsq(inputs, np.log(1 - dice))[0]
    weights[0] += np.log(np.mean((1 - dice) / np.exp(inputs @ weights)))
    return weights


if __name__ == "__main__":
    names, cases = collect(Bench.from_command_line(__doc__))
    inputs, dice, site, pair = (cases[name] for name in ("features", "dice", "site", "pair"))
    print({name: round(float(weight), 2) for name, weight in zip(names, fit(inputs[pair], dice[pair]), strict=True)})
    held_out = np.zeros(len(dice))
    for index in range(len(TARGETS)):
        weights = fit(inputs[pair & (site != index)], dice[pair & (site != index)])
        held_out[site == index] = (pair * (1 - np.exp(inputs @ weights)))[site == index]
    row("model", "method", "coverage", "failures among accepted", "normalised AURC", "mean absolute error")
    for number, names in enumerate(RUNS):
        chosen = (cases["run"] == number) & (site < len(TARGETS))
        truth, confidence = dice[chosen], held_out[chosen]
        accepted = confidence >= MIN_CONFIDENCE
        failures = (truth[accepted] < FAILURE_DICE).mean()
        row(*names, accepted.mean(), failures, normalised_aurc(truth, confidence), np.abs(truth - confidence).mean())
