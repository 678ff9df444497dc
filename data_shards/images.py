"""Image bytes to the picture that a viewer shows, and to the plain JPEG that a shard holds."""

import io
import math
import warnings

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageOps

from data_shards.errors import DataError

MOST_PIXELS = 128_000_000
# Formats that cannot be decoded here (HEIC, camera raw) are listed too, so that they are named, not passed over.
SUFFIXES = frozenset({
    ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".gif", ".bmp", ".webp", ".avif", ".tif", ".tiff",
    ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".heic", ".heif", ".jxl", ".dng",
})  # fmt: skip
FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "AVIF", "TIFF", "PPM", "JPEG2000")


class Picture:
    """An encoded image, whose upright size is known before its pixels are decoded."""

    def __init__(self, data: bytes | memoryview) -> None:
        self.data = data
        self.decoded: np.ndarray | None = None
        size = _plain_jpeg_size(data)
        if size is None:
            self.decoded = _decode_any(data)
            size = self.decoded.shape[:2]
        self.height, self.width = size

    def pixels(self, spare: float = 1.0) -> np.ndarray:
        """uint8 (h, w, 3). A JPEG is decoded up to `spare` times smaller, which saves much of the work."""
        if self.decoded is None:
            factor = 2 ** min(3, int(math.log2(max(spare, 1))))
            try:
                return simplejpeg.decode_jpeg(
                    self.data,
                    fastdct=False,
                    fastupsample=False,
                    min_height=-(-self.height // factor) * (factor > 1),
                    min_width=-(-self.width // factor) * (factor > 1),
                )
            except ValueError:  # Pillow tells a cut file from a harmless oddity, such as stray bytes
                self.decoded = _decode_any(self.data)
        return self.decoded


def storable(data: bytes, short_side: int | None = None) -> bytes:
    """What a shard holds for an image file. An ordinary JPEG keeps its bytes unless it has to shrink."""
    picture = Picture(data)
    shortest = min(picture.height, picture.width)
    scale = min(1.0, (short_side or shortest) / shortest)
    # Decoding at an eighth of the size still reads every byte, so it finds damage.
    pixels = picture.pixels(spare=8 if scale == 1 else 0.5 / scale)
    if scale == 1 and picture.decoded is None:
        return data
    image, file = Image.fromarray(pixels), io.BytesIO()
    if scale < 1:
        image = image.resize((round(picture.width * scale), round(picture.height * scale)), Image.Resampling.LANCZOS)
        image.save(file, "JPEG", quality=90)
    elif simplejpeg.is_jpeg(data):
        image.save(file, "JPEG", quality=95, subsampling=0)
    else:  # a lossless file may be tiny, or noisy on purpose; this keeps each value within about one level
        image.save(file, "JPEG", quality=100, subsampling=0, keep_rgb=True)
    return file.getvalue()


def _plain_jpeg_size(data: bytes | memoryview) -> tuple[int, int] | None:
    """(height, width) if this is a JPEG that needs no turning and no colour conversion."""
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):
        return None
    _check_size(height, width)
    if colours in ("CMYK", "YCCK"):
        return None
    if b"Exif\0\0" in bytes(data[:65536]):
        try:
            with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(data)) as image:
                if image.getexif().get(ExifTags.Base.Orientation) in range(2, 9):
                    return None
        except (OSError, SyntaxError):
            return None
    return height, width


def _decode_any(data: bytes | memoryview) -> np.ndarray:
    if not len(data):
        raise DataError("the file is empty")
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(data), formats=FORMATS) as image:
            _check_size(image.height, image.width)
            return np.array(_to_rgb(ImageOps.exif_transpose(image)))
    except Image.DecompressionBombError:
        raise DataError(f"it is over the limit of {MOST_PIXELS // 10**6} megapixels") from None
    except Image.UnidentifiedImageError:
        raise DataError("it is not an image in a format that can be read, such as JPEG or PNG") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise DataError(f"it cannot be decoded: {error}") from None


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":  # Pillow would clip these, not scale them
        white = 1.0 if image.mode == "F" else 65535
        image = Image.fromarray((np.asarray(image) * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _check_size(height: int, width: int) -> None:
    if height * width > MOST_PIXELS or max(height, width) > 65500:
        raise DataError(
            f"at {width}×{height} it is over the limit of {MOST_PIXELS // 10**6} megapixels and 65,500 px a side"
        )
