"""Writing a drawn picture as DICOM."""

from pathlib import Path
from typing import Any

import numpy as np
from pydicom import Dataset, FileMetaDataset, uid


def synthetic_dicom(picture: np.ndarray, name: str, *, bits: int = 12, inverted: bool = False, **tags: Any) -> Dataset:
    """An uncompressed DX of `picture`, which runs from 0 to 1. UIDs follow from `name`; `tags` override the rest."""
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    dataset.SOPClassUID = uid.DigitalXRayImageStorageForPresentation
    for keyword in ("SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID"):
        setattr(dataset, keyword, uid.generate_uid(entropy_srcs=["medtta synthetic", name, keyword]))
    dataset.PatientName, dataset.PatientID = "SYNTHETIC^PHANTOM", f"SYN{dataset.StudyInstanceUID[-8:]}"
    dataset.Modality, dataset.Manufacturer, dataset.ImageComments = "DX", "Synthetic", "Drawn by medtta; not a person"
    dataset.ImagerPixelSpacing = [round(400 / max(picture.shape), 4)] * 2
    stored = np.rint((1 - picture if inverted else picture).clip(0, 1) * (2**bits - 1)).astype(
        "u1" if bits == 8 else "u2"
    )
    dataset.set_pixel_data(stored, "MONOCHROME1" if inverted else "MONOCHROME2", bits, generate_instance_uid=False)
    dataset.WindowCenter, dataset.WindowWidth = 2 ** (bits - 1), 2**bits
    for keyword, value in tags.items():
        setattr(dataset, keyword, value)
    return dataset


def save(dataset: Dataset, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
