"""What the names of files and folders say, by the conventions of public data sets."""

import re

_LABEL_WORDS = "masks?|labels?|labelstr|labelsts|labelmaps?|segs?|segmentations?|gt|groundtruths?|annotations?|lungs?"
_IMAGE_WORDS = "images?|imgs?|imagestr|imagests|pictures?|radiographs?|xrays?|cxrs?|dicoms?|dcm|pngs?|jpe?gs?|input"
_PLAIN_WORDS = "files|data|raw|manual|ground|truth|all|both"

LABEL_WORD = re.compile(_LABEL_WORDS)
IMAGE_WORD = re.compile(_IMAGE_WORDS)
SIDE_WORD = re.compile("left|right")
SPLIT_WORD = re.compile("train|training|val|valid|validation|test|testing")
OTHER_ORGAN = re.compile("hearts?|clavicles?|ribs?|spine|trachea|infection|lesions?|nodules?|ignore")
_GENERIC_WORD = re.compile("|".join([_LABEL_WORDS, _IMAGE_WORDS, _PLAIN_WORDS, SIDE_WORD.pattern, SPLIT_WORD.pattern]))
_ONE_CASE = re.compile(
    r"(?i:^(patient|pat|pid|subject|subj|sub|case|study|series|exam|ses|visit)([\W_\d]|$)|^(p|pt|pa|s|st|se)[\W_]?\d+$)"
    r"|^[A-Za-z]{0,2}[\W_]?\d{5,}$|^[\d\W_]{3,}$"
)


def words(name: str) -> list[str]:
    """`ManualMask/left_lung` gives manual, mask, left and lung."""
    spaced = re.sub("(?<=[a-z])(?=[A-Z](?![rs]$))", " ", name).casefold().replace("x-ray", "xray")
    return re.findall(r"[^\W_]+", re.sub("(?<![a-z])(left|right)(?=lung|mask)", r"\1 ", spaced))


def is_generic(folder: str) -> bool:
    """Whether it says only what kind of file it holds, as `images`, `train` or `leftMask` do."""
    return all(_GENERIC_WORD.fullmatch(word) for word in words(folder))


def is_one_case(folder: str) -> bool:
    """Whether it is named after a patient, a study or a date, as `patient00012` or `s50414267` are."""
    return bool(_ONE_CASE.search(folder))


def is_named_as_label(file: str) -> bool:
    """Whether it lies in a folder such as `masks`, or ends as `_mask.png` does."""
    *folders, name = file.split("/")
    named = [word for folder in folders if is_generic(folder) for word in words(folder)]
    return any(LABEL_WORD.fullmatch(word) and "lung" not in word for word in named + words(name.partition(".")[0])[-1:])
