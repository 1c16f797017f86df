"""Pseudo-labels from a teacher network, for whatever the training sets leave unlabelled."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch.nn import functional as F

from medtta.errors import MedttaError
from medtta.models.bundle import read_bundle
from medtta.models.loading import load_model
from medtta.progress import counted
from medtta.training.data import Example, mirror_order
from medtta.training.losses import class_logits


@torch.no_grad()
def add_pseudo_labels(examples: Sequence[Example], teacher: Path, classes: Sequence[str], device: torch.device) -> None:
    """Fill unlabelled pixels with the teacher's probabilities, averaged over each picture and its mirror image."""
    known = [name for name in read_bundle(teacher, trusted=False).channel_names if name != "background"]
    if not known or not set(known) <= set(classes):
        raise MedttaError(f"the teacher {teacher} has the classes {known}, but the recipe has {list(classes)}")
    model, channels = load_model(teacher), [classes.index(name) for name in known]
    network = model.network.to(device)
    for example in counted("The teacher's masks: radiograph", examples):
        image, labels = example.image, example.labels
        if not (unlabelled := labels[channels].isnan()).any():
            continue
        picture = model.preprocessing(255 * image[0].numpy())[0].to(device)
        plain, mirrored = class_logits(network(torch.stack([picture, picture.flip(-1)])), len(known)).sigmoid()
        probabilities = (plain + mirrored[mirror_order(known)].flip(-1)) / 2
        probabilities = F.interpolate(probabilities[None], labels.shape[-2:], mode="bilinear")[0]
        labels[channels] = torch.where(unlabelled, probabilities.to(labels), labels[channels])
