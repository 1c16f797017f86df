"""The default method, on small networks that have only ever seen clean phantoms."""

import copy
import re
import signal
import threading
import time
from functools import partial

import numpy as np
import pytest
import torch
from helpers import SMALL, by_file, dice, mask_of, network, write_bundle, write_chest, write_png
from monai import transforms as T
from monai.data import DataLoader, Dataset, decollate_batch
from phantom_models import UNET, elsewhere, phantoms, trained
from torch.nn import functional as F
from typer.testing import CliRunner

import medtta
from medtta.cli.commands import app
from medtta.imaging.phantoms import chest


@pytest.fixture(scope="module")
def anatomy():
    """The reference's logits of each phantom, found once."""
    adapter = medtta.AutoAdapter(network("UNet"))
    return torch.stack([adapter.examine(image) for image in phantoms(range(100, 140))[0]])


IMAGES, LUNGS = phantoms(range(100, 140))
SEEN, UNSEEN = slice(32), slice(32, 40)


def score(logits, lungs=LUNGS[UNSEEN], label=1):
    return dice(logits.argmax(1, keepdim=True).numpy() == label, lungs.numpy())


def fitted(net, images, anatomy, each=32, **settings):
    adapter = medtta.AutoAdapter(net, **settings)
    for part, logits in zip(images.split(each), anatomy.split(each), strict=True):
        adapter.load_state(adapter.state())  # As from one day's run to the next
        adapter.fit(part, list(logits))
    return adapter


def test_fitting_is_kept_and_helps_on_pictures_that_it_never_saw(source, anatomy):
    images = elsewhere(IMAGES) * torch.linspace(0.6, 1, 64)  # No tone curve undoes this, and the model finds nothing.
    tuned, framed = (fitted(source, images[SEEN], anatomy[SEEN], steps=steps) for steps in (None, 0))
    before, only_framed, after = (
        score(it)
        for it in (
            source(images[UNSEEN]),
            *(adapter.predict(images[UNSEEN], anatomy[UNSEEN]) for adapter in (framed, tuned)),
        )
    )
    assert before < 0.3 and after > max(0.92, only_framed + 0.03)
    assert tuned.outcome().adapted and "Fine-tuned" in tuned.outcome().account

    resumed = medtta.AutoAdapter(source)
    resumed.load_state(tuned.state())
    assert torch.equal(resumed.predict(images[:2], anatomy[:2]), tuned.predict(images[:2], anatomy[:2]))
    tuned.reset()
    assert tuned.state() == {} and torch.allclose(tuned.predict(images[:1], anatomy[:1]), source(images[:1]), atol=1e-4)


def test_a_film_or_two_a_day_ends_as_well_as_one_run(source, anatomy):
    images = elsewhere(IMAGES)
    at_once, daily = (fitted(source, images[SEEN], anatomy[SEEN], each) for each in (32, 2))
    at_once, daily = (score(adapter.predict(images[UNSEEN], anatomy[UNSEEN])) for adapter in (at_once, daily))
    assert daily > at_once - 0.01


def test_a_saved_fit_goes_on_exactly_as_one_that_was_never_saved(source, anatomy):
    net, images = medtta.load_model(source, preprocessing=SMALL).network, elsewhere(IMAGES[:4])
    resumed, unbroken = fitted(net, images, anatomy[:4], each=2), medtta.AutoAdapter(net)
    for day in (slice(2), slice(2, 4)):
        unbroken.fit(images[day], list(anatomy[day]))
    assert resumed.steps > 20 and all(torch.equal(it, unbroken.state()[name]) for name, it in resumed.state().items())


