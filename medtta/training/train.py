"""`medtta.train`: from a recipe and radiographs to a bundle."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from monai.bundle import ConfigParser
from torch import nn

from medtta.devices import choose_device
from medtta.errors import MedttaError, one_line
from medtta.io.atomic import write_atomically
from medtta.io.tables import table_text
from medtta.models.bundle import Bundle, read_bundle
from medtta.models.loading import load_model
from medtta.models.outputs import main_output
from medtta.progress import Progress
from medtta.store.folders import claim_folder
from medtta.store.own_files import Ledger
from medtta.training.bundle import write_bundle
from medtta.training.data import Example, hold_out, load_set
from medtta.training.few_labels import fine_tune_on_labels
from medtta.training.recipe import ClassLabels, Recipe, TrainingSet
from medtta.training.teacher import add_pseudo_labels
from medtta.training.trainer import Epoch, Trainer

HEADROOM = 1.25
"""Pictures are held larger than the network's input, so that zooming in stays sharp."""

Folder = str | Path | None


@dataclass(frozen=True)
class Training:
    model: Path
    chosen: Epoch
    history: list[Epoch]


def train(
    config: str | Path | Mapping[str, Any] | None = None,
    *,
    out: str | Path,
    images: Folder = None,
    labels: Folder = None,
    data: Folder = None,
    teacher: Folder = None,
    val_images: Folder = None,
    val_labels: Folder = None,
    from_model: Folder = None,
    steps: int | None = None,
    trust_model: bool = False,
    device: str | None = None,
    on_epoch: Callable[[Epoch], None] = lambda _: None,
    on_stage: Callable[[str], object] = lambda _: None,
    progress: Progress = lambda *_: None,
) -> Any:
    """Train a network by the recipe `config`, and write a bundle to `out`. The same call resumes a stopped training.

    Args:
        images, labels: radiographs and their masks, for a recipe that lists no sets.
        data: the folder that holds the sets which the recipe lists.
        teacher: a bundle that labels whatever the sets leave unlabelled of its classes.
        val_images, val_labels: what the best epoch is chosen on. Without them, a share of each labelled set.
        from_model: instead, fine-tune this model on a few `images` and `labels`. `config` then holds a run's settings.
        steps: of that fine-tuning, on four radiographs each. By default 120, or three for each label if that is more.

    Returns:
        A `Training`, or with `from_model` a `FineTuning`.
    """
    if steps is not None and not (from_model and steps > 0):
        raise MedttaError("--steps must be 1 or more, and goes with --from; a recipe sets its own epochs")
    if from_model:
        if not (images and labels) or data or teacher or val_images or val_labels:
            raise MedttaError("--from takes --images and --labels, and holds some of them out itself")
        folders = Path(images), Path(labels), Path(out)
        return fine_tune_on_labels(from_model, *folders, config, trust_model, device, steps, on_stage, progress)
    if config is None:
        raise MedttaError("give a recipe as --config, or a model to fine-tune as --from")
    recipe, out, where = Recipe.load(config), Path(out), choose_device(device)
    sets, given_validation = _sets(recipe, images, labels, data), _lung_set(recipe, val_images, val_labels)
    if not teacher and (unlabelled := [each.images for each in sets if not (each.labels or each.teachers)]):
        raise MedttaError(f"the set {unlabelled[0]} has no labels, so it needs a teacher")
    network, channels = _build(recipe)
    start = read_bundle(Path(recipe.start), trusted=False) if recipe.start else None
    if start:
        _start_from(start, network)
    training, validation = _load(recipe, sets, given_validation, Path(data or ""), where)
    identity = {
        "format_version": 1,
        "recipe": recipe.model_dump(),
        "radiographs": len(training),
        "data": _digest(training, validation),
        "teacher": load_model(teacher).hash if teacher else None,
    }
    with claim_folder(out, marker="training.json", kind="training"):
        _claim(out / "training.json", identity)
        if teacher:
            add_pseudo_labels(training, Path(teacher), list(recipe.classes), where)
        trainer = Trainer(network, recipe, where)
        if start and start.learned_loss:
            trainer.learned.load_state_dict(start.learned_loss.state_dict())
        for epoch in trainer.run(training, validation, out / "checkpoint.pt"):
            on_epoch(epoch)
        Ledger(out).write("history.csv", table_text(list(vars(trainer.chosen())), map(vars, trainer.history)))
        write_bundle(out, network, trainer.learned if recipe.itta_epochs else None, recipe, channels)
    return Training(out, trainer.chosen(), trainer.history)


