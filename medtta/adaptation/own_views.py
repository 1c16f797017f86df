"""`auto` for the model that is the reference. It has nothing to learn from itself."""

import torch
from torch import Tensor

from medtta.adaptation.input import InputAdapter
from medtta.adaptation.picture import Picture
from medtta.anatomy.post_processing import post_process
from medtta.anatomy.reference import VISIBLE
from medtta.settings import AutoSettings


class OwnViews(InputAdapter):
    """The reference's two views of a picture are this model's test-time augmentation."""

    settings_type = AutoSettings

    @property
    def fits_input(self) -> bool:
        return False

    def _fit_further(self, pictures: list[Picture]) -> bool:
        return False

    @torch.no_grad()
    def combined(self, picture: Picture, source: Tensor, views: Tensor | None = None) -> Tensor:
        return self.classes.with_mask_logit(source, post_process(picture.anatomy[0, [VISIBLE]])[None])

    def summary(self) -> tuple[bool, str]:
        if not self.pictures:
            return super().summary()
        return True, "Averaged two masks of each radiograph, one from a crop around its lungs. No weight changed."
