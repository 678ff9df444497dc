"""A poor camera, for whole batches on the device: haze, exposure and blur, the reduction, then noise and JPEG.

No code is shared with the evaluation's corruptions.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cluster.config.training import DegradeConfig
from cluster.tasks.draws import Drawn, apply, columns, draw, frequencies, smooth_noise, veiled, white_noise
from cluster.tasks.jpeg import jpeg, table_scale
from pacfno.constants import constant
from pacfno.fourier.resample import reduce_to

REFERENCE = 224  # the side at which the strengths of blur and noise are given
CHANCES = {"haze": 0.25, "contrast": 0.15, "exposure": 0.15, "blur": 0.35, "noise": 0.45, "jpeg": 0.35}
SCENE, SENSOR = ("haze", "contrast", "exposure", "blur"), ("noise", "jpeg")
HAZE_SIDE = 32
# ImageNet-C's corruptions of the same kind. A score under them says less about corruptions that were never seen.
RESEMBLES = {
    "haze": ("fog",),
    "contrast": ("contrast",),
    "exposure": ("brightness",),
    "blur": ("defocus_blur", "motion_blur", "gaussian_blur"),
    "noise": ("gaussian_noise", "shot_noise", "speckle_noise"),
    "jpeg": ("jpeg_compression", "pixelate"),
    "warp": ("elastic_transform",),
}


def seen_corruptions(config: DegradeConfig) -> set[str]:
    effects = [name for name in CHANCES if getattr(config, name)] + ["warp"] * bool(config.distortions)
    return {name for effect in effects if config.probability for name in RESEMBLES[effect]}


class Camera:
    def __init__(self, config: DegradeConfig, seed: int) -> None:
        self.config, self.seed = config, seed

    def __call__(self, images: Tensor, resolution: int, step: int, positions: Tensor) -> Tensor:
        """Clean crops (B, 3, s, s) in [0, 1] -> (B, 3, r, r), where r is at most s. `positions` are on the host."""
        drawn = self.draw(step, positions.numpy())
        scene, sensor = ({name: partial(EFFECTS[name], config=self.config) for name in own} for own in (SCENE, SENSOR))
        return apply(sensor, reduce_to(apply(scene, images.clone(), drawn), resolution).clamp_(0, 1), drawn)

    def draw(self, step: int, positions: np.ndarray) -> Drawn:
        ranges = {name: getattr(self.config, name) for name in CHANCES}
        return draw([self.seed, step], positions, self.config.probability, CHANCES, ranges)


def _haze(images: Tensor, values: np.ndarray, config: DegradeConfig) -> Tensor:
    """A blend with a grey that varies smoothly, as clouds do."""
    opacity, grey, slope, place, patchy = values.T
    opacity, grey, slope, patchy = columns(
        images, 1 - (1 - opacity) ** config.strength, 0.4 + 0.5 * grey, 0.8 + 1.2 * slope, 0.3 * patchy**0.5
    )
    return veiled(images, grey + patchy * smooth_noise(images, place, 1, HAZE_SIDE, slope), opacity)


def _contrast(images: Tensor, values: np.ndarray, config: DegradeConfig) -> Tensor:
    (kept,) = columns(images, values[:, 0] ** config.strength)
    return images.mean(dim=(2, 3), keepdim=True).lerp(images, kept)


def _exposure(images: Tensor, values: np.ndarray, config: DegradeConfig) -> Tensor:
    (offset,) = columns(images, values[:, 0] * config.strength)
    return images + offset


def _blur(images: Tensor, values: np.ndarray, config: DegradeConfig) -> Tensor:
    """A Gaussian of any direction, from round as of a lens to a streak as of motion."""
    side, (sigma, angle, roundness, *_) = images.shape[-1], values.T
    scale = config.strength * side / REFERENCE
    long, short = sigma * scale, sigma * scale * np.minimum(0.05 + 1.5 * roundness, 1)
    long, short, cos, sin = columns(images, long, short, np.cos(np.pi * angle), np.sin(np.pi * angle))
    # Reflected edges keep the far side from wrapping in. The margin must not depend on the rest of the batch.
    margin = min(8 * math.ceil(config.blur[1] * scale / 3), side - 1) if config.blur else 0
    padded = F.pad(images, (margin,) * 4, mode="reflect")
    down, across = constant(images, frequencies, padded.shape[-1])
    spread = (long * (cos * across + sin * down)) ** 2 + (short * (cos * down - sin * across)) ** 2
    gain = torch.exp(-2 * math.pi**2 * spread.clamp(max=1))  # no denormal numbers, which a CPU is slow on
    blurred = torch.fft.irfft2(torch.fft.rfft2(padded) * gain, padded.shape[2:])
    return blurred[..., margin : margin + side, margin : margin + side]


def _noise(images: Tensor, values: np.ndarray, config: DegradeConfig) -> Tensor:
    """Gaussian. In some images it grows with brightness, as shot noise does, and in some it is grainy."""
    side, (sigma, place, shot, grain, grain_place) = images.shape[-1], values.T
    sigma = sigma / 255 * config.strength * (side / REFERENCE) ** config.noise_falloff
    grain = np.maximum(grain - 0.5, 0)
    fine, coarse, shot = columns(images, sigma * (1 - grain**2) ** 0.5, sigma * grain, np.maximum(2 * shot - 1, 0))
    grains = F.interpolate(white_noise(images, grain_place, (3, *[-(-side // 2)] * 2)), (side, side))
    noise = (fine * white_noise(images, place, (3, side, side))).addcmul_(coarse, grains)
    return images.addcmul(noise, (1 - shot).addcmul(2 * shot, images.clamp(min=0)).sqrt_())


def _jpeg(images: Tensor, values: np.ndarray, config: DegradeConfig) -> Tensor:
    (scale,) = columns(images, table_scale(values[:, 0]) * config.strength)
    return jpeg(images, scale)


EFFECTS: dict[str, Callable[..., Tensor]] = {
    "haze": _haze,
    "contrast": _contrast,
    "exposure": _exposure,
    "blur": _blur,
    "noise": _noise,
    "jpeg": _jpeg,
}
