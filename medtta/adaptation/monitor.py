"""What `auto` and `input` know of a scanner: running Dice against the reference, and the model's convention."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from medtta.adaptation.base import SAMPLE
from medtta.anatomy.reference import VISIBLE, WHOLE

WINDOW = 12
"""Running means follow about this many of the latest pictures."""
LUNG_LIKE = 0.8
"""A model segments lungs if it reaches this Dice on a quarter of a sample. One lung alone scores about 0.7."""
BEHIND_HEART = 0.5
"""A model that means to include the area behind the heart covers nearly all of it. One that spills covers less."""
DRIFT = 0.03
"""A finished fit is begun again once new pictures agree this much less than those that it learned from."""


class Monitor:
    """`track` makes a tensor part of the adapter's state."""

    def __init__(self, track: Callable[[str, Tensor], Tensor]) -> None:
        self.behind_heart = track("monitor.behind_heart", torch.zeros(2))
        self.count, self.refits, self.source, self.fitted, self.recent = (
            track(f"monitor.{name}", torch.zeros(())) for name in ("count", "refits", "source", "fitted", "recent")
        )
        self._finds_lungs, self._finds_heart = (
            track(name, torch.zeros((), dtype=torch.bool)) for name in ("finds_lungs", "finds_heart")
        )

    @property
    def includes_behind_heart(self) -> bool:
        covered, area = self.behind_heart
        return bool(covered > BEHIND_HEART * area)

    @property
    def convention(self) -> int:
        """The reference's channel of the lungs as the model draws them."""
        return WHOLE if self.includes_behind_heart else VISIBLE

    @property
    def finds_heart(self) -> bool:
        """If its heart is never like the reference's, it may mean something else by the word."""
        return bool(self._finds_heart)

    @property
    def finds_lungs(self) -> bool:
        return bool(self._finds_lungs)

    @property
    def has_drifted(self) -> bool:
        return bool(self.recent < self.fitted - DRIFT)

    def observe(self, count: int, lungs: Sequence[Tensor], hearts: Sequence[Tensor]) -> None:
        """For each picture, the Dice of each candidate's lungs, the source model's first; and of the best heart."""
        self.count += count
        if lungs:
            source, best = torch.tensor([(it[0], it.max()) for it in lungs]).unbind(1)
            self.source.lerp_(source.mean(), self._share(source))
            self.look_for_lungs(best)
        if hearts:
            self._finds_heart |= torch.stack(list(hearts)).quantile(0.75) >= LUNG_LIKE

    def look_for_lungs(self, agreements: Tensor) -> None:
        self._finds_lungs |= agreements.quantile(0.75) >= LUNG_LIKE

    def note_fitted(self, agreements: Tensor) -> None:
        self.fitted.lerp_(agreements.mean(), self._share(agreements) if self.fitted else 1)
        self.recent.copy_(self.fitted)

    def check(self, agreements: Tensor) -> None:
        """One hopeless picture is no change of scanner."""
        self.recent.lerp_(agreements.clamp_min(self.fitted - 4 * DRIFT).mean(), min(len(agreements) / WINDOW, 1))

    def start_again(self) -> None:
        self.refits += 1
        self.count.zero_()
        self.fitted.zero_()

    def _share(self, values: Tensor) -> float:
        return min(len(values) / min(float(self.count), WINDOW), 1)


def pace(count: int) -> float:
    """The share of a schedule that a sample takes. No picture is kept, so small samples need more of them in all."""
    return count / SAMPLE * max(count / SAMPLE, 1 / 3)
