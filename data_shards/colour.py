"""Pixels of any depth, colour space and transparency to 8-bit sRGB."""

import io
import re
import sys
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms, ImageFile

from data_shards.errors import DataError, UnknownWhiteLevel

WHITE_16_BITS = 65535
WHITE_14_BITS = 16383  # sensors put 10, 12 or 14 bits in 16, and the file does not say so
FLOAT_OVERSHOOT = 0.05  # resampling leaves values a little outside [0, 1]
BLANK = 250
PROFILE_MODES = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}


def to_8_bits(
    image: ImageFile.ImageFile, data: bytes | memoryview, white_level: float | None, strict: bool
) -> Image.Image:
    """`image`, which is not loaded yet, itself if it has 8 bits. `data` is its file."""
    if image.mode.startswith("I") or image.mode == "F":  # Pillow would clip these, not scale them
        values = np.nan_to_num(np.asarray(image))
    elif (white_level or strict) and any(";16" in _raw_mode(tile) for tile in image.tile) and image.format != "BMP":
        values = _16_bit_colour(image, data)
    else:
        return image
    # Netpbm files state their white, and Pillow has scaled them by it.
    stated = image.format == "PPM" and image.mode != "F"
    white = (not stated and white_level) or (1.0 if image.mode == "F" else WHITE_16_BITS)
    if strict and not (white_level or stated):
        _refuse_doubtful_range(values)
    shallow = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.mode == "RGBA":
        shallow.putalpha(image.getchannel("A"))
    shallow.info = {"exif": image.getexif().tobytes()}
    return shallow


def profile_of(image: Image.Image) -> bytes | None:
    """The embedded colour profile, unless it changes nothing, is damaged, or is for another kind of image."""
    profile = image.info.get("icc_profile")
    transform = _transform(profile) if isinstance(profile, bytes) else None
    if transform is None or (transform.input_mode == "CMYK") != (image.mode == "CMYK"):
        return None
    return None if transform.input_mode == "L" and Image.getmodebase(image.mode) != "L" else profile


def to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    transform = _transform(profile) if profile else None
    if transform is None:
        return image
    converted = transform.apply(image.convert(transform.input_mode))
    if image.has_transparency_data:
        converted.putalpha(image.convert("RGBA").getchannel("A"))
    return converted


def on_white(image: Image.Image, strict: bool) -> Image.Image:
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert("RGBA")
    flat = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    if strict and np.asarray(flat).min() >= BLANK and np.asarray(image.getchannel("A")).min() < 255:
        raise DataError("it is blank once laid on white; save it on a dark background")
    return flat


def _refuse_doubtful_range(values: np.ndarray) -> None:
    low, high = float(values.min()), float(values.max())
    if values.dtype.kind == "f":
        plausible, example = low >= -FLOAT_OVERSHOOT and high <= 1 + FLOAT_OVERSHOOT, "1 or 255"
    else:
        plausible = low >= 0 and (high == 0 or WHITE_14_BITS < high <= WHITE_16_BITS)
        example = "4095 for 12 bits, or 65535 for 16"
    if not plausible:
        raise UnknownWhiteLevel(
            f"its values run from {low:g} to {high:g}, and it does not say which is white; "
            f"give --white_level, such as {example}"
        )


def _raw_mode(tile: ImageFile._Tile) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def _16_bit_colour(image: ImageFile.ImageFile, data: bytes | memoryview) -> np.ndarray:
    """Pillow keeps each value's high byte. Told of the other byte order, it keeps the low one."""
    other_order = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
    if not all(re.fullmatch(r"RGB[AX]?;16[BLN]", _raw_mode(tile)) for tile in image.tile):
        return np.asarray(image.convert("RGB")).astype(np.uint16) * 257
    with Image.open(io.BytesIO(data)) as low:
        for number, tile in enumerate(low.tile):
            swapped = _raw_mode(tile)[:-1] + other_order[_raw_mode(tile)[-1]]
            low.tile[number] = tile._replace(
                args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped
            )
        return np.asarray(image)[..., :3].astype(np.uint16) << 8 | np.asarray(low)[..., :3]


@lru_cache(maxsize=32)
def _transform(profile: bytes) -> ImageCms.ImageCmsTransform | None:
    """None for the many spellings of sRGB, and for a damaged profile, which viewers pass over too."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        mode = PROFILE_MODES[source.profile.xcolor_space]
        # Without its one-pixel cache, a transform can be shared by threads.
        transform = ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except (OSError, KeyError, ValueError, ImageCms.PyCMSError):
        return None
    probe = Image.fromarray(np.mgrid[0:256:51, 0:256:51, 0:256:51].reshape(3, 1, -1).T.astype(np.uint8)).convert(mode)
    change = np.asarray(transform.apply(probe), dtype=int) - np.asarray(probe.convert("RGB"))
    return transform if mode == "CMYK" or np.abs(change).max() > 2 else None
