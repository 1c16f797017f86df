"""Several predictions of one picture as one, weighted by how well each agrees with the reference."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean

from torch import Tensor

from medtta.adaptation.input_loss import doubt
from medtta.adaptation.monitor import Monitor
from medtta.adaptation.pseudo_labels import behind_heart_evidence
from medtta.anatomy.organs import heart_of, whole_mask, with_organs
from medtta.anatomy.post_processing import post_process
from medtta.anatomy.reference import HEART
from medtta.imaging.dice import dice
from medtta.models.outputs import OutputClasses

RIGHT = 0.962
"""Lungs that agree this well with the reference's, in Dice, are as right as the reference can tell."""
TEMPERATURE = 0.01
"""A prediction that agrees this much less with the reference weighs e times less."""
SURE = 8.0
"""A logit beyond this is no surer."""


@dataclass(frozen=True)
class Weighing:
    """`candidates` are the logits of one picture, the source model's first. `anatomy` is the reference's."""

    classes: OutputClasses
    monitor: Monitor

    def lung_agreements(self, candidates: Tensor, anatomy: Tensor) -> Tensor:
        return dice(whole_mask(self.classes, candidates, anatomy) > 0, anatomy[:, [self.monitor.convention]] > 0)[:, 0]

    def observe(self, pictures: Iterable[tuple[Tensor, Tensor]]) -> float:
        """Tell the monitor how the model does, from each picture's candidates and anatomy.

        Returns:
            The mean agreement of the best candidate's lungs; 1 for a model without them.
        """
        count, lungs, hearts = 0, [], []
        for candidates, anatomy in pictures:
            count += 1
            if self.classes.has_lungs:
                masks = whole_mask(self.classes, candidates, anatomy) > 0
                self.monitor.behind_heart += behind_heart_evidence(masks, anatomy).cpu()
                lungs.append(self.lung_agreements(candidates, anatomy).cpu())
            if heart := heart_of(self.classes):
                masks = self.classes.logit_of(candidates, [heart.channel]) > 0
                hearts.append(dice(masks, anatomy[:, [HEART]] > 0).max().cpu())
        self.monitor.observe(count, lungs, hearts)
        return fmean(float(it.max()) for it in lungs) if lungs else 1

    def fitness(self, logits: Tensor, anatomy: Tensor) -> Tensor:
        """The lungs' agreement, less the model's doubt of its other anatomy."""
        steady = [it.channel for it in self.classes.structures if it.kind == "anatomy"]
        agreement = self.lung_agreements(logits, anatomy)[0] if self.classes.has_lungs else 1
        return agreement - doubt(self.classes.probabilities(logits)[:, steady])

    def is_right(self, source: Tensor, anatomy: Tensor) -> bool:
        """Whether the source model's lungs need no help, on this scanner and on this picture."""
        return bool(self.monitor.source >= RIGHT and self.lung_agreements(source, anatomy)[0] >= RIGHT)

    def combined(self, candidates: Tensor, others: Tensor, anatomy: Tensor, heart_say: float = 0) -> Tensor:
        """The candidates' lungs, and every other class from `others`. `heart_say` is the reference's on the heart."""
        lungs = heart = None
        if self.monitor.finds_lungs:
            chosen = candidates[:1] if self.is_right(candidates[:1], anatomy) else candidates
            weights = (self.lung_agreements(chosen, anatomy) / TEMPERATURE).softmax(0)[:, None, None, None]
            lungs = post_process((weights * whole_mask(self.classes, chosen, anatomy).sigmoid()).sum(0).logit(1e-7))[
                None
            ]
        if heart_say and self.monitor.finds_heart and (own := heart_of(self.classes)):
            drawn = self.classes.logit_of(others, [own.channel]).clamp(-SURE, SURE)
            heart = drawn.lerp(anatomy[:, [HEART]].clamp(-SURE, SURE), heart_say)
        return others if lungs is None and heart is None else with_organs(self.classes, others, lungs, heart)
