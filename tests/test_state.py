import json

import numpy as np
import pytest
from helpers import SMALL, mask_of, network, outputs, write_chest, write_export, write_png

import medtta
from medtta.imaging.phantoms import chest
from medtta.store.folders import claim_folder


def learned(state):
    return {it.scanner: it.radiographs for it in medtta.list_state(state)}


@pytest.mark.parametrize("method", ["adabn", "tent", "sar", "itta"])
def test_the_next_run_goes_on_from_the_saved_state(export, tmp_path, method):
    state, options = tmp_path / "state", {"model": network("BatchUNet"), "preprocessing": SMALL, "method": method}
    medtta.adapt(export / "dicom", tmp_path / "first", state=state, **options)
    write_chest(tmp_path / "new.dcm", 77, ManufacturerModelName="a")
    warm = medtta.adapt(tmp_path / "new.dcm", tmp_path / "warm", state=state, **options)
    cold = medtta.adapt(tmp_path / "new.dcm", tmp_path / "cold", **options)
    assert {name.lower(): count for name, count in learned(state).items()} == {"synthetic a": 4, "synthetic b": 3}
    assert warm.scanners[0].account != cold.scanners[0].account


def test_auto_learns_nothing_from_the_same_folder_again(export, tmp_path):
    first, second = (medtta.adapt(export / "dicom", tmp_path / name, state=tmp_path / "state") for name in ("1", "2"))
    assert outputs(first.path) == outputs(second.path)
    assert set(learned(tmp_path / "state").values()) == {3}


@pytest.mark.parametrize(
    ("episode", "alone"), [("image", [True, True]), ("study", [True, False]), ("run", [False, False])]
)
def test_episodes_bound_what_a_picture_can_learn_from(tmp_path, episode, alone):
    for index in range(4):
        write_chest(tmp_path / f"all/{index}", index, StudyInstanceUID=f"1.{index // 2}")
    options = {"model": network("BatchUNet"), "preprocessing": SMALL, "method": "adabn", "episode": episode}
    options["config"] = {"adabn": {"statistics": "scanner"}}
    whole = medtta.adapt(tmp_path / "all", tmp_path / "whole", state=tmp_path / "state", **options)
    same = []
    for gone in ("23", "1"):
        for name in gone:
            (tmp_path / "all" / name).unlink()
        part = medtta.adapt(tmp_path / "all", tmp_path / f"without {gone}", **options)
        same.append(np.array_equal(mask_of(part, "0"), mask_of(whole, "0")))
    assert same == alone
    assert whole.scanners[0].adapted and learned(tmp_path / "state") == {}


def test_state_is_refused_under_another_model_or_method_until_reset(export, tmp_path, cli):
    state = tmp_path / "state"
    medtta.adapt(export / "dicom", tmp_path / "first", state=state, method="tent")
    with pytest.raises(medtta.MedttaError, match="method tent, not sar"):
        medtta.adapt(export / "dicom", tmp_path / "refused", state=state, method="sar")
    with pytest.raises(medtta.MedttaError, match="another model"):
        medtta.adapt(
            export / "dicom",
            tmp_path / "refused",
            state=state,
            method="tent",
            model=network("UNet"),
            preprocessing=SMALL,
        )
    assert not (tmp_path / "refused").exists()

    assert cli("state", "reset", state, "--scanner", "synthetic a").returncode == 0
    listed = cli("state", "list", state).stdout
    assert "Synthetic B" in listed and "Synthetic A" not in listed
    assert medtta.reset_state(state) == 1
    assert medtta.adapt(export / "dicom/A0.dcm", tmp_path / "after", state=state, method="none").counts["accepted"] == 1


def test_state_in_use_damaged_or_newer_is_refused(export, tmp_path):
    state = tmp_path / "state"
    medtta.adapt(export / "dicom", tmp_path / "first", state=state)
    with (
        claim_folder(state, marker="state.json", kind="state"),
        pytest.raises(medtta.MedttaError, match="another process"),
    ):
        medtta.adapt(export / "dicom", tmp_path / "second", state=state)
    next(state.glob("scanners/*")).write_bytes(b"cut")
    with pytest.raises(medtta.MedttaError, match="damaged"):
        medtta.adapt(export / "dicom", tmp_path / "second", state=state)
    (state / "state.json").write_text(
        json.dumps(json.loads((state / "state.json").read_text()) | {"format_version": 4})
    )
    with pytest.raises(medtta.MedttaError, match="upgrade medtta"):
        medtta.adapt(export / "dicom", tmp_path / "second", state=state)


def test_an_old_run_never_overwrites_newer_state(export, tmp_path):
    options = {"state": tmp_path / "state", "method": "tent"}
    medtta.adapt(export / "dicom/A0.dcm", tmp_path / "old", **options)
    medtta.adapt(export / "dicom/A1.dcm", tmp_path / "new", **options)
    again = medtta.adapt(export / "dicom/A0.dcm", tmp_path / "old", **options)
    assert learned(tmp_path / "state") == {"Synthetic A": 2} and "left as it is" in again.notes[0]


def test_reusing_a_run_folder_keeps_the_baseline(tmp_path):
    export, options = write_export(tmp_path / "export", ["A"], 5), {"state": tmp_path / "state", "method": "none"}
    medtta.adapt(export / "dicom", tmp_path / "run", **options)
    (baseline,) = medtta.list_state(tmp_path / "state")
    write_chest(export / "dicom/cut", 9, lambda it: it[:80], ManufacturerModelName="A")
    assert medtta.adapt(export / "dicom", tmp_path / "run", **options).scanners[0].confidence < baseline.confidence
    (after,) = medtta.list_state(tmp_path / "state")
    assert after.confidence == baseline.confidence and after.history.first[:-1] == baseline.history.first


@pytest.mark.parametrize("method", ["adabn", "tent"])
def test_no_picture_is_learned_from_twice(export, tmp_path, method):
    options = {"model": network("BatchUNet"), "preprocessing": SMALL, "method": method, "state": tmp_path / "state"}
    medtta.adapt(export / "dicom", tmp_path / "run", **options)
    write_chest(export / "dicom/new.dcm", 77, ManufacturerModelName="A")
    for out in ("run", "another"):
        medtta.adapt(export / "dicom", tmp_path / out, **options)
        assert learned(tmp_path / "state") == {"Synthetic A": 4, "Synthetic B": 3}


def test_a_folders_name_stays_out_of_the_state(tmp_path):
    write_png(tmp_path / "in/Zyxwvu Qponm/front.png", chest(0, (96, 96))[0])
    medtta.adapt(tmp_path / "in", tmp_path / "run", state=tmp_path / "state", method="adabn")
    stored = b"".join(bytes(path) + path.read_bytes() for path in (tmp_path / "state").rglob("*") if path.is_file())
    assert b"zyxwvu" not in stored.lower() and list(learned(tmp_path / "state").values()) == [1]
    assert medtta.reset_state(tmp_path / "state", scanner="Zyxwvu Qponm") == 1