def test_a_change_of_processing_is_noticed_and_fitted_again(source, anatomy):
    def changed(images):
        return images**9

    adapter = fitted(source, elsewhere(IMAGES[SEEN]), anatomy[SEEN], steps=60)
    steps = int(adapter.steps)
    adapter.fit(elsewhere(IMAGES[UNSEEN]), list(anatomy[UNSEEN]))
    assert adapter.steps == steps
    before = score(adapter.predict(changed(IMAGES[UNSEEN]), anatomy[UNSEEN]))
    adapter.fit(changed(IMAGES[SEEN]), list(anatomy[SEEN]))
    assert "adapted again" in adapter.outcome().account
    assert score(adapter.predict(changed(IMAGES[UNSEEN]), anatomy[UNSEEN])) > before + 0.02


@pytest.mark.parametrize("method", ["auto", "input"])
def test_arriving_pictures_check_a_fit_at_no_cost_in_passes_and_a_change_is_fitted_again(source, method):
    def served(images):
        passes.clear()
        return torch.cat([inferer(it, net) for it in images.split(1)]), sum(passes)

    passes, net = [], copy.deepcopy(source)
    net.register_forward_hook(lambda _, __, logits: passes.append(len(logits)))
    options = {"config": {method: {"steps": 40}}, "columns_first": False, "check_views": False}
    inferer = medtta.AdaptiveInferer(method, **options)
    inferer.fit([elsewhere(IMAGES[SEEN])], net)
    fit, new = inferer.state_dict()["unknown scanner"], elsewhere(IMAGES[UNSEEN])
    (checking, passes_to_check), (repeated, passes_to_repeat) = served(new), served(new)
    checked = inferer.state_dict()["unknown scanner"]
    assert torch.equal(checking, repeated) and passes_to_check == passes_to_repeat > 0
    assert {name for name, it in checked.items() if not torch.equal(it, fit[name])} == {"monitor.recent", "seen"}

    served(IMAGES[:16] ** 9)
    assert "adapted again" in inferer.outcomes()["unknown scanner"].account


def test_a_model_that_is_right_is_left_alone(source):
    with torch.no_grad():
        logits = source(IMAGES)
    agreeing = (logits[:, 1:] - logits[:, :1]).expand(-1, 5, -1, -1)
    adapter = fitted(source, IMAGES[SEEN], agreeing[SEEN])
    assert not adapter.outcome().adapted and adapter.steps == 0
    assert score(adapter.predict(IMAGES[UNSEEN], agreeing[UNSEEN]), logits[UNSEEN].argmax(1, keepdim=True) > 0) > 0.998


def test_the_area_behind_the_heart_stays_as_the_model_has_it(anatomy):
    rows, columns = torch.meshgrid(torch.arange(64), torch.arange(64), indexing="ij")
    heart = (rows > 28) & (rows < 42) & (columns > 34) & (columns < 46)
    anatomy = anatomy.clone()
    anatomy[:, 1] = torch.where(heart, 9, anatomy[:, 0])
    for net, is_included in [(trained(lambda _, lungs: lungs | heart), True), (trained(lambda _, lungs: lungs), False)]:
        adapter = fitted(net, elsewhere(IMAGES[SEEN]), anatomy[SEEN], steps=80)
        masks = adapter.predict(elsewhere(IMAGES[UNSEEN]), anatomy[UNSEEN]).argmax(1, keepdim=True)
        assert adapter.steps and masks[heart & ~LUNGS[UNSEEN]].float().mean() == pytest.approx(
            float(is_included), abs=0.2
        )


@pytest.mark.parametrize(
    ("other", "gamma", "least"),
    [
        (lambda images: images > 0.7, 1.3, 0.7),
        (lambda images: (torch.arange(64)[:, None] > 54) & (images > 0.3), 1.3, 0.7),
        (lambda images: (torch.arange(64)[:, None] > 50) & (images > 0.6), 1.6, 0),
    ],
    ids=["known by its look", "known by its place in the picture, which framing changes", "known by both"],
)
def test_a_class_that_the_reference_doesnt_know_survives(anatomy, other, gamma, least):
    net = trained(lambda images, lungs: torch.where(lungs, 1, 2 * other(images)), classes=3)
    images, truth = IMAGES**gamma, (other(IMAGES) & ~LUNGS)[UNSEEN]
    adapter = fitted(net, images[SEEN], anatomy[SEEN], classes=medtta.load_model(net, preprocessing=SMALL).classes)
    before, after = net(images[UNSEEN]), adapter.predict(images[UNSEEN], anatomy[UNSEEN])
    assert adapter.steps and score(after) > score(before)
    assert score(after, truth, label=2) > score(before, truth, label=2) - 0.01 > least


