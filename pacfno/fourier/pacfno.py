"""PAC-FNO: parallel all-component Fourier neural operators (Jeon et al., ICLR 2024)."""

from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pacfno.config import Band
from pacfno.constants import constant
from pacfno.errors import ModelError
from pacfno.fourier.fft import irfft2, multiply, multiply_add, without_autocast
from pacfno.fourier.resample import at_frequencies, bicubic, padded, recentred, reduce_to, spectrum, synthesise

# Normalised pixels lie within ±3, so with this added a ReLU passes them all.
RELU_OFFSET = 6.0
# The low band is the frequencies below this on both axes, as many as FNO keeps.
CUT_OFF = 12
MAX_WEIGHTS = 2**28  # 1 GiB


class Blocks(nn.Module):
    """One block of every branch, computed together: ReLU(BatchNorm(irfft2(pad(R·rfft2(h))) + bicubic(W h))).

    `spectral` is R, (branch, out, in, T, T // 2 + 1, real or imaginary); `pointwise` is W, (branch, out, in).
    """

    def __init__(self, size: int, branches: int, band: Band) -> None:
        super().__init__()
        self.size, self.band = size, band
        self.spectral = nn.Parameter(torch.zeros(branches, 3, 3, size, size // 2 + 1, 2))
        self.pointwise = nn.Parameter(torch.eye(3).repeat(branches, 1, 1))
        self.norm = nn.BatchNorm2d(3 * branches)

    def forward(self, h: Tensor) -> Tensor:
        """(B, 3, h, w), shared by the branches, or (B, 3m, h, w) -> (B, 3m, T, T)."""
        height, width = h.shape[-2:]
        size = self.size
        h = h.unflatten(1, (-1, 3))
        spectral, pointwise = self.spectral.to(h.dtype), self.pointwise.to(h.dtype)
        if self.band != "all":
            spectral = spectral * constant(h, band_mask, size, self.band)
        bins = spectrum(h, size)
        if height == width == size:
            # Nothing is enlarged, so W is one more filter, the same at every frequency.
            row = F.pad(pointwise[..., None, None, None], (0, 1)).repeat(1, 1, 1, 1, size // 2 + 1, 1)
            spectral = spectral + row  # broadcasting a lone pair would be several times slower
            h = irfft2(_filter(spectral, bins), (size, size))
        elif max(height, width) > size / 3:
            # Here a full-size FFT is cheaper than matrices, and the branches share one bicubic enlargement.
            filtered = _filter(at_frequencies(spectral, height, width), recentred(bins, height, width, size))
            mixed = (pointwise @ bicubic(h, (size, size)).flatten(-2)).unflatten(-1, (size, size))
            h = irfft2(padded(filtered, size), (size, size)) + mixed
        else:
            mixed = (pointwise @ h.flatten(-2)).unflatten(-1, (height, width))
            h = synthesise(_filter(at_frequencies(spectral, height, width), bins), mixed, size)
        return F.relu(self.norm(h.flatten(1, 2).to(self.spectral.dtype)), inplace=True)


def band_mask(size: int, band: Band) -> np.ndarray:
    frequencies = np.minimum(np.arange(size), size - np.arange(size))
    low = np.maximum.outer(frequencies, frequencies[: size // 2 + 1]) < CUT_OFF
    return (low == (band == "low"))[..., None]


def _filter(weights: Tensor, bins: Tensor) -> Tensor:
    """Complex 3×3 matrices (m, 3, 3, ...) times complex vectors (B, 1 or m, 3, ...), all as real pairs."""
    red, green, blue = zip(weights.unbind(2), bins.unsqueeze(2).unbind(3), strict=True)
    return multiply_add(multiply_add(multiply(*red), *green), *blue)


class PACFNO(nn.Module):
    """Maps normalised images of any size, (B, 3, h, w), to (B, 3, size, size).

    There are `branches` (the paper's m) parallel chains of `stages` (n) blocks, which a 1×1 convolution
    and a BatchNorm join. Untrained and in eval mode, it equals bicubic enlargement.

    The last two arguments are for ablations: `band` confines R to low or to high frequencies, and without
    `identity` the weights start at random, as the authors' do.

    >>> PACFNO(size=224)(torch.randn(2, 3, 32, 48)).shape
    torch.Size([2, 3, 224, 224])
    """

    def __init__(
        self, size: int = 224, stages: int = 1, branches: int = 2, band: Band = "all", identity: bool = True
    ) -> None:
        super().__init__()
        if min(size, stages, branches) < 1:
            raise ModelError(f"size, stages and branches must be positive, not {size}, {stages}, {branches}")
        if (weights := 18 * stages * branches * size * (size // 2 + 1)) > MAX_WEIGHTS:
            raise ModelError(
                f"PAC-FNO would have {weights:,} weights, over the limit of {MAX_WEIGHTS:,}; "
                "lower model.size, model.stages or model.branches"
            )
        self.size = size
        blocks = [Blocks(size, branches, band) for _ in range(stages)]
        self.blocks = nn.Sequential(*blocks)
        self.mix = nn.Parameter(torch.zeros(3, 3 * branches))
        self.norm = nn.BatchNorm2d(3)
        if identity:
            _init_identity([block.norm for block in blocks], self.mix, self.norm)
        else:
            _init_random(blocks, self.mix)

    def spectral_weights(self) -> list[nn.Parameter]:
        return [block.spectral for block in self.blocks if isinstance(block, Blocks)]

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != 4 or x.shape[1] != 3:
            raise ModelError(f"PACFNO takes images of shape (B, 3, h, w), not {tuple(x.shape)}")
        exact = torch.promote_types(self.mix.dtype, torch.float32)
        with without_autocast(x):
            h = reduce_to(x.to(exact), self.size).contiguous()
            for block in self.blocks:
                h = block(h.to(exact))
            mixed = torch.bmm(self.mix.expand(h.shape[0], -1, -1), h.flatten(2))
            return self.norm(mixed.unflatten(2, (self.size, self.size)))


def create(size: int, stages: int, branches: int, band: Band, random_start: bool) -> PACFNO:
    return PACFNO(size, stages, branches, band, identity=not random_start)


def _init_random(blocks: list[Blocks], mix: Tensor) -> None:
    """FNO's initialisation for R, and torch's for a convolution for W and the mix."""
    for block in blocks:
        nn.init.uniform_(block.spectral, 0, 1 / 9)
    for weight in (*(block.pointwise for block in blocks), mix):
        bound = weight.shape[-1] ** -0.5
        nn.init.uniform_(weight, -bound, bound)


@torch.no_grad()
def _init_identity(norms: list[nn.BatchNorm2d], mix: Tensor, last: nn.BatchNorm2d) -> None:
    """Set the norms and the mix so that, with R = 0 and W = I, the image passes every ReLU unchanged.

    Inner blocks add RELU_OFFSET, and the next norm takes it off. In the last block, a pair of branches gives
    ReLU(x − t) − ReLU(t − x) = x − t. Each pair has its own t, so that branches get different gradients.
    """
    branches = mix.shape[1] // 3
    pairs, lone = divmod(branches, 2)
    thresholds = [0.5 * (pair - (pairs - 1) / 2) for pair in range(pairs)]
    sign = torch.tensor([1.0, -1.0] * pairs + [1.0] * lone).repeat_interleave(3)
    threshold = torch.tensor([t for t in thresholds for _ in range(2)] + [-RELU_OFFSET] * lone).repeat_interleave(3)
    for norm in (*norms, last):
        assert norm.running_var is not None
        norm.running_var.fill_(1 - norm.eps)
    for norm, following in pairwise(norms):
        assert following.running_mean is not None
        norm.bias.fill_(RELU_OFFSET)
        following.running_mean.fill_(RELU_OFFSET)
    norms[-1].weight.copy_(sign)
    norms[-1].bias.copy_(-sign * threshold)
    mix.copy_(torch.eye(3).repeat(1, branches) * sign / (pairs + lone))
    assert last.running_mean is not None
    last.running_mean.fill_((lone * RELU_OFFSET - sum(thresholds)) / (pairs + lone))
