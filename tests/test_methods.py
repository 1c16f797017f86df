"""The methods' mathematics, against small cases worked out here."""

import copy
import math

import pytest
import torch
from helpers import NETWORKS, ROOT, network, pictures
from torch import nn
from torch.nn import functional as F

import medtta
from medtta.adaptation.adabn import NothingToAdapt
from medtta.adaptation.entropy import EntropyLoss
from medtta.models.outputs import OutputClasses, main_output

NAIVE = {"statistics": "image", "reliable_only": False, "balanced": False, "guide": False, "restore": 0}
ADAPTERS = {
    "adabn": medtta.AdaBNAdapter,
    "tent": lambda net: medtta.EntropyAdapter(net, reliable_only=False),
    "sar": lambda net: medtta.SARAdapter(net, reliable_only=False, collapse_dice=0),
    "itta": lambda net: medtta.ITTAAdapter(net, plain_learning_rate=0.1),
}


def tiny(classes=2):
    torch.manual_seed(1)
    net = nn.Sequential(nn.Conv2d(1, 3, 3, padding=1), nn.BatchNorm2d(3), nn.Conv2d(3, classes, 1))
    net[2].weight.data *= 4
    return net.eval()


def pixel_entropy(logits):
    probabilities = logits.softmax(1) if logits.shape[1] > 1 else torch.cat([(-logits).sigmoid(), logits.sigmoid()], 1)
    return -(probabilities * probabilities.log()).sum(1)


def affine(adapter):
    return torch.cat([adapter.network[1].weight, adapter.network[1].bias]).detach()


def with_affine(net, image, values):
    return net[2](F.instance_norm(net[0](image), weight=values[:3], bias=values[3:]))


def start():
    return torch.tensor([1.0, 1, 1, 0, 0, 0], requires_grad=True)


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("classes", [1, 2, 4])
def test_naive_tent_is_the_papers(classes):
    net, values = tiny(classes), start()
    adapter = medtta.EntropyAdapter(net, learning_rate=1e-3, **NAIVE)
    optimizer = torch.optim.Adam([values], 1e-3)
    for image in pictures(3).split(1):
        optimizer.zero_grad()
        pixel_entropy(with_affine(net, image, values)).mean().backward()
        optimizer.step()
        assert torch.allclose(adapter(image), with_affine(net, image, values), atol=1e-4)
    assert torch.allclose(affine(adapter), values, atol=1e-6)


def expected_loss(name, logits):
    entropy, lung = pixel_entropy(logits), logits.argmax(1) == 1
    margin, mean = 0.4 * math.log(2), logits.softmax(1).mean((0, 2, 3))
    return {
        "reliable_only": entropy[entropy < margin].mean(),
        "weighted": (entropy * (margin - entropy.detach()).exp()).mean(),
        "balanced": (entropy[lung].mean() + entropy[~lung].mean()) / 2,
        "information": entropy.mean() + (mean * mean.log()).sum(),
        "class_ratio": entropy.mean() + (mean * (mean / torch.tensor([0.75, 0.25])).log()).sum(),
    }[name]


@pytest.mark.parametrize("name", ["reliable_only", "weighted", "balanced", "information", "class_ratio"])
def test_each_safeguard_has_its_gradient(name):
    net, image, values = tiny(), pictures(1), start()
    adapter = medtta.SARAdapter(net, rho=0, learning_rate=1, frozen_top=0, collapse_dice=0, **NAIVE | {name: 1})
    adapter.learn(image)
    (gradient,) = torch.autograd.grad(expected_loss(name, with_affine(net, image, values)), values)
    assert gradient.norm() > 1e-3
    assert torch.allclose(affine(adapter), values - gradient, atol=1e-5)


def test_the_guide_pushes_lung_out_of_the_air():
    net, image = tiny(1), F.pad(pictures(1), (16, 16, 0, 0))
    if medtta.AdaBNAdapter(net)(image)[..., :12].mean() < 0:
        net[2].weight.data *= -1
    air = []
    for guide in (False, True):
        adapter = medtta.EntropyAdapter(net, learning_rate=0.05, **NAIVE | {"guide": guide})
        air.append([adapter(image)[..., :12].mean() for _ in range(10)])
    assert air[1][-1] < air[1][0] and air[0][-1] > air[0][0]


