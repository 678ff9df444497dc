"""Random effects on whole batches, for the camera model and the distortions.

What happens to an image follows from the seed, the step and its position in the data, whichever batch it is in. The
host draws the strengths, so it never waits for the device.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pacfno.constants import constant

DRAWS = 6  # for each effect: whether it is on, its strength, and four for its shape
LEAST_NOISE_VALUES = 2**21

Drawn = dict[str, tuple[np.ndarray, np.ndarray]]


def draw(
    key: Sequence[int],
    positions: np.ndarray,
    probability: float,
    chances: Mapping[str, float],
    ranges: Mapping[str, Sequence[float] | None],
) -> Drawn:
    """For each effect that some image gets: those rows, and for each its strength and four numbers in [0, 1).

    An image is affected with `probability`, and then gets at least one effect.
    """
    uniform = _uniform(key, positions, 1 + len(chances) * DRAWS)
    affected, draws = uniform[:, 0] < probability, uniform[:, 1:].reshape(-1, len(chances), DRAWS)
    odds = draws[..., 0] / list(chances.values()) + [0 if ranges[name] else np.inf for name in chances]
    on = odds <= np.maximum(odds.min(axis=1, keepdims=True), 1)
    drawn = {}
    for column, name in enumerate(chances):
        if (bounds := ranges[name]) and len(rows := np.flatnonzero(on[:, column] & affected)):
            values = draws[rows, column, 1:]
            values[:, 0] = bounds[0] + (bounds[1] - bounds[0]) * values[:, 0]
            drawn[name] = rows, values
    return drawn


def apply(effects: Mapping[str, Callable[[Tensor, np.ndarray], Tensor]], images: Tensor, drawn: Drawn) -> Tensor:
    """In place, and in float32."""
    with torch.autocast("cuda" if images.is_cuda else "cpu", enabled=False):
        for name in (name for name in effects if name in drawn):
            rows, values = drawn[name]
            chosen = _sent(rows, images)
            images[chosen] = effects[name](images[chosen], values).clamp_(0, 1)
    return images


def smooth_noise(like: Tensor, places: np.ndarray, channels: int, side: int, slope: Tensor) -> Tensor:
    """Fields of mean 0 and variance 1, whose amplitudes fall as the frequency to the power `slope`."""
    down, across = constant(like, frequencies, side)
    gain = torch.hypot(down, across).clamp(min=1 / side) ** -slope
    field = torch.fft.irfft2(torch.fft.rfft2(white_noise(like, places, (channels, side, side))) * gain)
    spread, mean = torch.std_mean(field, dim=(2, 3), keepdim=True)
    return (field - mean) / spread


def veiled(images: Tensor, pattern: Tensor, opacity: Tensor) -> Tensor:
    """A blend with a pattern of any size."""
    return images.lerp(F.interpolate(pattern.clamp(0, 1), images.shape[2:], mode="bilinear"), opacity)


def _uniform(key: Sequence[int], positions: np.ndarray, count: int) -> np.ndarray:
    """(len(positions), count) in [0, 1): SplitMix64, counting from a start that the key gives."""
    start = np.random.SeedSequence(key).generate_state(1, np.uint64)
    counters = positions.astype(np.uint64)[:, None] * np.uint64(count) + np.arange(count, dtype=np.uint64)
    bits: np.ndarray = start + counters * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    return (bits >> np.uint64(11)) / 2**53


def white_noise(like: Tensor, places: np.ndarray, shape: tuple[int, ...]) -> Tensor:
    """For each image, a stretch of one fixed sequence. That is one kernel, where a generator each would be many."""
    count = math.prod(shape)
    sequence = constant(like, _normal, max(LEAST_NOISE_VALUES, 2 << count.bit_length()))
    starts = (places * (len(sequence) - count)).astype(np.int64)
    return sequence.unfold(0, count, 1).index_select(0, _sent(starts, like)).view(-1, *shape)


def _normal(count: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(count, np.float32)


def frequencies(side: int) -> np.ndarray:
    """(down or across, side, side // 2 + 1), in cycles a pixel."""
    return np.stack(np.meshgrid(np.fft.fftfreq(side), np.fft.rfftfreq(side), indexing="ij"))


def columns(like: Tensor, *columns: np.ndarray) -> tuple[Tensor, ...]:
    """Each as (B, 1, 1, 1), in one copy."""
    return _sent(np.stack(columns).astype(np.float32), like)[..., None, None, None].unbind()


def _sent(values: np.ndarray, like: Tensor) -> Tensor:
    host = torch.from_numpy(values)
    return (host.pin_memory() if like.is_cuda else host).to(like.device, non_blocking=True)
