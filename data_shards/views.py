"""One decode of an image gives its view at every resolution: uint8 (3, r, r)."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data_shards.images import Picture

CROP_FRACTION = 0.875
LONG_SIDE = 1333 / 800  # the most that a detection view's long side is, over its resolution
THIN = 32  # an image with a greater aspect ratio is never enlarged whole

Policy = Literal["imagenet", "rand", "trivial"]


@dataclass(frozen=True)
class Augmentation:
    smallest_crop: float = 0.08  # as a share of the image's area
    flip: bool = True
    policy: Policy | None = None
    erasing: float = 0.0  # the probability
    transform: Callable[[Tensor], Tensor] | None = None  # the caller's own, from uint8 (3, h, w) to the same


def resize(image: Tensor, height: int, width: int, mode: str = "bilinear") -> Tensor:
    """With antialiasing. uint8 with interleaved channels takes torch's fastest path."""
    if image.shape[1:] == (height, width):
        return image
    # `image[None]` would get a batch stride that makes torch take it for planar, and convert it twice.
    batch = image.as_strided((1, *image.shape), (image.numel(), *image.stride()))
    return F.interpolate(batch, (height, width), mode=mode, antialias=True)[0]


def as_tensor(pixels: np.ndarray) -> Tensor:
    """(h, w, 3) -> (3, h, w), without a copy."""
    return torch.from_numpy(pixels.transpose(2, 0, 1))


def reduced_pixels(picture: Picture, size: int, whole: Tensor | None = None) -> Tensor:
    """uint8 (3, h, w). A camera's photo is decoded smaller, to no less than twice what a model of `size` needs.

    `whole` is the picture at full size, if that has been decoded already.
    """
    spare = min(picture.height, picture.width) * CROP_FRACTION / size / 2
    return as_tensor(picture.pixels(spare)) if whole is None or spare >= 2 else whole


def centre_view(image: Tensor, resolution: int, fraction: float = CROP_FRACTION, mode: str = "bilinear") -> Tensor:
    """The evaluation protocol: the short side goes to int(r / 0.875), and the centre r×r is kept."""
    height, width = image.shape[1:]
    short, shortest = int(resolution / fraction), min(height, width)
    size = (short * height // shortest, short * width // shortest)
    if short > shortest and max(height, width) > THIN * shortest:
        return _enlarged_centre(image, size, resolution)
    return centre_crop(resize(image, *size, mode), resolution)


def _enlarged_centre(image: Tensor, size: tuple[int, int], side: int) -> Tensor:
    """The centre crop of a bilinear enlargement to `size`, computing only the pixels that are kept."""
    for axis in sorted((1, 2), key=lambda axis: -image.shape[axis]):
        length, enlarged = image.shape[axis], size[axis - 1]
        kept = torch.arange(side, dtype=torch.float64) + round((enlarged - side) / 2)
        source = ((kept + 0.5) * length / enlarged - 0.5).clamp(0, length - 1)
        before, after = (image.index_select(axis, at.long()).float() for at in (source.floor(), source.ceil()))
        image = before.lerp(after, source.frac().float().view(-1, *[1] * (2 - axis)))
    return image.round().to(torch.uint8)


def centre_crop(image: Tensor, side: int) -> Tensor:
    top, left = (round((length - side) / 2) for length in image.shape[1:])
    return image[:, top : top + side, left : left + side]


def evaluation_views(
    picture: Picture, resolutions: Sequence[int | Callable[[Picture, Tensor], Tensor]], cropped: bool = False
) -> list[Tensor]:
    """`cropped` says that the picture is an evaluation crop already, and is only to be resized.

    A `NativeView` among the resolutions makes its own view.
    """
    image = as_tensor(picture.pixels())
    return [
        r(picture, image) if callable(r) else resize(image, r, r) if cropped else centre_view(image, r)
        for r in resolutions
    ]


def detection_views(image: Tensor, resolutions: Sequence[int]) -> list[Tensor]:
    """The whole image, with its short side at each resolution, or less if it is very long."""
    height, width = image.shape[1:]
    scales = (r / max(min(height, width), max(height, width) / LONG_SIDE) for r in resolutions)
    return [resize(image, max(1, round(height * scale)), max(1, round(width * scale))) for scale in scales]


def training_views(
    picture: Picture, resolutions: Sequence[int], largest: int, augmentation: Augmentation, seed: int
) -> list[Tensor]:
    """One random crop at each resolution. Crop and augmentation follow from `seed` alone."""
    draw = random.Random(seed)
    top, left, height, width = _random_crop(picture.height, picture.width, augmentation.smallest_crop, draw)
    flipped = draw.random() < 0.5 and augmentation.flip
    transform = _transform(augmentation)
    side = largest if transform else max(resolutions)
    # A small view keeps twice its pixels to be reduced from, so that it is filtered as in evaluation.
    crop = as_tensor(picture.crop(top, left, height, width, min(height, width) / max(side, min(2 * side, 192))))
    if transform:
        with _seeded(draw.getrandbits(63), everything=bool(augmentation.transform)):
            crop = transform(resize(crop, side, side))
    views = [resize(crop, r, r) for r in resolutions]
    return [view.flip(2) for view in views] if flipped else views


@contextmanager
def _seeded(seed: int, everything: bool) -> Iterator[None]:
    """torchvision draws from torch's global generator. Other transforms may draw from Python's or NumPy's."""
    with torch.random.fork_rng(devices=[]), ExitStack() as restore:
        torch.default_generator.manual_seed(seed)
        if everything:
            restore.callback(random.setstate, random.getstate())
            restore.callback(np.random.set_state, np.random.get_state())
            random.seed(seed)
            np.random.seed(seed % 2**32)
        yield


def _random_crop(height: int, width: int, smallest: float, draw: random.Random) -> tuple[int, int, int, int]:
    """Inception's crop, as torchvision draws it: (top, left, height, width)."""
    for _ in range(10):
        area = height * width * draw.uniform(smallest, 1)
        ratio = (4 / 3) ** draw.uniform(-1, 1)
        h, w = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < h <= height and 0 < w <= width:
            return draw.randint(0, height - h), draw.randint(0, width - w), h, w
    h, w = min(height, round(width * 4 / 3)), min(width, round(height * 4 / 3))
    return (height - h) // 2, (width - w) // 2, h, w


@cache
def _transform(augmentation: Augmentation) -> Callable[[Tensor], Tensor] | None:
    if not augmentation.policy and not augmentation.erasing:
        return augmentation.transform
    from torchvision.transforms import v2  # seconds to import, and most recipes do without

    policies = {"imagenet": v2.AutoAugment, "rand": v2.RandAugment, "trivial": v2.TrivialAugmentWide}
    steps = [v2.RandomErasing(augmentation.erasing, value=[124, 116, 104])]  # ImageNet's mean colour
    if augmentation.policy:
        steps.insert(0, policies[augmentation.policy](interpolation=v2.InterpolationMode.BILINEAR))
    return v2.Compose([augmentation.transform, *steps] if augmentation.transform else steps)
