import numpy as np
import pytest
from helpers import write_chest
from scipy import ndimage

import medtta
from medtta.pipeline.drift import drift_warning
from medtta.store.history import History


def usual(rng, count):
    """As on real films: most are near 0.96, with a long tail, and some are ruled out."""
    return np.where(rng.random(count) < 0.05, 0.5, 0.98 - rng.lognormal(-3.8, 0.5, count))


def warned_days(confidences, each_day):
    history, days = History(), []
    for day, films in enumerate(confidences.reshape(-1, each_day).tolist()):
        history = history.extended([("2030-01-01", it, it < 0.91) for it in films])
        days += [day] * bool(drift_warning(history))
    return days


def test_unchanged_scanners_warn_less_than_once_a_year():
    years = [warned_days(usual(np.random.default_rng(seed), 5 * 365), 5) for seed in range(10)]
    assert sum(len([day for day in days if day - 1 not in days]) for days in years) < 5


@pytest.mark.parametrize("each_day", [4, 5, 300])
def test_a_fall_of_002_is_told_within_a_week(each_day):
    for seed in range(5):
        confidences = usual(np.random.default_rng(seed), 37 * each_day)
        confidences[30 * each_day :] -= 0.02
        assert warned_days(confidences, each_day)[-1:] == [36]


@pytest.mark.parametrize(("days", "is_told"), [(None, False), (range(1, 29), True), (range(28, 0, -1), False)])
def test_a_folders_films_are_tested_in_the_order_of_acquisition_and_never_of_size(tmp_path, days, is_told):
    for index in range(28):
        look = (lambda it: it) if index < 18 else (lambda it: np.pad(ndimage.gaussian_filter(it, 3), 4, "edge"))
        write_chest(tmp_path / f"in/{index}", index, look, StudyDate=f"203001{days[index]:02}" if days else "")
    (scanner,) = medtta.adapt(tmp_path / "in", tmp_path / "run", method="none").scanners
    assert any("has fallen" in it for it in scanner.warnings) == is_told


def test_folder_runs_keep_each_days_figures_once_and_warn(tmp_path, monkeypatch):
    def worn(picture):
        return ndimage.gaussian_filter(picture, 3) + np.random.default_rng(0).normal(0, 0.08, picture.shape)

    for day, look in enumerate([lambda it: it, worn], 1):
        monkeypatch.setattr("medtta.store.opening.now", lambda day=day: f"2030-01-0{day}T12:00:00")
        for index in range(10):
            write_chest(tmp_path / f"{day}/{index}", 10 * day + index, look)
        for _ in range(2):
            run = medtta.adapt(tmp_path / str(day), tmp_path / f"run{day}", state=tmp_path / "state", method="none")
            assert any("has fallen" in it for it in run.scanners[0].warnings) == (day == 2)
    (state,) = medtta.list_state(tmp_path / "state")
    assert {date: day["count"] for date, day in state.history.days.items()} == {"2030-01-01": 10, "2030-01-02": 10}
    assert state.history.days["2030-01-02"]["confidence"] == pytest.approx(run.scanners[0].confidence)
    assert (run.path / "report.html").read_text().count("<circle") == 2
