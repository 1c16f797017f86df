"""A model as a state dict, TorchScript or ONNX."""

import argparse
import collections
import pathlib
import shutil

import numpy as np
import onnx
import pytest
import torch
import yaml
from helpers import SMALL, dice, mask_of, write_chest
from phantom_models import DESCRIBED, UNET, elsewhere

import medtta
from medtta.settings import ModelSettings

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Nothing to adapt")


@pytest.fixture(scope="module")
def files(source, tmp_path_factory):
    folder, example = tmp_path_factory.mktemp("files"), torch.zeros(1, 1, 64, 64)
    torch.save({"state_dict": source.state_dict()}, folder / "net.pth")
    torch.jit.trace(source, example).save(folder / "traced.pt")
    torch.onnx.export(source, (example,), folder / "net.onnx", dynamo=False)
    (folder / "mine.py").write_text(
        "from monai.networks.nets import UNet\n"
        "class Mine(UNet):\n    def __init__(self, classes):\n"
        f"        super().__init__(out_channels=classes, **{UNET})\n"
    )
    write_chest(folder / "chest.dcm", 60)
    return folder


def mask(files, model, **options):
    config = {"method": "none", "model": options.pop("described", {})}
    return medtta.segment(files / "chest.dcm", model=model, config=config, **options).mask


def test_every_format_gives_the_bundles_mask(files, bundle, source, tmp_path):
    own_class = DESCRIBED | {"network": {"_target_": f"{files / 'mine.py'}:Mine", "classes": 2}}
    only_script = shutil.copytree(bundle, tmp_path / "bundle")
    (only_script / "models/model.pt").unlink()
    shutil.copy(files / "traced.pt", only_script / "models/model.ts")
    script = torch.jit.load(files / "traced.pt")
    masks = [
        mask(files, files / "net.pth", described=DESCRIBED),
        mask(files, files / "net.pth", described=own_class, trust_model=True),
        mask(files, files / "traced.pt", described=DESCRIBED, trust_model=True),
        mask(files, files / "net.onnx", described=DESCRIBED),
        mask(files, bundle / "models/model.pt"),
        mask(files, only_script, trust_model=True),
        mask(files, script, preprocessing=SMALL),
        mask(files, torch.jit.freeze(script), preprocessing=SMALL),
    ]
    expected = mask(files, bundle)
    assert 0.1 < expected.mean() < 0.5 and [np.count_nonzero(it != expected) for it in masks] == [0] * 8


@pytest.mark.parametrize(("name", "said"), [("net.onnx", "can't fine-tune"), ("traced.pt", "source's statistics")])
def test_a_format_that_hides_its_layers_is_framed_and_judged_and_the_run_says_so(files, tmp_path, name, said):
    lungs = write_chest(tmp_path / "in/a.dcm", 61, lambda it: np.pad(elsewhere(it) ** 0.5, ((0, 90), (70, 0))))
    options = {"model": files / name, "trust_model": True, "config": {"model": DESCRIBED}}
    runs = {it: medtta.adapt(tmp_path / "in", tmp_path / it, method=it, **options) for it in ("auto", "tent", "itta")}
    scores = [dice(mask_of(run, "a.dcm"), np.pad(lungs, ((0, 90), (70, 0)))) for run in runs.values()]
    assert scores[0] > scores[1] and scores[1] == scores[2]
    assert [run.scanners[0].adapted for run in runs.values()] == [True, False, False]
    assert all(said in run.notes[0] for run in runs.values())


def test_settings_give_channels_normalisation_axis_order_and_classes(tmp_path):
    net = torch.nn.Conv2d(3, 3, 1)
    torch.onnx.export(net, (torch.zeros(1, 3, 40, 48),), tmp_path / "net.onnx", dynamo=False)
    described = {
        "size": [40, 48],
        "channels": 3,
        "columns_first": True,
        "classes": ["right lung", "left lung", "heart"],
    }
    described["normalisation"] = {"mean": [0.5, 0.0, 0.0], "std": [0.25, 1, 0.5]}
    model = medtta.load_model(tmp_path / "net.onnx", settings=ModelSettings.load(described))
    image = model.preprocessing(np.full((90, 80), 255, np.float32))[0]
    assert image.shape == (3, 48, 40) and image[:, 0, 0].tolist() == [2, 1, 2]
    assert model.classes.sigmoid and [it.is_lung for it in model.structures] == [True, True, False]


