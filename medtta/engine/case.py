"""A radiograph made ready for the engine."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from medtta.adaptation.base import fingerprint
from medtta.anatomy.reference import Findings, Reference
from medtta.anatomy.view_check import Pose
from medtta.io.grid import Spacing
from medtta.models.preprocessing import Preprocessing


@dataclass(frozen=True)
class Case:
    picture: Tensor
    """The upright radiograph, (1, H, W), of any size and range. Masks and verdicts are about this."""
    image: Tensor
    """The network's upright input, (C, H, W), on its device."""
    placement: np.ndarray
    """Where `image` lies on `picture`."""
    findings: Findings
    correction: Pose = Pose()
    """What made `picture` of the file's pixels."""

    @classmethod
    def of_radiograph(
        cls,
        pixels: np.ndarray,
        preprocessing: Preprocessing,
        reference: Reference,
        spacing: Spacing | None = None,
        may_correct: bool = True,
    ) -> "Case":
        """From grey values of 0 to 255, rows first. A chest that is surely turned or a negative is put right."""
        picture = torch.from_numpy(pixels)[None]
        findings, pose = reference.examine(picture), Pose()
        if may_correct and (corrected := _corrected(picture, findings, reference)):
            pose, picture, findings = corrected
        spacing = (spacing[1], spacing[0]) if spacing and pose.turn.transpose else spacing
        image, placement = preprocessing(picture[0].numpy(), spacing)
        return cls(picture, image.nan_to_num().to(reference.device), placement, findings, pose)

    @classmethod
    def of_input(cls, image: Tensor, reference: Reference) -> "Case":
        """From an upright input that the caller has preprocessed."""
        picture = image[:1].detach().float().cpu()
        return cls(picture, image, np.eye(3), reference.examine(picture))

    @cached_property
    def fingerprint(self) -> int:
        return fingerprint(self.image)


def _corrected(picture: Tensor, findings: Findings, reference: Reference) -> tuple[Pose, Tensor, Findings] | None:
    if (pose := findings.view.correction) is None:
        return None
    findings = reference.examine(pose.put_right(picture).contiguous())
    if findings.view.refusal(header_disagrees=True):
        return None
    if pose.turn != Pose().turn and findings.is_mirrored:  # A turn and a flip differ only in the heart's side.
        pose = replace(pose, turn=pose.turn.mirrored())
        findings = reference.examine(pose.put_right(picture).contiguous())
    return pose, pose.put_right(picture).contiguous(), findings
