"""Random distortions that imitate no camera, so that a model also withstands corruptions that it never saw.

The warp and the tone curve follow PRIME (Modas et al. 2022), and the waves AFA (Vaish et al. 2024).
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cluster.config.training import DegradeConfig
from cluster.tasks.draws import apply, columns, draw, smooth_noise, veiled, white_noise

CHANCES = {"warp": 0.3, "texture": 0.3, "tone": 0.2, "waves": 0.15}
# The warp's is a share of the side, the texture's an opacity, and the others' amplitudes, where 1 is white.
RANGES = {"warp": (0.004, 0.027), "texture": (0.2, 0.6), "tone": (0.03, 0.2), "waves": (0.03, 0.2)}
WARP_SIDE, TEXTURE_SIDE, TONE_TERMS = 24, 112, 4


def distort(images: Tensor, config: DegradeConfig, seed: int, step: int, positions: Tensor) -> Tensor:
    """Crops (B, 3, s, s) in [0, 1], which stay as they are. `positions` are on the host."""
    ranges = {name: [min(config.strength * bound, 1) for bound in bounds] for name, bounds in RANGES.items()}
    drawn = draw([seed, step, 1], positions.numpy(), config.distortions, CHANCES, ranges)
    return apply(EFFECTS, images.clone(), drawn) if drawn else images


def _warp(images: Tensor, values: np.ndarray) -> Tensor:
    side, (shift, place, slope, *_) = images.shape[-1], values.T
    shift, slope = columns(images, 2 * shift, 2 * slope)  # the grid runs from -1 to 1
    shifts = F.interpolate(shift * smooth_noise(images, place, 2, WARP_SIDE, slope), (side, side), mode="bicubic")
    centres = (torch.arange(side, device=images.device) + 0.5) * 2 / side - 1
    grid = torch.stack(torch.meshgrid(centres, centres, indexing="xy")) + shifts
    return F.grid_sample(images, grid.permute(0, 2, 3, 1), padding_mode="reflection", align_corners=False)


def _texture(images: Tensor, values: np.ndarray) -> Tensor:
    """A blend with a grey pattern, finer and harsher than haze."""
    opacity, grey, slope, place, patchy = values.T
    opacity, grey, slope, patchy = columns(images, opacity, 0.3 + 0.6 * grey, 0.3 + 1.2 * slope, 0.15 + 0.3 * patchy)
    return veiled(images, grey + patchy * smooth_noise(images, place, 1, TEXTURE_SIDE, slope), opacity)


def _tone(images: Tensor, values: np.ndarray) -> Tensor:
    """A smooth curve for each channel, which keeps black and white."""
    (amplitude,) = columns(images, values[:, 0])
    weights = (amplitude * white_noise(images, values[:, 1], (3, TONE_TERMS, 1))).split(1, dim=2)
    return images + sum(weight / k * torch.sin(math.pi * k * images) for k, weight in enumerate(weights, 1))


def _waves(images: Tensor, values: np.ndarray) -> Tensor:
    """A coloured plane wave, of 2 to 62 cycles a side."""
    side, (amplitude, cycles, angle, phase, place) = images.shape[-1], values.T
    step, angle = 2 * np.pi * (2 + 60 * cycles**2) / side, np.pi * angle
    amplitude, across, down, phase = columns(
        images, amplitude, step * np.cos(angle), step * np.sin(angle), 2 * np.pi * phase
    )
    pixels, colour = torch.arange(side, device=images.device), 1 + white_noise(images, place, (3, 1, 1)) / 2
    return images + amplitude * colour * torch.sin(across * pixels + down * pixels[:, None] + phase)


EFFECTS = {"warp": _warp, "texture": _texture, "tone": _tone, "waves": _waves}
