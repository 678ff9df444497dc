"""Changing an image's size. Every path here puts pixel i of n at (i + 0.5) / n."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pacfno.constants import constant
from pacfno.fourier.fft import irfft2, multiply, rfft2


def reduce_to(x: Tensor, size: int) -> Tensor:
    """Shrink, with antialiasing, whichever sides of (B, C, h, w) exceed `size`."""
    height, width = x.shape[-2:]
    if height <= size and width <= size:
        return x
    exact = x.to(torch.promote_types(x.dtype, torch.float32))  # a CPU cannot do this in half precision
    return F.interpolate(exact, (min(height, size), min(width, size)), mode="bilinear", antialias=True).to(x.dtype)


def at_frequencies(weights: Tensor, height: int, width: int) -> Tensor:
    """The entries of (..., T, T // 2 + 1, 2) weights that belong to the bins of `spectrum` of an h×w image."""
    size = weights.shape[-3]
    if width < size:
        weights = weights[..., : width // 2 + 1, :]
    if height < size:
        top = height // 2
        weights = torch.cat([weights[..., : top + 1, :, :], weights[..., size - top :, :, :]], dim=-3)
    return weights


def spectrum(x: Tensor, size: int) -> Tensor:
    """The 2D spectrum of (..., h, w) as real pairs, scaled so that amplitude does not depend on h and w.

    On an even side shorter than `size`, the Nyquist bin stands for two frequencies that are distinct
    at `size`. Each gets half of it, which makes this the spectrum of an image of the next odd size.
    """
    height, width = x.shape[-2:]
    bins = rfft2(x)
    if height < size and height % 2 == 0:
        top = height // 2
        half = bins[..., top : top + 1, :, :] / 2
        bins = torch.cat([bins[..., :top, :, :], half, half, bins[..., top + 1 :, :, :]], dim=-3)
    if width < size and width % 2 == 0:  # the other half is the conjugate, which a real FFT leaves out
        bins = torch.cat([bins[..., :-1, :], bins[..., -1:, :] / 2], dim=-2)
    return bins


def synthesise(bins: Tensor, x: Tensor, size: int) -> Tensor:
    """irfft2(pad(bins)) + bicubic(x), at size×size. `bins` is laid out as `spectrum(x, size)`.

    The inverse FFT is taken at the small size. Two real matrices then enlarge both terms, so the
    full-size result is written once.
    """
    height, width = x.shape[-2:]
    rows, columns = _odd_below(height, size), _odd_below(width, size)
    small = irfft2(bins, (rows, columns))
    across = constant(x, _enlargement, width, size).T
    wide = torch.cat([small @ across[:columns], x @ across[columns:]], dim=-2)
    return _matmul(constant(x, _enlargement, height, size), wide)


def recentred(bins: Tensor, height: int, width: int, size: int) -> Tensor:
    """`spectrum` of an h×w image, shifted so that its pixel centres line up once it is `padded`."""
    return multiply(bins, constant(bins, _recentring, height, width, size))


def padded(bins: Tensor, size: int) -> Tensor:
    """Puts bins laid out as in `spectrum` at their own frequencies in the spectrum of a size×size image."""
    rows, columns = bins.shape[-3:-1]
    positive, negative = bins.split([rows // 2 + 1, rows - rows // 2 - 1], dim=-3)
    whole = torch.cat([F.pad(positive, (0, 0, 0, 0, 0, size - rows)), negative], dim=-3)
    return F.pad(whole, (0, 0, 0, size // 2 + 1 - columns))


def bicubic(x: Tensor, shape: Sequence[int]) -> Tensor:
    """torch's bicubic interpolation of (..., h, w) to `shape`, as two matrices, which is faster."""
    (height, width), (rows, columns) = x.shape[-2:], shape
    if (height, width) == (rows, columns):
        return x
    return _matmul(constant(x, _bicubic, height, rows), x @ constant(x, _bicubic, width, columns).T)


def low_modes(x: Tensor, modes: int) -> Tensor:
    """(..., h, w) -> (..., 2M, M, 2): the bins of frequencies −M to M − 1 down and 0 to M − 1 across.

    They are scaled as in `spectrum`, and 0 beyond Nyquist. For so few, matrices are faster than an FFT.
    """
    down = constant(x, _analysis, x.shape[-2], -modes, modes)
    across = constant(x, _analysis, x.shape[-1], 0, modes)
    (cc, cs), (sc, ss) = (half.chunk(2, dim=-1) for half in _matmul(down.T, x @ across).chunk(2, dim=-2))
    return torch.stack([cc - ss, -cs - sc], dim=-1)


def from_low_modes(bins: Tensor, shape: Sequence[int]) -> Tensor:
    """The real image of any `shape` that has these `low_modes` and no others."""
    modes, (real, imaginary) = bins.shape[-2], bins.unbind(-1)
    # A real FFT leaves out the conjugate of every column but the first.
    real, imaginary = (torch.cat([part[..., :1], 2 * part[..., 1:]], dim=-1) for part in (real, imaginary))
    weights = torch.cat([torch.cat([real, -imaginary], -1), torch.cat([-imaginary, -real], -1)], -2)
    down, across = (
        constant(bins, _fourier_basis, shape[0], -modes, modes),
        constant(bins, _fourier_basis, shape[1], 0, modes),
    )
    return _matmul(down, weights) @ across.T


def _matmul(matrix: Tensor, x: Tensor) -> Tensor:
    """`matrix @ x`, which on its own may give a transposed layout that slows all that follows."""
    return matrix.expand(*x.shape[:-2], -1, -1) @ x


def _recentring(height: int, width: int, size: int) -> np.ndarray:
    rows = _odd_below(height, size)
    down, across = np.fft.fftfreq(rows, 1 / rows)[:, None], np.arange(width // 2 + 1)
    angles = np.pi * (down * (1 / size - 1 / height) + across * (1 / size - 1 / width))
    return np.stack([np.cos(angles), np.sin(angles)], axis=-1)


def _fourier_basis(length: int, first: int, stop: int) -> np.ndarray:
    """(length, 2K): the cosines, then the sines, of K frequencies at the pixels' centres; 0 beyond Nyquist."""
    frequencies = np.arange(first, stop)
    angles = 2 * np.pi * np.outer(np.arange(length) + 0.5, frequencies) / length
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * np.tile(2 * abs(frequencies) <= length, 2)


def _analysis(length: int, first: int, stop: int) -> np.ndarray:
    nyquist = np.tile(2 * abs(np.arange(first, stop)) == length, 2)
    return _fourier_basis(length, first, stop) / length / (1 + nyquist)


def _odd_below(length: int, size: int) -> int:
    return length | 1 if length < size else length


def _enlargement(length: int, size: int) -> np.ndarray:
    return np.concatenate([_trigonometric(length, size), _bicubic(length, size)], axis=1)


def _centres(length: int, size: int) -> np.ndarray:
    """Where the centres of `size` pixels lie, counted in the pixels of a side of `length`."""
    return (np.arange(size) + 0.5) * length / size - 0.5


def _trigonometric(length: int, size: int) -> np.ndarray:
    """Evaluates the band-limited signal through an odd number of samples at the output's pixel centres."""
    if length == size:
        return np.eye(size)
    samples = length | 1
    turns = _centres(length, size)[:, None] / length - np.arange(samples) / samples
    turns -= np.round(turns)
    return np.sinc(samples * turns) / np.sinc(turns)  # the Dirichlet kernel


def _bicubic(length: int, size: int, a: float = -0.75) -> np.ndarray:
    """torch's bicubic interpolation (Keys' kernel, edges repeated) as a (size, length) matrix."""
    centres = _centres(length, size)[:, None]
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    d = np.abs(centres - taps)
    weights = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))
    matrix = np.zeros((size, length))
    np.add.at(matrix, (np.arange(size)[:, None], taps.clip(0, length - 1)), weights)
    return matrix
