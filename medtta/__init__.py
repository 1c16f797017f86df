"""Adapt a lung segmentation model to a new hospital's scanners, without labels."""

import importlib
from typing import Any

__version__ = "0.1.0"

# Names are imported when first used, because PyTorch and MONAI take seconds and most commands need neither.
_MODULES = {
    "abstention.calibration": ["Calibration", "calibrate"],
    "adaptation.adabn": ["AdaBNAdapter"],
    "adaptation.auto": ["AutoAdapter"],
    "adaptation.inferer": ["AdaptiveInferer"],
    "adaptation.itta": ["ITTAAdapter"],
    "adaptation.sar": ["SARAdapter"],
    "adaptation.tent": ["EntropyAdapter"],
    "errors": ["MedttaError"],
    "evaluation.compare": ["Comparison", "compare"],
    "evaluation.evaluate": ["Evaluation", "evaluate"],
    "evaluation.metric": ["ScannerDice"],
    "networks.loading": ["load_model"],
    "networks.tig_unet": ["TIGUNetPlusPlus"],
    "pipeline.adapt": ["adapt"],
    "pipeline.results": ["Run", "flagged", "open_run"],
    "pipeline.scan": ["Scan", "scan"],
    "pipeline.state_folder": ["list_state", "reset_state"],
    "settings": ["Settings"],
    "synthetic.demo": ["demo"],
    "training.train": ["Training", "train"],
    "transforms.abstain": ["Abstain", "Abstaind"],
    "transforms.guide": ["AddThresholdGuide", "AddThresholdGuided"],
    "transforms.load": ["LoadRadiograph", "LoadRadiographd"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'medtta' has no attribute {name!r}")
    return getattr(importlib.import_module(f"medtta.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
