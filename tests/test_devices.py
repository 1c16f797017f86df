import copy
from functools import cache

import pytest
import torch
from helpers import SMALL, dice, mask_of, pictures, write_chest
from phantom_models import elsewhere, trained
from pretend_gpu import GPU, PretendGpu

import medtta
from medtta.adaptation.methods import METHODS

CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("method", ["auto", "tent"])
def test_batches_and_mixed_precision_give_the_plain_cpus_masks(export, tmp_path, device, method):
    plain = medtta.adapt(
        export / "dicom", tmp_path / "plain", method=method, device="cpu", config={"mixed_precision": False}
    )
    fast = medtta.adapt(
        export / "dicom",
        tmp_path / "fast",
        method=method,
        device=device,
        config={"batch_size": 4, "mixed_precision": True},
    )
    assert min(dice(mask_of(plain, it.file), mask_of(fast, it.file)) for it in plain.results) > 0.995


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_asking_for_a_missing_gpu_is_an_error(export, tmp_path):
    with pytest.raises(medtta.MedttaError, match="no GPU"):
        medtta.adapt(export / "dicom", tmp_path / "run", device="cuda")


class Float32Only(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, x):
        logits = self.network(x)
        return torch.lerp(torch.zeros(logits.shape), logits, 1)  # Autocast leaves lerp's arguments as they are.


@pytest.mark.parametrize("config", [{"method": "tent"}, {"auto": {"steps": 32}}, {"mixed_precision": True}])
def test_a_network_that_fails_in_bfloat16_is_adapted_in_float32(source, tmp_path, config):
    for seed in range(2):
        write_chest(tmp_path / f"in/{seed}", seed, elsewhere)
    run = medtta.adapt(tmp_path / "in", tmp_path / "run", model=Float32Only(source), preprocessing=SMALL, config=config)
    assert run.scanners[0].adapted and not run.counts["failed"]


@pytest.mark.parametrize(("adapter", "options"), [(medtta.AutoAdapter, {"steps": 32}), (medtta.EntropyAdapter, {})])
def test_an_adapter_alone_does_so_too(source, adapter, options):
    images = torch.stack([SMALL(elsewhere(it.numpy())) for it in pictures(2)])
    mixed, full = (adapter(Float32Only(source), mixed=it, **options) for it in (True, False))
    assert torch.equal(mixed(images), full(images)) and mixed.steps


@cache
def network_of(classes):
    return trained(lambda _, lungs: lungs, classes)


@pytest.fixture
def gpu(monkeypatch):
    for module in ("pipeline.segmenter", "training.train"):
        monkeypatch.setattr(f"medtta.{module}.choose_device", lambda _: GPU)
    return PretendGpu()


def test_the_pretend_gpu_has_cudas_rules(gpu):
    with gpu:
        there = torch.ones(2).to(GPU)
        assert (there * torch.tensor(2.0))[:1].device == GPU and (there.cpu() + torch.ones(2)).numpy().sum() == 4
        for mistake in (lambda: there + torch.ones(2), there.numpy, lambda: torch.ones(2)[there > 0]):
            with pytest.raises(AssertionError):
                mistake()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("names", [["background", "lung"], ["background", "lung", "heart", "clavicles", "opacity"]])
def test_every_method_keeps_its_tensors_on_one_device(gpu, method, names):
    network = copy.deepcopy(network_of(len(names)))
    config = {"model": {"classes": names}, "auto": {"steps": 16, "input_steps": 2}, "input": {"steps": 2}}
    images = torch.stack([SMALL(elsewhere(it.numpy())).as_tensor() for it in pictures(3)])
    with gpu:
        network, images, inferer = network.to(GPU), images.to(GPU), medtta.AdaptiveInferer(method, config=config)
        inferer.fit([images], network)
        logits = inferer(images, network)
        medtta.Abstain()(logits[0], images[0])
        inferer.load_state_dict(inferer.state_dict())
        assert logits.device == inferer(images, network).device == GPU
    assert gpu.convolutions


def test_segment_export_and_train_keep_their_tensors_on_one_device(bundle, sample, tmp_path, request):
    room, labels = sample / "dicom/room", sample / "labels/room"
    run = medtta.adapt(room, tmp_path / "run", model=bundle, state=tmp_path / "state", config={"auto": {"steps": 16}})
    with request.getfixturevalue("gpu") as gpu:
        assert medtta.segment(room / "chest1.dcm", model=bundle, state=tmp_path / "state").used_state
        medtta.export(run.path, scanner="Room", out=tmp_path / "exported", steps=2)
        medtta.train(from_model=bundle, images=room, labels=labels, out=tmp_path / "tuned", steps=2)
        medtta.train({"size": 32, "epochs": 1, "itta_epochs": 1}, images=room, labels=labels, out=tmp_path / "new")
    assert gpu.convolutions
