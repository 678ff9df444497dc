"""ImageNet-C's corruptions, made on the fly with imagecorruptions-imaug, where a camera or the paper has them."""

import io
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import numpy as np
from PIL import Image
from torch import Tensor

from data_shards.errors import DataError
from data_shards.images import Picture
from data_shards.native import NativeView, Resolution
from data_shards.sources.imagenet_c import CORRUPTIONS, MIXED
from data_shards.views import as_tensor, centre_view, resize

CROP = 224  # the side at which ImageNet-C's strengths are defined
PUBLISHED_QUALITY = 85  # of ImageNet-C's JPEG files
# These arise in or after the sensor, so at the picture's own resolution. The rest arise in the scene or the lens.
SENSOR = frozenset({"gaussian_noise", "shot_noise", "impulse_noise", "speckle_noise", "pixelate", "jpeg_compression"})
SCENE = frozenset(CORRUPTIONS) - SENSOR
SMALLEST_PIXELATED = 4  # a side below this would be left with no pixel

# The last is that of results in format 1, and stays so that an evaluation that began under it ends under it.
Protocol = Literal["camera", "paper", "paper_no_jpeg"]


@cache
def library() -> dict[str, Callable[..., Any]]:
    try:
        import cv2
        from imagecorruptions import corruption_dict
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError):
            raise DataError("corruptions need an extra; run `pip install 'pacfno[corruptions]'`") from None
        raise DataError(
            f"OpenCV does not load here ({error}); on a machine without a screen, run "
            "`pip install --force-reinstall --no-deps opencv-contrib-python-headless`"
        ) from None
    cv2.setNumThreads(0)  # images are spread over processes already
    return corruption_dict


def corrupted(
    pixels: np.ndarray, chain: str, severity: int, seed: int, position: int, only: Collection[str] = CORRUPTIONS
) -> np.ndarray:
    """uint8 (h, w, 3) after the links of a chain like "fog+motion_blur" that are in `only`. The arguments fix it."""
    saved = np.random.get_state()
    try:
        for link, name in enumerate(chain.split("+")):
            if name in only:
                pixels = _one(
                    pixels, name, severity, zlib.crc32(f"{seed} {position} {severity} {link} {name}".encode())
                )
    finally:
        np.random.set_state(saved)
    return pixels


def _one(pixels: np.ndarray, name: str, severity: int, seed: int) -> np.ndarray:
    from data_shards.fast_corruptions import FAST  # it brings SciPy

    np.random.seed(seed)
    if name in FAST:
        return FAST[name](pixels, severity).clip(0, 255).astype(np.uint8, order="C")
    if name == "pixelate" and min(pixels.shape[:2]) < SMALLEST_PIXELATED:
        return pixels
    own_generator = {"seed": seed} if name == "impulse_noise" else {}
    return np.array(library()[name](Image.fromarray(pixels), severity, **own_generator), np.uint8, order="C")


def mixed_draw(severities: Sequence[int], seed: int, position: int) -> tuple[str, int]:
    """One of the 15 main corruptions, and a severity. Each run of as many images has every pair once."""
    run, place = divmod(position, 15 * len(severities))
    severity, corruption = divmod(int(np.random.default_rng([seed, run]).permutation(15 * len(severities))[place]), 15)
    return CORRUPTIONS[corruption], severities[severity]


@dataclass(frozen=True)
class CorruptedViews:
    """A viewer for `ShardLoader.viewed`. Keys are (severity, resolution), and `mixed` has the severity None."""

    chain: str
    severities: Sequence[int]
    resolutions: Sequence[Resolution]
    seed: int
    protocol: Protocol = "camera"

    def __call__(self, picture: Picture, position: int) -> dict[tuple[int | None, Resolution], Tensor]:
        chain, severities = self.chain, dict[int | None, int](zip(self.severities, self.severities, strict=True))
        if chain == MIXED:
            chain, drawn = mixed_draw(self.severities, self.seed, position)
            severities = {None: drawn}
        image = as_tensor(picture.pixels())
        crop, views = centre_view(image, CROP), dict[tuple[int | None, Resolution], Tensor]()
        clean = [
            r.unenlarged(picture, image) if isinstance(r, NativeView) else centre_view(image, r)
            for r in self.resolutions
        ]
        for key, severity in severities.items():
            apply = _Chain(chain, severity, self.seed, position)
            made = self._camera(apply, crop, clean) if self.protocol == "camera" else self._paper(apply, crop, clean)
            views |= {
                (key, r): r.enlarged(picture, view) if isinstance(r, NativeView) else view
                for r, view in zip(self.resolutions, made, strict=True)
            }
        return views

    def _camera(self, apply: "_Chain", crop: Tensor, clean: list[Tensor]) -> Iterator[Tensor]:
        """The scene is corrupted, then reduced, and then the sensor adds its own."""
        scene = None
        for resolution, view in zip(self.resolutions, clean, strict=True):
            if apply.has(SCENE):
                side = view.shape[-1]
                if isinstance(resolution, NativeView):
                    # Bicubic both ways, so that going to the crop's size and back blurs next to nothing.
                    large = max(side, CROP)
                    view = resize(apply(resize(view, large, large, "bicubic"), SCENE), side, side, "bicubic")
                else:
                    scene = apply(crop, SCENE) if scene is None else scene
                    view = resize(scene, side, side)
            yield apply(view, SENSOR)

    def _paper(self, apply: "_Chain", crop: Tensor, clean: list[Tensor]) -> Iterator[Tensor]:
        """The crop is corrupted, saved as the published files were, and then reduced."""
        image = apply(crop, CORRUPTIONS)
        if self.protocol == "paper":
            Image.fromarray(_pixels(image)).save(file := io.BytesIO(), "JPEG", quality=PUBLISHED_QUALITY)
            image = as_tensor(Picture(file.getvalue()).pixels())
        return (resize(image, *view.shape[1:]) for view in clean)


@dataclass(frozen=True)
class _Chain:
    """One image's corruptions at one severity."""

    chain: str
    severity: int
    seed: int
    position: int

    def has(self, names: Collection[str]) -> bool:
        return any(name in names for name in self.chain.split("+"))

    def __call__(self, image: Tensor, only: Collection[str]) -> Tensor:
        if not self.has(only):
            return image
        return as_tensor(corrupted(_pixels(image), self.chain, self.severity, self.seed, self.position, only))


def _pixels(image: Tensor) -> np.ndarray:
    return image.permute(1, 2, 0).contiguous().numpy()
