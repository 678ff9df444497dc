"""Keeps the output grid of a convolution with TensorFlow's SAME padding, which timm's `tf_` networks use.

With symmetric padding, stride 2 keeps outputs 0, 2, 4, ... of stride 1. SAME padding does that on an odd side, and
keeps outputs 1, 3, 5, ... on an even one.
"""

import math

import torch.nn.functional as F
from timm.layers import Conv2dSame
from torch import Tensor, nn

from pacfno.wavelets.layers import WaveletDownsample


class SameAligned(nn.Module):
    """Halves with `layer`, moved by the whole number of pixels that centres it nearest to where `conv` sampled."""

    def __init__(self, layer: nn.Module, conv: Conv2dSame) -> None:
        super().__init__()
        self.layer = layer
        centre = layer.filter.centre if isinstance(layer, WaveletDownsample) else 0.0
        reaches = [dilation * (kernel - 1) for kernel, dilation in zip(conv.kernel_size, conv.dilation, strict=True)]
        # For each axis, on an even side and on an odd one.
        self.shifts = [(_nearest(reach // 2 - max(reach - 1, 0) // 2 - centre), _nearest(-centre)) for reach in reaches]

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[2:]
        down, right = (odd if side % 2 else even for side, (even, odd) in zip(x.shape[2:], self.shifts, strict=True))
        if down == right == 0:
            return self.layer(x)
        # s zeros before a side move the grid back by s. Skipping s outputs then moves it on by 2s.
        halved = self.layer(F.pad(x, (abs(right), _after(right, width), abs(down), _after(down, height))))
        return halved.narrow(2, max(down, 0), (height + 1) // 2).narrow(3, max(right, 0), (width + 1) // 2)


def _after(shift: int, side: int) -> int:
    """The fewest zeros after a side that make up for the skipped outputs."""
    return max(shift - 1 + side % 2, 0)


def _nearest(shift: float) -> int:
    """Halves go towards 0, so that Haar, which is half a pixel out either way, reads no padding."""
    return int(math.copysign(math.ceil(abs(shift) - 0.5 - 1e-6), shift))
