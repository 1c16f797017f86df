"""`medtta.sample`: which radiographs to label, and how such a sample stands for the whole run."""

import json
import random
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from itertools import chain, islice
from pathlib import Path

import numpy as np

from medtta.errors import MedttaError
from medtta.evaluation.promise import lowest_rate
from medtta.evaluation.scoring import THREADS, Score
from medtta.io.decoders import in_child_process
from medtta.io.headers import patients
from medtta.io.inventory import quiet_pydicom
from medtta.io.labels.reading import read_mask, read_numbers
from medtta.io.masks import png
from medtta.io.radiograph import read_radiograph
from medtta.io.shrink import Shrink
from medtta.io.sources import exists
from medtta.io.tables import table_text
from medtta.io.text import digest
from medtta.progress import counted
from medtta.settings import Settings
from medtta.store.classes import own_output
from medtta.store.folders import claim_folder, is_writable
from medtta.store.index import Index
from medtta.store.layout import PNG, view_name
from medtta.store.opening import open_index
from medtta.store.own_files import Ledger
from medtta.store.results import Result

FEWEST = 5
"""Of each scanner, where the count allows, so that a small one can be scored too."""
MOST = 5000
COLUMNS = ("file", "image", "scanner", "study_uid", "sop_uid", "weight")


@dataclass(frozen=True)
class Sample:
    path: Path
    files: list[str]
    scanners: dict[str, tuple[int, int]]
    """How many of each scanner's frontal chests were picked, and how many it has."""
    notes: list[str]
    """With what so many labels can promise."""


def sample(run: str | Path, *, count: int, out: str | Path, with_masks: bool = False, seed: int = 0) -> Sample:
    """Pick radiographs to label: at random within each scanner, one a patient. Writes them as PNG to `out`/images.

    Args:
        with_masks: also write the model's masks, to start from. Labels that start from them flatter the model.
    """
    if not 0 < count <= MOST:
        raise MedttaError(f"count must be from 1 to {MOST}, not {count}")
    run, out = Path(run), Path(out)
    with open_index(run, to_change=is_writable(run)) as index, quiet_pydicom():
        root, chests = Path(index.located("input") or ""), [it for it in index.results() if it.is_chest]
        if out.resolve().is_relative_to(root) and root.is_dir():
            raise MedttaError(f"{out} lies in the input; the sample needs a folder of its own")
        sizes = Counter(it.scanner for it in chests)
        if not (picked := _picked(index, root, sorted(chests, key=lambda it: digest(f"{seed} {it.file}")), count)):
            raise MedttaError(
                f"the run in {run} has no frontal chest left to pick. Films that the model was adapted on (up to 32 of "
                f"each scanner) would flatter it, and the others must still be in {root}"
            )
        counts = Counter(it.scanner for it in picked)
        with claim_folder(out, marker="sample.json", kind="sample"):
            ledger = Ledger(out)
            ledger.write("sample.json", json.dumps({"format_version": 1, "seed": seed}))
            _write_pictures(index, root, picked, ledger, with_masks)
            rows = [
                asdict(it)
                | {"image": view_name("images", it.file, PNG), "weight": sizes[it.scanner] / counts[it.scanner]}
                for it in picked
            ]
            ledger.write("sample.csv", table_text(COLUMNS, rows))
            (out / "labels").mkdir(exist_ok=True)
        notes = _promises(picked, sizes)
        notes += [f"Only {len(picked)} patients have a film that the model was not adapted on."] * (len(picked) < count)
        if is_writable(run):
            index.note(_sampled=sorted({*index.fact("_sampled", ()), *(it.file for it in picked)}))
        else:
            notes.append(
                "The run is read-only, so `evaluate` won't know this sample, and will weight each label alike."
            )
    return Sample(out, [it.file for it in picked], {it: (counts[it], sizes[it]) for it in sorted(sizes)}, notes)


