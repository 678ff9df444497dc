"""What JPEG does to pixels, for a whole batch on any device: 4:2:0 chroma, and quantised 8×8 cosine transforms."""

import io

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from pacfno.constants import constant

BLOCK = 8


def jpeg(images: Tensor, scales: Tensor) -> Tensor:
    """(B, 3, h, w) in [0, 1] after compression with the standard tables times `scales`, (B,); see `table_scale`."""
    height, width = images.shape[2:]
    padded = F.pad(images, (0, -width % (2 * BLOCK), 0, -height % (2 * BLOCK)), mode="replicate")
    planes = _mix(constant(images, _colour_matrix, False), 255 * padded - 128)
    steps = (constant(images, _standard_tables) * scales.view(-1, 1, 1, 1)).round().clamp(1, 255)
    luma = _quantise(planes[:, :1], steps[:, 0])
    chroma = _quantise(F.avg_pool2d(planes[:, 1:], 2), steps[:, 1])
    planes = torch.cat([luma, F.interpolate(chroma, scale_factor=2, mode="bilinear")], dim=1)
    return ((_mix(constant(images, _colour_matrix, True), planes)[..., :height, :width] + 128) / 255).clamp(0, 1)


def table_scale(quality: np.ndarray) -> np.ndarray:
    """libjpeg's factor on the standard tables, which are those of quality 50."""
    return np.where(quality < 50, 50 / quality, 2 - quality / 50)


def _mix(matrix: Tensor, planes: Tensor) -> Tensor:
    return (matrix @ planes.flatten(2)).unflatten(2, planes.shape[2:])


def _quantise(planes: Tensor, steps: Tensor) -> Tensor:
    """(B, C, h, w), with each image's 64 steps."""
    cosines, steps = constant(planes, _cosines), steps.view(-1, 1, 1, 1, BLOCK * BLOCK)
    blocks = planes.unflatten(3, (-1, BLOCK)).unflatten(2, (-1, BLOCK)).transpose(3, 4)
    coefficients = (blocks.flatten(4) @ cosines.T / steps).round() * steps
    return (coefficients @ cosines).view(blocks.shape).transpose(3, 4).reshape(planes.shape)


def _cosines() -> np.ndarray:
    """The orthonormal DCT-II of a flattened block."""
    frequency, place = np.ogrid[:BLOCK, :BLOCK]
    rows = np.cos(np.pi * frequency * (place + 0.5) / BLOCK)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    return np.kron(rows, rows)


def _colour_matrix(inverse: bool) -> np.ndarray:
    """RGB to YCbCr, by BT.601."""
    luma, (red, _, blue) = np.array([0.299, 0.587, 0.114]), np.eye(3)
    matrix = np.stack([luma, (blue - luma) / (2 - 2 * luma[2]), (red - luma) / (2 - 2 * luma[0])])
    return np.linalg.inv(matrix) if inverse else matrix


def _standard_tables() -> np.ndarray:
    """(luma or chroma, 8, 8), as libjpeg writes them."""
    Image.new("RGB", (1, 1)).save(file := io.BytesIO(), "JPEG", quality=50)
    tables = Image.open(file).quantization  # type: ignore[attr-defined]
    return np.reshape([tables[0], tables[1]], (2, BLOCK, BLOCK))
