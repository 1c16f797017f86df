import numpy as np
import pydicom
import pytest
import torch
from helpers import SMALL, dice, mask_of, network, write_chest
from phantom_models import elsewhere
from torch.nn import functional as F

import medtta
from medtta.imaging.phantoms import chest


def test_a_path_a_dataset_and_an_array_get_the_folder_runs_mask_and_nothing_is_written(
    sample, sample_run, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    file, dataset = "room/odd/upside_down.dcm", pydicom.dcmread(sample / "dicom/room/odd/upside_down.dcm")
    (row,) = (it for it in sample_run.results if it.file == file)
    for given in (sample / "dicom" / file, dataset):
        found = medtta.segment(given)
        assert (found.accepted, found.confidence, found.note, found.scanner) == (
            True,
            row.confidence,
            row.note,
            row.scanner,
        )
        assert np.array_equal(found.mask, mask_of(sample_run, file))
    values = dataset.pixel_array
    for given in (values, values / 4095 - 0.5, torch.from_numpy(values.astype(int))[None], np.stack([values] * 3, -1)):
        assert dice(medtta.segment(given).mask, found.mask) > 0.995
    assert not any(tmp_path.iterdir()) and dataset == pydicom.dcmread(sample / "dicom" / file)


@pytest.mark.parametrize("shape", [(701, 641), (50, 302), (333, 47), (256, 256)])
def test_a_mask_is_the_networks_logit_enlarged_to_the_last_column(shape):
    coarse = torch.randn(1, 1, 9, 9, generator=torch.Generator().manual_seed(0))
    picture = F.interpolate(coarse, shape, mode="bicubic")[0, 0].numpy()
    net = torch.nn.Conv2d(1, 1, 1).requires_grad_(False)
    net.weight.fill_(12), net.bias.fill_(-6)
    logit = F.interpolate(net(SMALL(picture[None])[None]), shape, mode="bilinear", antialias=True)[0, 0].numpy()
    mask = medtta.segment(picture, model=net, preprocessing=SMALL, config={"method": "none"}).mask
    assert np.array_equal(mask[abs(logit) > 0.5], logit[abs(logit) > 0.5] > 0)


def test_what_is_no_chest_is_not_accepted_and_what_is_no_picture_is_an_error(sample):
    found = medtta.segment(sample / "dicom/plate/odd/limb.dcm")
    assert not found.accepted and "frontal chest" in found.reason
    header = pydicom.dcmread(sample / "dicom/room/chest1.dcm", stop_before_pixels=True)
    for given, message in [
        (np.zeros((5, 64, 64)), "shape"),
        (None, "expected a path"),
        (header, "no pixel data"),
        ("absent", "absent"),
    ]:
        with pytest.raises(medtta.MedttaError, match=message):
            medtta.segment(given)


def test_a_state_is_used_for_its_scanner_and_left_as_it_is(bundle, tmp_path):
    for seed in range(4):
        write_chest(tmp_path / f"in/{seed}", seed, elsewhere, ManufacturerModelName="A")
    run = medtta.adapt(tmp_path / "in", tmp_path / "run", model=bundle, state=tmp_path / "state")
    stored = {path: path.read_bytes() for path in tmp_path.glob("state/**/*.*")}
    options = {"model": bundle, "state": tmp_path / "state"}
    known, other = (
        medtta.segment(tmp_path / "in/0", **options),
        medtta.segment(elsewhere(chest(9, (90, 80))[0]), **options),
    )
    assert (known.used_state, other.used_state) == (True, False) and np.array_equal(known.mask, mask_of(run, "0"))
    assert np.array_equal(medtta.segment(tmp_path / "in/0", **options).mask, known.mask)
    assert stored == {path: path.read_bytes() for path in tmp_path.glob("state/**/*.*")}
    with pytest.raises(medtta.MedttaError, match="another model"):
        medtta.segment(tmp_path / "in/0", state=tmp_path / "state")


def test_the_model_stays_loaded_until_it_changes(monkeypatch):
    loads, load = [], medtta.load_model
    monkeypatch.setattr(
        "medtta.pipeline.segment.load_model", lambda *given, **named: loads.append(1) or load(*given, **named)
    )
    net, picture = network("BatchUNet"), chest(0, (80, 80))[0]
    first, again = (medtta.segment(picture, model=net, preprocessing=SMALL).mask for _ in range(2))
    for weight in net.parameters():
        weight.data.neg_()
    changed = medtta.segment(picture, model=net, preprocessing=SMALL).mask
    assert len(loads) == 2 and np.array_equal(first, again) and not np.array_equal(first, changed)
