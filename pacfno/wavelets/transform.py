"""Filtering with stride 2, and its transpose, along any of the spatial axes of (B, C, ...) tensors.

Both are depthwise convolutions, so autocast, channels-last and double backward need no code here.
"""

from collections.abc import Sequence
from functools import reduce

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pacfno.constants import constant
from pacfno.wavelets.filters import Filter

CONVOLUTIONS = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
TRANSPOSED = {1: F.conv_transpose1d, 2: F.conv_transpose2d, 3: F.conv_transpose3d}


def analyse(x: Tensor, filter: Filter, axes: Sequence[int], periodic: bool) -> Tensor:
    """Apply `filter` along `axes` (0 is the first spatial one) in one pass. A length N becomes ceil(N / 2)."""
    dims, taps = x.ndim - 2, len(filter.taps)
    shape = [(length + 1) // 2 if axis in axes else length for axis, length in enumerate(x.shape[2:])]
    padding = [0] * dims
    for axis in axes:
        length = x.shape[2 + axis]
        right = 2 * (shape[axis] - 1) + taps - filter.left - length
        if periodic:
            # An odd length is first made even by repeating its last sample, as PyWavelets does.
            wrapped = torch.arange(-filter.left, length + right, device=x.device) % (2 * shape[axis])
            x = x.index_select(2 + axis, wrapped.clamp(max=length - 1))
        elif filter.left >= max(right, 0):  # the convolution's own padding, which needs no copy
            padding[axis] = filter.left
        else:
            x = _pad(x, axis, filter.left, right)
    kernel, stride = _kernel(x, filter, axes)
    out = CONVOLUTIONS[dims](x, kernel, stride=stride, padding=padding, groups=x.shape[1])
    return crop(out, shape)


def synthesise(band: Tensor, filter: Filter, axis: int, periodic: bool) -> Tensor:
    """The transpose of `analyse` along one axis. A length n becomes 2n."""
    length = 2 * band.shape[2 + axis]
    kernel, stride = _kernel(band, filter, [axis])
    full = TRANSPOSED[band.ndim - 2](band, kernel, stride=stride, groups=band.shape[1])
    spread = full.shape[2 + axis]
    if not periodic:
        return _pad(full, axis, -filter.left, length + filter.left - spread)
    wrapped = (torch.arange(spread, device=band.device) - filter.left) % length
    shape = (*full.shape[: 2 + axis], length, *full.shape[3 + axis :])
    return full.new_zeros(shape).index_add(2 + axis, wrapped, full)


def crop(x: Tensor, shape: Sequence[int]) -> Tensor:
    """The leading corner of (B, C, ...) with the spatial `shape`."""
    for axis, length in enumerate(shape, start=2):
        if x.shape[axis] != length:
            x = x.narrow(axis, 0, length)
    return x


def _pad(x: Tensor, axis: int, before: int, after: int) -> Tensor:
    return F.pad(x, (0, 0) * (x.ndim - 3 - axis) + (before, after))


def _kernel(x: Tensor, filter: Filter, axes: Sequence[int]) -> tuple[Tensor, list[int]]:
    filtered = [axis in axes for axis in range(x.ndim - 2)]
    factors = tuple(filter.taps if along else (1.0,) for along in filtered)
    return constant(x, _depthwise, factors, int(x.shape[1])), [2 if along else 1 for along in filtered]


def _depthwise(factors: tuple[tuple[float, ...], ...], channels: int) -> np.ndarray:
    kernel = reduce(np.multiply.outer, map(np.array, factors))
    return np.tile(kernel, (channels, 1) + (1,) * kernel.ndim)