def test_sar_steps_by_the_gradient_a_distance_rho_uphill():
    net, image, values = tiny(), pictures(1), start()
    adapter = medtta.SARAdapter(
        net, learning_rate=0.1, frozen_top=0, collapse_dice=0, **NAIVE | {"reliable_only": True}
    )
    seen = []
    adapter.network.register_forward_pre_hook(lambda *_: seen.append(affine(adapter)))
    adapter.learn(image)
    assert (seen[2] - seen[1]).norm() == pytest.approx(0.05, rel=1e-4)

    entropy = pixel_entropy(with_affine(net, image, values))
    kept = entropy < 0.4 * math.log(2)
    (first,) = torch.autograd.grad(entropy[kept].mean(), values)
    entropy = pixel_entropy(with_affine(net, image, values + 0.05 * first / first.norm()))
    (second,) = torch.autograd.grad(entropy[kept & (entropy < 0.4 * math.log(2))].mean(), values)
    assert torch.allclose(affine(adapter), values - 0.1 * second, atol=1e-5)


def test_sar_resets_on_collapse_and_only_then():
    steady = medtta.SARAdapter(tiny(), frozen_top=0, learning_rate=1e-3, **NAIVE)
    collapsed = medtta.SARAdapter(tiny(), frozen_top=0, learning_rate=0)
    collapsed.load_state({"1.weight": -torch.ones(3)})
    for image in pictures(4).split(1):
        steady.learn(image)
        collapsed.learn(image)
    assert (steady.resets, steady.steps, collapsed.resets) == (0, 4, 1)
    assert torch.equal(affine(collapsed), start())


@pytest.mark.parametrize("share", [0.5, 1.0])
def test_stochastic_restore_returns_that_share(share):
    adapter = medtta.EntropyAdapter(network("SegResNet"), **NAIVE | {"restore": share})
    adapter.learn(pictures(1))
    scales = torch.cat([layer.weight for layer in adapter.norms])
    assert (scales == 1).float().mean() == pytest.approx(share, abs=0.1)


@pytest.mark.parametrize("image", [pictures(1), pictures(1) * math.nan])
def test_no_reliable_pixel_means_no_step(image):
    net = tiny()
    net[2].weight.data *= 1e-3
    adapter = medtta.EntropyAdapter(net)
    adapter.learn(image)
    assert adapter.steps == 0
    assert adapter.predict(pictures(1)).isfinite().all()


@pytest.mark.parametrize(("scanner", "image"), [(0, 0), (1, 0), (0, 1), (0.3, 0.5)])
def test_adabn_pools_source_scanner_and_image(scanner, image):
    net, sample, new = tiny(), pictures(4), pictures(2, first=9) ** 2
    adapter = medtta.AdaBNAdapter(net, scanner_share=scanner, image_share=image)
    adapter.fit(sample)
    seen, own = net[0](sample), net[0](new)
    mean = scanner * seen.mean((0, 2, 3), keepdim=True) + image * own.mean((2, 3), keepdim=True)
    square = scanner * (seen**2).mean((0, 2, 3), keepdim=True) + image * (own**2).mean((2, 3), keepdim=True)
    variance = square + (1 - scanner - image) - mean**2
    assert torch.allclose(adapter.predict(new), net[2]((own - mean) / (variance + 1e-5).sqrt()), atol=1e-3)


def test_gradients_flow_through_the_images_share_of_a_blend():
    def by_hand(h, values):
        mean = 0.6 * h.mean((2, 3), keepdim=True)
        variance = 0.6 * (h**2).mean((2, 3), keepdim=True) + 0.4 - mean**2
        return (h - mean) / (variance + 1e-5).sqrt() * values[:3, None, None] + values[3:, None, None]

    net, images, first, second = tiny(), pictures(2), start(), start()
    net = nn.Sequential(*net[:2], nn.Tanh(), nn.BatchNorm2d(3), net[2]).eval()
    blend = {"statistics": "blend", "scanner_share": 0, "image_share": 0.6}
    adapter = medtta.SARAdapter(net, rho=0, learning_rate=1, frozen_top=0, collapse_dice=0, **NAIVE | blend)
    adapter.learn(images)
    pixel_entropy(net[4](by_hand(by_hand(net[0](images), first).tanh(), second))).mean().backward()
    assert torch.allclose(affine(adapter), first - first.grad, atol=1e-5)


@pytest.mark.parametrize("adapter", [medtta.AdaBNAdapter, medtta.EntropyAdapter, medtta.SARAdapter])
def test_nothing_to_adapt_is_said(adapter):
    net = nn.Conv2d(1, 2, 3, padding=1)
    with pytest.warns(NothingToAdapt):
        made = adapter(net)
    assert torch.allclose(made(pictures(1)), net(pictures(1)), atol=1e-6)
    assert not made.outcome().adapted and "Nothing to adapt" in made.outcome().account


