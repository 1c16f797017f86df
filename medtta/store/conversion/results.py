"""The results of formats 1 and 2: a journal for each scanner, and outputs that moved with their verdict."""

import csv
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import safetensors

from medtta.abstention.trust import Rule, Trust
from medtta.errors import NotRadiograph, Unreadable
from medtta.imaging.turns import Turn
from medtta.io.grid import Grid
from medtta.io.text import digest
from medtta.reasons import ENGLISH, Reason, because
from medtta.store.layout import IF_ABSTAINED
from medtta.store.records import Record
from medtta.store.results import STATUSES, ClassResult, Result

Old = dict[str, Any]
"""A journal's line. Its `outputs` are paths, each with its checksum; format 1 kept none."""
_PATHS = ("mask", "abstention_mask", "probabilities", "preview", "labelmap")
_UNDER = re.compile(r"(?:; )?(?:expected Dice|confidence) [^;]+ is under ([\d.]+)$")
_NEW_NAME, _OLD_NAME = re.escape("the built-in model"), "the reference(?: network)?"
_SENTENCES = {
    code: re.compile(re.sub(r"\\\{(\w+)\\\}", r"(?P<\1>.+)", re.escape(text).replace(_NEW_NAME, _OLD_NAME)))
    for code, text in ENGLISH.items()
    if text != "{why}"
}


def old_records(run: Path) -> dict[str, Old]:
    """By file. Files that were never opened have only a row in results.csv, as all do if work/ was deleted."""
    records = {it["result"]["file"]: it for it in _rows(run)}
    journalled = {it["result"]["file"]: it for folder in sorted(run.glob("work/*/")) for it in _journal(folder)}
    return {file: it for file, it in records.items() if not (it["outputs"] and (run / "work").exists())} | journalled


def retired(run: Path) -> list[dict[str, Any]]:
    """Each has the `record` of a file that had left the input, and the `places` of its outputs."""
    return json.loads(path.read_bytes()) if (path := run / "work/retired.json").exists() else []


def progress_of(state: Path) -> dict[str, Any]:
    with safetensors.safe_open(state, "numpy") as file:
        return json.loads(file.metadata()["medtta"]).get("progress", {})


def as_record(old: Old, outputs: Mapping[str, str], threshold: float) -> Record:
    """Its rule gives the verdict that it had, also where a mask had stayed behind at a new threshold."""
    known = {it.name for it in fields(Result)} - {*_PATHS, "review", "classes"}
    result = Result(**{name: value for name, value in old["result"].items() if name in known})
    if not outputs:
        code = _reason(result.reason, (NotRadiograph if result.status == "skipped" else Unreadable).code).code
        return Record(replace(result, reason_code=code), old["version"], old.get("time", 0))

    classes = {name: ClassResult(**it) for name, it in old["result"].get("classes", {}).items()}
    trusts = {name: _trust(it.confidence or 0, old["class_doubts"][name]) for name, it in classes.items()}
    confidence, doubts = result.confidence or 0, old.get("doubts", _UNDER.sub("", result.reason))
    if result.status == "accepted":
        threshold = min(threshold, confidence)
    elif confidence >= (threshold := float(stated[1]) if (stated := _UNDER.search(result.reason)) else threshold):
        threshold = round(confidence + 0.001, 3)
    needed = [name for name, it in trusts.items() if it.confidence >= confidence]
    turn = Turn(old["turn"]["transpose"], tuple(old["turn"]["flips"])) if old.get("turn") else Turn()
    return Record(
        replace(result, classes=classes),
        old["version"],
        old.get("time", 0),
        old.get("checksum", ""),
        "" if old["version"] else digest(result.file),
        outputs,
        trusts or {"lung": _trust(confidence, doubts)},
        Grid(*old.get("grid", ())),
        turn,
        Rule(threshold, needed),
    )


def checksums(old: Old) -> dict[str, str]:
    return old["outputs"] if isinstance(old["outputs"], dict) else dict.fromkeys(old["outputs"], "")


def moved(name: str, accepted: bool) -> str:
    """Where an output lay under this verdict."""
    folder, slash, rest = name.partition("/")
    pair = next((it for it in IF_ABSTAINED.items() if folder in it), (folder, folder))
    return pair[not accepted] + slash + rest


def unguarded(column: str, cell: str) -> str:
    """The reverse of `tables.guarded`. The bytes of a file's name that isn't UTF-8 were spelt out."""
    if column != "file":
        return cell.removeprefix("'")
    return re.sub(r"\\u(dc[89a-f][0-9a-f])", lambda found: chr(int(found[1], 16)), cell).removeprefix("./")


def _journal(folder: Path) -> Iterator[Old]:
    """An online method's state carried the record of its last picture."""
    if (state := folder / "state.safetensors").exists():
        with suppress(safetensors.SafetensorError):
            yield from filter(None, [progress_of(state).get("record")])
    for path in folder.glob("*.jsonl"):
        with path.open() as lines:
            yield from (json.loads(line) for line in lines if line.endswith("}\n"))


def _rows(run: Path) -> Iterator[Old]:
    """As far as a person's edits have left the table readable."""
    kinds = {it.name: float if it.type == float | None else str for it in fields(Result)}
    with (
        suppress(OSError, ValueError, csv.Error),
        (run / "results.csv").open(newline="", encoding="utf-8-sig") as table,
    ):
        for cells in csv.DictReader(table):
            row = {name: kinds[name](unguarded(name, cell)) for name, cell in cells.items() if name in kinds and cell}
            if "file" in row and row.get("status") in STATUSES:
                outputs = [row[name] for name in _PATHS if name in row and row.get("status") in STATUSES[:2]]
                yield {"result": {"study_uid": "", "scanner": ""} | row, "version": "", "outputs": outputs}


def _trust(confidence: float, doubts: str) -> Trust:
    """A confidence of 0 or 0.5 also said that the mask was ruled out."""
    reasons = [_reason(text, "other") for text in doubts.split("; ") if text]
    return Trust(confidence, faults=reasons) if confidence in (0, 0.5) else Trust(confidence, doubts=reasons)


def _reason(text: str, otherwise: str) -> Reason:
    found = ((code, sentence.fullmatch(text)) for code, sentence in _SENTENCES.items())
    return next((Reason(code, it.groupdict()) for code, it in found if it), because(otherwise, why=text))