@pytest.mark.parametrize(
    ("name", "described", "message"),
    [
        ("net.pth", {}, "needs the settings model.network, model.size, model.normalisation"),
        ("net.onnx", {"size": 64}, "needs the settings model.normalisation"),
        ("net.onnx", DESCRIBED | {"size": 96}, "doesn't run on a test picture.*Expected: 64"),
        ("net.onnx", DESCRIBED | {"classes": ["lung"]}, "each of the network's 2 output channels"),
        ("traced.pt", DESCRIBED, "TorchScript, which is code; add --trust-model"),
        ("net.pth", DESCRIBED | {"network": {"_target_": "mine.py:Mine"}}, "is Python; add --trust-model"),
        ("net.pth", DESCRIBED | {"network": {"_target_": "torch.nn.Identity"}}, "add --trust-model"),
        ("net.pth", DESCRIBED | {"network": {"_target_": "SegResNet", "spatial_dims": 2}}, "don't fit the network"),
        ("mine.py", {}, "give the file of its weights"),
        ("keras.h5", {}, "convert it to ONNX"),
        ("damaged.onnx", DESCRIBED, "can't load the model"),
        (".", {}, "to run net.pth alone, give that file|to run traced.pt alone"),
    ],
)
def test_a_file_that_cant_be_taken_gets_the_next_step(files, name, described, message):
    if not (files / name).exists():
        (files / name).write_text("no model")
    with pytest.raises(medtta.MedttaError, match=message):
        medtta.load_model(files / name, settings=ModelSettings.load(described))


class Attributes(dict):
    """As Lightning keeps its hyperparameters."""


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def under(prefix, weights):
    return {prefix + name: value for name, value in weights.items()}


def weakened(weights):
    return {name: 0.9 * value if value.ndim == 4 else value for name, value in weights.items()}


