"""What a run tells its workers."""

from dataclasses import dataclass
from pathlib import Path

from medtta.settings import Settings


@dataclass(frozen=True)
class Job:
    """A run, as a worker needs to know it."""

    root: Path
    run: Path
    settings: Settings
    threshold: float
    device: str | None
    time: float = 0.0
    """When a folder run was started. Its radiographs count as one batch."""
    is_durable: bool = False
    """Each output is on disk before it is recorded, since its film may not be there to make it again."""