def test_a_model_of_something_else_is_never_forced_into_two_lungs(anatomy):
    net = trained(lambda images, lungs: (images > 0.6) & ((torch.arange(64) - 32).abs() < 8))
    adapter = fitted(net, IMAGES[SEEN], anatomy[SEEN])
    assert "nothing like two lungs" in adapter.outcome().account
    assert torch.allclose(adapter.predict(IMAGES[UNSEEN], anatomy[UNSEEN]), net(IMAGES[UNSEEN]), atol=1e-4)


def test_fitting_inside_a_callers_autocast_learns_the_same(source, anatomy):
    plain = fitted(source, elsewhere(IMAGES[:8]), anatomy[:8], steps=24).state()
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        inside = fitted(source, elsewhere(IMAGES[:8]), anatomy[:8], steps=24).state()
    assert plain["steps"] == 6 and all(torch.equal(plain[name], inside[name]) for name in plain)


@pytest.mark.parametrize("method", ["auto", "adabn", "tent"])
def test_names_other_scanners_copies_and_odd_pictures_change_nothing(source, tmp_path, method):
    for index in range(4):
        write_chest(tmp_path / f"clean/{index}", index, elsewhere)
        write_chest(tmp_path / f"mixed/{9 - index}-same", index, elsewhere)
        write_chest(tmp_path / f"mixed/{9 - index}-other", 50 + index, np.sqrt, Manufacturer="Other")
    write_chest(tmp_path / "mixed/copy", 3, elsewhere, SOPInstanceUID="1.2.3")
    for index, odd in enumerate([lambda it: it[:, :64], np.zeros_like]):
        write_chest(tmp_path / f"mixed/odd{index}", 20 + index, odd)

    options = {"model": source, "preprocessing": SMALL, "method": method}
    clean, mixed = (medtta.adapt(tmp_path / name, tmp_path / f"{name}-run", **options) for name in ("clean", "mixed"))
    for index in range(4):
        assert np.array_equal(mask_of(clean, str(index)), mask_of(mixed, f"{9 - index}-same"))
        assert by_file(clean)[str(index)].confidence == by_file(mixed)[f"{9 - index}-same"].confidence
    assert np.array_equal(mask_of(mixed, "copy"), mask_of(clean, "3"))


@pytest.mark.stress
def test_the_command_line_and_the_plugin_agree_and_share_a_state(source, tmp_path):
    for seed in range(35):  # More than a sample
        picture, lungs = chest(seed, (64, 64))
        write_png(tmp_path / f"ward/{seed:02}.png", elsewhere(picture))
        write_png(tmp_path / f"labels/{seed:02}.png", lungs)
    options = {"model": source, "preprocessing": SMALL}
    run = medtta.adapt(tmp_path / "ward", tmp_path / "run", state=tmp_path / "by command", **options)
    unadapted = medtta.adapt(tmp_path / "ward", tmp_path / "none", method="none", **options)
    after, before = (medtta.evaluate(it.path, labels=tmp_path / "labels").overall.dice for it in (run, unadapted))
    (stated,) = run.scanners
    assert after > before + 0.1
    assert stated.expected_dice_before == pytest.approx(unadapted.scanners[0].expected_dice_after, abs=0.003)
    assert stated.expected_dice_after - stated.expected_dice_before == pytest.approx(after - before, abs=0.03)

    steps = T.Compose([medtta.LoadRadiograph(), SMALL])
    batches = list(DataLoader(Dataset(sorted((tmp_path / "ward").iterdir()), steps), batch_size=6))
    fitting = medtta.AdaptiveInferer("auto", state=tmp_path / "by plugin")
    fitting.fit(batches, source)
    fitting.save_state()
    for inferer in (fitting, medtta.AdaptiveInferer("auto", state=tmp_path / "by command")):
        predictions = decollate_batch(inferer(batches[0], source))
        for logits, image, result in zip(predictions, batches[0], run.results, strict=False):
            verdict = medtta.Abstain()(logits, image)
            assert dice(logits.argmax(0).numpy() > 0, mask_of(run, result.file)) > 0.995
            assert verdict["confidence"] == pytest.approx(result.confidence, abs=0.003)
            assert verdict["accepted"] == (result.status == "accepted")
    again = medtta.adapt(tmp_path / "ward/00.png", tmp_path / "again", state=tmp_path / "by plugin", **options)
    assert dice(mask_of(again, "00.png"), mask_of(run, "00.png")) > 0.995


