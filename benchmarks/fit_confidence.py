"""Fit the weights in medtta.anatomy.lung_confidence.py, which give the reference's own error. Hannover is held out."""

import numpy as np
import torch
from common import SITES, Bench, row
from scipy.optimize import nnls
from torch.nn import functional as F

from medtta.anatomy.lung_confidence import Weights
from medtta.anatomy.lung_evidence import gather_evidence
from medtta.anatomy.post_processing import post_process
from medtta.anatomy.reference import VISIBLE, load_reference
from medtta.evaluation.measures import normalised_aurc
from medtta.imaging.dice import dice

HELD_OUT = "hannover"


def measure(bench: Bench, site: str) -> np.ndarray:
    """For each radiograph: 1, the instability, the doubt, and last the true error."""
    cases = []
    for pixels, lungs, scored in bench.films(site):
        examination = load_reference().examine(torch.from_numpy(pixels)[None])
        logit = post_process(examination.logits[[VISIBLE]])
        evidence = gather_evidence(logit, examination)
        mask = F.interpolate(logit[None], lungs.shape, mode="bilinear")[0, 0].numpy() > 0
        cases.append((1, evidence.instability, evidence.doubt, 1 - dice(mask & scored, lungs & scored)))
    return np.array(cases)


if __name__ == "__main__":
    bench = Bench.from_command_line(__doc__)
    sites = {site: measure(bench, site) for site in SITES}
    fitted = np.concatenate([cases for site, cases in sites.items() if site != HELD_OUT])
    weights = nnls(fitted[:, :-1], fitted[:, -1])[0]
    print(Weights(*weights.round(3).tolist()))
    row("site", "Dice", "expected", "mean absolute error", "normalised AURC")
    for site, cases in sites.items():
        truth, expected = 1 - cases[:, -1], 1 - cases[:, :-1] @ weights
        row(site, truth.mean(), expected.mean(), np.abs(truth - expected).mean(), normalised_aurc(truth, expected))
