"""Which parts of a bundle's configuration can be built without running the bundle's own Python."""

import inspect
import re
from typing import Any

from monai import inferers, transforms
from monai.networks import nets

from medtta.errors import MedttaError
from medtta.models.config import Unresolved, kind_of
from medtta.networks.dino import DinoSegmenter
from medtta.networks.nnunet import EvenWindows, NnUNet
from medtta.networks.reference import ReferenceNetwork
from medtta.networks.tig_unet import TIGUNetPlusPlus
from medtta.transforms.clahe import Clahe, Clahed
from medtta.transforms.guide import AddThresholdGuide, AddThresholdGuided
from medtta.transforms.load import LoadRadiograph, LoadRadiographd
from medtta.transforms.nnunet import NormalizeExposedd, ResampleToPland

# None of these imports by name, calls what its configuration names, or touches a file or the network.
_NETWORKS = """
    AHNet AttentionUnet AutoEncoder BasicUNet BasicUNetPlusPlus DynUNet FlexibleUNet HighResNet MedNeXt Quicknat
    SegResNet SegResNetDS SegResNetVAE SwinUNETR UNet UNETR VNet
"""
_TRANSFORMS = """
    Activations AdjustContrast Affine AsChannelLast AsDiscrete BorderPad CastToType CenterScaleCrop CenterSpatialCrop
    ClipIntensityPercentiles CropForeground DivisiblePad EnsureChannelFirst EnsureType Flip FromMetaTensor
    GaussianSharpen GaussianSmooth HistogramNormalize Identity LabelToMask MapLabelValue MedianSmooth
    NormalizeIntensity Orientation RemoveRepeatedChannel RepeatChannel Resize ResizeWithPadOrCrop Rotate Rotate90
    ScaleIntensity ScaleIntensityFixedMean ScaleIntensityRange ScaleIntensityRangePercentiles ShiftIntensity Spacing
    SpatialCrop SpatialPad SqueezeDim StdShiftIntensity ThresholdIntensity ToDevice ToNumpy ToTensor Transpose Zoom
    CopyItems DeleteItems SelectItems ConcatItems
"""
_OURS = (
    AddThresholdGuide,
    AddThresholdGuided,
    Clahe,
    Clahed,
    LoadRadiograph,
    LoadRadiographd,
    NormalizeExposedd,
    ResampleToPland,
    EvenWindows,
    NnUNet,
    DinoSegmenter,
    ReferenceNetwork,
    TIGUNetPlusPlus,
)
_ALLOWED = {
    *(getattr(nets, name) for name in _NETWORKS.split()),
    *(getattr(transforms, name + ending, None) for name in _TRANSFORMS.split() for ending in ("", "d")),
    transforms.Compose,
    inferers.SlidingWindowInferer,
    inferers.SlidingWindowInfererAdapt,
} - {None}
_LOADERS = ("LoadImaged", "LoadImageD", "LoadImageDict", "LoadImage")


class NeedsTrust(MedttaError):
    def __init__(self, what: str) -> None:
        super().__init__(f"this bundle would run Python of its own ({what[:80]}); add --trust-model if you trust it")


def is_loader(item: Any) -> bool:
    return kind_of(item) in _LOADERS


def harmless(item: Any) -> Any:
    """A resolved item, with each class given by its full name.

    Raises:
        NeedsTrust: if it holds an expression, or names anything that isn't listed here.
    """
    if isinstance(item, Unresolved) or (isinstance(item, str) and item.startswith(("$", "@", "%"))):
        raise NeedsTrust(f"the {'expression' if item.startswith('$') else 'reference'} {item}")
    if isinstance(item, list | tuple):
        return [harmless(part) for part in item]
    if not isinstance(item, dict):
        return item
    if special := [key for key in item if re.fullmatch("_.*_", str(key)) and key != "_target_"]:
        raise NeedsTrust(f"{special[0]} of {item.get('_target_', 'an item')}")
    if is_loader(item):  # A loader is only read, never built.
        return item
    built = {key: harmless(part) for key, part in item.items()}
    if "_target_" not in built:
        return built
    kind = _allowed_class(str(built["_target_"]))
    downloads = "pretrained" in inspect.signature(kind).parameters  # To no end: the bundle has its weights.
    return built | {"_target_": f"{kind.__module__}.{kind.__name__}"} | ({"pretrained": False} if downloads else {})


def _allowed_class(target: str) -> type:
    package, name = target.partition(".")[0] if "." in target else "monai", target.rpartition(".")[2]
    found: list[Any] = [it for it in _OURS if it.__name__ == name] if package == "medtta" else []
    if package == "monai":
        candidates = (getattr(home, name, None) for home in (nets, transforms, inferers))
        found = [it for it in candidates if isinstance(it, type) and it in _ALLOWED]
    if not found:
        raise NeedsTrust(target)
    return found[0]