def _sets(recipe: Recipe, images: Folder, labels: Folder, data: Folder) -> list[TrainingSet]:
    given = _lung_set(recipe, images, labels)
    if recipe.sets and (given or not data):
        raise MedttaError("this recipe lists its own sets: give their folder as --data, and no --images or --labels")
    if not recipe.sets and (data or not given):
        raise MedttaError("this recipe lists no sets: give --images and --labels, and no --data")
    if not given and not any(each.labels for each in recipe.sets):
        raise MedttaError("none of the recipe's sets has labels")
    return [given] if given else recipe.sets


def _lung_set(recipe: Recipe, images: Folder, labels: Folder) -> TrainingSet | None:
    if images is None and labels is None:
        return None
    if images is None or labels is None:
        raise MedttaError("give images and their labels together")
    masks = ClassLabels(masks=str(Path(labels).absolute()))
    return TrainingSet(images=str(Path(images).absolute()), labels=dict.fromkeys(recipe.classes, masks))


def _load(
    recipe: Recipe, sets: list[TrainingSet], given: TrainingSet | None, data: Path, device: torch.device
) -> tuple[list[Example], list[Example]]:
    classes, side = list(recipe.classes), round(HEADROOM * recipe.size)
    training, validation = [], load_set(given, data, classes, side) if given else []
    for described in sets:
        examples = load_set(described, data, classes, side)
        if described.labels and not given:
            examples, held_out = hold_out(examples, recipe.validation_share, recipe.seed)
            validation += held_out
        for teacher in described.teachers:
            add_pseudo_labels(examples, Path(teacher), classes, device)
        training += examples
    return training, validation


def _digest(*parts: list[Example]) -> str:
    digest = hashlib.sha256()
    for examples in parts:
        for tensor in [it.image for it in examples] + [it.labels for it in examples]:
            digest.update(tensor.numpy().data)
    return digest.hexdigest()


def _claim(marker: Path, identity: dict[str, Any]) -> None:
    if marker.exists():
        saved = json.loads(marker.read_bytes())
        saved["recipe"] = Recipe.load(saved["recipe"]).model_dump()
        if any(saved.get(part) != identity[part] for part in ("recipe", "data", "teacher")):
            raise MedttaError(f"{marker.parent} was trained by another recipe or on other data; choose a new folder")
    write_atomically(marker, json.dumps(identity, indent=2), durable=True)


def _build(recipe: Recipe) -> tuple[nn.Module, int]:
    """The network, and how many channels it gives."""
    torch.manual_seed(recipe.seed)
    try:
        network = ConfigParser({"network": recipe.network}).get_parsed_content("network")
        with torch.no_grad():
            channels = main_output(network.eval()(torch.zeros(1, 1 + recipe.guide, recipe.size, recipe.size))).shape[1]
    except Exception as error:  # Whatever the named class raises.
        raise MedttaError(f"the recipe's network doesn't run: {one_line(error.__cause__ or error)}") from error
    classes = len(recipe.classes)
    if channels not in (classes, classes + 1):
        raise MedttaError(
            f"the recipe's network has {channels} output channels; the classes {list(recipe.classes)} need "
            f"{classes} for sigmoids, or {classes + 1} for a softmax"
        )
    if recipe.pretrained:
        _load_pretrained(network, recipe.pretrained)
    return network, channels


def _start_from(bundle: Bundle, network: nn.Module) -> None:
    try:
        network.load_state_dict(bundle.network.state_dict())
    except RuntimeError as error:
        raise MedttaError(f"the weights of `start` don't fit the recipe's network: {one_line(error)}") from None


def _load_pretrained(network: nn.Module, source: str) -> None:
    """`source` is a repository on the Hugging Face hub, or its model.safetensors on disk."""
    load = getattr(getattr(network, "encoder", None), "load_pretrained", None)
    if load is None:
        raise MedttaError(f"the recipe's network has no encoder that takes the pretrained weights {source}")
    try:
        load(safetensors.torch.load_file(source if Path(source).is_file() else _download(source)))
    except Exception as error:  # The hub's errors, and weights of another shape
        raise MedttaError(f"can't load the pretrained weights {source}: {one_line(error)}") from error


def _download(repository: str) -> str:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise MedttaError("fetching them needs the extra medtta[train]") from None
    return hf_hub_download(repository, "model.safetensors")
