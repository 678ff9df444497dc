"""A way round a fault in oneDNN's bfloat16 convolutions, seen with torch 2.14 on a CPU with AVX512-BF16.

On a feature map that is smaller than the kernel, the weight gradient can hold uninitialised memory: in 3D, and in 2D
for a strided convolution on a side of 1. The last layers of resnet16_3d are such.
"""

import torch
from torch import Tensor, nn

Convolution = nn.Conv2d | nn.Conv3d


def convolve_tiny_maps_in_float32(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, Convolution) and max(module.kernel_size) > 1:
            module.register_forward_hook(_again_in_float32, prepend=True)  # before a WaveCNet's low band


def _again_in_float32(conv: Convolution, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    x, side = inputs[0], min(inputs[0].shape[2:])
    affected = side < max(conv.kernel_size) if x.ndim == 5 else side == 1 and max(conv.stride) > 1
    if not (affected and output.requires_grad and output.dtype == torch.bfloat16):
        return output
    with torch.autocast("cpu", enabled=False):
        return conv.forward(x.float()).bfloat16()
