"""Image bytes to the picture that a viewer shows, and to the plain file that a shard holds."""

import io
import math
import struct
import warnings
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageOps

from data_shards import colour
from data_shards.errors import DataError

MOST_PIXELS = 128_000_000
JPEG_MARGIN = 16  # rows below a crop that its colours may be interpolated from
MOST_LOSSLESS_PIXELS = 256 * 256  # a larger PNG takes several times as long as a JPEG to decode
# Formats that cannot be decoded here (HEIC, camera raw) are listed too, so that they are named, not passed over.
SUFFIXES = frozenset({
    ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".gif", ".bmp", ".webp", ".avif", ".tif", ".tiff",
    ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".heic", ".heif", ".jxl", ".dng",
})  # fmt: skip
FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "AVIF", "TIFF", "PPM", "JPEG2000")


class Picture:
    """An encoded image, whose upright size is known before its pixels are decoded.

    `white_level` is the value of white in a deep image, by default the top of the type's range. `strict` is for a
    user's own files, and not for those in shards: a colour profile is applied, which would slow every epoch, and a
    doubtful range or a picture that comes out blank is refused.
    """

    def __init__(self, data: bytes | memoryview, white_level: float | None = None, strict: bool = False) -> None:
        self.data, self.strict = data, strict
        self.decoded: np.ndarray | None = None
        self.profile: bytes | None = None  # of a JPEG that is not decoded yet
        self.is_plain_png = False
        if header := _plain_jpeg_header(data, strict):
            self.height, self.width, self.profile = header
        else:
            self.decoded, self.is_plain_png = _decode_any(data, white_level, strict)
            self.height, self.width = self.decoded.shape[:2]

    def pixels(self, spare: float = 1.0) -> np.ndarray:
        """uint8 (h, w, 3). A JPEG is decoded up to `spare` times smaller, which saves much of the work."""
        if self.decoded is None:
            try:
                pixels = _decode_jpeg(self.data, self.height, self.width, _reduction(spare), strict=True)
            except ValueError:  # Pillow tells a cut file from a harmless oddity, such as stray bytes
                self.decoded, _ = _decode_any(self.data, strict=self.strict)
            else:
                return np.array(colour.to_srgb(Image.fromarray(pixels), self.profile)) if self.profile else pixels
        return self.decoded

    def crop(self, top: int, left: int, height: int, width: int, spare: float) -> np.ndarray:
        """That part of `pixels(spare)`. It is for a shard's images, which were decoded whole when they were stored."""
        factor, rows, pixels = _reduction(spare), top + height + JPEG_MARGIN, None
        if self.decoded is None and not self.profile and rows < self.height:
            with suppress(ValueError):
                pixels = _decode_jpeg(self._cut_to(rows), rows, self.width, factor, strict=False)
        if pixels is None:
            pixels = self.pixels(spare)
        scale = -(-self.height // factor) / self.height if self.decoded is None else 1
        bottom, right = math.ceil((top + height) * scale), math.ceil((left + width) * scale)
        return pixels[int(top * scale) : bottom, int(left * scale) : right]

    def _cut_to(self, rows: int) -> bytes:
        """A baseline JPEG whose header states a lesser height, so that the decoder stops there."""
        header = partial(struct.pack, ">HHBHH", 0xFFC0, 17, 8)
        return bytes(self.data).replace(header(self.height, self.width), header(rows, self.width), 1)


class Stored(NamedTuple):
    data: bytes
    suffix: str


def storable(picture: Picture, short_side: int | None = None, lossless: bool = True) -> Stored:
    """What a shard holds. An ordinary JPEG, or with `lossless` a small PNG, keeps its bytes unless it has to shrink."""
    shortest = min(picture.height, picture.width)
    scale = min(1.0, (short_side or shortest) / shortest)
    # Decoding at an eighth of the size still reads every byte, so it finds damage.
    unchanged = scale == 1 and not picture.profile
    pixels = picture.pixels(spare=8 if unchanged else 0.5 / scale)
    if unchanged and picture.decoded is None:
        return Stored(bytes(picture.data), "jpg")
    was_jpeg = simplejpeg.is_jpeg(picture.data)
    lossless &= scale == 1 and not was_jpeg and picture.height * picture.width <= MOST_LOSSLESS_PIXELS
    if lossless and picture.is_plain_png:
        return Stored(bytes(picture.data), "png")
    image, file = Image.fromarray(pixels), io.BytesIO()
    if lossless:
        image.save(file, "PNG", compress_level=1)
    elif scale < 1:
        image = image.resize((round(picture.width * scale), round(picture.height * scale)), Image.Resampling.LANCZOS)
        image.save(file, "JPEG", quality=90)
    elif was_jpeg:
        image.save(file, "JPEG", quality=95, subsampling=0)
    else:  # a lossless file may be noisy on purpose; this keeps each value within about one level
        image.save(file, "JPEG", quality=100, subsampling=0, keep_rgb=True)
    return Stored(file.getvalue(), "png" if lossless else "jpg")


def _reduction(spare: float) -> int:
    return 1 << min(3, int(math.log2(max(spare, 1))))


def _decode_jpeg(data: bytes | memoryview, height: int, width: int, factor: int, strict: bool) -> np.ndarray:
    least = (-(-height // factor), -(-width // factor)) if factor > 1 else (0, 0)
    return simplejpeg.decode_jpeg(data, "RGB", False, False, *least, strict=strict)  # no fast, rougher methods


def _plain_jpeg_header(data: bytes | memoryview, with_profile: bool) -> tuple[int, int, bytes | None] | None:
    """The height, the width and any profile but sRGB, if this is a JPEG that needs no turning and is not CMYK."""
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):
        return None
    _check_size(height, width)
    if colours in ("CMYK", "YCCK"):
        return None
    head = bytes(data[:65536])
    if b"Exif\0\0" not in head and not (with_profile and b"ICC_PROFILE\0" in head):
        return height, width, None
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(data)) as image:
            turned = image.getexif().get(ExifTags.Base.Orientation) in range(2, 9)
            return None if turned else (height, width, colour.profile_of(image) if with_profile else None)
    except (OSError, SyntaxError):
        return None


def _decode_any(
    data: bytes | memoryview, white_level: float | None = None, strict: bool = False
) -> tuple[np.ndarray, bool]:
    """The pixels, and whether the file is a PNG in which any decoder finds just these."""
    if not len(data):
        raise DataError("the file is empty")
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(data), formats=FORMATS) as image:
            _check_size(image.height, image.width)
            profile = colour.profile_of(image) if strict else None
            shallow = colour.to_8_bits(image, data, white_level, strict)
            upright = ImageOps.exif_transpose(shallow)
            plain = image.format == "PNG" and shallow is image and image.mode in ("RGB", "L")
            plain = plain and not (profile or image.has_transparency_data or image.getexif())
            return np.array(colour.on_white(colour.to_srgb(upright, profile), strict)), plain
    except Image.DecompressionBombError:
        raise DataError(f"it is over the limit of {MOST_PIXELS // 10**6} megapixels") from None
    except Image.UnidentifiedImageError:
        raise DataError("it is not an image in a format that can be read, such as JPEG or PNG") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise DataError(f"it cannot be decoded: {error}") from None


def _check_size(height: int, width: int) -> None:
    if height * width > MOST_PIXELS or max(height, width) > 65500:
        raise DataError(
            f"at {width}×{height} it is over the limit of {MOST_PIXELS // 10**6} megapixels and 65,500 px a side"
        )