def _picked(index: Index, root: Path, shuffled: Sequence[Result], count: int) -> list[Result]:
    """A scanner that runs out of patients leaves its share to the others."""
    patient_of, taken = patients(root, {it.file: it.study_uid for it in shuffled}), set[str]()

    def is_free(result: Result) -> bool:
        record = index.record(result.file)
        if not record or record.was_fitted_on or not exists(root / result.file):
            return False
        is_new = taken.isdisjoint(names := {patient_of(result.file), record.picture})
        taken.update(names if is_new else ())
        return is_new

    by_scanner = defaultdict(list)
    for result in shuffled:
        by_scanner[result.scanner].append(result)
    free = {name: filter(is_free, results) for name, results in by_scanner.items()}
    picked, fewest = defaultdict[str, list[Result]](list), min(FEWEST, max(count // (2 * len(free) or 1), 1))
    while free and sum(map(len, picked.values())) < count:
        # First the fewest of each, and then by Sainte-Laguë's rule, which shares seats out in proportion.
        name = min(free, key=lambda it: (min(len(picked[it]), fewest), (len(picked[it]) + 0.5) / len(by_scanner[it])))
        picked[name] += (found := [*islice(free[name], 1)])
        if not found:
            del free[name]
    return sorted(chain(*picked.values()), key=lambda it: it.file)


def _write_pictures(index: Index, root: Path, picked: Sequence[Result], ledger: Ledger, with_masks: bool) -> None:
    """On each file's own grid, so that its label lies as the mask does."""
    polarity = Settings(polarity=index.fact("settings").get("polarity", {}))

    def picture(result: Result) -> bytes:
        try:
            pixels = in_child_process(
                read_radiograph, root / result.file, Shrink(), polarity.is_inverted(result.scanner)
            ).pixels
        except MedttaError as error:
            raise MedttaError(f"{result.file}: {error}") from None
        return png((pixels + 0.5).clip(0, 255).astype(np.uint8))

    with ThreadPoolExecutor(THREADS) as threads:
        for result, content in zip(
            counted("Writing: picture", picked), threads.map(picture, picked, buffersize=THREADS), strict=True
        ):
            ledger.write(view_name("images", result.file, PNG), content)
            if with_masks and (record := index.record(result.file)):
                numbers, mask = (own_output(index.run, record, it) for it in ("labelmaps", "masks"))
                if values := numbers or mask:
                    ledger.write(
                        view_name("model_masks", result.file, PNG),
                        png((read_numbers if numbers else read_mask)(values)),
                    )


def _promises(picked: Sequence[Result], sizes: Mapping[str, int]) -> list[str]:
    kept = in_proportion({it.file: it.scanner for it in picked}, sizes)
    if not (accepted := sum(it.status == "accepted" for it in picked if it.file in kept)):
        return ["None of these was accepted, so their labels can give Dice, but no promise about accepted masks."]
    rates = [lowest_rate(failures, accepted, 0.9) for failures in (0, 1, 2)]
    return [
        f"`calibrate` will count {accepted} accepted masks among these. If none of them fails, it can promise with 90% "
        f"confidence that at most {rates[0]:.1%} of accepted masks do. If one fails, that is {rates[1]:.1%}; if two, "
        f"{rates[2]:.1%}."
    ]


def is_sample(index: Index, scores: Collection[Score]) -> bool:
    """Whether only radiographs that `sample` picked are labelled."""
    return {*index.fact("_sampled", ())} >= {it.file for it in scores}


def weighted(scores: Sequence[Score], sizes: Mapping[str, int]) -> list[Score]:
    counts = Counter(it.scanner for it in scores)
    return [replace(it, weight=max(sizes[it.scanner] / counts[it.scanner], 1)) for it in scores]


def in_proportion(scanners: Mapping[str, str], sizes: Mapping[str, int]) -> set[str]:
    """Of the files of these `scanners`, as many as can be kept with each scanner in proportion to its size."""
    by_scanner, rng = defaultdict(list), random.Random(0)
    for file in sorted(scanners, key=digest):
        by_scanner[scanners[file]].append(file)
    share = min((len(files) + 0.5) / max(sizes[name], 1) for name, files in by_scanner.items())
    return {file for name, files in by_scanner.items() for file in files[: int(share * sizes[name] + rng.random())]}
