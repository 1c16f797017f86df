"""AdaBN (Li et al., Pattern Recognition 2018): BatchNorm with the target's statistics. No gradients."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from medtta.adaptation.base import SAMPLE, Adapter
from medtta.adaptation.norms import IMAGE, SCANNER, Blend, BlendedNorm, make_adaptable, set_blend
from medtta.settings import AdaBNSettings


class NothingToAdapt(UserWarning):
    """The method has no hold on this network, which therefore runs as it is."""


class AdaBNAdapter(Adapter):
    """Normalises by each image's statistics, the scanner's running average, or a blend with the source's."""

    settings_type = AdaBNSettings
    changes_network = True

    def prepare(self) -> None:
        self.norms = make_adaptable(self.network)
        self.batch_norms = [layer for layer in self.norms if isinstance(layer, BlendedNorm)]
        for name, layer in self.network.named_modules():
            if isinstance(layer, BlendedNorm):
                self.track(f"{name}.scanner", layer.scanner)
        blended = Blend(self.settings.scanner_share, self.settings.image_share)
        self.blend = {"image": IMAGE, "scanner": SCANNER, "blend": blended}[self.settings.statistics]
        set_blend(self.norms, self.blend)
        if missing := self.missing_layers():
            warnings.warn(missing, NothingToAdapt, stacklevel=3)

    def missing_layers(self) -> str:
        return "" if self.batch_norms else "Nothing to adapt: AdaBN needs BatchNorm, and this model shows none."

    def update(self, images: Tensor) -> None:
        with torch.no_grad(), self.averaging(images):
            if self.blend.scanner and self.batch_norms:
                self.forward(images)

    @contextmanager
    def averaging(self, images: Tensor) -> Iterator[None]:
        """While open, a forward pass also moves the scanner's statistics: a plain mean at first, then a running one."""
        self.pictures += len(images)
        momentum = max(self.settings.momentum, len(images) / int(self.pictures))
        set_blend(self.norms, self.blend, momentum if self.blend.scanner and images.isfinite().all() else 0)
        try:
            yield
        finally:
            set_blend(self.norms, self.blend)

    @property
    def wants_more(self) -> bool:
        return bool(self.batch_norms and self.blend.scanner and self.pictures < SAMPLE)

    def summary(self) -> tuple[bool, str]:
        if self.missing_layers() or not (self.blend.image or self.pictures):
            return False, self.missing_layers() or "Not adapted: no frontal chest to learn from."
        learned = f", from {int(self.pictures)} radiographs" if self.blend.scanner else ""
        return True, f"AdaBN with {self.blend}{learned}."
