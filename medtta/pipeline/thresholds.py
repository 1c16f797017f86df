"""Which threshold holds for each scanner, and moving finished masks when it changes."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Final

from medtta.abstention.verdict import Trust, decide
from medtta.settings import MIN_CONFIDENCE, Settings
from medtta.store.applied import Applied
from medtta.store.calibration import conditions, why_it_lapsed
from medtta.store.journal import Journal, Record
from medtta.store.layout import PATH_COLUMNS, SUFFIXES, moved
from medtta.store.own_files import size_of, write_own
from medtta.store.retired import Retired, RetiredResults
from medtta.store.run_folder import RunFolder


def strictest_threshold(settings: Settings, calibration: Mapping[str, Any] | None) -> float:
    """A calibration that has lapsed promises nothing, but is no reason to accept more."""
    return settings.min_confidence or max(MIN_CONFIDENCE, (calibration or {}).get("threshold", 0))


def thresholds_by_scanner(
    folder: RunFolder, scanners: Collection[str], settings: Settings, calibration: Mapping[str, Any] | None
) -> tuple[dict[str, float], list[str]]:
    """With notes. It can only be told after fitting, which may end a calibration."""
    thresholds = dict.fromkeys(scanners, strictest_threshold(settings, calibration))
    if not calibration or settings.min_confidence:
        return thresholds, []
    present, lapsed = conditions(folder.path, folder.description, scanners), defaultdict(list)
    for scanner in scanners:
        if why := why_it_lapsed(calibration.get("conditions", {}), present, scanner):
            lapsed[why].append(scanner)
        else:
            thresholds[scanner] = calibration["threshold"]
    return thresholds, [
        f"The calibration has lapsed for {', '.join(names[:5])}{' and others' if names[5:] else ''}: {why}. "
        f"The threshold there is {thresholds[names[0]]:g}, with no guarantee; `medtta calibrate` gives a new one."
        for why, names in lapsed.items()
    ]


def decided_anew(record: Record, threshold: float, needed: Collection[str]) -> Record:
    """With the confidence and reasons for this threshold and these classes. `apply_thresholds` moves its files."""
    result = record.result
    if not result.classes:
        trust = Trust(result.confidence or 0, record.doubts)
        return replace(record, result=replace(result, reason=decide({"lung": trust}, threshold).reason))
    trusts = {name: Trust(it.confidence or 0, record.class_doubts[name]) for name, it in result.classes.items()}
    decision = decide(trusts, threshold, needed if trusts.keys() >= set(needed) else ())  # A bundle may be renamed.
    classes = {name: replace(it, reason=decision.reasons[name]) for name, it in result.classes.items()}
    return replace(
        record, result=replace(result, confidence=decision.confidence, reason=decision.reason, classes=classes)
    )


def apply_thresholds(folder: RunFolder, records: dict[str, Record], wanted: Mapping[str, float]) -> None:
    """Move each mask whose verdict differs at its file's `wanted` threshold, unless a person has touched it."""
    differing = [
        record
        for file, record in records.items()
        if record.masks and (record.result.status == "accepted") != ((record.result.confidence or 0) >= wanted[file])
    ]
    for record in differing:  # The caller brings decisions about again.
        Applied.read(folder.path, record.result.file).withdraw(folder.path)
    changing = [record for record in differing if _is_movable(folder, record)]
    if not changing:
        return
    retired = RetiredResults(folder.path).add(changing, changes_verdict=True)
    for record in changing:
        del records[record.result.file]
    folder.keep_only(records.values())
    for item in retired:
        record = records[item.record.result.file] = _with_other_verdict(item, folder.path)
        with Journal.of(folder.path, record.result.scanner).appending() as append:
            append(record)
    folder.keep_only(records.values())


def _is_movable(folder: RunFolder, record: Record) -> bool:
    """Format 1 kept no checksums. Its masks move, and their originals are set aside."""
    is_unchecked = not any(record.masks.values()) and all(size_of(folder.path / name) for name in record.masks)
    return is_unchecked or folder.is_as_written(record)


def _with_other_verdict(item: Retired, run: Path) -> Record:
    record, accepted, outputs = item.record, item.record.result.status != "accepted", {}
    status: Final = "accepted" if accepted else "abstained"
    for name, place in item.places.items():
        if not size_of(run / place):
            continue
        content, is_seg = (run / place).read_bytes(), name.endswith(SUFFIXES["seg"])
        if is_seg:  # A SEG states its verdict.
            from medtta.io.seg import restated

            content = restated(content, status)
        written = write_own(run, moved(name, accepted), content)
        outputs[moved(name, accepted)] = written if is_seg else record.outputs[name]
    paths: dict[str, Any] = {column: moved(getattr(record.result, column), accepted) for column in PATH_COLUMNS}
    return replace(record, result=replace(record.result, status=status, **paths), outputs=outputs)