def bundle_of(net, folder, scaling):
    steps = [{"_target_": "Resized", "keys": "image", "spatial_size": [64, 64], "mode": "area"}, *scaling]
    network_def = {"_target_": "UNet", "out_channels": 2} | UNET
    config = {"network_def": network_def, "preprocessing": {"_target_": "Compose", "transforms": steps}}
    return write_bundle(folder, config, net.state_dict())


def test_another_model_can_be_the_reference(source, tmp_path):
    thin = trained(lambda _, lungs: F.max_pool2d(1 - lungs.float(), 3, 1, 1) == 0)
    reference = bundle_of(thin, tmp_path / "thin", [{"_target_": "ScaleIntensityd", "keys": "image"}])
    lungs = [write_chest(tmp_path / f"in/{seed}", seed) for seed in range(8)]
    options = {"model": source, "preprocessing": SMALL, "config": {"reference": reference, "auto": {"steps": 400}}}
    run = medtta.adapt(tmp_path / "in", tmp_path / "run", **options)
    assert run.scanners[0].expected_dice_after > run.scanners[0].expected_dice_before
    assert 0.6 < mask_of(run, "0").sum() / lungs[0].sum() < 0.9


def test_a_model_that_expects_another_value_range_is_told(source, export, tmp_path):
    options = {"model": bundle_of(source, tmp_path / "bundle", []), "method": "none"}
    with pytest.raises(medtta.MedttaError, match=r"model\.value_range to \[0, 1\]"):
        medtta.adapt(export / "dicom/A0.dcm", tmp_path / "run", **options)
    config = {"model": {"value_range": [0, 1]}}
    assert medtta.adapt(export / "dicom/A0.dcm", tmp_path / "set", config=config, **options).notes == []


def test_a_small_chest_in_a_wide_collimation_is_found(tmp_path):
    border = ((40, 200), (150, 60))
    lungs = write_chest(tmp_path / "a", 1, lambda picture: np.pad(picture, border))
    run = medtta.adapt(tmp_path / "a", tmp_path / "run")
    assert run.results[0].status == "accepted"
    assert dice(mask_of(run, "a"), np.pad(lungs, border)) > 0.9


