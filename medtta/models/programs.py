"""Models that come as a finished program, with no class to build: TorchScript and ONNX."""

import hashlib
import warnings
import zipfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from medtta.errors import MedttaError, one_line

_INPUT_TYPES = {"tensor(float16)": torch.half, "tensor(double)": torch.double, "tensor(uint8)": torch.uint8}


class OnnxNetwork(nn.Module):
    """Runs on the CPU, one picture at a time, which fills the batch where the file fixes that."""

    def __init__(self, path: Path | bytes) -> None:
        super().__init__()
        try:
            import onnxruntime
        except ImportError:
            raise MedttaError("an ONNX model needs the extra medtta[onnx]") from None
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self.session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        if len(inputs := self.session.get_inputs()) != 1 or len(inputs[0].shape) not in (3, 4):
            raise MedttaError("an ONNX model must take one input, of shape (N, C, H, W), (N, H, W, C) or (N, H, W)")
        self.input, self.dtype = inputs[0].name, _INPUT_TYPES.get(inputs[0].type, torch.float)
        batch, *sides = (it if isinstance(it, int) and it > 0 else None for it in inputs[0].shape)
        self.batch, self.has_channels = batch or 1, len(sides) == 3
        self.channels_last = self.has_channels and sides[2] in (1, 3) and sides[0] not in (1, 3)
        size = sides[:2] if self.channels_last else sides[-2:]
        self.fixed_size = size if all(size) else None

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        pictures = images.detach().cpu()
        pictures = (pictures if self.dtype.is_floating_point else pictures.round().clamp(0, 255)).to(self.dtype)
        pictures = pictures.movedim(1, -1) if self.channels_last else pictures if self.has_channels else pictures[:, 0]
        try:
            each = [self.session.run(None, {self.input: it[None].repeat(self.batch, 0)}) for it in pictures.numpy()]
        except Exception as error:  # ONNX Runtime's errors have no base class of their own.
            raise RuntimeError(one_line(error)) from None
        return {
            output.name: self._channels_first(torch.stack([torch.from_numpy(it[0]) for it in parts]), images)
            for output, *parts in zip(self.session.get_outputs(), *each, strict=True)
            if np.ndim(parts[0]) > 2
        }

    def _channels_first(self, output: Tensor, images: Tensor) -> Tensor:
        is_last = output.ndim == 4 and output.shape[3] < min(output.shape[1:3])
        is_last &= self.channels_last or output.shape[1:3] == images.shape[2:]
        return (output.movedim(3, 1) if is_last else output).to(images.device)

    def __deepcopy__(self, _: Any) -> OnnxNetwork:
        return self  # Nothing in it changes, and threads may share a session.


def is_program(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return path.suffix.lower() == ".onnx"
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def load_program(path: Path, trusted: bool) -> tuple[nn.Module, str]:
    """The network, and a hash of its file. ONNX may keep its weights in a second file beside it."""
    files = [it for it in (path, path.with_name(f"{path.name}.data")) if it.exists()]
    digest = hashlib.sha256(b"".join(it.read_bytes() for it in files)).hexdigest()
    if path.suffix.lower() == ".onnx":
        return OnnxNetwork(path), digest
    if not trusted:
        raise MedttaError(f"{path} is TorchScript, which is code; add --trust-model if you trust it")
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return torch.jit.load(path, "cpu"), digest


def hash_of_external_weights(path: Path) -> str:
    """Of the files that an ONNX model names, but for the one that `load_program` has hashed."""
    if path.suffix.lower() != ".onnx" or not find_spec("onnx"):
        return ""
    import onnx

    graph = onnx.load(path, load_external_data=False).graph
    tensors = [*graph.initializer, *(attribute.t for node in graph.node for attribute in node.attribute)]
    names = {it.value for tensor in tensors for it in tensor.external_data if it.key == "location"}
    digests = []
    for name in sorted(names - {f"{path.name}.data"}):
        with (path.parent / name).open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return "".join(digests)


def limits_of(network: nn.Module) -> str:
    """What adaptation can't do with this network, in words. Nothing for an ordinary module."""
    if not isinstance(network, OnnxNetwork | torch.jit.ScriptModule):
        return ""
    kind = "ONNX" if isinstance(network, OnnxNetwork) else "TorchScript"
    can_train = next(network.parameters(), None) is not None
    auto = "fine-tunes it with the source's statistics" if can_train else "can't fine-tune it, and does as input does"
    return (
        f"This {kind} model hides its layers, so adabn, tent, sar and itta can't adapt it, and auto {auto}. "
        "As a bundle or a state dict it would gain more."
    )
