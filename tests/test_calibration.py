import shutil

import numpy as np
import pytest
from helpers import write_chest, write_export, write_png
from PIL import Image
from scipy import ndimage

import medtta
from medtta.evaluation.promise import choose_threshold, labels_needed


@pytest.mark.parametrize("count", [100, 400])
@pytest.mark.parametrize(
    "risk",
    [lambda c: 0 * c + 0.055, lambda c: np.clip(2 * (0.94 - c), 0, 1), lambda c: np.where(c > 0.94, 0.12, 0.02)],
    ids=["just too high everywhere", "falls with confidence", "not monotone"],
)
def test_the_promise_holds_in_simulation(risk, count):
    rng = np.random.default_rng(0)
    population = 1 - rng.gamma(2, 0.03, 100_000)
    broken = 0
    for _ in range(400):
        confidences = rng.choice(population, count)
        threshold = choose_threshold(confidences, rng.random(count) < risk(confidences), rate=0.05, confidence=0.9)
        broken += threshold is not None and risk(population[population >= threshold]).mean() > 0.05
    assert broken / 400 <= 0.1


@pytest.mark.parametrize(("rate", "confidence"), [(0.05, 0.9), (0.01, 0.95), (0.3, 0.5)])
def test_the_stated_number_of_labels_is_exactly_enough(rate, confidence):
    needed = labels_needed(rate, confidence)
    chosen = [choose_threshold(np.ones(n), np.zeros(n, bool), rate, confidence) for n in (needed - 1, needed)]
    assert chosen[0] is None and chosen[1] is not None


def test_picks_a_threshold_above_the_failures():
    confidences = np.repeat([0.91, 0.96], 100)
    assert choose_threshold(confidences, confidences < 0.92, 0.05, 0.9) == 0.92


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    """The state is fitted on other radiographs first, since those that it was fitted on don't count."""
    export = write_export(tmp_path_factory.mktemp("labelled"), ["A"], 9)
    for seed in range(100, 132):
        write_chest(export / f"earlier/{seed}.dcm", seed, ManufacturerModelName="A")
    medtta.adapt(export / "earlier", export / "first", method="adabn", state=export / "state")
    return export, medtta.adapt(export / "dicom", export / "run", method="adabn", state=export / "state")


def test_the_threshold_goes_under_the_default_only_when_asked(labelled, tmp_path, cli):
    export, run = labelled
    with pytest.raises(medtta.MedttaError, match=r"9 labelled patients are too few.*at least 50.*add --rate 0.245"):
        medtta.calibrate(run.path, labels=export / "labels", state=tmp_path)
    options = {"labels": export / "labels", "state": tmp_path, "rate": 0.4, "confidence": 0.8}
    assert medtta.calibrate(run.path, **options).threshold == run.threshold
    done = cli("calibrate", run.path, "--below-default", *(f"--{name}={value}" for name, value in options.items()))
    assert done.returncode == 0 and "Threshold 0.6 " in done.stdout and "At most 40.0%" in done.stdout


def test_bad_masks_that_a_person_has_mended_still_count_as_failures(labelled, tmp_path):
    export = shutil.copytree(labelled[0], tmp_path / "export")
    for name in ("A0", "A1", "A2"):  # Against these wider labels, the model's masks are bad.
        lungs = np.asarray(Image.open(export / f"labels/{name}.png")) > 0
        for path in (export / f"labels/{name}.png", export / f"run/masks/{name}.dcm.png"):
            write_png(path, ndimage.binary_dilation(lungs, iterations=8))
    assert [
        it.review
        for it in medtta.adapt(export / "dicom", export / "run", method="adabn", state=export / "state").results[:3]
    ] == ["corrected"] * 3
    made = medtta.calibrate(
        export / "run", labels=export / "labels", state=tmp_path / "state", rate=0.8, confidence=0.6
    )
    assert (made.labelled, made.failures) == (9, 3)


def test_it_holds_only_for_what_was_calibrated(labelled, tmp_path):
    export, run = labelled
    state = tmp_path / "state"
    medtta.calibrate(run.path, labels=export / "labels", state=state, rate=0.4, confidence=0.8, below_default=True)

    def later(source, name, **options):
        made = medtta.adapt(source, tmp_path / name, **{"state": state, "method": "adabn"} | options)
        return made.threshold, " ".join(made.notes)

    assert later(export / "dicom/A0.dcm", "same", format="nifti") == (0.6, "")
    write_chest(tmp_path / "other.dcm", 50, ManufacturerModelName="B")
    for source, options, why in [
        (export / "dicom/A0.dcm", {"config": {"adabn": {"statistics": "image"}}}, "settings have changed"),
        (tmp_path / "other.dcm", {}, "no labelled radiograph was of this scanner"),
    ]:
        threshold, notes = later(source, why, **options)
        assert threshold == run.threshold and "lapsed" in notes and why in notes
    medtta.reset_state(state, scanner="Synthetic A")
    assert "adapted further" in later(export / "dicom/A0.dcm", "refitted")[1]
    with pytest.raises(medtta.MedttaError, match="method adabn"):
        later(export / "dicom", "refused", method="none")


def test_a_hundred_labels_with_one_failure_are_enough():
    confidences = np.repeat([0.8, 0.93], [5, 95])
    assert choose_threshold(confidences, np.arange(100) < 6, 0.05, 0.9) == 0.85


def test_what_it_says_that_it_can_promise_it_does(labelled, tmp_path):
    export, run = labelled
    assert medtta.calibrate(run.path, labels=export / "labels", state=tmp_path, rate=0.245).labelled == 9


def test_radiographs_that_were_fitted_on_dont_count_and_a_patient_counts_once(tmp_path):
    for seed in range(8):
        lungs = write_chest(tmp_path / f"in/{seed}.dcm", seed, PatientID=f"P{seed // 2}")
        write_png(tmp_path / f"labels/{seed}.png", lungs)
    options = {"labels": tmp_path / "labels", "rate": 0.6}
    run = medtta.adapt(tmp_path / "in", tmp_path / "none", method="none")
    made = medtta.calibrate(run.path, state=tmp_path / "state", **options)
    assert made.labelled == 4 and made.notes == ("4 of the labelled radiographs of a patient who is already counted",)
    run = medtta.adapt(tmp_path / "in", tmp_path / "adabn", method="adabn")
    with pytest.raises(
        medtta.MedttaError, match="Not used: 8 of the labelled radiographs that the model was adapted on"
    ):
        medtta.calibrate(run.path, state=tmp_path / "other", **options)
