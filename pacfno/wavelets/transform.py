"""Filtering with stride 2, and its transpose, along any of the spatial axes of (B, C, ...) tensors.

Both are depthwise convolutions, so they work under autocast, in channels-last and with double backward.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pacfno.constants import constant
from pacfno.wavelets.filters import Filter

CONVOLUTIONS = {1: F.conv1d, 2: F.conv2d}
TRANSPOSED = {1: F.conv_transpose1d, 2: F.conv_transpose2d}


def analyse(x: Tensor, filter: Filter, axes: Sequence[int], periodic: bool) -> Tensor:
    """Apply `filter` along `axes` (0 is the first spatial one) in one pass. A length N becomes ceil(N / 2)."""
    if x.ndim == 5:
        return _in_planes(lambda planes, own: analyse(planes, filter, own, periodic), x, axes)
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
    return crop(_convolve(x, kernel, stride, padding), shape)


def synthesise(band: Tensor, filter: Filter, axis: int, periodic: bool) -> Tensor:
    """The transpose of `analyse` along one axis. A length n becomes 2n."""
    if band.ndim == 5:
        return _in_planes(lambda planes, own: synthesise(planes, filter, own[0], periodic), band, [axis])
    dims, length = band.ndim - 2, 2 * band.shape[2 + axis]
    kernel, stride = _kernel(band, filter, [axis])
    transposed = partial(TRANSPOSED[dims], band, kernel, stride=stride, groups=band.shape[1])
    spread = length - 2 + len(filter.taps)
    if not periodic:
        right = spread - length - filter.left
        both = max(0, min(filter.left, right))  # the convolution cuts this off itself, which needs no copy
        out = transposed(padding=[both * (own == axis) for own in range(dims)])
        return out if filter.left == right == both else _pad(out, axis, both - filter.left, both - right)
    full = transposed()
    wrapped = (torch.arange(spread, device=band.device) - filter.left) % length
    shape = (*full.shape[: 2 + axis], length, *full.shape[3 + axis :])
    return full.new_zeros(shape).index_add(2 + axis, wrapped, full)


def crop(x: Tensor, shape: Sequence[int]) -> Tensor:
    """The leading corner of (B, C, ...) with the spatial `shape`."""
    for axis, length in enumerate(shape, start=2):
        if x.shape[axis] != length:
            x = x.narrow(axis, 0, length)
    return x


def _convolve(x: Tensor, kernel: Tensor, stride: list[int], padding: list[int]) -> Tensor:
    if x.is_cpu and x.ndim == 4 and x.requires_grad and not torch.compiler.is_compiling():
        cast = torch.is_autocast_enabled("cpu") and x.dtype != torch.float64
        if (torch.get_autocast_dtype("cpu") if cast else x.dtype) == torch.bfloat16:
            return _Float32Backward.apply(x.bfloat16(), kernel.bfloat16(), stride, padding)
    return CONVOLUTIONS[x.ndim - 2](x, kernel, stride=stride, padding=padding, groups=x.shape[1])


class _Float32Backward(torch.autograd.Function):
    """A CPU takes many times longer for a strided depthwise convolution's input gradient in bfloat16."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, kernel: Tensor, stride: list[int], padding: list[int]) -> Tensor:
        return F.conv2d(x, kernel, stride=stride, padding=padding, groups=x.shape[1])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, ctx.kernel, ctx.stride, ctx.padding = inputs
        sides = zip(x.shape[2:], ctx.kernel.shape[2:], ctx.stride, ctx.padding, strict=True)
        ctx.unread = [(length + 2 * padding - taps) % stride for length, taps, stride, padding in sides]
        ctx.layout = torch.channels_last if output.stride(1) == 1 else torch.contiguous_format

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        wide, kernel = gradient.to(torch.float32, memory_format=ctx.layout), ctx.kernel.float()
        spread = F.conv_transpose2d(wide, kernel, None, ctx.stride, ctx.padding, ctx.unread, groups=len(kernel))
        return spread.bfloat16(), None, None, None


def _in_planes(apply: Callable[[Tensor, list[int]], Tensor], x: Tensor, axes: Sequence[int]) -> Tensor:
    """A volume's axes by way of 2D convolutions, which are many times faster. In channels-last nothing is copied."""
    if planar := [axis - 1 for axis in axes if axis]:
        planes = x.movedim(1, -1).contiguous().flatten(0, 1).movedim(-1, 1)
        x = apply(planes, planar).unflatten(0, (-1, x.shape[2])).transpose(1, 2)
    if 0 in axes:
        rows = x.movedim(1, -1).contiguous().flatten(2, 3).movedim(-1, 1)
        x = apply(rows, [0]).unflatten(3, x.shape[3:])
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
