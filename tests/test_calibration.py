import numpy as np
import pytest
from helpers import write_export

import medtta
from medtta.evaluation.calibration import choose_threshold, labels_needed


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


def test_later_runs_use_the_stored_threshold(tmp_path, cli):
    export, state = write_export(tmp_path / "export", ["A"], 9), tmp_path / "state"
    run = medtta.adapt(export / "dicom", tmp_path / "run")
    with pytest.raises(medtta.MedttaError, match=r"9 labelled studies are too few.*at least 86"):
        medtta.calibrate(run.path, labels=export / "labels", state=state)
    done = cli(
        "calibrate", run.path, "--labels", export / "labels", "--state", state, "--rate", 0.4, "--confidence", 0.8
    )
    assert done.returncode == 0 and "At most 40.0%" in done.stdout

    later = medtta.adapt(export / "dicom/A0.dcm", tmp_path / "later", state=state)
    assert later.threshold != run.threshold and f"Threshold {later.threshold:g}" in done.stdout
    with pytest.raises(medtta.MedttaError, match="method auto"):
        medtta.adapt(export / "dicom", tmp_path / "other", state=state, method="none")
