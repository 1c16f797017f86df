"""A bright shape and networks that find it, so that a mask shows whether geometry was followed."""

import numpy as np
import torch
from helpers import SMALL, mask_of
from torch import nn

import medtta

SHAPE = (150, 220)
BLOB = np.zeros(SHAPE, bool)
BLOB[40:80, 70:100] = BLOB[70:110, 90:150] = True


class Bright(nn.Module):
    """Finds what is bright, so that its mask shows whether geometry was followed."""

    def __init__(self, form=lambda logit: logit):
        super().__init__()
        self.form = form

    def forward(self, x):
        return self.form(20 * (x[:, :1] - 0.5))


class Viewing(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1).view(x.shape)


def found(blob, out, model, preprocessing=SMALL, **options):
    return mask_of(
        medtta.adapt(blob, out, model=model, preprocessing=preprocessing, method="none", **options), "blob.png"
    )


def stacked(*channels):
    return torch.cat(channels, 1)
