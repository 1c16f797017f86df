"""What encoders that were pretrained on colour photographs have in common."""

from torch import Tensor, nn

IMAGENET_GREY_MEAN = 0.449
IMAGENET_GREY_DEVIATION = 0.226


def standardised(images: Tensor) -> Tensor:
    return (images - IMAGENET_GREY_MEAN) / IMAGENET_GREY_DEVIATION


def grey_kernel(colour_kernel: Tensor) -> Tensor:
    """The kernel that does to a grey picture what `colour_kernel` does to three copies of it."""
    return colour_kernel.sum(1, keepdim=True)


class ChannelNorm(nn.LayerNorm):
    """LayerNorm over the channels of (N, C, H, W) features."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, eps=1e-6)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
