"""Fronts: what takes a normalised image of any size to the backbone's size."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from pacfno.config import Interpolation, ModelConfig
from pacfno.fourier import rivals
from pacfno.fourier.pacfno import PACFNO
from pacfno.fourier.resample import reduce_to


class Resize(nn.Module):
    """Enlarges (B, 3, h, w) to (B, 3, size, size) by interpolation: the papers' baseline."""

    def __init__(self, size: int, interpolation: Interpolation = "bicubic") -> None:
        super().__init__()
        self.size, self.interpolation = size, interpolation

    def forward(self, x: Tensor) -> Tensor:
        x = reduce_to(x, self.size)
        if x.shape[-2:] == (self.size, self.size):
            return x
        return F.interpolate(x, (self.size, self.size), mode=self.interpolation)


# `sr` is `resize` with networks put before it, by `Classifier.super_resolve`.
FRONTS: dict[str, Callable[[int, ModelConfig], nn.Module]] = {
    "pacfno": lambda size, config: PACFNO(size, config.stages, config.branches, config.band, not config.random_start),
    "resize": lambda size, config: Resize(size, config.interpolation),
    "sr": lambda size, config: Resize(size, config.interpolation),
    "fno": lambda size, config: rivals.fno(size, not config.random_start),
    "uno": lambda size, config: rivals.uno(size, not config.random_start),
    "afno": lambda size, config: rivals.afno(size, not config.random_start),
}
