"""Fronts: what takes a normalised image of any size to the backbone's size."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from pacfno.config import ModelConfig
from pacfno.fourier.pacfno import PACFNO
from pacfno.fourier.resample import reduce_to


class Resize(nn.Module):
    """Bicubic enlargement of (B, 3, h, w) to (B, 3, size, size): the papers' baseline."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        x = reduce_to(x, self.size)
        if x.shape[-2:] == (self.size, self.size):
            return x
        return F.interpolate(x, (self.size, self.size), mode="bicubic")


FRONTS: dict[str, Callable[[int, ModelConfig], nn.Module]] = {
    "pacfno": lambda size, config: PACFNO(size, config.stages, config.branches),
    "resize": lambda size, config: Resize(size),
}
