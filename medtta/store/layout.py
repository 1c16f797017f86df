"""Where each of a radiograph's files lies in a run folder."""

from medtta.io.text import output_stem

SUFFIXES = {"png": ".png", "nifti": ".nii.gz", "seg": ".seg.dcm", "preview": ".jpg", "view": ".view.js"}
IF_ABSTAINED = {"masks": "abstained", "labelmaps": "abstained_labelmaps", "probabilities": "abstained_probabilities"}
"""The folders of what is accepted, each with its counterpart."""
MASK_FOLDERS = ("masks", "abstained")
LABELMAP_FOLDERS = ("labelmaps", "abstained_labelmaps")
OUTPUT_FOLDERS = (*IF_ABSTAINED, *IF_ABSTAINED.values(), "uncertain", "previews")
BEFORE_REVIEW = "before_review"
"""What the model had put in the folders of what is accepted, once a person has decided."""
LABEL_OUTLINES = "work/labels"
CORRECTED = "corrected"
RECEIVED = "received"
PATH_COLUMNS = ("mask", "labelmap", "probabilities")
"""The columns of results.csv whose files move with the verdict."""


def output_name(folder: str, file: str, kind: str) -> str:
    return f"{folder}/{output_stem(file)}{SUFFIXES[kind]}"


def folder_for(accepted_folder: str, accepted: bool) -> str:
    return accepted_folder if accepted else IF_ABSTAINED[accepted_folder]


def folder_of(name: str) -> str:
    return name.partition("/")[0]


def moved(name: str, accepted: bool) -> str:
    """Where an output belongs under this verdict."""
    folder, slash, rest = name.partition("/")
    pair = next((it for it in IF_ABSTAINED.items() if folder in it), (folder, folder))
    return pair[not accepted] + slash + rest
