"""A model's own preprocessing, followed step by step so that its masks can be put back on the radiograph."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from monai import transforms
from monai.data import MetaTensor, PILReader
from torch import Tensor
from torch.nn import functional as F

from medtta.errors import MedttaError
from medtta.imaging.geometry import to_unit_square
from medtta.imaging.turns import TURNS, Turn, nearest_turn
from medtta.io.grid import Spacing
from medtta.io.shrink import Shrink
from medtta.models.outputs import plain_tensor
from medtta.models.readers import conventions_of
from medtta.transforms.load import LoadRadiograph, LoadRadiographd, loader_affine
from medtta.transforms.nnunet import ResampleToPland

Step = Callable[[Any], Any]

PROBE_SHAPE = (480, 400)
PROBE_SPACING = (0.85, 0.85)
_LOADERS = (transforms.LoadImage, transforms.LoadImaged, LoadRadiograph, LoadRadiographd)
# The picture arrives as (channel, H, W), so steps that only get a loader's output into that shape have no work.
_SHAPING = ("EnsureChannelFirst", "AsChannelFirst", "AddChannel", "SqueezeDim", "ToDevice")
_SCALE_FREE = (
    *("EnsureType", "ToTensor", "CastToType", "RepeatChannel", "Flip", "Rotate90", "Transpose", "Orientation"),
    *("ScaleIntensity", "ScaleIntensityRange", "ScaleIntensityRangePercentiles", "NormalizeIntensity"),
)


class Preprocessing:
    """Turns a radiograph into the network's input, laid upright.

    Args:
        transform: a `Compose` of array or dictionary transforms, or any callable on a (channel, H, W) tensor.
        channels: how many times the loader repeats the grey channel.
        value_range: what the loader gives for black and white.
        affine: the kind that the loader gives, as for `LoadRadiograph`; by default its reader's.
    """

    def __init__(
        self,
        transform: Step | Sequence[Step],
        channels: int,
        value_range: tuple[float, float],
        affine: str | None = None,
    ) -> None:
        steps = [_as_followed(step) for step in transforms.Compose(transform).flatten().transforms]
        loader = next((step for step in steps if isinstance(step, _LOADERS)), None)
        self.key = next((step.keys[0] for step in steps if isinstance(step, transforms.MapTransform)), "image")
        conventions = _conventions(loader)
        self.loaded, self.affine = Turn(conventions["columns_first"]), affine or conventions["affine"]
        self.channels, self.value_range = channels, value_range
        self.steps = [step for step in steps if not isinstance(step, _LOADERS) and _kind(step) not in _SHAPING]
        self.kinds = [_kind(step) for step in self.steps]
        self.shrink = self._shrink()
        self.untracked: dict[int, Turn] = {}
        self.turn = Turn()
        self.turn = nearest_turn(self(_landmarks(), PROBE_SPACING, probing=True)[1])

    def __call__(
        self, pixels: np.ndarray, spacing: Spacing | None = None, probing: bool = False
    ) -> tuple[Tensor, np.ndarray]:
        """The upright (channel, H, W) input, and its placement on the radiograph."""
        black, white = self.value_range
        loaded = self.loaded.apply(torch.from_numpy(pixels) * ((white - black) / 255) + black)
        affine = loader_affine(self.affine, self.loaded.transpose, spacing)
        image, placement = MetaTensor(loaded.repeat(self.channels, 1, 1), affine=affine), self.loaded.placement
        for index, step in enumerate(self.steps):
            affine, before = image.affine.numpy().copy(), plain_tensor(image).clone() if probing else image
            image = step({self.key: image})[self.key] if isinstance(step, transforms.MapTransform) else step(image)
            image = image if isinstance(image, MetaTensor) else MetaTensor(torch.as_tensor(image))
            if image.ndim != 3:
                raise MedttaError(f"preprocessing step {_kind(step)} gives shape {tuple(image.shape)}, not (C, H, W)")
            if isinstance(step, transforms.LazyTrait):  # MONAI's spatial transforms, which keep the affine true.
                moved = np.linalg.solve(affine, image.affine.numpy())[np.ix_([0, 1, -1], [0, 1, -1])]
                placement = (
                    placement @ to_unit_square(before.shape) @ moved @ np.linalg.inv(to_unit_square(image.shape))
                )
            elif probing and not _only_changes_values(step):
                self.untracked[index] = _observed_turn(before, plain_tensor(image), step)
            if index in self.untracked:
                placement = placement @ self.untracked[index].placement
        return self.turn.undo(plain_tensor(image).float()).contiguous(), placement @ np.linalg.inv(self.turn.placement)

    def with_value_range(self, value_range: tuple[float, float]) -> Preprocessing:
        other = copy.copy(self)
        other.value_range = value_range
        return other

    def _shrink(self) -> Shrink:
        """Shrinking while decoding is safe only if the first step that counts pixels is a resize."""
        if planned := next((step for step in self.steps if isinstance(step, ResampleToPland)), None):
            return Shrink(planned.min_side)
        first = next((step for step in self.steps if _kind(step) not in _SCALE_FREE), None)
        if _kind(first) != "Resize":
            return Shrink()
        size = np.atleast_1d(getattr(first, "resizer", first).spatial_size)  # type: ignore[union-attr]
        return Shrink.for_model(int(size.max())) if size.min() > 0 else Shrink()


def _kind(step: Any) -> str:
    name = getattr(step, "__name__", type(step).__name__)
    return name.removesuffix("d") if isinstance(step, transforms.MapTransform) else name


def _as_followed(step: Any) -> Step:
    if isinstance(step, transforms.Randomizable):
        raise MedttaError(f"preprocessing step {_kind(step)} is random; give the steps used for inference")
    step = copy.deepcopy(step)
    if isinstance(step, transforms.MapTransform):
        step.allow_missing_keys = True  # There is no label.
    if isinstance(step, transforms.LazyTrait):
        step.lazy = False
    return step


def _conventions(loader: Any) -> dict[str, Any]:
    """The loader's axis order and kind of affine."""
    if loader is None:
        return {"columns_first": False, "affine": "identity"}
    if isinstance(loader, LoadRadiograph | LoadRadiographd):
        return vars(getattr(loader, "transform", loader))
    loader = getattr(loader, "_loader", loader)
    reader = next(it for it in reversed(loader.readers) if not loader.auto_select or it.verify_suffix("chest.png"))
    is_chosen_by_file = loader.auto_select and isinstance(reader, PILReader)
    return conventions_of("" if is_chosen_by_file else type(reader).__name__, vars(reader))


def _only_changes_values(step: Step) -> bool:
    return type(step).__module__.startswith(("monai.transforms.intensity", "medtta.transforms"))


def _landmarks() -> np.ndarray:
    """Random blobs, which match themselves only when nothing has moved."""
    blobs = torch.rand(1, 1, 14, 14, generator=torch.Generator().manual_seed(0))
    return 255 * F.interpolate(blobs, PROBE_SHAPE, mode="bilinear")[0, 0].numpy()


def _observed_turn(before: Tensor, after: Tensor, step: Step) -> Turn:
    """What a step that keeps no affine does to a picture. It may resize, flip and transpose, but not crop or pad."""
    first, second = (F.adaptive_avg_pool2d(image[:1].float(), 48) for image in (before, after))
    likeness = [
        torch.corrcoef(torch.stack([turn.apply(first).flatten(), second.flatten()]))[0, 1].abs() for turn in TURNS
    ]
    if not max(likeness) > 0.9:
        raise MedttaError(
            f"can't tell where preprocessing step {_kind(step)} moves pixels, so masks can't be put back; "
            "crop, pad and rotate with MONAI's transforms"
        )
    return TURNS[int(np.argmax(likeness))]
