import shutil

import nibabel
import numpy as np
import pytest
import SimpleITK
import torch
from helpers import by_file, dice, mask_of, rows, write_chest, write_png
from monai.metrics import compute_hausdorff_distance
from PIL import Image

import medtta
from medtta.io import decoders
from medtta.io.seg import new_seg


def label(export, name):
    return np.asarray(Image.open(export / "labels" / f"{name}.png")) > 0


def test_scores_agree_with_a_count_by_hand_and_with_monai(export, tmp_path):
    lungs = write_chest(
        export / "dicom/A3.dcm", 9, lambda it: it[:80], ManufacturerModelName="A", ImagerPixelSpacing=[2, 3]
    )
    write_png(export / "labels/A3.png", lungs[:80])
    write_png(export / "labels/B3.png", write_chest(export / "dicom/B3.dcm", ManufacturerModelName="B", PixelData=b""))
    run = medtta.adapt(export / "dicom", tmp_path / "run")
    evaluation = medtta.evaluate(run.path, labels=export / "labels")

    each = {
        name: dice(mask_of(run, f"{name}.dcm"), label(export, name))
        for name in ("A0", "A1", "A2", "A3", "B0", "B1", "B2")
    }
    first, second = evaluation.scanners
    assert (first.n, first.coverage, second.n, evaluation.overall.n) == (4, 0.75, 4, 8)
    assert first.dice == pytest.approx(np.mean([each[f"A{index}"] for index in range(4)]))
    assert first.dice_accepted == pytest.approx(np.mean([each[f"A{index}"] for index in range(3)]))
    assert second.dice == pytest.approx(sum(each[f"B{index}"] for index in range(3)) / 4)  # No mask scores 0.
    assert first.dice_low < first.dice < first.dice_high
    assert [float(row["dice"]) for row in rows(run.path / "evaluation.csv")[:2]] == pytest.approx(
        [first.dice, second.dice], abs=1e-6
    )
    assert evaluation.risk_coverage[-1] == pytest.approx((1, 1 - evaluation.overall.dice))
    assert 0.5 < evaluation.overall.normalised_aurc <= 1

    pair = (torch.tensor(it)[None, None] for it in (mask_of(run, "A3.dcm"), label(export, "A3")))
    expected = compute_hausdorff_distance(*pair, include_background=True, percentile=95, spacing=[2, 3]).item()
    assert next(it.hd95_mm for it in evaluation.files if it.file == "A3.dcm") == pytest.approx(expected, rel=1e-4)


def test_labels_of_every_format_match_by_path_stem_or_uid(export, tmp_path):
    run, labels = medtta.adapt(export / "dicom", tmp_path / "run"), tmp_path / "labels"
    (labels / "deep").mkdir(parents=True)
    nibabel.save(nibabel.Nifti1Image(label(export, "A0").T.astype("u1")[..., None], np.eye(4)), labels / "A0.nii.gz")
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(2 * label(export, "A1").astype("u1")), labels / "deep/a1.seg.nrrd")
    (labels / "B0.dcm").write_bytes(new_seg(label(export, "A2"), (), export / "dicom/A2.dcm", "accepted"))
    write_png(labels / f"{by_file(run)['B0.dcm'].sop_uid}.png", label(export, "B0"))
    write_png(labels / "B1.dcm.png", label(export, "B1"))
    Image.fromarray(label(export, "B2")).convert("RGB").save(labels / "B2.PNG")
    evaluation = medtta.evaluate(run.path, labels=labels)
    assert evaluation.problems == []
    assert evaluation.files == medtta.evaluate(run.path, labels=export / "labels").files


def test_no_label_is_dropped_silently(export, tmp_path):
    labels = export / "labels"
    write_chest(export / "dicom/x/twin.dcm", 1)
    write_chest(export / "dicom/y/twin.dcm", 2)
    shutil.copy(labels / "A0.png", labels / "twin.png")
    shutil.copy(labels / "A0.png", labels / "A0.nii")
    (labels / "A1.png").rename(labels / "stranger.png")
    write_png(labels / "A2.png", label(export, "A2").T)
    write_png(labels / "B1.png", ~label(export, "B1"))
    (labels / "B0.png").write_bytes(b"\x89PNG")
    evaluation = medtta.evaluate(medtta.adapt(export / "dicom", tmp_path / "run").path, labels=labels)
    assert {problem.file: problem.kind for problem in evaluation.problems} == {
        "A0.dcm": "ambiguous",
        "A1.dcm": "missing",
        "A2.dcm": "wrong size",
        "B0.dcm": "unreadable",
        "B1.dcm": "unreadable",
        "x/twin.dcm": "ambiguous",
        "y/twin.dcm": "ambiguous",
        "stranger.png": "unused",
    }
    assert evaluation.overall.n == 1 and len(rows(tmp_path / "run/label_problems.csv")) == 8


def test_ignored_pixels_are_left_out_and_distances_without_spacing_are_in_pixels(tmp_path):
    truth = write_chest(tmp_path / "in/a.dcm", ImagerPixelSpacing=None)
    run = medtta.adapt(tmp_path / "in", tmp_path / "run")
    write_png(tmp_path / "labels/a.png", truth)
    write_png(tmp_path / "ignore/a.png", truth != mask_of(run, "a.dcm"))
    overall = medtta.evaluate(run.path, labels=tmp_path / "labels", ignore=tmp_path / "ignore").overall
    assert (overall.dice, overall.hd95_unit) == (1, "px")


def test_compare_decodes_once_and_agrees_with_separate_runs(export, tmp_path, monkeypatch):
    decoded, call = [], decoders._call
    monkeypatch.setattr(decoders, "_call", lambda read, path, *rest: decoded.append(path) or call(read, path, *rest))
    comparison = medtta.compare(export / "dicom", labels=export / "labels", out=tmp_path / "out", methods="tent,adabn")
    assert sum(str(path).endswith(".dcm") for path in decoded) == 6

    alone = medtta.adapt(export / "dicom", tmp_path / "alone", method="tent")
    means = {row.method: row for row in comparison.rows if row.scanner == "mean of scanners"}
    assert means["tent"].dice == pytest.approx(medtta.evaluate(alone.path, labels=export / "labels").mean_of_scanners)
    assert means["tent"].gain == pytest.approx(means["tent"].dice - means["none"].dice)
    assert means["tent"].gain_low < means["tent"].gain < means["tent"].gain_high
    assert len(rows(tmp_path / "out/comparison.csv")) == 9
    assert Image.open(tmp_path / "out/comparison.png").width > 500