@pytest.mark.filterwarnings("ignore::medtta.adaptation.adabn.NothingToAdapt")
@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("method", ADAPTERS)
def test_state_resumes_resets_exactly_and_leaves_the_caller_alone(method, name):
    net, images = network(name).train(), pictures(9)
    before = copy.deepcopy(net.state_dict())
    adapter, resumed = ADAPTERS[method](net), ADAPTERS[method](net)
    untouched = adapter.predict(images[:1])
    with torch.inference_mode():
        first = adapter(images[:8])
    resumed.load_state(adapter.state())
    assert first.shape == main_output(copy.deepcopy(net).eval()(images[:8])).shape
    assert torch.equal(adapter(images[8:]), resumed(images[8:]))
    assert method == "adabn" or not torch.equal(adapter.predict(images[:1]), untouched)

    adapter.reset()
    assert adapter.state() == {}
    assert torch.equal(adapter.predict(images[:1]), untouched)
    assert torch.equal(adapter(images[:8]), first)
    assert net.training and same(net.state_dict(), before)


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("method", ["tent", "itta"])
def test_only_the_intended_parameters_move(method, name):
    adapter = ADAPTERS[method](network(name))
    before = {key: value.clone() for key, value in adapter.network.named_parameters()}
    adapter.learn(pictures(1))
    moved = {
        key.rpartition(".")[0]
        for key, value in adapter.network.named_parameters()
        if not torch.equal(value, before[key])
    }
    if method == "itta":
        assert not moved and any(key.startswith("blocks.") for key in adapter.state())
    else:
        layers = {adapter.network.get_submodule(key) for key in moved}
        assert layers and layers <= set(adapter.norms)


def test_sar_freezes_the_layers_that_run_last_whatever_their_order_of_definition():
    class HeadFirst(nn.Module):
        def __init__(self):
            super().__init__()
            self.last, self.unused, self.middle = (nn.GroupNorm(1, 3) for _ in range(3))
            self.body = tiny()

        def forward(self, x):
            return self.body[2](self.last(self.middle(self.body[:2](x)).tanh()))

    adapter = medtta.SARAdapter(HeadFirst(), frozen_top=0.34, collapse_dice=0, **NAIVE)
    adapter.learn(pictures(1))
    assert {name for name in adapter.state() if name.endswith("weight")} == {"body.1.weight", "middle.weight"}


@pytest.mark.parametrize("name", ["tent", "tent_reference", "sar", "sar_reference"])
def test_a_step_lowers_the_methods_own_loss(source, name):
    settings, image = medtta.Settings.load(ROOT / "configs" / f"{name}.yaml"), pictures(1, first=70) ** 2
    kind = medtta.SARAdapter if "sar" in name else medtta.EntropyAdapter
    adapter = kind(source, settings.for_method, statistics="image")
    loss = EntropyLoss(image, adapter.classes, adapter.settings)  # It keeps to the pixels of its first call.
    before = adapter.predict(image)
    after = adapter(image)
    loss(before), loss(after)
    assert loss(after) < loss(before)


def test_sigmoid_channels_each_have_an_entropy_of_their_own():
    net, image, values = tiny(2), pictures(1), start()
    adapter = medtta.SARAdapter(
        net, classes=OutputClasses(sigmoid=True), rho=0, learning_rate=1, frozen_top=0, collapse_dice=0, **NAIVE
    )
    adapter.learn(image)
    (gradient,) = torch.autograd.grad(pixel_entropy(with_affine(net, image, values).transpose(0, 1)).mean(), values)
    assert torch.allclose(affine(adapter), values - gradient, atol=1e-5)


@pytest.mark.parametrize("seed", range(10))
def test_the_guide_takes_nearly_flat_pictures(seed):
    torch.manual_seed(seed)
    image = torch.rand(()) + 10.0**-seed * torch.rand(1, 50 + seed, 70)
    image[0, :4, :4], image[0, -4:, :4] = 0, 2
    guide = medtta.AddThresholdGuide()(image)[1]
    assert 0 <= guide.min() <= guide.max() <= 1


def test_the_guide_marks_lungs_but_not_air_or_borders_and_gates_the_network():
    model, image = medtta.load_model(), F.pad(pictures(1, side=96)[0], (16, 16, 16, 16))
    guided = medtta.AddThresholdGuide()(image)
    assert torch.equal(guided[0], image[0])
    assert guided[1, 58:65, 44:50].min() > 0.8
    assert max(guided[1, :, :14].max(), guided[1, :14].max(), guided[1, 55:65, 62:66].max()) < 0.2
    unguided = model.example * torch.tensor([1, 0]).view(1, 2, 1, 1)
    assert not torch.allclose(model.network(model.example), model.network(unguided), atol=0.01)
    with pytest.raises(ValueError, match="AddThresholdGuide"):
        medtta.TIGUNetPlusPlus()(image[None])
