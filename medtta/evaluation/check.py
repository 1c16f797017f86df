"""`medtta.check`: find or confirm a model's settings, on a few of the user's films."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from medtta.anatomy.reference import Reference, load_reference
from medtta.checking.films import Film, drawn_films, sampled_films
from medtta.checking.quick_check import right_names
from medtta.checking.search import HAS_LUNGS, USUAL, Search, Tried, class_names
from medtta.checking.sheet import contact_sheet
from medtta.checking.trial import Trial
from medtta.errors import MedttaError
from medtta.evaluation.evaluate import Evaluation, evaluate
from medtta.io.atomic import write_atomically
from medtta.models.channels import UnclearChannels
from medtta.models.files import Undescribed
from medtta.models.loading import SHIPPED, as_bundle, channel_names, load_model, model_notes
from medtta.pipeline.adapt import adapt
from medtta.pipeline.scan import Config, take_survey
from medtta.settings import ModelSettings, Settings
from medtta.store.own_files import unused_name

FILMS = 8
CLEARLY = 0.1
"""By how much other preprocessing must lower the misfit, to take the place of what was given."""
_PREPROCESSING = ("size", "normalisation", "columns_first", "channels", "equalisation")


@dataclass(frozen=True)
class Check:
    settings: Path
    sheet: Path
    model: dict[str, Any]
    """The `model` section that was written."""
    films: int
    classes: dict[str, float | None]
    """Each class's Dice against the built-in model on those films, where that knows it."""
    notes: list[str]
    evaluation: Evaluation | None
    """Unadapted, if there were labels."""


def check(
    model: str | Path,
    input: str | Path,
    *,
    out: str | Path,
    config: Config = None,
    labels: str | Path | None = None,
    trust_model: bool = False,
) -> Check:
    """Try `model` on some films of `input`. Writes settings for `adapt` to `out`, and a contact sheet beside it.

    Args:
        config: what is known. For a state dict, that is at least `model.network`.
        labels: also score the model, unadapted, on all of `input`. They have no say in the settings.
    """
    settings, out = Settings.load(config), Path(out)
    if out.suffix.lower() not in (".yaml", ".yml"):
        raise MedttaError(f"--out is the settings file to write, so it must end in .yaml, not {out.name}")
    survey = take_survey(Path(input), settings)
    reference = load_reference(settings.reference, trust_model)
    if not (films := sampled_films(survey.root, survey.entries, settings, reference, FILMS)):
        raise MedttaError(f"found no frontal chest in {input} to try the model on")
    found, notes = _settings_for(model, settings.model, trust_model, films, reference)
    loaded = load_model(model, trust_model=trust_model, settings=found)
    trial, names = Trial.of(loaded.network, loaded.preprocessing, films, loaded.classes.sigmoid), channel_names(loaded)

    section = found.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    written = settings.model_dump(mode="json", exclude_unset=True) | {"model": section}
    notes += _write(out, yaml.safe_dump(written, sort_keys=False, default_flow_style=None, allow_unicode=True).encode())
    notes += _write(sheet := out.with_suffix(".png"), contact_sheet(films, trial, names))
    known = {
        name: it and float(trial.likeness[it][place])
        for place, (name, it) in enumerate(zip(names, trial.marked, strict=True))
    }
    if loaded.classes.has_lungs and trial.lung_dice < HAS_LUNGS:
        notes.append(
            "No setting gives good lungs on these films. That may be the change of scanner, which adapting corrects. "
            "To be sure of the settings, check on films of the model's own hospital."
        )
    evaluation = None
    if labels:
        with tempfile.TemporaryDirectory() as folder:
            unadapted = written | {"model": section | {"check": False}, "method": "none", "format": "png"}
            evaluation = evaluate(
                adapt(input, Path(folder) / "run", model=model, trust_model=trust_model, config=unadapted).path,
                labels=labels,
            )
    classes = {name: it or None for name, it in known.items() if name != "background"}
    return Check(out, sheet, section, len(films), classes, model_notes(loaded) + notes, evaluation)


def _settings_for(
    source: str | Path, given: ModelSettings, trusted: bool, films: list[Film], reference: Reference
) -> tuple[ModelSettings, list[str]]:
    if str(source) in SHIPPED:
        return given, []
    start = ModelSettings.load(USUAL | given.model_dump(exclude_unset=True, exclude_none=True))
    search = Search(bundle := as_bundle(source, None, start, trusted)[1], films, drawn_films(reference))
    try:
        best, notes = search.best(start), []
    except MedttaError:
        load_model(source, trust_model=trusted, settings=given)  # If that fails too, its error says more.
        return given, ["The model runs only with its own preprocessing, so no other was tried."]
    tried = search.tried(best)
    assert isinstance(tried, Tried)
    chosen = ModelSettings.load(given, **{it: getattr(best, it) for it in _PREPROCESSING})
    chosen = chosen.model_copy(update={"equalisation": best.equalisation})
    try:
        loaded = load_model(source, trust_model=trusted, settings=given)
    except Undescribed, UnclearChannels:
        said = [it for it in _PREPROCESSING if it in given.model_fields_set and getattr(given, it) != getattr(best, it)]
        notes += [_changed(said, best)] * bool(said)
    except MedttaError as error:
        notes.append(f"With the settings as they were given: {error}.")
    else:
        own = search.trying(loaded.network, loaded.preprocessing, loaded.classes.sigmoid)
        if (gains := search.gains(tried, own))[0] < CLEARLY or gains[1] < 0:
            chosen, tried = given, own
            notes.append("No other preprocessing does clearly better than the model's own.")
        else:
            gain = f" The lungs' Dice goes from {own.real.lung_dice:.2f} to {tried.real.lung_dice:.2f}."
            changed = [it for it in _PREPROCESSING if getattr(given, it) != getattr(best, it)]
            notes.append(_changed(changed, best) + gain * search.has_lungs)

    trial = (
        max(tried.real, tried.drawn, key=lambda it: it.lung_dice)
        if search.has_lungs and tried.real.lung_dice < HAS_LUNGS
        else tried.real
    )
    names = list(given.classes or bundle.channel_names)
    if len(names) != len(trial.marked):
        names = class_names(trial)
        if any(it.startswith("structure ") for it in names):
            notes.append(
                "The built-in model knows only lungs and heart. Give the classes called `structure` their names."
            )
    elif (right := right_names(names, trial)) != names:
        names = right
        notes.append(f"The class names were in the wrong order, and are now: {', '.join(names)}.")
    return ModelSettings.load(chosen, classes=names, activation="sigmoid" if trial.sigmoid else "softmax"), notes


def _changed(names: list[str], best: ModelSettings) -> str:
    values = yaml.safe_dump(best.model_dump(mode="json", include=set(names)), default_flow_style=True, width=999)
    return f"These do clearly better than what was given, and were written in its place: {values.strip()[1:-1]}."


def _write(path: Path, content: bytes) -> list[str]:
    """An earlier file may be a person's work, so it is kept."""
    notes = []
    if path.exists() and path.read_bytes() != content:
        kept = path.rename(path.with_name(unused_name(path.parent, path.name)))
        notes.append(f"The earlier {path.name} is now {kept.name}.")
    write_atomically(path, content, private=path.suffix == ".png")
    return notes
