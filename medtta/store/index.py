"""A run folder's index: the one account of its results, decisions and scanners. All else in the folder follows it."""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from medtta.abstention.trust import Rule
from medtta.errors import MedttaError
from medtta.store.approval import Approval, approval
from medtta.store.database import Database
from medtta.store.folders import change_lock
from medtta.store.own_files import Ledger
from medtta.store.records import Decision, Record, Scanner
from medtta.store.results import STATUSES, Result, Run, ScannerSummary
from medtta.store.state_file import ScannerState

PATHS = ("input", "state", "model_source")
"""The facts that are paths. Each is also kept relative to the run, for when the folders move together."""


class Index(Database):
    """To change results or decisions, hold `lock` until `sync_views` has followed."""

    def __init__(self, run: Path, path: Path | None) -> None:
        super().__init__(path)
        self.run, self.lock = run, change_lock(run)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # Facts about the run. run.json shows all but those that start with an underscore.

    def fact(self, name: str, default: Any = None) -> Any:
        found = self.first("SELECT value FROM facts WHERE name = ?", name)
        return default if found is None else json.loads(found)

    def note(self, **facts: Any) -> None:
        for name in (it for it in PATHS if facts.get(it) and Path(facts[it]).anchor == self.run.absolute().anchor):
            facts[f"_relative_{name}"] = os.path.relpath(facts[name], self.run.resolve())
        statement = "INSERT INTO facts VALUES (?, ?) ON CONFLICT DO UPDATE SET value = excluded.value"
        self.for_each(statement, [(name, json.dumps(value)) for name, value in facts.items()])

    def located(self, name: str) -> str | None:
        """One of `PATHS`, where it is now."""
        relative = self.fact(f"_relative_{name}")
        is_there = relative and self.fact(name) and (self.run / relative).exists()
        return str((self.run / relative).resolve()) if is_there else self.fact(name)

    @property
    def description(self) -> dict[str, Any]:
        facts = self.query("SELECT name, value FROM facts WHERE name NOT GLOB '_*' ORDER BY rowid")
        described = {name: json.loads(value) for name, value in facts}
        return described | {"notes": described.get("notes", []) + self.fact("_table_notes", [])}

    def write_description(self) -> None:
        Ledger(self.run).write("run.json", json.dumps(self.description, indent=2))

    def check_finished(self) -> None:
        if not self.fact("finished"):
            raise MedttaError(f"the run in {self.run} has not finished; the same `medtta adapt` command finishes it")

    # Results. One with a mask counts as removed once its file is gone or changed, until the file gets a new mask.

    def record(self, file: str, is_removed: bool = False) -> Record | None:
        found = self.query(
            "SELECT record, rule, acquired FROM results WHERE file = ? AND is_removed = ?", file, is_removed
        )
        return Record.from_json(*found[0]) if found else None

    def put(self, record: Record) -> None:
        result, has_mask = record.result, bool(record.outputs)
        known = record.key, record.version, record.checksum, result.scanner, result.sop_uid, has_mask
        rest = (
            result.status == "failed",
            record.picture,
            record.time,
            record.acquired,
            json.dumps(record.rule),
            record.as_json(),
        )
        with self.transaction():
            self.retire(record.file)
            if has_mask:
                self.forget(record.file)
            self.query(f"INSERT INTO results VALUES (?, 0{', ?' * 12})", record.file, *known, *rest)
            self.query("INSERT OR REPLACE INTO stale VALUES (?, 1)", record.file)

    def retire(self, file: str) -> None:
        with self.transaction():
            self.query("UPDATE OR REPLACE results SET is_removed = 1 WHERE file = ? AND has_mask", file)
            self.query("DELETE FROM results WHERE file = ? AND NOT is_removed", file)
            self.query("INSERT OR REPLACE INTO stale VALUES (?, 0)", file)

    def forget(self, file: str) -> None:
        """Its removed result."""
        with self.transaction():
            if self.query("DELETE FROM results WHERE file = ? AND is_removed RETURNING 1", file):
                self.note(_has_garbage=True)
                self.query("INSERT OR IGNORE INTO stale VALUES (?, 0)", file)

    def mark_stale(self, condition: str, *values: Any) -> None:
        """The files whose results meet it."""
        self.query(f"INSERT OR IGNORE INTO stale SELECT file, NOT is_removed FROM results WHERE {condition}", *values)

    def set_rule(self, file: str, rule: Rule) -> None:
        self.query("UPDATE results SET rule = ? WHERE file = ?", json.dumps(rule), file)
        self.mark_stale("file = ?", file)

    def objects(self) -> set[str]:
        """All that are in use."""
        used = {it for (it,) in self.stream("SELECT value FROM results, json_each(record, '$[5]')")}
        used.update(it for (it,) in self.stream("SELECT content FROM views UNION ALL SELECT content FROM sent"))
        used.update(
            name for it in self.decisions() for name in (it.correction, *it.left.values(), *it.classes.values())
        )
        return used | {it.tensors for it in self.scanners()}

    # Decisions

    def add_decision(self, decision: Decision) -> None:
        """It holds for every file of its picture."""
        its_files = "picture = ?1 OR key = ?1 OR file = ?2", decision.picture, decision.file
        with self.transaction():
            self.query("INSERT INTO decisions VALUES (NULL, ?, ?, ?)", *its_files[1:], json.dumps(asdict(decision)))
            self.mark_stale(*its_files)
            if self.fact("served"):
                self.query(f"REPLACE INTO outbox (file) SELECT file FROM results WHERE {its_files[0]}", *its_files[1:])

    def decisions(self) -> list[Decision]:
        return [Decision(**json.loads(it)) for it in self.column("SELECT decision FROM decisions ORDER BY number")]

    def decisions_on(self, record: Record) -> list[Decision]:
        """On its picture, and on any that its file held and that is now nowhere."""
        statement = """
            SELECT decision FROM decisions AS it WHERE picture IN (?, ?) OR (file = ? AND NOT EXISTS (
                SELECT 1 FROM results WHERE (picture = it.picture OR key = it.picture) AND has_mask AND NOT is_removed))
            ORDER BY number"""
        return [Decision(**json.loads(it)) for it in self.column(statement, *record.pictures, record.file)]

    def approval(self, record: Record) -> Approval:
        return approval(record, self.decisions_on(record))

    # Scanners

    def scanner(self, name: str) -> Scanner | None:
        return next(self._scanners("WHERE key = ?", name.casefold()), None)

    def scanners(self) -> list[Scanner]:
        return list(self._scanners("ORDER BY rowid"))

    def put_scanner(self, scanner: Scanner) -> None:
        statement = "INSERT INTO scanners VALUES (?, ?) ON CONFLICT DO UPDATE SET scanner = excluded.scanner"
        self.query(statement, scanner.name.casefold(), json.dumps(asdict(scanner)))

    def _scanners(self, clause: str, *values: Any) -> Iterator[Scanner]:
        for stored in map(json.loads, self.column(f"SELECT scanner FROM scanners {clause}", *values)):
            yield Scanner(**stored | {"state": ScannerState.from_json(stored["state"])})

    # Rows, as `sync_views` last left them

    def result(self, file: str) -> Result:
        return Result.from_list(json.loads(self.first("SELECT row FROM rows WHERE file = ?", file)))

    def results(self, only_flagged: bool = False) -> list[Result]:
        clause = "WHERE is_flagged = 1" if only_flagged else "ORDER BY place, file"
        rows = self.column(f"SELECT row FROM rows {clause}")[::-1]  # Each is let go of once it is parsed.
        return [Result.from_list(json.loads(rows.pop())) for _ in range(len(rows))]

    def counts(self) -> dict[str, int]:
        found = self.query("SELECT status, count(*) FROM rows GROUP BY is_flagged, status")
        return {status: sum(count for it, count in found if it == status) for status in STATUSES}

    def as_run(self, results: Iterable[Result]) -> Run:
        facts = self.description
        about = facts["settings"]["method"], facts["model"], facts["model_hash"], facts["threshold"]
        return Run(self.run, *about, list(results), [ScannerSummary(**it) for it in facts["scanners"]], facts["notes"])
