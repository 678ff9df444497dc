"""ImageNet-C's corruptions, made on the fly by imagecorruptions-imaug."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from torch import Tensor

from data_shards.errors import DataError
from data_shards.images import Picture
from data_shards.views import as_tensor, centre_view, resize

CROP = 224  # the side at which ImageNet-C's strengths are defined
OWN_GENERATOR = ("impulse_noise", "glass_blur")  # these take a seed; the rest draw on NumPy's global state


@cache
def library() -> Callable[..., np.ndarray]:
    try:
        import cv2
        from imagecorruptions import corrupt
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError):
            raise DataError("corruptions need an extra; run `pip install 'pacfno[corruptions]'`") from None
        raise DataError(
            f"OpenCV does not load here ({error}); on a machine without a screen, run "
            "`pip install --force-reinstall --no-deps opencv-python-headless`"
        ) from None
    cv2.setNumThreads(0)  # images are spread over processes already
    return corrupt


def corrupted(pixels: np.ndarray, chain: str, severity: int, seed: int, position: int) -> np.ndarray:
    """uint8 (h, w, 3) after each corruption of a chain like "fog+motion_blur". The arguments fix the result."""
    corrupt, saved = library(), np.random.get_state()
    try:
        for link, name in enumerate(chain.split("+")):
            own = zlib.crc32(f"{seed} {position} {severity} {link} {name}".encode())
            np.random.seed(own)
            pixels = corrupt(pixels, severity, name, **({"seed": own} if name in OWN_GENERATOR else {}))
    finally:
        np.random.set_state(saved)
    return pixels


@dataclass(frozen=True)
class CorruptedViews:
    """A viewer for `ShardLoader.viewed`: the 224-px crop is corrupted, then resized. Keys are (severity, r)."""

    chain: str
    severities: Sequence[int]
    resolutions: Sequence[int]
    seed: int

    def __call__(self, picture: Picture, position: int) -> dict[tuple[int, int], Tensor]:
        crop = centre_view(as_tensor(picture.pixels()), CROP).permute(1, 2, 0).contiguous().numpy()
        views: dict[tuple[int, int], Tensor] = {}
        for severity in self.severities:
            image = as_tensor(np.ascontiguousarray(corrupted(crop, self.chain, severity, self.seed, position)))
            views |= {(severity, r): resize(image, r, r) for r in self.resolutions}
        return views
