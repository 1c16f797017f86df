"""The one place where logits get their verdict, whichever way they came in."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from medtta.abstention.confidence import trust_in
from medtta.abstention.trust import Rule, Trust, Verdict, verdict_on
from medtta.anatomy.assessment import Assessed, assess
from medtta.anatomy.lung_evidence import on_grid
from medtta.anatomy.organs import layers
from medtta.engine.case import Case
from medtta.imaging.entropy import UNCERTAIN_LOGIT, entropy_of_logit
from medtta.imaging.geometry import onto_picture
from medtta.models.outputs import OutputClasses


@dataclass(frozen=True)
class Judged:
    layers: Tensor
    """(1 + structures, H, W) logits of any size that cover the case's picture: the mask's, then each structure's."""
    assessed: Assessed
    trusts: dict[str, Trust]
    verdict: Verdict

    @property
    def mean_entropy(self) -> float:
        return float(entropy_of_logit(on_grid(self.layers[:1])).mean())

    @property
    def reliable_ratio(self) -> float:
        return float((on_grid(self.layers[:1]).abs() >= UNCERTAIN_LOGIT).float().mean())


@dataclass(frozen=True)
class Judge:
    classes: OutputClasses
    rule: Rule
    takes_all_views: bool = False
    """Otherwise the reference's second view is spared where its first settles the matter."""

    def __call__(self, case: Case, own: Tensor, instability: Mapping[str, float]) -> Judged:
        """`own` are the `layers_of` one prediction."""
        placed = onto_picture(own.cpu(), case.placement, case.picture.shape[-2:])[0]
        assessed = assess(self.classes, placed, case.examination, instability, self.takes_all_views)
        trusts = {name: trust_in(it) for name, it in assessed.classes.items()}
        return Judged(placed, assessed, trusts, verdict_on(trusts, self.rule))


def layers_of(classes: OutputClasses, case: Case, logits: Tensor) -> Tensor:
    """`organs.layers` of a batch of logits of one case."""
    return layers(classes, logits, case.anatomy(both_views=False)[None] if classes.overlying else logits)
