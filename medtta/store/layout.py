"""Where things lie in a run folder."""

from medtta.io.text import output_stem

INDEX = "store/index.sqlite"
OBJECTS = "store/objects"
BEFORE_REVIEW = "before_review"
"""What the model had put in the folders of what is accepted, once a person has decided."""
CORRECTED = "corrected"
REMOVED = "removed"
RECEIVED = "received"
LABEL_OUTLINES = "previews/_labels"
"""Beside the previews, so that they go wherever report.html is sent. The fact `_label_outlines` may name another."""

PNG, NIFTI, SEG, OVERLAY, PREVIEW, VIEW = ".png", ".nii.gz", ".seg.dcm", ".overlay.dcm", ".jpg", ".view.js"
DICOM = ".dcm"
"""What ends so names a patient."""
IF_ABSTAINED = {"masks": "abstained"} | {
    it: f"abstained_{it}" for it in ("labelmaps", "probabilities", "overlays", "crops")
}
"""The folders of what is accepted, each with its counterpart."""

Output = str
"""One of a radiograph's outputs, as its folder and suffix: `masks.png`, or `previews.view.js`."""
BACKGROUND = f"backgrounds{OVERLAY}"
"""The output that overlays are drawn on. It has no visible copy."""
CROP, UNCROPPED = f"crops{PNG}", f"backgrounds{PNG}"
"""The second has no visible copy either. A correction cuts the crop from it anew."""
SENT_OUTPUTS = (f"masks{SEG}", f"overlays{OVERLAY}")


def folder_of(output: Output) -> str:
    return output.partition(".")[0]


def suffix_of(name: str) -> str:
    return next(suffix for suffix in (PNG, NIFTI, SEG, OVERLAY, PREVIEW, VIEW) if name.endswith(suffix))


def view_name(folder: str, file: str, suffix: str) -> str:
    return f"{folder}/{output_stem(file)}{suffix}"
