"""The `resize` front."""

import torch.nn.functional as F
from torch import Tensor, nn

from pacfno.config import Interpolation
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
