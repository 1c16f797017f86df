"""What a class's name says that it is."""

import re
from typing import Literal

from medtta.io.names import words

Kind = Literal["lung", "heart", "anatomy", "finding", "unknown"]
"""The reference knows the first two. Other anatomy is on every film, and a finding may be absent."""

_LUNG = re.compile("(left|right|l|r)?lungs?(fields?)?|lungen?|pulmo(nes|n|ni)?|poumons?|polmon[ei]")
_HEART = re.compile("hearts?|cardiac|cor|herz")
_SAYS_NO_MORE = re.compile(
    r"\d+|masks?|labels?|seg|segmentation|class|channel|foreground|fg|target|object|roi|output|pred|region|area|"
    "fields?|whole|both|and|of|the|left|right|l|r|lt|rt|dexter|sinister|silhouette|shadow|"
    "lobes?|zones?|upper|middle|mid|lower|parenchyma|tissue|normal|healthy|visible"
)
_FINDING = re.compile(
    "(infect|infiltrat|opaci|consolidat|effusion|pneum|nodul|lesion|tumou?r|cancer|carcinom|metasta|atelecta|fibros|"
    "o?edema|emphysem|fractur|calcifi|cavit|abnormal|patholog|diseas|covid|tubercul|h[ae]+mothorax|thicken|hernia|"
    "granulom|cardiomegal|catheter|pacemaker|implant|device|foreign|finding).*|mass(es)?|tb|ggo|ptx|tubes?|wires?"
)
_ANATOMY = re.compile(
    "(clavic|scapul|vertebr|trache|bronch|mediastin|aort|diaphragm|hemidiaphragm|ventric|atri|arter|vessel|airway|"
    "humer|stern|o?esophag|skelet).*|ribs?|spine|hil(us|um|a|ar)|bones?|veins?|carina|liver|stomach|weasand|facies"
)
_CONVENTION = re.compile(r"(including|with|without|excluding|and) (the )?(area )?(behind )?(the )?heart")
_DENIED = re.compile("non|not|outside|ignore")


def kind_of(name: str) -> Kind:
    """`lung nodule` is a finding and `Hilus Pulmonis` is anatomy. A lung's name says nothing else but where it is."""
    telling = _telling_words(name)
    if any(map(_FINDING.fullmatch, telling)):
        return "finding"
    if telling and all(map(_LUNG.fullmatch, telling)):
        return "lung"
    if telling and all(map(_HEART.fullmatch, telling)):
        return "heart"
    return "anatomy" if any(_ANATOMY.fullmatch(it) or _HEART.fullmatch(it) for it in telling) else "unknown"


def says_nothing(name: str) -> bool:
    """As `foreground` or `class 1` do."""
    return not _telling_words(name)


def is_background(name: str) -> bool:
    return name.strip().casefold() in ("background", "bg")


def names_lung(name: str) -> bool:
    """Of a label, whose name may also say who drew it, or when."""
    found = words(name)
    has_lung = any(map(_LUNG.fullmatch, found)) and not any(map(_DENIED.fullmatch, found))
    return has_lung and kind_of(name) in ("lung", "unknown")


def side_of(name: str) -> Literal["right", "left", ""]:
    """The patient's."""
    found = set(words(name))
    is_right, is_left = found & {"right", "r", "rt", "dexter"}, found & {"left", "l", "lt", "sinister"}
    return "" if bool(is_right) == bool(is_left) else "right" if is_right else "left"


def _telling_words(name: str) -> list[str]:
    plain = _CONVENTION.sub("", re.sub(r"\d+", " ", " ".join(words(name))))
    return [word for word in plain.split() if not _SAYS_NO_MORE.fullmatch(word)]
