"""`medtta.withdrawn`: what the service has sent that no longer stands."""

from collections.abc import Sequence
from pathlib import Path

from medtta.errors import MedttaError
from medtta.report.publish import write_tables
from medtta.store.deliveries import Delivery, still_withdrawn
from medtta.store.opening import open_index


def withdrawn(run: str | Path, *, clear: str | Sequence[str] = ()) -> list[Delivery]:
    """The objects to take out of the PACS.

    Args:
        clear: the UIDs of those that have been dealt with, or `all`. They are then no longer listed.
    """
    uids = {it.strip() for it in (clear.split(",") if isinstance(clear, str) else clear)} - {""}
    with open_index(Path(run), to_change=bool(uids)) as index:
        if uids:
            with index.lock:
                listed = {it.seg_uid for it in still_withdrawn(index)}
                if unknown := uids - listed - {"all"}:
                    raise MedttaError(f"{min(unknown)} is not among the withdrawn results of {run}")
                statement = "UPDATE sent SET is_cleared = 1 WHERE seg_uid = ? AND withdrawn != ''"
                index.for_each(statement, [[it] for it in (listed if "all" in uids else uids)])
                write_tables(index)
        return still_withdrawn(index)
