"""Users' own modules: their preprocessing and the forms of their output."""

import copy

import numpy as np
import pytest
import torch
from blobs import BLOB, Bright, Viewing, found, stacked
from helpers import SMALL, dice, network
from monai import transforms as T
from torch import nn
from torch.nn import functional as F

import medtta


@pytest.mark.parametrize(
    "steps",
    [
        [T.LoadImage(), T.EnsureChannelFirst(), T.Resize((96, 128))],
        [T.Resize((96, 128)), T.Rotate90(), T.Flip(0)],
        [T.Transpose((0, 2, 1)), T.Resize(128, size_mode="longest"), T.SpatialPad((160, 160), method="end")],
        [T.CropForeground(margin=12), T.Resize((64, 64))],
        [
            T.LoadImage(reader="PILReader", reverse_indexing=False),
            T.CenterSpatialCrop((100, 120)),
            T.Spacing((1.5, 1.2)),
        ],
        [lambda x: F.interpolate(x[None], (96, 96), mode="area")[0].mT.flip(1)],
        [
            lambda x: np.asarray(x)[:, ::-1].copy(),
            T.RepeatChannel(3),
            T.Orientation("LP", labels=(("L", "R"), ("P", "A"))),
        ],
    ],
)
def test_masks_land_on_the_radiographs_own_grid(blob, tmp_path, steps):
    assert dice(found(blob, tmp_path, Bright(), T.Compose([*steps, T.ScaleIntensity()])), BLOB) > 0.98


def test_a_step_that_cant_be_followed_is_refused(blob, tmp_path):
    with pytest.raises(medtta.MedttaError, match="can't tell where"):
        found(blob, tmp_path, Bright(), lambda x: x[:, 20:-20, 20:-20] / 255)


def halves(logit):
    left = torch.arange(logit.shape[-1]) < logit.shape[-1] // 2
    return torch.where(left, logit, -20), torch.where(left, -20, logit)


FORMS = {
    "softmax": (lambda it: stacked(-it, it), {}),
    "two lungs": (lambda it: stacked(0 * it, *halves(it)), {}),
    "two sigmoids": (lambda it: stacked(*halves(it)), {"activation": "sigmoid"}),
    "sigmoids with a background": (lambda it: stacked(-it, it), {"activation": "sigmoid"}),
    "another organ": (lambda it: stacked(0 * it, -it, it), {"lung_channels": [2]}),
    "list": (lambda it: [it, F.avg_pool2d(-it, 2)], {}),
    "dictionary": (lambda it: {"out": it, "aux": -it}, {}),
    "probabilities": (torch.sigmoid, {}),
    "softmax probabilities": (lambda it: stacked(-it, it).softmax(1), {}),
    "half size": (lambda it: F.avg_pool2d(it, 2), {}),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_output(blob, tmp_path, name):
    form, settings = FORMS[name]
    assert dice(found(blob, tmp_path, Bright(form), config={"model": settings}), BLOB) > 0.96


def test_a_network_that_views_its_features(blob, tmp_path):
    copying = nn.Conv2d(1, 2, 3, padding=1, bias=False)
    nn.init.dirac_(copying.weight)
    viewing = nn.Sequential(copying, Viewing(), Bright())
    assert dice(found(blob, tmp_path, viewing), BLOB) > 0.96


def test_the_value_range_is_a_setting(blob, tmp_path):
    settings = {"model": {"value_range": [0, 1]}}
    assert dice(found(blob, tmp_path, Bright(), T.Resize((96, 96)), config=settings), BLOB) > 0.98


def test_the_callers_module_is_never_changed(export, tmp_path):
    net = network("BatchUNet").train()
    before = copy.deepcopy(net.state_dict())
    medtta.adapt(export / "dicom", tmp_path / "run", model=net, preprocessing=SMALL, method="tent")
    assert net.training and all(parameter.requires_grad for parameter in net.parameters())
    assert all(torch.equal(value, before[name]) for name, value in net.state_dict().items())
