import copy

import pytest
import torch
from helpers import NETWORKS, ROOT, dice, network, pictures, write_bundle
from monai.networks import nets
from phantom_models import CONFIG, elsewhere, phantoms

import medtta
from medtta.models.outputs import main_output
from medtta.networks.itta import LearnedLoss, after, consistency_loss, mix_style, with_features
from medtta.networks.tracing import encoder_blocks
from medtta.training.losses import misalignment, task_loss

ENCODERS = {
    "UNet": (
        lambda: nets.UNet(2, 1, 2, (4, 8, 8, 16), (2, 2, 2)),
        "0 1.submodule.0 1.submodule.1.submodule.1.submodule",
    ),
    "AttentionUnet": (NETWORKS["AttentionUnet"], "0 1.submodule.0 1.submodule.1.submodule"),
    "SegResNet": (NETWORKS["SegResNet"], "down_layers.0 down_layers.1 down_layers.2"),
    "DynUNet": (NETWORKS["DynUNet"], "input_block downsamples.0 downsamples.1 bottleneck"),
    "BasicUNet": (lambda: nets.BasicUNet(2, 1, 2, (4, 4, 8, 8, 16, 4)), "conv_0 down_1 down_2 down_3 down_4"),
    "BasicUNetPlusPlus": (NETWORKS["BasicUNetPlusPlus"], "conv_0_0 conv_1_0 conv_2_0 conv_3_0 conv_4_0"),
}


@pytest.mark.parametrize("name", ENCODERS)
def test_the_encoder_and_the_bottleneck_are_found(name):
    net = ENCODERS[name][0]().eval()
    names = {module: key.removeprefix("model.") for key, module in net.named_modules()}
    assert [names[block] for block, _ in encoder_blocks(net, pictures(1))] == ENCODERS[name][1].split()


@pytest.mark.parametrize("name", NETWORKS)
def test_adaptive_blocks_start_as_the_identity(name):
    net, images = network(name), pictures(2)
    assert torch.allclose(medtta.ITTAAdapter(net).predict(images), main_output(net(images)), atol=1e-4)


@pytest.mark.parametrize("config", ["itta", "itta_reference"])
def test_a_step_lowers_the_consistency_loss(source, config):
    settings = medtta.Settings.load(ROOT / "configs" / f"{config}.yaml").itta
    adapter, image = medtta.ITTAAdapter(source, settings), pictures(1, first=70) ** 2
    adapter.generator = lambda: torch.Generator().manual_seed(0)
    adapter.predict(image)
    before = adapter.loss(image)
    adapter.learn(image)
    assert adapter.loss(image) < before


def test_the_style_changes_before_the_first_adaptive_block(source):
    adapter, image, seen = medtta.ITTAAdapter(source, style="mixed", fixed_target=False), pictures(1), []
    adapter.predict(image)
    adapter.blocks[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    adapter.loss(image)
    assert torch.equal(seen[1], mix_style(seen[0], adapter.generator())) and not torch.equal(*seen)


def test_without_f_w_it_helps_a_batch_norm_model_on_darker_pictures(source):
    images, lungs = phantoms(range(100, 140))
    dark, adapter = elsewhere(images), medtta.ITTAAdapter(source)
    adapted = torch.cat([adapter(image) for image in dark.split(1)])
    before, after = (dice(it[20:].argmax(1, keepdim=True) == 1, lungs[20:]) for it in (source(dark), adapted))
    assert after > before + 0.05 and "without f_w" in adapter.outcome().account


def test_a_sliding_window_bundle_is_adapted(source, tmp_path, sample):
    windows = {"_target_": "SlidingWindowInferer", "roi_size": [48, 48], "sw_batch_size": 3}
    folder = write_bundle(tmp_path / "model", CONFIG | {"inferer": windows}, source.state_dict())
    run = medtta.adapt(sample / "dicom/room/chest1.dcm", tmp_path / "run", model=folder, method="itta")
    assert run.scanners[0].adapted and run.results[0].mask


def test_weights_that_were_trained_on_another_layer_of_the_bottom_level_keep_it():
    """Format 1 took a UNet's concatenation for its bottleneck."""
    net, image = network("BatchUNet"), pictures(1)
    net.learned_loss = LearnedLoss(24)
    first, second = medtta.ITTAAdapter(net), medtta.ITTAAdapter(network("BatchUNet"))
    first.learn(image)
    second.learn(image)
    second.load_state(first.state())
    assert first.steps == 1 and torch.equal(second.predict(image), first.predict(image))


def test_the_shipped_model_uses_a_trained_f_w_and_changes_only_its_blocks():
    model = medtta.load_model()
    adapter = medtta.ITTAAdapter(model.network)
    before = copy.deepcopy(adapter.network.state_dict())
    adapter.learn(model.example)
    assert not torch.equal(adapter.learned.a, torch.ones_like(adapter.learned.a))
    assert {key.partition(".")[0] for key in adapter.state()} == {"blocks", "pictures", "steps"}
    assert all(torch.equal(value, before[key]) for key, value in adapter.network.state_dict().items())
    assert "with the model's learned loss" in adapter.outcome().account


def test_training_f_w_aligns_the_gradients():
    net, images = network("BatchUNet"), pictures(4)
    (first, _), *_, (bottleneck, channels) = encoder_blocks(net, images)
    learned, history = LearnedLoss(channels), []
    optimizer = torch.optim.Adam(learned.parameters(), 3e-3)
    for _ in range(25):
        plain, z = with_features(net, bottleneck, images)
        with after([first], [lambda features: mix_style(features, torch.Generator().manual_seed(0))]):
            mixed, restyled = with_features(net, bottleneck, images)
        task = sum(task_loss(output, (images < 0.5).float(), torch.ones(1)) for output in (plain, mixed))
        loss = misalignment(net, task, consistency_loss(z, restyled, learned))
        optimizer.zero_grad()
        loss.backward(inputs=list(learned.parameters()))
        optimizer.step()
        history.append(loss.item())
    assert history[-1] < history[0] - 0.05
