"""A segmentation network on DINOv2-small (Oquab et al., TMLR 2024). Too slow to ship, it serves as a teacher."""

from collections.abc import Mapping

import torch
from monai.networks.blocks import Convolution
from torch import Tensor, nn
from torch.nn import functional as F

from medtta.networks.pretrained import ChannelNorm, grey_kernel, standardised

WIDTH, HEADS, PATCH, PRETRAINED_GRID = 384, 6, 14, 37
BLOCKS_BETWEEN_TAPS = 3


class DinoSegmenter(nn.Module):
    """Every third transformer block feeds a light decoder, and a small stem adds the detail that patches lose.

    Args:
        out_channels: the classes.
        blocks: how many of the transformer's 12 blocks to keep.
        frozen_blocks: how many of the first are not trained, which saves their backward pass.
    """

    def __init__(self, *, out_channels: int, blocks: int = 9, frozen_blocks: int = 3) -> None:
        super().__init__()
        self.encoder = _Transformer(blocks, frozen_blocks)
        taps = range(blocks // BLOCKS_BETWEEN_TAPS)
        self.taps = nn.ModuleList(nn.Sequential(ChannelNorm(WIDTH), nn.Conv2d(WIDTH, 128, 1)) for _ in taps)
        self.coarse = nn.Sequential(_conv(128, 128), nn.PixelShuffle(2), _conv(32, 32))
        self.detail = nn.Sequential(_conv(1, 16, stride=2), _conv(16, 32, stride=2))
        self.head = nn.Sequential(_conv(32, 32), _conv(32, 32), nn.Conv2d(32, out_channels, 1))

    def forward(self, x: Tensor) -> Tensor:
        coarse = self.coarse(sum(tap(features) for tap, features in zip(self.taps, self.encoder(x), strict=True)))
        detail = self.detail(x)
        logits = self.head(detail + F.interpolate(coarse, detail.shape[-2:], mode="bilinear"))
        return F.interpolate(logits.float().contiguous(), x.shape[-2:], mode="bilinear")


class _Transformer(nn.Module):
    def __init__(self, blocks: int, frozen_blocks: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(1, WIDTH, PATCH, stride=PATCH)
        self.class_token = nn.Parameter(torch.zeros(1, 1, WIDTH))
        self.positions = nn.Parameter(torch.zeros(1, WIDTH, PRETRAINED_GRID, PRETRAINED_GRID))
        self.blocks = nn.ModuleList(_Block() for _ in range(blocks))
        self.requires_grad_(False)
        self.blocks[frozen_blocks:].requires_grad_(True)

    def forward(self, images: Tensor) -> list[Tensor]:
        patches = self.patches(standardised(images))
        patches = patches + F.interpolate(self.positions, patches.shape[-2:], mode="bicubic")
        tokens = torch.cat([self.class_token.expand(len(images), -1, -1), patches.flatten(2).mT], 1)
        tapped = []
        for number, block in enumerate(self.blocks, 1):
            tokens = block(tokens)
            if number % BLOCKS_BETWEEN_TAPS == 0:
                tapped.append(tokens[:, 1:].mT.reshape(patches.shape))
        return tapped

    def load_pretrained(self, weights: Mapping[str, Tensor]) -> None:
        """Take the weights of facebook/dinov2-small."""
        positions = weights["embeddings.position_embeddings"][0]
        ours = {
            "patches.weight": grey_kernel(weights["embeddings.patch_embeddings.projection.weight"]),
            "patches.bias": weights["embeddings.patch_embeddings.projection.bias"],
            "class_token": weights["embeddings.cls_token"] + positions[0],
            "positions": positions[1:].T,
        }
        renamed = {"norm1": "norm1", "norm2": "norm2", "project": "attention.output.dense"}
        renamed |= {"fc1": "mlp.fc1", "fc2": "mlp.fc2"}
        for index in range(len(self.blocks)):
            theirs, block = f"encoder.layer.{index}", f"blocks.{index}"
            for kind in ("weight", "bias"):
                parts = [weights[f"{theirs}.attention.attention.{part}.{kind}"] for part in ("query", "key", "value")]
                ours[f"{block}.qkv.{kind}"] = torch.cat(parts)
                ours |= {f"{block}.{name}.{kind}": weights[f"{theirs}.{old}.{kind}"] for name, old in renamed.items()}
            ours |= {f"{block}.scale{n}": weights[f"{theirs}.layer_scale{n}.lambda1"] for n in (1, 2)}
        self.load_state_dict({name: ours[name].reshape(like.shape) for name, like in self.state_dict().items()})


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = (nn.LayerNorm(WIDTH, eps=1e-6) for _ in range(2))
        self.qkv, self.project = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.fc1, self.fc2 = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.scale1, self.scale2 = (nn.Parameter(torch.ones(WIDTH)) for _ in range(2))

    def forward(self, tokens: Tensor) -> Tensor:
        qkv = self.qkv(self.norm1(tokens)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*qkv).transpose(1, 2).flatten(2)
        tokens = tokens + self.scale1 * self.project(attended)
        return tokens + self.scale2 * self.fc2(F.gelu(self.fc1(self.norm2(tokens))))


def _conv(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return Convolution(2, inputs, outputs, stride, norm="batch", act="relu", bias=False)
