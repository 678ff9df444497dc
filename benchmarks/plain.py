"""The models' equations written out plainly: the oracle of the tests, and the peer of the benchmarks."""

import copy
import math
from functools import cache

import pywt
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pacfno import PACFNO


@cache
def _placement(length: int, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """(size, length): puts each DFT bin of a side of `length` at its own frequency on a side of `size`."""
    matrix = torch.zeros(size, length, dtype=torch.complex128)
    if length == size:
        return torch.eye(size).to(device, dtype)
    for k in range(-(length // 2), length // 2 + 1):
        share = 0.5 if 2 * abs(k) == length else 1.0
        angle = math.pi * k * (1 / size - 1 / length)  # pixel centres lie half a pixel in
        matrix[k % size, k % length] = share * complex(math.cos(angle), math.sin(angle))
    return matrix.to(device, dtype)


def _norm(h: Tensor, norm: nn.BatchNorm2d, channels: slice) -> Tensor:
    stats = [None if norm.training else s[channels] for s in (norm.running_mean, norm.running_var)]
    return F.batch_norm(h, *stats, norm.weight[channels], norm.bias[channels], norm.training, eps=norm.eps)


class PlainPACFNO(nn.Module):
    """PAC-FNO a branch at a time, on a copy of the parameters of `fast`."""

    def __init__(self, fast: PACFNO) -> None:
        super().__init__()
        self.front = copy.deepcopy(fast)

    def forward(self, x: Tensor) -> Tensor:
        size, outputs = self.front.size, []
        for branch in range(self.front.mix.shape[1] // 3):
            h = x
            for block in self.front.blocks:
                height, width = h.shape[-2:]
                if height == width == size:
                    padded = torch.fft.rfft2(h, norm="forward")
                else:
                    bins = torch.fft.fft2(h, norm="forward")
                    across = _placement(width, size, bins.dtype, bins.device)[: size // 2 + 1]
                    padded = _placement(height, size, bins.dtype, bins.device) @ bins @ across.T
                filtered = torch.einsum("oiyx,biyx->boyx", torch.view_as_complex(block.spectral[branch]), padded)
                mixed = F.conv2d(h, block.pointwise[branch, :, :, None, None])
                h = torch.fft.irfft2(filtered, s=(size, size), norm="forward")
                h = h + F.interpolate(mixed, (size, size), mode="bicubic")
                h = F.relu(_norm(h, block.norm, slice(3 * branch, 3 * branch + 3)))
            outputs.append(h)
        return self.front.norm(F.conv2d(torch.cat(outputs, dim=1), self.front.mix[:, :, None, None]))


def wavelet_matrix(taps: list[float], length: int) -> Tensor:
    """(ceil(length / 2), length): out[i] = Σ_j taps[j] · x[2i + j − (L/2 − 1)], with zeros outside."""
    matrix = torch.zeros((length + 1) // 2, length, dtype=torch.float64)
    for i in range(len(matrix)):
        for j, tap in enumerate(taps):
            if 0 <= (position := 2 * i + j - (len(taps) // 2 - 1)) < length:
                matrix[i, position] = tap
    return matrix


@cache
def _both_bands(wavelet: str, inverse: bool, length: int, like: tuple[torch.device, torch.dtype]) -> list[Tensor]:
    bank = pywt.Wavelet(wavelet.replace("ch", "bior"))
    filters = (bank.dec_lo[::-1], bank.dec_hi[::-1]) if inverse else (bank.rec_lo, bank.rec_hi)
    return [wavelet_matrix(taps, length).to(*like) for taps in filters]


def _along(matrix: Tensor, x: Tensor, axis: int) -> Tensor:
    return x @ matrix.T if axis == x.ndim - 1 else (matrix @ x.flatten(axis + 1)).unflatten(-1, x.shape[axis + 1 :])


def plain_dwt(wavelet: str, x: Tensor) -> list[Tensor]:
    """Every band of (B, C, ...) with dense matrices, as the WaveCNet paper writes it."""
    bands = [x]
    for axis in range(2, x.ndim):
        matrices = _both_bands(wavelet, False, x.shape[axis], (x.device, x.dtype))
        bands = [_along(matrix, band, axis) for band in bands for matrix in matrices]
    return bands


def plain_idwt(wavelet: str, bands: list[Tensor]) -> Tensor:
    for axis in reversed(range(2, bands[0].ndim)):
        low, high = _both_bands(wavelet, True, 2 * bands[0].shape[axis], (bands[0].device, bands[0].dtype))
        bands = [_along(low.T, a, axis) + _along(high.T, b, axis) for a, b in zip(bands[::2], bands[1::2], strict=True)]
    return bands[0]


class PlainLowBand(nn.Module):
    """L X Lᵀ with dense matrices, as the WaveCNet paper writes it."""

    def __init__(self, wavelet: str) -> None:
        super().__init__()
        self.taps = pywt.Wavelet(wavelet.replace("ch", "bior")).rec_lo
        self.matrices: dict[int, Tensor] = {}

    def forward(self, x: Tensor) -> Tensor:
        for length in set(x.shape[-2:]) - set(self.matrices):
            self.matrices[length] = wavelet_matrix(self.taps, length).to(x)
        return self.matrices[x.shape[-2]] @ x @ self.matrices[x.shape[-1]].T


class PlainWaveResNet(nn.Module):
    """A ResNet of basic blocks as a WaveCNet, on a copy of the parameters of the unconverted `resnet`."""

    def __init__(self, resnet: nn.Module, wavelet: str) -> None:
        super().__init__()
        self.net, self.low = copy.deepcopy(resnet), PlainLowBand(wavelet)

    def forward(self, x: Tensor) -> Tensor:
        net = self.net
        x = self.low(F.relu(net.bn1(net.conv1(x))))
        for block in (*net.layer1, *net.layer2, *net.layer3, *net.layer4):
            h = F.relu(block.bn1(F.conv2d(x, block.conv1.weight, padding=1)))
            if block.downsample is not None:
                h = self.low(h)
                x = block.downsample[1](F.conv2d(self.low(x), block.downsample[0].weight))
            x = F.relu(x + block.bn2(block.conv2(h)))
        return net.fc(x.mean(dim=(2, 3)))