PLAIN_DATA = {
    "best": np.float64(0.96),
    "history": [np.arange(3), np.random.RandomState(0).get_state()],
    "arguments": argparse.Namespace(folder=pathlib.Path("data"), rate=1e-3),
    "hyper_parameters": Attributes(size=64),
    "counts": collections.defaultdict(list, a=[1]),
    "optimizer": {"state": {0: {"exp_avg": torch.ones(3)}}},
}
CHECKPOINTS = {
    "plain data": lambda it: PLAIN_DATA | {"state_dict": it},
    "Lightning": lambda it: {"state_dict": under("unet._orig_mod.", it) | {"loss.class_weight": torch.ones(2)}},
    "a loss among the layers": lambda it: it | {"criterion.weight": torch.ones(2)},
    "another module": lambda it: {"critic": {"model.0.weight": torch.ones(2)}, "generator": Attributes(it)},
    "the same twice": lambda it: {"last": it, "best": under("module.", it)},
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_trainers_checkpoint_gives_the_bundles_mask_and_none_of_its_code_runs(files, bundle, source, tmp_path, kind):
    hook = Calls(shutil.copy, files / "mine.py", tmp_path / "ran")
    torch.save(CHECKPOINTS[kind](source.state_dict()) | {"hook": hook}, tmp_path / "a.ckpt")
    assert np.array_equal(mask(files, tmp_path / "a.ckpt", described=DESCRIBED), mask(files, bundle))
    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_that_cant_be_read_without_running_it_is_refused(source, tmp_path):
    torch.save({"state_dict": source.state_dict(), "hook": Calls((tmp_path / "ran").touch)}, tmp_path / "a.pt")
    with pytest.raises(medtta.MedttaError, match="more than tensors and plain data"):
        medtta.load_model(tmp_path / "a.pt", settings=ModelSettings.load(DESCRIBED), trust_model=True)
    assert not (tmp_path / "ran").exists()


def test_a_layer_that_the_network_lacks_is_never_dropped(source, tmp_path):
    torch.save(under("model.", source.state_dict() | {"head.weight": torch.ones(2)}), tmp_path / "a.pt")
    with pytest.raises(medtta.MedttaError, match=r"don't fit.*head\.weight"):
        medtta.load_model(tmp_path / "a.pt", settings=ModelSettings.load(DESCRIBED))


@pytest.mark.parametrize(
    ("saved", "taken", "other"),
    [
        (lambda raw, mean: {"ema": mean, "state_dict": raw}, "state_dict", "ema"),
        (
            lambda raw, mean: {"state_dict": under("slow.", mean) | under("net.", raw)},
            "state_dict.net",
            "state_dict.slow",
        ),
    ],
)
def test_of_several_sets_of_weights_the_run_says_which_it_took_and_takes_another(
    files, bundle, source, tmp_path, saved, taken, other
):
    torch.save(saved(weakened(source.state_dict()), source.state_dict()), path := tmp_path / "a.pth")
    run = medtta.adapt(files / "chest.dcm", tmp_path / "run", model=path, method="none", config={"model": DESCRIBED})
    assert f"{taken!r} was taken. For another, set model.weights to {other!r}." in run.notes[0]
    masks = [mask(files, path, described=DESCRIBED | {"weights": it}) for it in (taken, other)]
    assert [np.array_equal(it, mask(files, bundle)) for it in masks] == [False, True]
    with pytest.raises(medtta.MedttaError, match=f"holds {taken!r}, {other!r}"):
        mask(files, path, described=DESCRIBED | {"weights": "best"})


class Around(torch.nn.Module):
    def __init__(self, network, run):
        super().__init__()
        self.network, self.run = network, run

    def forward(self, x):
        return self.run(self.network, x)


OUTPUTS = {
    "a score first": lambda it: (it.mean((2, 3)), None, it),
    "the coarsest first": lambda it: [-it[..., ::4, ::4], -it[..., ::2, ::2], it],
    "named": lambda it: {"aux": -it, "name": "unet", "features": [it.repeat(1, 4, 1, 1)], "out": it},
}


@pytest.mark.parametrize("kind", OUTPUTS)
def test_the_segmentation_is_found_among_several_outputs(files, source, kind):
    several = Around(source, lambda network, x: OUTPUTS[kind](network(x)))
    assert np.array_equal(mask(files, several, preprocessing=SMALL), mask(files, source, preprocessing=SMALL))


def test_of_outputs_that_look_alike_the_run_says_which_it_took_and_adapts_another(files, source, tmp_path):
    def run(name, network, **described):
        options = {"preprocessing": SMALL, "method": "tent", "config": {"model": described}}
        return medtta.adapt(files / "chest.dcm", tmp_path / name, model=network, **options)

    twins = Around(source, lambda network, x: (network(x).flip(2), network(x)))
    assert "'0' was taken. For another, set model.output to '1'." in run("first", twins).notes[0]
    second, alone = run("second", twins, output=1), run("alone", source)
    assert dice(mask_of(second, "chest.dcm"), mask_of(alone, "chest.dcm")) > 0.995
    with pytest.raises(medtta.MedttaError, match="its outputs are '0', '1'"):
        run("third", twins, output="out")


NAMED = {"classes": ["background", "lung"]}
LAYOUTS = {
    "channels last": (torch.zeros(1, 64, 64, 1), lambda net, x: net(x.movedim(3, 1)).movedim(1, 3), {}),
    "only the input's last": (torch.zeros(1, 64, 64, 3), lambda net, x: net(x.movedim(3, 1)[:, :1]), {}),
    "no channels": (torch.zeros(1, 64, 64), lambda net, x: net(x[:, None]), {}),
    "a batch of three": (torch.zeros(3, 1, 64, 64), lambda net, x: net(x), {}),
    "doubles": (torch.zeros(1, 1, 64, 64).double(), lambda net, x: net(x.float()), {}),
    "a score first": (torch.zeros(1, 1, 64, 64), lambda net, x: (x.mean((2, 3)), net(x)), {}),
    "numbers": (torch.zeros(1, 1, 64, 64), lambda net, x: net(x).argmax(1), NAMED),
    "numbers as floats": (torch.zeros(1, 1, 64, 64), lambda net, x: net(x).argmax(1, True).float(), NAMED),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_onnx_of_any_usual_layout_gives_the_bundles_mask_at_the_size_that_it_fixes(
    files, bundle, source, tmp_path, layout
):
    example, run, more = LAYOUTS[layout]
    torch.onnx.export(Around(source, run).eval(), (example,), tmp_path / "a.onnx", dynamo=False)
    found = mask(files, tmp_path / "a.onnx", described=DESCRIBED | {"size": None} | more)
    assert dice(found, mask(files, bundle)) > (0.98 if more else 0.9999)  # Numbers have no soft edge to enlarge.


def test_class_numbers_without_their_names_are_never_all_taken_for_lung(source, tmp_path):
    numbering = Around(source, lambda net, x: net(x).argmax(1) + 2 * (x[:, 0] > 0.9)).eval()
    torch.onnx.export(numbering, (torch.zeros(1, 1, 64, 64),), tmp_path / "a.onnx", dynamo=False)
    with pytest.raises(medtta.MedttaError, match=r"class numbers.*name each in model\.classes"):
        medtta.load_model(tmp_path / "a.onnx", settings=ModelSettings.load(DESCRIBED))


def test_a_networks_file_is_found_beside_its_settings_and_a_run_resumes_once_they_move(files, bundle, tmp_path):
    (folder := tmp_path / "settings").mkdir()
    shutil.copy(files / "mine.py", folder)
    described = DESCRIBED | {"network": {"_target_": "mine.py:Mine", "classes": 2}}
    (folder / "a.yaml").write_text(yaml.safe_dump({"model": described}))
    options = {"model": files / "net.pth", "method": "none", "trust_model": True}
    for place in ("here", "there"):
        folder = folder.rename(tmp_path / place)
        run = medtta.adapt(files / "chest.dcm", tmp_path / "run", config=folder / "a.yaml", **options)
        assert dice(mask_of(run, "chest.dcm"), mask(files, bundle)) > 0.999


@pytest.mark.parametrize("equalisation", ["histogram", "clahe", {"clip_limit": 40, "tiles": 2}])
def test_equalisation_spreads_the_grey_levels_and_is_part_of_the_model(files, equalisation):
    described = DESCRIBED | {"normalisation": "unit"}
    plain, equalising = (
        medtta.load_model(files / "net.pth", settings=ModelSettings.load(described, equalisation=it))
        for it in (None, equalisation)
    )
    dull = np.random.default_rng(0).uniform(100, 140, (64, 64)).astype(np.float32)
    before, after = (it.preprocessing(dull)[0] for it in (plain, equalising))
    assert after.std() > 2 * before.std() and 0 <= after.min() < after.max() <= 1 and plain.hash != equalising.hash


def test_clahe_gives_what_opencv_gives():
    picture = (torch.arange(36).reshape(1, 6, 6) ** 2 * 7 % 256).float()
    by_opencv = [[255, 113, 203, 85, 218, 142], [232, 165, 132, 66, 24, 246], [198, 212, 241, 35, 71, 142]]
    assert (medtta.Clahe(40, 2)(picture)[0, 1:4] - torch.tensor(by_opencv)).abs().max() <= 1


def test_external_onnx_weights_are_part_of_the_model_and_a_run_that_didnt_hash_them_resumes(
    files, tmp_path, monkeypatch
):
    def save(scale):
        model = onnx.load(files / "net.onnx")
        for it in model.graph.initializer:
            it.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(it) * np.float32(scale), it.name))
        (tmp_path / "weights.bin").unlink(missing_ok=True)
        onnx.save(model, tmp_path / "a.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)

    options = {"model": tmp_path / "a.onnx", "method": "none", "config": {"model": DESCRIBED}}
    save(1)
    with monkeypatch.context() as as_in_0_2:
        as_in_0_2.setattr("medtta.models.bundle.hash_of_external_weights", lambda _: "")
        medtta.adapt(files / "chest.dcm", tmp_path / "run", **options)
    medtta.adapt(files / "chest.dcm", tmp_path / "run", **options)
    graph = (tmp_path / "a.onnx").read_bytes()
    save(1.01)
    assert (tmp_path / "a.onnx").read_bytes() == graph
    with pytest.raises(medtta.MedttaError, match=r"other settings \(model\)"):
        medtta.adapt(files / "chest.dcm", tmp_path / "run", **options)
