"""`evaluate --by`: which group each radiograph is in, and whether a group fares clearly worse."""

import difflib
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import lru_cache
from pathlib import Path

import numpy as np
from pydicom import Dataset
from pydicom.datadict import dictionary_VR, keyword_dict, keyword_for_tag
from scipy.special import stdtr

from medtta.errors import MedttaError
from medtta.evaluation.scoring import Score, Scored
from medtta.evaluation.summaries import Figure, ScannerScore, summarise
from medtta.io.dicom_header import text
from medtta.io.headers import header_of
from medtta.io.scanner_table import read_column
from medtta.io.text import printable

UNKNOWN = "unknown"
AGE_BANDS = {"under 18": 0, "18 to 39": 18, "40 to 59": 40, "60 to 79": 60, "80 or more": 80}
USUAL = ("age", "PatientSex", "ViewPosition", "Manufacturer", "InstitutionName", "Modality", "KVP")
MOST_GROUPS = 200
LEVEL, GAP, FEWEST = 0.05, 0.01, 5
"""A group is clearly worse by a one-sided Welch test at this level, shared among all tests; and by this much Dice."""
_NAMES_A_PATIENT = re.compile(
    r"(Other)?Patient(ID|IDs|Birth.*|Address|Tele.*|Comments)|AccessionNumber|AdmissionID|StudyID|MedicalRecordLocator"
    r"|.*InstanceUID|.*Comments"
)

Grouping = Callable[[str, Callable[[], Dataset]], str]
"""From a file's name and its header, to its value."""


@dataclass(frozen=True)
class Group:
    """A row of evaluation_groups.csv."""

    tag: str
    value: str
    score: ScannerScore
    clearly_worse: str
    """In what, if anything: `dice`, or classes."""


def groupings(by: Sequence[str], files: Sequence[str]) -> dict[str, Grouping]:
    """By each one's title. Raises `MedttaError` for a name that is none."""
    return dict(_grouping(it, files) for it in by)


def _grouping(name: str, files: Sequence[str]) -> tuple[str, Grouping]:
    table, _, column = name.rpartition(":")
    if table.lower().endswith((".csv", ".tsv", ".txt")):
        values = read_column(Path(table), column, files)
        return column, lambda file, _: values.get(file, "")
    if name.casefold() in ("age", "age band", "patientage"):
        return name, lambda _, header: _age_band(header())
    keywords = {it.casefold(): it for it in keyword_dict}
    keyword = keyword_for_tag(name) if re.fullmatch("[0-9A-Fa-f]{8}", name) else keywords.get(name.casefold())
    if not keyword or dictionary_VR(keyword) in ("SQ", "OB", "OW", "OB or OW", "UN"):
        close = [keywords[it] for it in difflib.get_close_matches(name.casefold(), keywords, 3, 0.75)]
        raise MedttaError(
            f"can't group by {name!r}. Choose a DICOM keyword that holds text or numbers, `age`, or a column of your "
            f"table as FILE.csv:COLUMN. For example: {', '.join(dict.fromkeys([*close, *USUAL]))}"
        )
    if not (_NAMES_A_PATIENT.fullmatch(keyword) or dictionary_VR(keyword) == "PN"):
        return keyword, lambda _, header: text(header(), keyword)
    numbers: dict[str, int] = {}  # Reports name nobody.
    return (
        keyword,
        lambda _, header: (it := text(header(), keyword)) and f"no. {numbers.setdefault(it, len(numbers) + 1)}",
    )


def _age_band(header: Dataset) -> str:
    years = None
    if stated := re.fullmatch(r"(\d+) ?([DWMY]?)", text(header, "PatientAge").upper()):
        years = int(stated[1]) / {"D": 365, "W": 52, "M": 12}.get(stated[2], 1)
    else:
        with suppress(ValueError):
            born, taken = (date.fromisoformat(text(header, it)) for it in ("PatientBirthDate", "StudyDate"))
            years = taken.year - born.year - ((taken.month, taken.day) < (born.month, born.day))
    return next((band for band, first in reversed(AGE_BANDS.items()) if years is not None and years >= first), "")


def groups_of(scored: Scored, root: Path, by: dict[str, Grouping]) -> Iterator[Group]:
    members: dict[str, dict[str, list[Score]]] = {tag: defaultdict(list) for tag in by}
    spelt: dict[tuple[str, str], str] = {}
    for score in scored.scores if by else ():
        header = lru_cache(lambda file=score.file: header_of(root / file))
        for tag, grouping in by.items():
            value = printable(grouping(score.file, header).strip()) or UNKNOWN
            members[tag][spelt.setdefault((tag, value.casefold()), value)].append(score)
    figures: dict[str, Figure] = {"dice": lambda it: it.dice}
    figures |= {
        name: lambda it, name=name: it.classes.get(name) for name, kind in scored.kinds.items() if kind != "lung"
    }
    level = LEVEL / max(len(figures) * sum(len(it) >= FEWEST for each in members.values() for it in each.values()), 1)
    for tag, groups in members.items():
        if len(groups) > MOST_GROUPS:
            raise MedttaError(f"{tag} has {len(groups)} values, which is past the limit of {MOST_GROUPS} groups")
        for value in sorted(groups, key=lambda it: (it == UNKNOWN, AGE_BANDS.get(it, 0), it)):
            rest = [it for other, scores in groups.items() if other != value for it in scores]
            worse = [
                name
                for name, figure in figures.items()
                if is_worse(_values(groups[value], figure), _values(rest, figure), level)
            ]
            yield Group(tag, value, summarise("all", groups[value], scored), ", ".join(worse))


def _values(scores: Sequence[Score], figure: Figure) -> np.ndarray:
    return np.array([it for it in map(figure, scores) if it is not None])


def is_worse(own: np.ndarray, rest: np.ndarray, level: float) -> bool:
    """A small `rest` may lack the bad masks that any group has, so its spread counts as at least the group's."""
    if min(len(own), len(rest)) < FEWEST or rest.mean() - own.mean() < GAP:
        return False
    variance = own.var(ddof=1) / len(own) + max(own.var(ddof=1), rest.var(ddof=1)) / len(rest)
    return bool(stdtr(min(len(own), len(rest)) - 1, (own.mean() - rest.mean()) / max(np.sqrt(variance), 1e-9)) < level)
