"""A user's model with new weights, as a bundle of its own network and preprocessing."""

import copy
import io
import json
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from medtta.errors import MedttaError, one_line
from medtta.models.config import components, kind_of
from medtta.models.loading import Model
from medtta.models.upright import Upright
from medtta.store.own_files import Ledger

MARKER = "medtta.json"


def save_bundle(out: Path, model: Model, network: Upright, about: dict[str, Any], onnx: bool = False) -> None:
    """Into a folder that is claimed. `about` says where the weights come from, and must name nobody."""
    ledger, inner = Ledger(out), _plain_copy(network)
    files = {name: path.read_bytes() for name, path in model.bundle.files.items()}
    weights = {name: it.clone() for name, it in inner.state_dict().items() if not name.startswith("learned_loss.")}
    torch.save(weights, content := io.BytesIO())
    files["models/model.pt"] = content.getvalue()
    if onnx:
        files["models/model.onnx"] = as_onnx(model, network)
    ledger.write(MARKER, json.dumps({"format_version": 1} | about, indent=2) + "\n")
    for name, file in files.items():
        ledger.write(name, file)
    # inference.json goes last: it is what makes the folder a bundle.
    for name, described in (("metadata", model.bundle.metadata), ("inference", plain_config(model))):
        ledger.write(f"configs/{name}.json", json.dumps(described, indent=2, default=str) + "\n")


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


def as_onnx(model: Model, network: Upright) -> bytes:
    """The network alone, for one picture or window. PyTorch's tracing exporter needs no package but onnx."""
    example = network.turn.apply(model.example.cpu()).contiguous()
    if network.windows is not None:
        example = example.new_zeros(*example.shape[:2], *torch.tensor(network.windows.roi_size).expand(2).tolist())
    content: Any = io.BytesIO()
    axes = {"image": {0: "batch"}, "output": {0: "batch"}}
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                _plain_copy(network),
                (example,),
                content,
                input_names=["image"],
                output_names=["output"],
                dynamic_axes=axes,
                dynamo=False,
            )
    except Exception as error:  # Whatever the network's operators raise.
        raise MedttaError(f"this network can't be written as ONNX: {one_line(error).partition('. ')[0]}") from error
    return content.getvalue()
