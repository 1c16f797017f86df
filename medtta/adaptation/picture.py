"""What `auto` and `input` learn from."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor
from torch.nn import functional as F

from medtta.anatomy.chest import chest_of


@dataclass
class Picture:
    """A network's input and the reference's logits, each a batch of one."""

    image: Tensor
    anatomy: Tensor

    @cached_property
    def chest(self) -> Tensor:
        return self.image.new_tensor([chest_of(self.anatomy)])

    def resized(self, size: tuple[int, ...]) -> Picture:
        if self.image.shape[-2:] == size:
            return self
        return Picture(*(F.interpolate(it, size, mode="bilinear") for it in (self.image, self.anatomy)))
