"""The Fourier fronts that the PAC-FNO paper compares with: FNO, UNO and A-FNO.

Each lifts the image and two coordinates to many channels, applies Fourier layers, and projects back to three.
Layers work at the input's resolution until the last, which enlarges. Untrained, each equals bicubic enlargement:
six channels carry (x, −x), from which GELU(x) − GELU(−x) = x recovers the image after every activation.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pacfno.fourier.fft import irfft2, without_autocast
from pacfno.fourier.resample import bicubic, from_low_modes, low_modes, reduce_to, spectrum, synthesise

MODES = 12
IDENTITY_CHANNELS = 6
PROJECTION = 128


class Pointwise(nn.Linear):
    """A 1×1 convolution. Its first outputs start as `initial` times its first inputs, and nothing else."""

    def __init__(self, inputs: int, outputs: int, initial: Tensor | None) -> None:
        super().__init__(inputs, outputs)
        if initial is not None:
            rows, columns = initial.shape
            self.weight.data[:rows], self.bias.data[:rows] = F.pad(initial, (0, inputs - columns)), 0

    def forward(self, h: Tensor) -> Tensor:
        weight = self.weight.expand(h.shape[0], -1, -1)
        return torch.baddbmm(self.bias[:, None], weight, h.flatten(2)).unflatten(2, h.shape[2:])


def _signs(*rows: list[float]) -> Tensor:
    return torch.kron(torch.tensor(rows), torch.eye(3))


def _through_gelu() -> Tensor:
    """(GELU(x), GELU(−x)) -> (x, −x)"""
    return _signs([1.0, -1.0], [-1.0, 1.0])


class FourierLayer(nn.Module):
    """irfft2(R · the lowest modes of h) + bicubic(W h), at any output size (Li et al. 2021)."""

    def __init__(self, inputs: int, outputs: int, modes: int, identity: bool) -> None:
        super().__init__()
        self.modes = modes
        self.spectral = nn.Parameter(torch.rand(outputs, inputs, 2 * modes, modes, 2) / (inputs * outputs))
        self.spectral.data[: IDENTITY_CHANNELS * identity] = 0
        self.pointwise = Pointwise(inputs, outputs, _through_gelu() if identity else None)

    def forward(self, h: Tensor, shape: Sequence[int]) -> Tensor:
        products = torch.einsum("oiyxr,biyxs->rsboyx", self.spectral, low_modes(h, self.modes))
        bins = torch.stack([products[0, 0] - products[1, 1], products[0, 1] + products[1, 0]], dim=-1)
        return from_low_modes(bins, shape) + bicubic(self.pointwise(h), shape)


class AdaptiveLayer(nn.Module):
    """The same with one block-diagonal complex MLP for all frequencies, and soft shrinkage (Guibas et al. 2021)."""

    def __init__(self, size: int, width: int, identity: bool, blocks: int = 8, shrinkage: float = 0.01) -> None:
        super().__init__()
        self.size, self.shrinkage, block = size, shrinkage, width // blocks
        self.weights = nn.Parameter(torch.randn(2, 2, blocks, block, block) / (2 * block))  # layer, real or imaginary
        self.biases = nn.Parameter(torch.zeros(2, blocks, 2 * block, 1))
        # Shrinkage passes no gradient near 0, so this gain, not the MLP, starts at 0 on the identity channels.
        self.gain = nn.Parameter(torch.ones(width, 1, 1, 1))
        self.gain.data[: IDENTITY_CHANNELS * identity] = 0
        self.pointwise = Pointwise(width, width, _through_gelu() if identity else None)

    def forward(self, h: Tensor, shape: Sequence[int]) -> Tensor:
        enlarges = list(shape) != list(h.shape[2:])
        bins = self.mlp(spectrum(h, self.size if enlarges else 0))
        if enlarges:
            return synthesise(bins.contiguous(), self.pointwise(h), self.size)
        return irfft2(bins.contiguous(), shape) + self.pointwise(h)

    def mlp(self, bins: Tensor) -> Tensor:
        """(B, C, rows, columns, 2) -> the same."""
        bins = bins * self.size  # the scale of an orthonormal FFT at the backbone's size, whatever the input's
        real, imaginary = self.weights.unbind(1)
        matrices = torch.cat([torch.cat([real, -imaginary], -1), torch.cat([imaginary, real], -1)], -2)
        z = bins.flatten(2, 3).unflatten(1, (matrices.shape[1], -1)).movedim(-1, 2).flatten(2, 3)
        z = F.softshrink(matrices[1] @ F.relu(matrices[0] @ z + self.biases[0]) + self.biases[1], self.shrinkage)
        return z.unflatten(2, (2, -1)).movedim(2, -1).reshape(bins.shape) * (self.gain / self.size)


class Operator(nn.Module):
    """Lift, `layers`, projection and BatchNorm: (B, 3, h, w) -> (B, 3, size, size)."""

    def __init__(self, size: int, width: int, layers: Sequence[nn.Module], identity: bool) -> None:
        super().__init__()
        self.size = size
        self.lift = Pointwise(5, width, _signs([1.0], [-1.0]) if identity else None)
        self.layers = nn.ModuleList(layers)
        self.widen = Pointwise(width, PROJECTION, torch.eye(IDENTITY_CHANNELS) if identity else None)
        self.project = Pointwise(PROJECTION, 3, _through_gelu()[:3] if identity else None)
        self.norm = nn.BatchNorm2d(3)
        assert self.norm.running_var is not None
        self.norm.running_var.fill_(1 - self.norm.eps)

    def spectral_weights(self) -> list[nn.Parameter]:
        return [layer.spectral for layer in self.layers if isinstance(layer, FourierLayer)]

    def forward(self, x: Tensor) -> Tensor:
        with without_autocast(x):
            x = reduce_to(x.to(self.norm.weight.dtype), self.size)
            batch, _, height, width = x.shape
            down, across = ((torch.arange(n, device=x.device, dtype=x.dtype) + 0.5) / n for n in (height, width))
            grid = torch.stack(torch.meshgrid(down, across, indexing="ij")).expand(batch, -1, -1, -1)
            h = self.hidden(F.gelu(self.lift(torch.cat([x, grid], dim=1))))
            h = self.layers[-1](h, (self.size, self.size))
        h = self.project(F.gelu(self.widen(h)))
        return self.norm(h.to(self.norm.weight.dtype))

    def hidden(self, h: Tensor) -> Tensor:
        for layer in self.layers[:-1]:
            h = F.gelu(layer(h, h.shape[2:]))
        return h


class UShaped(Operator):
    """Halves the grid twice and doubles it twice, with a skip connection at each size (Rahman et al. 2022)."""

    def hidden(self, h: Tensor) -> Tensor:
        skips = []
        for layer in self.layers[:2]:
            skips.append(h)
            h = F.gelu(layer(h, [(side + 1) // 2 for side in h.shape[2:]]))
        for layer in self.layers[2:-1]:
            skip = skips.pop()
            h = torch.cat([skip, F.gelu(layer(h, skip.shape[2:]))], dim=1)
        return h


def fno(size: int, random_start: bool = False, width: int = 32) -> Operator:
    identity = not random_start
    return Operator(size, width, [FourierLayer(width, width, MODES, identity) for _ in range(4)], identity)


def uno(size: int, random_start: bool = False, width: int = 16) -> Operator:
    identity = not random_start
    # (inputs, outputs) in units of `width`, and modes. The identity channels go by the outer skip connection.
    inner = [(1, 2, MODES), (2, 4, MODES // 2), (4, 2, MODES // 2), (4, 1, MODES)]
    layers = [FourierLayer(inputs * width, outputs * width, modes, False) for inputs, outputs, modes in inner]
    return UShaped(size, width, [*layers, FourierLayer(2 * width, width, MODES, identity)], identity)


def afno(size: int, random_start: bool = False, width: int = 32) -> Operator:
    identity = not random_start
    return Operator(size, width, [AdaptiveLayer(size, width, identity) for _ in range(2)], identity)