class FixedSize(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network, self.offsets = network, torch.nn.Parameter(torch.zeros(64, 64))

    def forward(self, x):
        return self.network(x + self.offsets)


@pytest.mark.parametrize(("wrap", "is_halved"), [(lambda it: it, True), (FixedSize, False)])
def test_a_large_models_student_works_at_half_the_size_if_it_can(source, anatomy, monkeypatch, wrap, is_halved):
    monkeypatch.setattr("medtta.adaptation.auto.LARGE", 64)
    images = elsewhere(IMAGES) * torch.linspace(0.6, 1, 64)
    state = fitted(wrap(source), images[SEEN], anatomy[SEEN]).state()
    (resumed := medtta.AutoAdapter(wrap(source))).load_state(state)
    assert ("is_halved" in state) == is_halved and score(resumed.predict(images[UNSEEN], anatomy[UNSEEN])) > 0.9


def test_the_largest_layers_are_not_tuned_but_a_state_that_tuned_them_still_loads(source, anatomy, monkeypatch):
    images = elsewhere(IMAGES)[:4] * torch.linspace(0.6, 1, 64)
    all_tuned = fitted(source, images, anatomy[:4])
    monkeypatch.setattr("medtta.adaptation.auto.MOST_TUNED", 1000)
    largest = [
        [name for name, it in adapter.state().items() if it.numel() > 1000]
        for adapter in (all_tuned, fitted(source, images, anatomy[:4]))
    ]
    assert largest[0] and not largest[1]
    (resumed := medtta.AutoAdapter(source)).load_state(all_tuned.state())
    assert torch.equal(resumed.predict(images, anatomy[:4]), all_tuned.predict(images, anatomy[:4]))
    assert all(torch.equal(it, resumed.state()[name]) for name, it in all_tuned.state().items())
    resumed.reset()
    assert not resumed.state()


@pytest.mark.parametrize(
    "options", [{"padding": 1}, {"stride": 2}, {"padding": "same"}, {"dilation": 2}, {"groups": 2}]
)
def test_a_huge_convolution_gives_pytorchs_values_and_gradients(monkeypatch, options):
    monkeypatch.setattr("medtta.models.frozen.HUGE_KERNEL", 10)
    torch.manual_seed(0)
    net, images = torch.nn.Sequential(torch.nn.Conv2d(4, 2, 3, **options)), torch.rand(2, 4, 9, 7, requires_grad=True)
    ours, theirs = medtta.Adapter(net).network(images), net(images)
    assert torch.allclose(ours, theirs, atol=1e-6)
    assert torch.allclose(*(torch.autograd.grad(it.square().sum(), images)[0] for it in (ours, theirs)), atol=1e-5)


@pytest.mark.parametrize("method", ["auto", "tent"])
def test_a_large_model_on_several_threads_is_the_same_with_any_number_of_workers(bundle, tmp_path, monkeypatch, method):
    monkeypatch.setattr("medtta.models.loading.LARGE_MODEL", 0)
    for seed in range(4):
        write_chest(tmp_path / f"in/{seed}", seed, elsewhere, DeviceSerialNumber=str(seed % 2))
    one, two = (
        medtta.adapt(tmp_path / "in", tmp_path / f"{it}", model=bundle, method=method, config={"workers": it})
        for it in (1, 2)
    )
    assert all(it.adapted for it in one.scanners) and torch.get_num_threads() == 1
    assert [it.confidence for it in one.results] == [it.confidence for it in two.results]


def test_a_long_fit_shows_its_steps(bundle, tmp_path, monkeypatch):
    monkeypatch.setattr("medtta.progress.TELL_SECONDS", 0)
    write_chest(tmp_path / "in/0", 0, elsewhere, Manufacturer="[bold]")
    shown = CliRunner().invoke(app, ["adapt", f"{tmp_path}/in", "--model", f"{bundle}", "--out", f"{tmp_path}/run"])
    assert re.findall(r"Adapting to \[bold].*: step (\d) of 7", shown.stderr) == list("1234567")


def test_ctrl_c_ends_a_long_fit_at_once_and_the_same_call_finishes_the_run(bundle, tmp_path, monkeypatch, request):
    # A process that a script starts in the background ignores Ctrl+C.
    request.addfinalizer(
        partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    )
    write_chest(tmp_path / "in/0", 0, elsewhere)
    steps, adapt = [], partial(medtta.adapt, tmp_path / "in", tmp_path / "run", model=bundle)

    def interrupting(*_):
        steps.append(1)
        if len(steps) == 1:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.5)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("medtta.adaptation.fine_tuning.adam_step", lambda *_, **__: interrupting())
        adapt()
    assert len(steps) < 7 and adapt().scanners[0].adapted
