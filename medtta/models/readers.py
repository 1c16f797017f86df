"""How each of MONAI's readers lays out a radiograph."""

from collections.abc import Mapping
from typing import Any


def conventions_of(reader: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments with which `LoadRadiograph` does as this reader does. An unnamed one is chosen by the file."""
    reader = reader.lower()
    if "itk" in reader:
        return {"columns_first": not options.get("reverse_indexing", False), "affine": "itk"}
    if "pydicom" in reader:
        return {"columns_first": bool(options.get("swap_ij", True)), "affine": "unknown"}
    if "nibabel" in reader or "nrrd" in reader:
        return {"columns_first": True, "affine": "physical"}
    columns_first = "numpy" not in reader and bool(options.get("reverse_indexing", True))
    return {"columns_first": columns_first, "affine": "unknown" if columns_first and not reader else "identity"}
