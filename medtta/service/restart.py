"""What a start means for the films that came before it."""

import os
from contextlib import ExitStack
from pathlib import Path

from medtta.errors import MedttaError
from medtta.io.inventory import Entry
from medtta.service.intake import Intake
from medtta.service.queues import Outbox
from medtta.store.folders import claim_folder
from medtta.store.index import Index
from medtta.store.opening import MARKER, open_index
from medtta.store.state_folder import StateFolder


def changes_since_last_start(index: Index, threshold: float, destination: str) -> list[str]:
    notes, was_sent_to = [], index.fact("_destination", index.first("SELECT destination FROM sent ORDER BY rowid DESC"))
    has_masks, earlier = sum(map(index.counts().__getitem__, ("accepted", "abstained"))), index.fact("threshold")
    if has_masks and earlier != threshold:
        notes.append(
            f"The threshold is {threshold:g}, and was {earlier:g}. It holds for new films. The {has_masks} earlier "
            "masks keep their verdicts, and none is sent or withdrawn for it."
        )
    if has_masks and was_sent_to is not None and was_sent_to != destination:
        waiting, _, given_up = Outbox(index).backlog()
        fate = f"go to {destination}" if destination else "stay until there is a destination"
        notes.append(
            f"Results went to {was_sent_to or 'no PACS'}, and now go to {destination or 'no PACS'}. The "
            f"{waiting + given_up} that are waiting {fate}. No other earlier result is sent, "
            "unless a person decides on it."
        )
    index.note(_destination=destination)
    return notes


def take_over_earlier_runs(held: ExitStack, intake: Intake, state: StateFolder) -> list[Intake]:
    """Those that this state has served, while they hold films or unsent results. Their waiting films move here."""
    own, kept, taken = intake.index.run, [], []
    for path in [(state.path / it).resolve() for it in state.description().get("served", ())]:
        if path == own or not (path / MARKER).exists():
            continue
        try:
            held.enter_context(claim_folder(path, marker=MARKER, kind="run"))
            earlier = Intake(held.enter_context(open_index(path, to_change=True)))
        except MedttaError:  # It is read-only, or in use.
            kept.append(path)
            continue
        for film in earlier.inbox.films("waiting"):
            if not earlier.index.record(film.file):
                intake.take_file(Entry(film.file), (earlier.folder / film.file).read_bytes(), film.problem)
            earlier.inbox.advance(film.file, "waiting", "done")
        if earlier.inbox.films("done", most=1) or any(Outbox(earlier.index).backlog()):
            kept.append(path)
            taken.append(earlier)
    state.note_served([_from(state.path, it) for it in (*kept, own)])
    return taken


def _from(folder: Path, path: Path) -> str:
    return os.path.relpath(path, folder) if path.anchor == folder.anchor else str(path)
