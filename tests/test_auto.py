"""The default method, on a small network that has only ever seen clean phantoms."""

import numpy as np
import pytest
import torch
from helpers import SMALL, by_file, dice, mask_of, write_chest
from monai.networks.nets import UNet
from torch.nn import functional as F

import medtta
from medtta.adaptation import auto
from medtta.imaging.phantoms import chest
from medtta.imaging.ranges import unit_range


def phantoms(seeds):
    images, lungs = (
        torch.from_numpy(np.stack(part))[:, None] for part in zip(*(chest(it, (64, 64)) for it in seeds), strict=True)
    )
    return unit_range(images), lungs


def elsewhere(images):
    """Another scanner: dark and flat."""
    return 0.02 + 0.45 * images


@pytest.fixture(scope="module")
def source():
    torch.manual_seed(0)
    net, (images, lungs) = UNet(2, 1, 2, (8, 16, 16), (2, 2), norm="batch"), phantoms(range(24))
    optimizer = torch.optim.Adam(net.parameters(), 2e-2)
    for step in range(150):
        batch = slice(step % 3, None, 3)
        optimizer.zero_grad()
        F.cross_entropy(net(images[batch]), lungs[batch, 0].long()).backward()
        optimizer.step()
    return net.eval()


def score(logits, lungs):
    return dice(logits.argmax(1, keepdim=True).numpy() > 0, lungs.numpy())


@pytest.mark.parametrize("count", [1, 16])
def test_recovers_from_a_shift(source, count):
    images, lungs = phantoms(range(100, 100 + count))
    adapter = medtta.AutoAdapter(source)
    adapter.fit(elsewhere(images))
    assert score(source(elsewhere(images)), lungs) < 0.7
    assert score(adapter.predict(elsewhere(images)), lungs) > 0.85
    assert adapter.outcome().adapted


def test_never_teaches_itself_one_blob():
    blob = torch.nn.Sequential(torch.nn.AvgPool2d(15, 1, 7), torch.nn.Conv2d(1, 1, 1))
    blob[1].weight.data.fill_(50), blob[1].bias.data.fill_(-15)
    adapter = medtta.AutoAdapter(blob)
    adapter.fit(phantoms(range(12))[0])
    assert "too few plausible masks" in adapter.outcome().account


def test_order_and_repeats_change_nothing(source):
    images = elsewhere(phantoms(range(100, 108))[0])
    first, second = medtta.AutoAdapter(source, steps=8), medtta.AutoAdapter(source, steps=8)
    first.fit(images)
    second.fit([*images.flip(0), *images[:3]])
    second.fit(images)
    assert second.pictures == 8
    assert torch.equal(first.predict(images), second.predict(images))


def test_self_training_that_goes_wrong_is_undone(source, monkeypatch):
    monkeypatch.setattr(auto, "self_train", lambda _, weights, *rest: [weight.normal_() for weight in weights])
    images = elsewhere(phantoms(range(100, 112))[0])
    ruined, untrained = medtta.AutoAdapter(source), medtta.AutoAdapter(source, steps=0)
    ruined.fit(images)
    untrained.fit(images)
    assert "was undone" in ruined.outcome().account
    assert torch.equal(ruined.predict(images), untrained.predict(images))


def test_the_sample_is_bounded(source):
    adapter = medtta.AutoAdapter(source, steps=0)
    adapter.fit(phantoms(range(40))[0])
    assert adapter.pictures == 32 and not adapter.wants_more


@pytest.mark.parametrize("method", ["auto", "adabn", "tent"])
def test_names_other_scanners_copies_and_odd_pictures_change_nothing(source, tmp_path, method):
    for index in range(7):
        write_chest(tmp_path / f"clean/{index}", index, np.sqrt)
        write_chest(tmp_path / f"mixed/{9 - index}-same", index, np.sqrt)
        write_chest(tmp_path / f"mixed/{9 - index}-other", 50 + index, np.square, Manufacturer="Other")
    write_chest(tmp_path / "mixed/copy", 3, np.sqrt, SOPInstanceUID="1.2.3")
    for index, odd in enumerate([np.flipud, np.rot90, lambda it: 1 - it, np.zeros_like]):
        write_chest(tmp_path / f"mixed/odd{index}", 20 + index, odd)

    options = {"model": source, "preprocessing": SMALL, "method": method, "config": {"auto": {"steps": 8}}}
    clean, mixed = (medtta.adapt(tmp_path / name, tmp_path / f"{name}-run", **options) for name in ("clean", "mixed"))
    for index in range(7):
        assert np.array_equal(mask_of(clean, str(index)), mask_of(mixed, f"{9 - index}-same"))
        assert by_file(clean)[str(index)].confidence == by_file(mixed)[f"{9 - index}-same"].confidence
    assert np.array_equal(mask_of(mixed, "copy"), mask_of(clean, "3"))


def test_a_small_chest_in_a_wide_collimation_is_found(tmp_path):
    border = ((40, 200), (150, 60))
    lungs = write_chest(tmp_path / "a", 1, lambda picture: np.pad(picture, border))
    run = medtta.adapt(tmp_path / "a", tmp_path / "run")
    assert run.results[0].status == "accepted"
    assert dice(mask_of(run, "a"), np.pad(lungs, border)) > 0.9
