"""A radiograph made ready for the runner."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from medtta.adaptation.base import fingerprint
from medtta.anatomy.reference import Examination, Reference
from medtta.anatomy.view_check import Pose
from medtta.imaging.geometry import onto_input
from medtta.imaging.turns import Turn
from medtta.io.grid import Spacing
from medtta.models.preprocessing import Preprocessing

WRONG_SIDE = 0.02
"""How far to the picture's left of the lungs' middle the heart must lie, as a share of their width, to be noted."""
SIDES_NOTE = "the heart lies on the wrong side (a mirrored film, or dextrocardia), so right and left can't be trusted"


@dataclass(frozen=True, eq=False)
class Case:
    image: Tensor
    """The network's upright input, (C, H, W), on its device."""
    placement: np.ndarray
    """Where `image` lies on `picture`."""
    examination: Examination
    correction: Pose = Pose()
    """What made `picture` of the file's pixels."""
    contradicts_header: bool = False
    """Its header says that it is a mirror image, and its heart says otherwise."""

    @classmethod
    def of_radiograph(
        cls,
        pixels: np.ndarray,
        preprocessing: Preprocessing,
        reference: Reference,
        spacing: Spacing | None = None,
        may_correct: bool = True,
        is_mirrored: bool = False,
    ) -> Case:
        """From grey values of 0 to 255, rows first."""
        examination, pose, spacing = put_right(pixels, reference, spacing, may_correct, is_mirrored)
        image, placement = preprocessing(examination.picture[0].numpy(), spacing)
        return cls(
            image.nan_to_num().to(reference.device), placement, examination, pose, is_mirrored and pose.turn == Turn()
        )

    @classmethod
    def of_input(cls, image: Tensor, reference: Reference) -> Case:
        """From an upright input that the caller has preprocessed."""
        return cls(image, np.eye(3), reference.examine(image[:1].cpu()))

    @property
    def picture(self) -> Tensor:
        """The upright radiograph, (1, H, W), of any size and range. Masks and verdicts are about this."""
        return self.examination.picture

    @property
    def has_heart_on_wrong_side(self) -> bool:
        return not self.examination.refusal and (self.contradicts_header or self.examination.heart_offset < -WRONG_SIDE)

    @property
    def note(self) -> str:
        return "; ".join(filter(None, [self.correction.note, SIDES_NOTE * self.has_heart_on_wrong_side]))

    def anatomy(self, both_views: bool) -> Tensor:
        """The reference's logits on the grid of `image`."""
        return self._on_input(self.examination.logits) if both_views else self._first_view

    @cached_property
    def _first_view(self) -> Tensor:
        return self._on_input(self.examination.first_view)

    def _on_input(self, logits: Tensor) -> Tensor:
        return onto_input(logits[None], self.placement, self.image.shape[-2:])[0].to(self.image.device)

    @cached_property
    def fingerprint(self) -> int:
        return fingerprint(self.image)


def put_right(
    pixels: np.ndarray, reference: Reference, spacing: Spacing | None, may_correct: bool, is_mirrored: bool
) -> tuple[Examination, Pose, Spacing | None]:
    """A chest that is surely turned or a negative is put right.

    So is one that `is_mirrored` by its header, if its heart agrees: some devices write that of every PA film.
    """
    examination, pose = reference.examine(torch.from_numpy(pixels)[None]), Pose()
    if may_correct and (corrected := _corrected(examination, reference)):
        pose, examination = corrected
    if is_mirrored and pose.turn == Turn() and examination.heart_offset < 0:
        pose, examination = _mirrored(pose, examination, reference)
    return examination, pose, (spacing[1], spacing[0]) if spacing and pose.turn.transpose else spacing


def _corrected(stored: Examination, reference: Reference) -> tuple[Pose, Examination] | None:
    if (pose := stored.view.correction) is None:
        return None
    examination = reference.examine(pose.put_right(stored.picture).contiguous())
    if examination.view.refusal(header_disagrees=True):
        return None
    if pose.turn != Pose().turn and examination.heart_offset < 0:  # A turn and a flip differ only in the heart's side.
        return _mirrored(pose, examination, reference)
    return pose, examination


def _mirrored(pose: Pose, examination: Examination, reference: Reference) -> tuple[Pose, Examination]:
    return replace(pose, turn=pose.turn.mirrored()), reference.examine(examination.picture.flip(-1))
