"""A method of the user's own, and comparisons over seeds. The method is the manual's example."""

import re

import pytest
import torch
from helpers import ROOT, SMALL, rows

import medtta


@pytest.fixture
def mine(tmp_path):
    code = re.search(r"```python\n(# mine.py.*?)```", (ROOT / "docs/methods.md").read_text(), re.DOTALL)[1]
    assert len(code.splitlines()) < 40
    (tmp_path / "mine.py").write_text(
        code.replace("0.01 * gradient", "torch.rand((), generator=self.generator()) * gradient")
    )
    return f"{tmp_path / 'mine.py'}:SelfTraining"


def test_compare_gives_paired_differences_over_seeds_as_csv_and_markdown(export, bundle, mine, tmp_path):
    options = {
        "labels": export / "labels",
        "out": tmp_path / "out",
        "model": bundle,
        "methods": f"adabn,{mine}",
        "seeds": 2,
    }
    made = medtta.compare(export / "dicom", **options)
    means = {it.method: it for it in made.rows if it.scanner == "mean of scanners"}
    seeds = [
        medtta.evaluate(made.path / it, labels=export / "labels").mean_of_scanners
        for it in ("SelfTraining", "SelfTraining-seed-1")
    ]
    own, best = means["SelfTraining"], max(means.values(), key=lambda it: it.dice)
    assert seeds[0] != seeds[1] and own.dice == pytest.approx(sum(seeds) / 2) and own.adapted and own.seeds == 2
    assert (own.gain, own.from_best) == pytest.approx((own.dice - means["none"].dice, own.dice - best.dice))
    assert own.best == best.method and own.gain_low < own.gain < own.gain_high and own.seconds > 0
    assert f"| mean of scanners | SelfTraining | {own.dice:.3f} (" in (made.path / "comparison.md").read_text()
    assert medtta.compare(export / "dicom", **options).rows == made.rows  # With the times of the first


def test_compare_covers_each_class(export, tmp_path):
    labels = medtta.adapt(export / "dicom", tmp_path / "run", model="anatomy", method="none").path / "labelmaps"
    medtta.compare(export / "dicom", labels=labels, out=tmp_path / "out", model="anatomy", methods="auto")
    none, auto = (it for it in rows(tmp_path / "out/comparison.csv") if it["scanner"] == "mean of scanners")
    assert (none["dice left lung"], auto["best left lung"]) == ("1.0", "none") and float(
        auto["gain_high left lung"]
    ) < 0


def test_adapt_and_the_plugin_take_it_and_nothing_stored_runs_it_unasked(export, source, bundle, mine, tmp_path):
    options = {"model": bundle, "method": mine, "state": tmp_path / "state"}
    run = medtta.adapt(export / "dicom", tmp_path / "run", **options)
    assert run.scanners[0].account == "Adapted by SelfTraining."
    images = SMALL(medtta.LoadRadiograph()(export / "dicom/A0.dcm"))[None]
    assert not torch.allclose(medtta.AdaptiveInferer(method=mine)(images, source), source(images))

    (tmp_path / "a.yaml").write_text(f"method: {mine}")
    (tmp_path / "mine.py").write_text(
        (tmp_path / "mine.py").read_text() + "\nclass Idle(SelfTraining):\n    online = False\n"
    )
    for call, message in [
        (lambda: medtta.adapt(export / "dicom", tmp_path / "run", **options), r"other settings \(method_code"),
        (lambda: medtta.adapt(export / "dicom", tmp_path / "b", config=tmp_path / "a.yaml"), "never in a file"),
        (lambda: medtta.export(run.path, scanner="Synthetic A", out=tmp_path / "c"), "add --trust-model"),
        (lambda: medtta.segment(export / "dicom/A0.dcm", model=bundle, state=tmp_path / "state"), "made with method"),
        (
            lambda: medtta.adapt(export / "dicom", tmp_path / "d", method=mine.replace("SelfTraining", "Idle")),
            "never learn",
        ),
        (lambda: medtta.adapt(export / "dicom", tmp_path / "e", method=f"{mine}x"), "defines no subclass"),
    ]:
        with pytest.raises(medtta.MedttaError, match=message):
            call()
