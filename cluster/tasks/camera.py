"""A poor camera, for whole batches on the device: haze, exposure and blur, the reduction, then noise and JPEG.

What happens to an image follows from the seed, the step and its position in the data, whichever batch it is in. The
host draws the strengths, so it never waits for the device. No code is shared with the evaluation's corruptions.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cluster.config.training import DegradeConfig
from cluster.tasks.jpeg import jpeg, table_scale
from pacfno.constants import constant
from pacfno.fourier.resample import reduce_to

REFERENCE = 224  # the side at which the strengths of blur and noise are given
CHANCES = {"haze": 0.25, "contrast": 0.15, "exposure": 0.15, "blur": 0.35, "noise": 0.45, "jpeg": 0.35}
SCENE, SENSOR = ("haze", "contrast", "exposure", "blur"), ("noise", "jpeg")
DRAWS = 6  # for each effect: whether it is on, its strength, and four for its shape
HAZE_SIDE = 32
LEAST_NOISE_VALUES = 2**21
# ImageNet-C's corruptions of the same kind. A score under them says less about corruptions that were never seen.
RESEMBLES = {
    "haze": ("fog",),
    "contrast": ("contrast",),
    "exposure": ("brightness",),
    "blur": ("defocus_blur", "motion_blur", "gaussian_blur"),
    "noise": ("gaussian_noise", "shot_noise", "speckle_noise"),
    "jpeg": ("jpeg_compression", "pixelate"),
}


def seen_corruptions(config: DegradeConfig) -> set[str]:
    return {name for effect in CHANCES if config.probability and getattr(config, effect) for name in RESEMBLES[effect]}


class Camera:
    def __init__(self, config: DegradeConfig, seed: int) -> None:
        self.config, self.seed = config, seed

    def __call__(self, images: Tensor, resolution: int, step: int, positions: Tensor) -> Tensor:
        """Clean crops (B, 3, s, s) in [0, 1] -> (B, 3, r, r), where r is at most s. `positions` are on the host."""
        drawn = self.draw(step, positions.numpy())
        with torch.autocast("cuda" if images.is_cuda else "cpu", enabled=False):
            scene = self._apply(SCENE, images.clone(), drawn)
            return self._apply(SENSOR, reduce_to(scene, resolution).clamp_(0, 1), drawn)

    def draw(self, step: int, positions: np.ndarray) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """For each effect that some image gets: those rows, and for each its strength and four numbers in [0, 1)."""
        uniform = _uniform(self.seed, step, positions, 1 + len(CHANCES) * DRAWS)
        degraded, draws = uniform[:, 0] < self.config.probability, uniform[:, 1:].reshape(-1, len(CHANCES), DRAWS)
        ranges = {name: getattr(self.config, name) for name in CHANCES}
        odds = draws[..., 0] / list(CHANCES.values()) + [0 if own else np.inf for own in ranges.values()]
        on = odds <= np.maximum(odds.min(axis=1, keepdims=True), 1)  # a degraded image gets at least one effect
        drawn = {}
        for column, (name, bounds) in enumerate(ranges.items()):
            if bounds and len(rows := np.flatnonzero(on[:, column] & degraded)):
                values = draws[rows, column, 1:]
                values[:, 0] = bounds[0] + (bounds[1] - bounds[0]) * values[:, 0]
                drawn[name] = rows, values
        return drawn

    def _apply(self, names: tuple[str, ...], images: Tensor, drawn: dict[str, tuple[np.ndarray, np.ndarray]]) -> Tensor:
        for name in (name for name in names if name in drawn):
            rows, values = drawn[name]
            chosen = _sent(rows, images)
            images[chosen] = EFFECTS[name](images[chosen], values, self.config).clamp_(0, 1)
        return images


def _haze(images: Tensor, values: np.ndarray, config: DegradeConfig) -> Tensor:
    """A blend with a grey that varies smoothly, as clouds do."""
    opacity, grey, slope, place, patchy = values.T
    opacity, grey, slope, patchy = _columns(
        images, 1 - (1 - opacity) ** config.strength, 0.4 + 0.5 * grey, 0.8 + 1.2 * slope, 0.3 * patchy**0.5
    )
    white = _white_noise(images, place, (1, HAZE_SIDE, HAZE_SIDE))
    down, across = constant(images, _frequencies, HAZE_SIDE)
    clouds = torch.fft.irfft2(torch.fft.rfft2(white) * torch.hypot(down, across).clamp(min=1 / HAZE_SIDE) ** -slope)
    spread, mean = torch.std_mean(clouds, dim=(2, 3), keepdim=True)
    veil = (grey + patchy * (clouds - mean) / spread).clamp(0, 1)
    return images.lerp(F.interpolate(veil, images.shape[2:], mode="bilinear"), opacity)


def _contrast(images: Tensor, values: np.ndarray, config: DegradeConfig) -> Tensor:
    (kept,) = _columns(images, values[:, 0] ** config.strength)
    return images.mean(dim=(2, 3), keepdim=True).lerp(images, kept)


def _exposure(images: Tensor, values: np.ndarray, config: DegradeConfig) -> Tensor:
    (offset,) = _columns(images, values[:, 0] * config.strength)
    return images + offset


def _blur(images: Tensor, values: np.ndarray, config: DegradeConfig) -> Tensor:
    """A Gaussian of any direction, from round as of a lens to a streak as of motion."""
    side, (sigma, angle, roundness, *_) = images.shape[-1], values.T
    scale = config.strength * side / REFERENCE
    long, short = sigma * scale, sigma * scale * np.minimum(0.05 + 1.5 * roundness, 1)
    long, short, cos, sin = _columns(images, long, short, np.cos(np.pi * angle), np.sin(np.pi * angle))
    # Reflected edges keep the far side from wrapping in. The margin must not depend on the rest of the batch.
    margin = min(8 * math.ceil(config.blur[1] * scale / 3), side - 1) if config.blur else 0
    padded = F.pad(images, (margin,) * 4, mode="reflect")
    down, across = constant(images, _frequencies, padded.shape[-1])
    spread = (long * (cos * across + sin * down)) ** 2 + (short * (cos * down - sin * across)) ** 2
    gain = torch.exp(-2 * math.pi**2 * spread.clamp(max=1))  # no denormal numbers, which a CPU is slow on
    blurred = torch.fft.irfft2(torch.fft.rfft2(padded) * gain, padded.shape[2:])
    return blurred[..., margin : margin + side, margin : margin + side]


def _noise(images: Tensor, values: np.ndarray, config: DegradeConfig) -> Tensor:
    """Gaussian. In some images it grows with brightness, as shot noise does, and in some it is grainy."""
    side, (sigma, place, shot, grain, grain_place) = images.shape[-1], values.T
    sigma = sigma / 255 * config.strength * (side / REFERENCE) ** config.noise_falloff
    grain = np.maximum(grain - 0.5, 0)
    fine, coarse, shot = _columns(images, sigma * (1 - grain**2) ** 0.5, sigma * grain, np.maximum(2 * shot - 1, 0))
    grains = F.interpolate(_white_noise(images, grain_place, (3, *[-(-side // 2)] * 2)), (side, side))
    noise = (fine * _white_noise(images, place, (3, side, side))).addcmul_(coarse, grains)
    return images.addcmul(noise, (1 - shot).addcmul(2 * shot, images.clamp(min=0)).sqrt_())


def _jpeg(images: Tensor, values: np.ndarray, config: DegradeConfig) -> Tensor:
    (scale,) = _columns(images, table_scale(values[:, 0]) * config.strength)
    return jpeg(images, scale)


EFFECTS: dict[str, Callable[[Tensor, np.ndarray, DegradeConfig], Tensor]] = {
    "haze": _haze,
    "contrast": _contrast,
    "exposure": _exposure,
    "blur": _blur,
    "noise": _noise,
    "jpeg": _jpeg,
}


def _uniform(seed: int, step: int, positions: np.ndarray, count: int) -> np.ndarray:
    """(len(positions), count) in [0, 1): SplitMix64, counting from a start that the seed and the step give."""
    start = np.random.SeedSequence([seed, step]).generate_state(1, np.uint64)
    counters = positions.astype(np.uint64)[:, None] * np.uint64(count) + np.arange(count, dtype=np.uint64)
    bits: np.ndarray = start + counters * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    return (bits >> np.uint64(11)) / 2**53


def _white_noise(like: Tensor, places: np.ndarray, shape: tuple[int, ...]) -> Tensor:
    """For each image, a stretch of one fixed sequence. That is one kernel, where a generator each would be many."""
    count = math.prod(shape)
    sequence = constant(like, _normal, max(LEAST_NOISE_VALUES, 2 << count.bit_length()))
    starts = (places * (len(sequence) - count)).astype(np.int64)
    return sequence.unfold(0, count, 1).index_select(0, _sent(starts, like)).view(-1, *shape)


def _normal(count: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(count, np.float32)


def _frequencies(side: int) -> np.ndarray:
    """(down or across, side, side // 2 + 1), in cycles a pixel."""
    return np.stack(np.meshgrid(np.fft.fftfreq(side), np.fft.rfftfreq(side), indexing="ij"))


def _columns(like: Tensor, *columns: np.ndarray) -> tuple[Tensor, ...]:
    """Each as (B, 1, 1, 1), in one copy."""
    return _sent(np.stack(columns).astype(np.float32), like)[..., None, None, None].unbind()


def _sent(values: np.ndarray, like: Tensor) -> Tensor:
    host = torch.from_numpy(values)
    return (host.pin_memory() if like.is_cuda else host).to(like.device, non_blocking=True)
