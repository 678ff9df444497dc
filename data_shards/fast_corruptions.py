"""The slowest of imagecorruptions' functions, vectorised. Each gives the library's pixels, to within one level.

They take uint8 (h, w, 3) and a severity, draw on NumPy's global state as the library does, and give floats in [0, 255].
"""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from scipy.ndimage import gaussian_filter

ZOOMS = ((1.11, 0.01), (1.16, 0.01), (1.21, 0.02), (1.26, 0.02), (1.31, 0.03))  # stop and step
GLASS = ((0.7, 1, 2), (0.9, 2, 1), (1, 2, 3), (1.1, 3, 2), (1.5, 4, 2))  # sigma, reach and rounds
SATURATIONS = ((0.3, 0), (0.1, 0), (2, 0), (5, 0.1), (20, 0.2))  # gain and offset


def zoom_blur(pixels: np.ndarray, severity: int) -> np.ndarray:
    image = torch.from_numpy(pixels.astype(np.float32)).permute(2, 0, 1).contiguous()[None]
    total, (height, width), zooms = image.clone(), pixels.shape[:2], np.arange(1, *ZOOMS[severity - 1])
    for zoom in zooms:
        rows, columns = math.ceil(height / zoom), math.ceil(width / zoom)
        centre = image.narrow(2, (height - rows) // 2, rows).narrow(3, (width - columns) // 2, columns)
        zoomed = F.interpolate(centre, (round(rows * zoom), round(columns * zoom)), mode="bilinear", align_corners=True)
        total += zoomed[..., :height, :width]
    return (total[0] / (len(zooms) + 1)).permute(1, 2, 0).numpy()


def glass_blur(pixels: np.ndarray, severity: int) -> np.ndarray:
    sigma, reach, rounds = GLASS[severity - 1]

    def blurred(image: np.ndarray) -> np.ndarray:
        return gaussian_filter(image / 255, (sigma, sigma, 0), mode="nearest") * 255

    flat = blurred(pixels).astype(np.uint8).reshape(-1, 3)
    for _ in range(rounds):
        flat = flat.take(_glass_sources(pixels.shape[0], pixels.shape[1], reach), axis=0)
    return blurred(flat.reshape(pixels.shape))


def _glass_sources(height: int, width: int, reach: int) -> np.ndarray:
    """Where each pixel comes from if, from the last to the first, each copies a random neighbour."""
    own = np.arange(height * width)
    visited = own.reshape(height, width)[height - reach : reach : -1, width - reach : reach : -1].ravel()
    neighbour = own.copy()
    across, down = np.random.randint(-reach, reach, (len(visited), 2)).T
    neighbour[visited] += down * width + across
    # A later neighbour has made its own copy by then. Such chains are followed by doubling.
    last = np.maximum(neighbour, own)
    while not np.array_equal(further := last[last], last):
        last = further
    return neighbour[last]


def brightness(pixels: np.ndarray, severity: int) -> np.ndarray:
    """Adds to HSV's value, which scales the channels alike."""
    value = np.maximum.reduce(list(np.moveaxis(pixels, 2, 0)))[..., None].astype(np.float32)
    return np.minimum(value + 25.5 * severity, 255) * (1 - (value - pixels) / np.maximum(value, 1))


def saturate(pixels: np.ndarray, severity: int) -> np.ndarray:
    """Scales HSV's saturation, and so each channel's distance below the greatest. Grey has the hue of red."""
    (gain, offset), channels = SATURATIONS[severity - 1], np.moveaxis(pixels, 2, 0).astype(np.float32, order="C")
    value = channels.max(axis=0)
    spread = value - channels.min(axis=0)
    below = (value - channels) / np.maximum(spread, 1)
    below[1:, spread == 0] = 1
    return np.moveaxis(value - below * np.minimum(spread * gain + value * offset, value), 0, 2)


FAST: dict[str, Callable[[np.ndarray, int], np.ndarray]] = {
    function.__name__: function for function in (zoom_blur, glass_blur, brightness, saturate)
}
