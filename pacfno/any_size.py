"""A classifier rewritten so that one exported graph takes square images of any side up to its size.

The fronts choose their FFTs and matrices in Python, by the image's size, and a graph would keep one choice. Here
the same functions are matrix products, whose matrices the graph computes from its input's shape.
"""

import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pacfno.constants import constant
from pacfno.errors import ModelError
from pacfno.fourier.pacfno import Blocks, band_mask
from pacfno.fourier.rivals import AdaptiveLayer, FourierLayer
from pacfno.model import Classifier
from pacfno.resize import Resize

Complex = tuple[Tensor, Tensor]  # the real and the imaginary part


class AnySize(nn.Module):
    """(B, 3, n, n) in [0, 1] -> logits, for n up to the model's size."""

    def __init__(self, model: Classifier) -> None:
        super().__init__()
        if model.config.sr:
            raise ModelError("the sr front chooses a network by the image's size; export each size with --size")
        self.model = deepcopy(model).eval()
        for module in self.model.front.modules():
            if forward := FORWARDS.get(type(module)):
                module.forward = partial(forward, module)

    def forward(self, images: Tensor) -> Tensor:
        return self.model.backbone(self.model.front((images - self.model.mean) / self.model.std))


def _number(length: int) -> Tensor:
    """A length that stays a value of the graph."""
    return torch.ones(length).sum()


def _centres(side: int, size: int) -> Tensor:
    """Where the centres of `size` pixels lie, counted in the pixels of `side`."""
    return (torch.arange(size) + 0.5) * _number(side) / _number(size) - 0.5


def _frequencies(side: int) -> tuple[Tensor, Tensor]:
    """Those of a real image, down and across. The Nyquist row of an even side comes twice."""
    across = torch.arange(side // 2 + 1)
    return torch.arange(2 * (side // 2) + 1) - across[-1], across


def _shares(down: Tensor, across: Tensor, side: int, nyquist: float = 0.5) -> Tensor:
    """For each bin: 1 below the Nyquist frequency of `side`, and 0 above it."""
    rows, columns = ((2 * own.abs() - _number(side)) for own in (down, across))
    return ((rows < 0) + nyquist * (rows == 0))[:, None] * ((columns < 0) + nyquist * (columns == 0))


def _waves(places: Tensor, frequencies: Tensor, side: int) -> Complex:
    angles = places[:, None] * frequencies * (2 * math.pi / _number(side))
    return angles.cos(), angles.sin()


def _spectrum(x: Tensor, down: Tensor, across: Tensor) -> Complex:
    """The DFT of (..., n, n) at these frequencies, divided by n²."""
    side = x.shape[-1]
    (cos_down, sin_down), (cos, sin) = (_waves(torch.arange(side), own, side) for own in (down, across))
    x = x / _number(side) ** 2
    real, imaginary = x @ cos, x @ -sin
    return cos_down.T @ real + sin_down.T @ imaginary, cos_down.T @ imaginary - sin_down.T @ real


def _image(bins: Complex, down: Tensor, across: Tensor, side: int, size: int) -> Tensor:
    """The real image, size×size, that has these bins of a side×side one."""
    (cos_down, sin_down), (cos, sin) = (_waves(_centres(side, size), own, side) for own in (down, across))
    conjugates = 1 + (across > 0)  # a real DFT leaves out that of every column but the first
    real, imaginary = cos_down @ bins[0] - sin_down @ bins[1], cos_down @ bins[1] + sin_down @ bins[0]
    return torch.cat([real, imaginary], dim=-1) @ torch.cat([cos * conjugates, -sin * conjugates], dim=-1).T


def _bicubic(x: Tensor, size: int, a: float = -0.75) -> Tensor:
    """As `resample.bicubic`. Matrices are several times faster than onnxruntime's cubic Resize."""
    side = x.shape[-1]
    centres = _centres(side, size)[:, None]
    taps = centres.floor() + torch.arange(-1, 3)
    d = (centres - taps).abs()
    weights = torch.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))
    chosen = torch.minimum(taps.clamp(min=0), _number(side) - 1)[..., None] == torch.arange(side)
    matrix = (weights[:, None] @ chosen.float())[:, 0]
    return matrix @ (x @ matrix.T)


def _filtered(weights: Tensor, bins: Complex, dim: int) -> Complex:
    """The complex product of `weights`, as real pairs, with `bins`, summed over `dim`."""
    (a, b), (c, d) = weights.unbind(-1), bins
    return (a * c - b * d).sum(dim), (a * d + b * c).sum(dim)


def _blocks(block: Blocks, h: Tensor) -> Tensor:
    side, size, h = h.shape[-1], block.size, h.unflatten(1, (-1, 3))
    down, across = _frequencies(side)
    spectral: Tensor = block.spectral
    if block.band != "all":
        spectral = spectral * constant(h, band_mask, size, block.band)
    spectral = spectral.index_select(-3, down % size).narrow(-2, 0, side // 2 + 1)
    real, imaginary = (own.unsqueeze(2) * _shares(down, across, side) for own in _spectrum(h, down, across))
    mixed = torch.einsum("moi,bmiyx->bmoyx", block.pointwise, h.expand(-1, len(block.pointwise), -1, -1, -1))
    h = _image(_filtered(spectral, (real, imaginary), 3), down, across, side, size) + _bicubic(mixed, size)
    return F.relu(block.norm(h.flatten(1, 2)))


def _fourier_layer(layer: FourierLayer, h: Tensor, shape: Sequence[int]) -> Tensor:
    side, size = h.shape[-1], shape[0]
    down, across = torch.arange(-layer.modes, layer.modes), torch.arange(layer.modes)
    shares = _shares(down, across, side) * _shares(down, across, size, nyquist=1)
    real, imaginary = (own.unsqueeze(1) * shares for own in _spectrum(h, down, across))
    bins = _filtered(layer.spectral, (real, imaginary), 2)
    return _image(bins, down, across, side, size) + _bicubic(layer.pointwise(h), size)


def _adaptive_layer(layer: AdaptiveLayer, h: Tensor, shape: Sequence[int]) -> Tensor:
    """An enlargement splits the Nyquist bins before the MLP. Without one, they are split only to be summed again."""
    side, size = h.shape[-1], shape[0]
    down, across = _frequencies(side)
    shares = _shares(down, across, side)
    before = torch.where(_number(side) < _number(size), shares, 1.0)
    real, imaginary = layer.mlp(torch.stack(_spectrum(h, down, across), dim=-1) * before[..., None]).unbind(-1)
    bins = real * (shares / before), imaginary * (shares / before)
    return _image(bins, down, across, side, size) + _bicubic(layer.pointwise(h), size)


def _resize(front: Resize, x: Tensor) -> Tensor:
    side, size = x.shape[-1], front.size
    if front.interpolation == "bicubic":
        return _bicubic(x, size)
    if front.interpolation == "bilinear":
        return F.interpolate(x, (size, size), mode="bilinear")
    # Pixel i covers [i, i + 1) · side / size. Nearest takes the first pixel that it touches, and area all of them.
    starts, inputs = torch.arange(size)[:, None] * _number(side), torch.arange(side) * size
    ends = starts + (1 if front.interpolation == "nearest" else _number(side))
    matrix = ((inputs + size > starts) & (inputs < ends)).float()
    matrix = matrix / matrix.sum(dim=1, keepdim=True)
    return matrix @ (x @ matrix.T)


FORWARDS: dict[type, Callable[..., Any]] = {
    Blocks: _blocks,
    FourierLayer: _fourier_layer,
    AdaptiveLayer: _adaptive_layer,
    Resize: _resize,
}
