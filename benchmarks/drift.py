"""The drift warning on simulated days of five films, drawn from real films' confidences under `stock_batch`."""

from collections.abc import Callable
from itertools import islice
from pathlib import Path

import numpy as np
from common import SITES, Bench, row, site_of
from scipy import ndimage

import medtta
from medtta.imaging.dice import dice
from medtta.pipeline.drift import drift_warning
from medtta.store.history import History
from medtta.store.opening import open_index
from medtta.store.scanner_states import tensors_of
from medtta.store.state_folder import StateFolder

EACH_DAY, YEARS, TRIALS, FILMS, COST = 5, 20, 200, 50, 0.03
Change = Callable[[np.ndarray, float], np.ndarray]
CHANGES: dict[str, Change] = {
    "noise": lambda pixels, strength: pixels + np.random.default_rng(0).normal(0, 80 * strength, pixels.shape),
    "blur": lambda pixels, strength: ndimage.gaussian_filter(pixels, strength * len(pixels) / 25),
}


def warned_days(confidences: np.ndarray) -> list[int]:
    history, days = History(), []
    for day, films in enumerate(confidences.reshape(-1, EACH_DAY).tolist()):
        history = history.extended([("2000-01-01", it, False) for it in films])
        days += [day] * bool(drift_warning(history))
    return days


def measure(bench: Bench, state: Path, scanner: str, change: Change, strength: float) -> np.ndarray:
    """Each film's confidence and Dice, with the scanner's state frozen."""
    found = []
    for pixels, lungs, scored in islice(bench.films(site_of(scanner)), FILMS):
        changed = change(pixels, strength).clip(0, 255)
        result = medtta.segment(changed, model=bench.model("stock_batch"), state=state, scanner=scanner)
        found.append((result.confidence, dice(result.mask & scored, lungs & scored)))
    return np.array(found)


def costing(bench: Bench, state: Path, scanner: str, change: Change, usual: np.ndarray) -> np.ndarray:
    """At the strength that costs nearest to `COST` of Dice, found by halving."""
    low, high, tried = 0.0, 1.0, []
    for _ in range(6):
        strength = (low + high) / 2
        tried.append(measure(bench, state, scanner, change, strength))
        low, high = (strength, high) if (usual - tried[-1])[:, 1].mean() < COST else (low, strength)
    return min(tried, key=lambda found: abs((usual - found)[:, 1].mean() - COST))


if __name__ == "__main__":
    bench, rng = Bench.from_command_line(__doc__), np.random.default_rng(0)
    run, state = bench.run("stock_batch", "auto")[0], bench.fresh("drift-state")
    row("unchanged", "new warnings a year", "share of days with one")
    for site in SITES:
        pool = [it.confidence for it in run.results if site in it.scanner and it.is_chest]
        years = [warned_days(rng.choice(pool, 365 * EACH_DAY)) for _ in range(YEARS)]
        row(
            site, sum(day - 1 not in days for days in years for day in days) / YEARS, sum(map(len, years)) / YEARS / 365
        )

    StateFolder(state).bind(medtta.load_model(bench.model("stock_batch")), "auto")
    row("changed after a month", "cost in Dice", "told within a week", "median days")
    for summary in (it for it in run.scanners if site_of(it.scanner) in ("montgomery", "covid")):
        with open_index(run.path) as index:
            fitted, folder = index.scanner(summary.scanner), StateFolder(state)
        content = folder.content(fitted.name, fitted.state, tensors_of(run.path, fitted.tensors), is_folder=False)
        folder.save(fitted.name, content, is_folder=False)
        usual = measure(bench, state, summary.scanner, CHANGES["noise"], 0)
        for name, change in CHANGES.items():
            changed = costing(bench, state, summary.scanner, change, usual)
            chests = changed[changed[:, 0] > 0, 0]
            months = (
                np.r_[rng.choice(usual[:, 0], 30 * EACH_DAY), rng.choice(chests, 30 * EACH_DAY)] for _ in range(TRIALS)
            )
            delays = np.array([next((day - 29 for day in warned_days(it) if day >= 30), 31) for it in months])
            row(
                f"{site_of(summary.scanner)}, {name}",
                usual[:, 1].mean() - changed[:, 1].mean(),
                (delays <= 7).mean(),
                np.median(delays),
            )
