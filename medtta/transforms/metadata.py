"""Reading MONAI's metadata, which a batch holds as one list or tensor a key."""

from typing import Any

from torch import Tensor


def each_image(images: Tensor, key: str, default: Any, batched: bool = True) -> list[Any]:
    """The value of `key` for each image of a batch, or for the one image."""
    value = getattr(images, "meta", {}).get(key, default)
    value = value.tolist() if isinstance(value, Tensor) else value
    return list(value) if isinstance(value, list | tuple) else [value] * (len(images) if batched else 1)
