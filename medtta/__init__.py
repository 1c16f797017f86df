"""Adapt a chest X-ray segmentation model to a new hospital's scanners, without labels."""

import os

import lazy_loader

__version__ = "0.2.0"

# onnxruntime reads this when it is first imported, which MONAI may do.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# __init__.pyi lists the names. Each is imported when first used, because PyTorch and MONAI take seconds.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
