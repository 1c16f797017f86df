"""A user's model with new weights, as a bundle of its own network and preprocessing."""

import copy
import io
import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from medtta.errors import MedttaError, one_line
from medtta.models.config import components, kind_of
from medtta.models.loading import Model, channel_names
from medtta.models.outputs import output_maps
from medtta.models.programs import OnnxNetwork
from medtta.models.upright import Upright
from medtta.networks.nnunet import NnUNet
from medtta.store.own_files import Ledger
from medtta.training.runnable import LICENSE, metadata_of, runnable

MARKER = "medtta.json"
OTHER_SIZE = (128, 256)
"""Added to the height and width, to try whether an ONNX file takes other sizes."""


def save_bundle(out: Path, model: Model, network: Upright, about: dict[str, Any], onnx: bool = False) -> None:
    """Into a folder that is claimed. `about` says where the weights come from, and must name nobody."""
    ledger, config = Ledger(out), plain_config(model)
    if isinstance(network.network, NnUNet):  # Fine-tuning keeps one fold.
        config["network_def"] |= network.network.ensemble
    files = {"LICENSE": LICENSE.encode()} | {name: path.read_bytes() for name, path in model.bundle.files.items()}
    files["models/model.pt"] = as_checkpoint(network.network)
    if onnx:
        files["models/model.onnx"] = as_onnx(model, network)
    ledger.write(MARKER, json.dumps({"format_version": 1} | about, indent=2) + "\n")
    for name, file in files.items():
        ledger.write(name, file)

    example, sigmoid = _example(model), model.classes.is_sigmoid(model.network.first_output)
    metadata = metadata_of(model.bundle.metadata, config, example, channel_names(model), sigmoid)
    cut, steps = (0.5 * network.gives_probabilities if sigmoid else None), model.preprocessing
    index = _index(_plain_copy(network)(example), network.output or "")
    config = runnable(config, cut, steps.key, steps.loaded.transpose, index)
    # inference.json goes last: it is what makes the folder a bundle.
    for name, described in (("metadata", metadata), ("inference", config)):
        ledger.write(f"configs/{name}.json", json.dumps(described, indent=2, default=str) + "\n")


def as_checkpoint(network: nn.Module) -> bytes:
    weights = {name: it for name, it in network.state_dict().items() if not name.startswith("learned_loss.")}
    torch.save(
        {name: it.cpu().clone(memory_format=torch.contiguous_format) for name, it in weights.items()},
        content := io.BytesIO(),
    )
    return content.getvalue()


def _index(output: Any, name: str) -> str:
    """The Python that picks the output of this `name`."""
    if isinstance(output, Tensor):
        return ""
    parts = output.items() if isinstance(output, Mapping) else enumerate(output)
    key, part = next(it for it in parts if f"{name}.".startswith(f"{it[0]}."))
    return f"[{key!r}]" + _index(part, name.removeprefix(str(key)).removeprefix("."))


def plain_config(model: Model) -> dict[str, Any]:
    """The model's own, reading models/model.pt, and with what the settings said of its output."""
    config = copy.deepcopy(model.bundle.config)
    for step in components(config):
        if kind_of(step) == "CheckpointLoader":
            step["load_path"] = "$@bundle_root + '/models/model.pt'"
            step["load_dict"] = {"model": next(iter(step["load_dict"].values()))}
        elif kind_of(step) == "AdaptiveInferer":
            step.clear()
            step["_target_"] = "SimpleInferer"
        elif kind_of(step) == "LoadRadiographd" and step.keys() == {"_target_", "keys"}:
            step |= {
                "_target_": "LoadImaged",
                "reader": "PILReader",
                "reverse_indexing": False,
                "ensure_channel_first": True,
            }
    activation = {"_target_": "Activationsd", "keys": "pred", "sigmoid" if model.classes.sigmoid else "softmax": True}
    steps = [] if model.network.gives_probabilities else [activation]
    return {"postprocessing": {"_target_": "Compose", "transforms": steps}} | config | {"bundle_root": "."}


def _plain_copy(network: Upright) -> nn.Module:
    return copy.deepcopy(network.network).cpu().to(memory_format=torch.contiguous_format)


def _example(model: Model) -> Tensor:
    """One input of the network itself: a picture, or a window."""
    example, windows = model.network.turn.apply(model.example.cpu()).contiguous(), model.network.windows
    return example if windows is None else F.interpolate(example, torch.tensor(windows.roi_size).expand(2).tolist())


class _Segmentation(nn.Module):
    def __init__(self, network: Upright) -> None:
        super().__init__()
        self.network, self.output = _plain_copy(network), network.output or ""

    def forward(self, images: Tensor) -> Tensor:
        return output_maps(self.network(images))[self.output]


def as_onnx(model: Model, network: Upright) -> bytes:
    """The network alone, for pictures or windows of any size, unless tracing ties it to one."""
    plain, example = _Segmentation(network).eval(), _example(model)
    free = _traced(plain, example, {0: "batch", 2: "height", 3: "width"})
    if free and _follows(
        free,
        plain,
        F.interpolate(example, [side + more for side, more in zip(example.shape[2:], OTHER_SIZE, strict=True)]),
    ):
        return free
    return _traced(plain, example, {0: "batch"})


def _traced(network: nn.Module, example: Tensor, axes: dict[int, str]) -> bytes:
    """PyTorch's tracing exporter needs no package but onnx. Empty if it can't leave the size free."""
    content: Any = io.BytesIO()
    options: dict[str, Any] = {"input_names": ["image"], "output_names": ["output"], "dynamo": False}
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(network, (example,), content, dynamic_axes={"image": axes, "output": axes}, **options)
    except Exception as error:  # Whatever the network's operators raise.
        if len(axes) > 1:
            return b""
        raise MedttaError(f"this network can't be written as ONNX: {one_line(error).partition('. ')[0]}") from error
    return content.getvalue()


def _follows(content: bytes, network: nn.Module, images: Tensor) -> bool:
    try:
        return torch.allclose(OnnxNetwork(content)(images)["output"], network(images), rtol=0.01, atol=0.05)
    except RuntimeError, ValueError, AssertionError:
        return False
