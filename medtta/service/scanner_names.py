"""Each film's scanner, as films arrive one by one. An anonymiser's dummy serial numbers only show over several."""

from collections.abc import Container
from dataclasses import replace
from pathlib import Path

from medtta.io.inventory import MODEL_TAGS, Entry
from medtta.io.scanners import FEWEST_DUMMIES, assign_scanners, scanner_name
from medtta.store.index import Index
from medtta.store.scanner_states import load_state
from medtta.store.state_file import read_description
from medtta.store.state_folder import StateFolder
from medtta.store.views import sync_views

SIGHTINGS = 60
"""How many are kept of each make and model: only enough of each device to show two patients."""


class ScannerNames:
    """`watched` is what pictures' folders, and so their scanners, are relative to."""

    def __init__(self, index: Index, state: StateFolder, watched: Path, tags_chosen: bool) -> None:
        self.index, self.state, self.watched, self.tags_chosen = index, state, watched, tags_chosen
        self._dummies: dict[str, Entry] = {}

    def assign(self, entry: Entry) -> None:
        earlier = [] if self.tags_chosen or entry.format != "dicom" or entry.problem else self._sightings(entry)
        alone = [replace(it) for it in earlier]
        if not self._assign([*earlier, entry]):
            return
        for before, now in zip(alone, earlier, strict=True):
            self._assign([before])
            if before.scanner.casefold() != now.scanner.casefold():
                self._dummies[before.scanner.casefold()] = now

    def merge_dummies(self, busy: Container[str]) -> bool:
        """Give the first patients' films, which passed for scanners of their own, to the real one."""
        index, has_merged = self.index, False
        for key in [it for it in self._dummies if it not in busy]:
            real = self._dummies[key]
            if dummy := index.scanner(key):
                with index.lock:
                    name = (index.scanner(real.scanner) or load_state(index, real.scanner, real.tags, self.state)).name
                    self.state.file(dummy.name).unlink(missing_ok=True)
                    with index.transaction():
                        for record in filter(
                            None,
                            map(index.record, index.column("SELECT file FROM results WHERE scanner = ?", dummy.name)),
                        ):
                            index.put(replace(record, result=replace(record.result, scanner=name)))
                        index.query("DELETE FROM scanners WHERE key = ?", key)
                        index.note(_has_garbage=True)
                    has_merged = bool(sync_views(index))
            del self._dummies[key]
        return has_merged

    def _assign(self, entries: list[Entry]) -> bool:
        """Returns whether any device tag is taken for a dummy."""
        return bool(
            assign_scanners(
                entries, self.watched, tags_chosen=self.tags_chosen, table=None, is_known=self._is_known
            ).notes
        )

    def _is_known(self, scanner: str) -> bool:
        """From more films than one patient has."""
        path = self.state.file(scanner)
        return path.exists() and read_description(path).history.count >= FEWEST_DUMMIES

    def _sightings(self, entry: Entry) -> list[Entry]:
        """Of the entry's make and model. It is added to them."""
        fact = f"_sightings of {scanner_name(entry.tags.get(tag, '') for tag in MODEL_TAGS).casefold()}"
        seen, new = self.index.fact(fact, []), [entry.tags, entry.patient, entry.study_uid or entry.file]
        same = [it for it in seen if it[0] == entry.tags]
        if new not in same and len(same) < 2 + (len({it[1] for it in same}) == 1 and same[0][1] != entry.patient):
            self.index.note(**{fact: [*seen, new][-SIGHTINGS:]})
        return [Entry("", "dicom", tags=tags, patient=patient, study_uid=study) for tags, patient, study in seen]
