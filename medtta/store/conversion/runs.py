"""A run folder of format 1 or 2 as an index. Nothing of the old run changes until run.json says that this is done."""

import csv
import json
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydicom import dcmread
from pydicom.errors import InvalidDicomError

from medtta.anatomy.names import kind_of
from medtta.errors import MedttaError
from medtta.imaging.measurements import Measured, measure
from medtta.io.tables import table_text
from medtta.io.text import digest, now, slug
from medtta.settings import MIN_CONFIDENCE
from medtta.store.classes import class_kinds, present_classes
from medtta.store.conversion.decisions import old_decisions, on_pictures
from medtta.store.conversion.formats import FORMAT
from medtta.store.conversion.results import (
    Old,
    as_record,
    checksums,
    moved,
    old_records,
    progress_of,
    retired,
    unguarded,
)
from medtta.store.deliveries import Delivery, add_delivery
from medtta.store.evaluation_files import read_evaluation, results_digest
from medtta.store.folders import change_lock
from medtta.store.index import Index
from medtta.store.layout import BEFORE_REVIEW, INDEX, RECEIVED, SEG, suffix_of, view_name
from medtta.store.objects import LOST, add_object
from medtta.store.own_files import SET_ASIDE, Ledger, is_unchanged, size_of, write_own
from medtta.store.records import REVIEW_COLUMNS, Decision, Record, Scanner
from medtta.store.rows import put_rows
from medtta.store.scanner_states import add_tensors
from medtta.store.state_file import ScannerState, read_description, read_tensors

NEW_MODEL = (
    "This run was begun with the earlier shipped model. Its finished masks are kept, and medtta adapts again "
    "for any new files; a new --out would segment them all with today's model."
)
_FORMAT_1_DEFAULTS = {
    "auto": {"steps": 60},
    "itta": {"learning_rate": 0.02, "plain_learning_rate": 0.002, "pull": 0.05, "learned_loss": True},
}
_OLD_FILES = (
    "work/*/*.jsonl",
    "work/*/state.safetensors",
    "work/applied/*.json",
    "work/retired.json",
    "work/service.sqlite",
)
_UNSEEN = "unseen"
"""The stamp of a copy that `sync_views` has yet to look at."""


def read_as_converted(run: Path, description: Mapping[str, Any], with_masks: bool) -> Index:
    """In memory, with the old files standing for objects. Finding those takes most of the time."""
    _Conversion(index := Index(run, None), in_place=False, with_masks=with_masks).convert(description)
    return index


def convert_run(run: Path, description: Mapping[str, Any]) -> None:
    """The caller has claimed the folder. After a kill, it starts again."""
    with change_lock(run):
        for path in (run / INDEX).parent.glob(f"{Path(INDEX).name}*"):
            path.unlink()
        with Index(run, run / INDEX) as index:
            _Conversion(index, in_place=True).convert(description)
            index.note(_has_old_files=True)
            Ledger(run).adopt("run.json")
            index.write_description()


def remove_converted_files(index: Index) -> None:
    if index.fact("_has_old_files"):
        for path in [path for pattern in _OLD_FILES for path in index.run.glob(pattern)]:
            path.unlink(missing_ok=True)
            with suppress(OSError):
                path.parent.rmdir()
        index.note(_has_old_files=False)


def retire_states(index: Index) -> list[str]:
    """Of a run whose model has been replaced. Returns notes."""
    for it in index.scanners():
        if it.tensors:
            name = f"{SET_ASIDE}/work/{slug(it.name.casefold())}/state.safetensors"
            write_own(index.run, name, (index.run / it.tensors).read_bytes(), durable=True)
    index.query("DELETE FROM scanners")
    return [NEW_MODEL]


