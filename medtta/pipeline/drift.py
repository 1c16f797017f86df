"""Whether a scanner's confidence has fallen. benchmarks/drift.py measures its false alarms and its delay."""

from statistics import median

from medtta.store.history import LATEST, PRESENT, History

WINDOWS = (LATEST, PRESENT, 10)
"""A long window shows a small change, and a short one shows a large change soon."""
FEWEST = 10
LEVEL = 1e-4
"""Of each test. They are made again for every radiograph, so this is far under the usual."""
LEAST_FALL = 0.005


def drift_warnings(history: History) -> list[str]:
    """One for each class whose confidence has fallen. A fall in one may hide behind another that is always lower."""
    histories = {f" in the {name}": it for name, it in history.classes.items()} or {"": history}
    return list(filter(None, (drift_warning(it, of_what) for of_what, it in histories.items())))


def drift_warning(history: History, of_what: str = "") -> str:
    """The latest radiographs against the first, by Mann and Whitney's test: ranks let no single bad film decide."""
    for window in WINDOWS:
        baseline, latest = history.before_latest(window), history.latest[-window:]
        if (
            len(baseline) >= FEWEST
            and median(baseline) - median(latest) >= LEAST_FALL
            and _p_value(baseline, latest) < LEVEL
        ):
            return (
                f"Confidence{of_what} has fallen: its median is {median(latest):.3f} over the last {window} chests, "
                f"and was {median(baseline):.3f} at first. If the scanner was changed on purpose, reset its state."
            )
    return ""


def _p_value(baseline: list[float], latest: list[float]) -> float:
    from scipy.stats import mannwhitneyu  # It takes half a second to import, and only a median that fell needs it.

    return float(mannwhitneyu(latest, baseline, alternative="less", use_continuity=False, method="asymptotic").pvalue)