@dataclass
class _Conversion:
    index: Index
    in_place: bool
    with_masks: bool = True

    def convert(self, description: Mapping[str, Any]) -> None:
        index, run = self.index, self.index.run
        with index.transaction():
            index.note(**_facts(run, description), _label_outlines="work/labels")
            olds = [(it["record"], it["places"]) for it in retired(run)] + [
                (it, None) for it in old_records(run).values()
            ]
            records = self._results(olds)
            self._decisions(records)
            put_rows(index, (index.approval(it[-1]) for file, it in records.items() if index.record(file)))
            self._scanners(description, {it.result.scanner for each in records.values() for it in each} - {""})
            if evaluation := read_evaluation(run):
                index.note(_evaluated=evaluation.get("results") or results_digest(index.results()))
            if self.in_place:
                self._views(olds, records)
                self._queues()

    def _results(self, olds: list[tuple[Old, Mapping[str, str] | None]]) -> dict[str, list[Record]]:
        """By file: any that was removed, and then the present one."""
        thresholds = {it["scanner"]: it.get("threshold") for it in self.index.fact("scanners", ())}
        usual, records = self.index.fact("threshold", MIN_CONFIDENCE), defaultdict(list)
        keys = Counter(
            key for key, _ in {(old["version"].rpartition("-")[2], old["result"]["file"]) for old, _ in olds}
        )
        removed = {name: place for _, places in olds for name, place in (places or {}).items()}
        for old, places in olds:
            outputs = {
                _output(name): self._own(name, written, removed.get(name, name))
                for name, written in checksums(old).items()
            }
            record = as_record(old, outputs, thresholds.get(old["result"]["scanner"]) or usual)
            if outputs and keys[record.key] > 1:  # Each copy of a picture had decisions of its own.
                record = replace(record, identity=digest(record.file))
            if self.in_place and outputs:
                record = replace(record, measured=self._measured(record, None))
            self.index.put(record)
            if places is not None:
                self.index.retire(record.file)
            records[record.file].append(record)
        return records

    def _measured(self, record: Record, decision: Decision | None) -> Measured:
        with suppress(MedttaError):  # Its mask may be damaged.
            if classes := present_classes(self.index, record, decision):
                return measure(classes, class_kinds(self.index), record.turn)
        return Measured()

    def _own(self, name: str, written: str, place: str) -> str:
        """One of the model's outputs as it was written, wherever a person, a decision or a rerun had moved it."""
        if not self.with_masks:
            return LOST
        for it in (f"{BEFORE_REVIEW}/{moved(name, True)}", name, moved(name, True), moved(name, False), place):
            if is_unchanged(self.index.run / it, written) if written else size_of(self.index.run / it):
                return self._keep(it)
        return LOST

    def _keep(self, name: str, durable: bool = False) -> str:
        path = self.index.run / name
        if ".." in Path(name).parts or Path(name).is_absolute() or not size_of(path):
            raise MedttaError(f"the run names the mask {name}, which is not in {self.index.run}; put it back")
        if not self.in_place:
            return name
        if name.endswith(SEG):
            path.chmod(0o600)
        return add_object(self.index.run, path.read_bytes(), durable=durable, private=name.endswith(SEG))

    def _decisions(self, records: Mapping[str, list[Record]]) -> None:
        def correction(name: str) -> str:
            return self._keep(name, durable=True) if size_of(self.index.run / name) else LOST

        decisions = old_decisions(self.index.run)
        for decision in on_pictures(decisions, {file: it[::-1] for file, it in records.items()}, correction):
            if self.in_place and decision.correction and (own := records.get(decision.file)):
                decision = replace(decision, measured=self._measured(own[-1], decision))
            self.index.add_decision(decision)
        table = table_text(REVIEW_COLUMNS, map(vars, decisions)).encode(errors="backslashreplace")
        if self.in_place and decisions and (self.index.run / "reviews.csv").read_bytes() == table:
            Ledger(self.index.run).adopt("reviews.csv")

    def _views(self, olds: list[tuple[Old, Mapping[str, str] | None]], records: Mapping[str, list[Record]]) -> None:
        """What the old release had left in the visible folders, so that `sync_views` finds a person's edits."""
        run = self.index.run
        for old, places in olds:
            record = records[file := old["result"]["file"]][-1 if places is None else 0]
            path = run / f"work/applied/{digest(file)}.json"
            applied = json.loads(path.read_bytes()) if path.exists() and places is None else {}
            written, is_decided = applied.get("written", {}), bool(self.index.approval(record).decision)
            contents = {moved(name, True): "" for name in checksums(old) if _output(name).startswith("masks.")}
            for name in checksums(old):
                place = (
                    f"{BEFORE_REVIEW}/{name}" if name in applied.get("moved", ()) else (places or {}).get(name, name)
                )
                contents[place] = record.outputs.get(_output(name), LOST)
            contents |= {
                name: self._keep(name) if is_unchanged(run / name, it) else LOST for name, it in written.items()
            }
            was_changing = is_decided or written or applied.get("moved") or len(records[file]) > 1
            for name, content in contents.items():
                is_settled = not was_changing or (name in written and applied["decision"])
                values = name, file, record.picture, content, _UNSEEN if is_settled else None
                self.index.query("REPLACE INTO views VALUES (?, ?, ?, ?, ?)", *values)

    def _scanners(self, description: Mapping[str, Any], names: set[str]) -> None:
        tags = {it["scanner"]: it["identified_by"] for it in description.get("scanners", ())}
        tags |= {name: json.loads(it) for name, it in self._old_queue("SELECT name, tags FROM scanners")}
        for name, identified_by in {name: tags.get(name, {}) for name in sorted({*names, *tags})}.items():
            scanner = Scanner(name, identified_by, ScannerState(name))
            if (self.index.run / (file := f"work/{slug(name.casefold())}/state.safetensors")).exists():
                state, progress = read_description(path := self.index.run / file), progress_of(path)
                tensors = add_tensors(self.index.run, name, read_tensors(path)) if self.in_place else file
                noted = progress.get("sample", ""), [progress.get("revision", "")], "", progress.get("since", 0)
                scanner = Scanner(name, identified_by, state, tensors, *noted)
            self.index.put_scanner(scanner)

    def _queues(self) -> None:
        index, listed = self.index, {}
        index.for_each("INSERT INTO inbox VALUES (?, ?, ?, ?, ?, ?, 0, 0)", self._old_queue("SELECT * FROM films"))
        index.query("UPDATE inbox SET stage = 'done' WHERE stage = 'waiting' AND file IN (SELECT file FROM results)")
        index.for_each("INSERT INTO watched VALUES (?, ?)", self._old_queue("SELECT * FROM watched"))
        unsent = "SELECT file FROM outbox UNION ALL SELECT file FROM films WHERE stage = 'waiting'"
        index.for_each("REPLACE INTO outbox (file) VALUES (?)", self._old_queue(unsent))
        with (
            suppress(OSError, ValueError, csv.Error),
            (index.run / "sent.csv").open(newline="", encoding="utf-8") as table,
        ):
            listed = {row.get("seg_uid"): row for row in csv.DictReader(table)}
        for uid, file in self._old_queue("SELECT uid, file FROM sent ORDER BY rowid"):
            time, label, to = (unguarded(it, listed.get(uid, {}).get(it) or "") for it in ("time", "label", "to"))
            add_delivery(index, Delivery(time, file, uid, label, to, f"masks{SEG}", *self._sent_mask(file, uid)))

    def _sent_mask(self, file: str, uid: str) -> tuple[str, str]:
        """Its correction and its object, where the run still holds that SEG."""
        for folder in ("masks", f"{BEFORE_REVIEW}/masks"):
            with suppress(OSError, InvalidDicomError, EOFError):
                seg = dcmread(self.index.run / (name := view_name(folder, file, SEG)), stop_before_pixels=True)
                if seg.get("SOPInstanceUID") == uid and (record := self.index.record(file)):
                    return self.index.approval(record).correction * (seg.ContentLabel == "CORRECTED"), self._keep(name)
        return "", ""

    def _old_queue(self, statement: str) -> list[Any]:
        if not (path := self.index.run / "work/service.sqlite").exists():
            return []
        with closing(sqlite3.connect(path)) as database:
            return database.execute(statement).fetchall()


def _facts(run: Path, description: Mapping[str, Any]) -> dict[str, Any]:
    """A run of format 1 that left its method at the defaults goes on with today's."""
    defaults = _FORMAT_1_DEFAULTS if description["format_version"] == 1 else {}
    settings = {
        name: it for name, it in description["settings"].items() if name not in defaults or it != defaults[name]
    }
    kinds = {
        number: "lung" if int(number) in description["lung_classes"] else kind_of(name).replace("lung", "anatomy")
        for number, name in description.get("classes", {}).items()
    }
    notes = [note for note in description.get("notes", ()) if not note.startswith("Files kept in ")]
    facts = {"judge": "format 1", "started": now(), "class_kinds": kinds} | dict(description)
    received = {"input": str(run.resolve() / RECEIVED)} if description.get("served") else {}
    return facts | {"format_version": FORMAT, "settings": settings, "notes": notes} | received


def _output(name: str) -> str:
    return moved(name.removeprefix(f"{BEFORE_REVIEW}/"), True).partition("/")[0] + suffix_of(name)
