import io
import math
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms

from data_shards import DataError
from data_shards.images import Picture, storable
from tests.data_shards.downloads import sharded
from tests.data_shards.test_writer import encoded, stored
from tests.making import picture, put

GREY = np.add.outer(np.arange(0, 192, 8), np.arange(24))


def colour_png(values):
    """16 bits a channel, which Pillow cannot write."""

    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", values.shape[1], len(values), 16, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + header) + chunk(b"IDAT" + zlib.compress(rows)) + chunk(b"IEND")


@pytest.mark.parametrize(
    ("data", "white"),
    [
        (encoded(Image.fromarray(GREY.astype("uint16") * 16), "TIFF"), 255 * 16),
        (encoded(Image.fromarray(GREY.astype("uint16")), "PNG"), 255),
        (encoded(Image.fromarray(GREY.astype("float32")), "TIFF"), 255),
        (encoded(Image.fromarray(GREY.astype("int32") * 1000), "TIFF"), 255_000),
        (colour_png(np.stack([GREY * 16] * 3, axis=-1)), 255 * 16),
        (encoded(Image.fromarray(GREY.astype("uint16") * 257), "PNG"), None),
        (encoded(Image.fromarray(GREY.astype("float32") / 255), "TIFF"), None),
        (colour_png(np.stack([GREY * 257] * 3, axis=-1)), None),
    ],
    ids=range(8),
)
def test_a_deep_image_is_right_or_refused_until_its_white_is_given(tmp_path, data, white):
    put(tmp_path / "val/a/deep.png", data)
    put(tmp_path / "val/a/plain.png", encoded(Image.fromarray(GREY.astype("uint8")), "PNG"))
    if white:
        with pytest.raises(DataError, match=r"^val/a/deep\.png: .*give --white_level"):
            sharded(tmp_path)
    for _, image in stored(sharded(tmp_path, white_level=white), "val"):
        assert (Picture(image).pixels() == GREY[..., None]).all()


def test_white_on_nothing_is_named_as_blank(tmp_path):
    pixels = np.full((8, 8, 4), 255, np.uint8)
    pixels[:4, :, 3] = 0
    put(tmp_path / "val/a/icon.png", encoded(Image.fromarray(pixels), "PNG"))
    with pytest.raises(DataError, match=r"icon\.png: it is blank once laid on white"):
        sharded(tmp_path)


@pytest.mark.parametrize(("format", "mode"), [("JPEG", "RGB"), ("PNG", "RGB"), ("PNG", "RGBA"), ("PNG", "P")])
def test_a_colour_profile_is_applied_once(format, mode):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")  # red for blue
    image = Image.new("RGB", (16, 16), (204, 51, 0)).convert(mode)
    for profile, colour in ((swapped, (0, 51, 204)), (srgb, (204, 51, 0)), (b"damaged", (204, 51, 0))):
        direct = Picture(encoded(image, format, icc_profile=profile), strict=True)
        for own in (direct, Picture(kept := storable(direct).data), Picture(kept, strict=True)):
            assert np.abs(own.pixels().astype(int) - colour).max() <= 3


@pytest.mark.parametrize(("format", "side", "suffix"), [("PNG", 40, "png"), ("BMP", 256, "png"), ("PNG", 257, "jpg")])
def test_a_small_lossless_image_stays_lossless(format, side, suffix):
    source = Picture(picture(size=(side, side), format=format))
    kept = storable(source)
    error = np.abs(np.asarray(Image.open(io.BytesIO(kept.data)), dtype=int) - source.pixels()).max()
    assert kept.suffix == suffix and error <= (0 if suffix == "png" else 2)


@pytest.mark.parametrize(
    "saving", [{}, {"subsampling": 0}, {"progressive": True}, {"restart_marker_rows": 1}, {"format": "PNG"}]
)
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_crop_equals_that_part_of_the_whole_picture(saving, mode):
    draw, file = np.random.default_rng(0), io.BytesIO()
    Image.fromarray(draw.integers(256, size=(211, 150, 3), dtype=np.uint8)).convert(mode).save(
        file, **{"format": "JPEG"} | saving
    )
    for spare in (1, 2, 4, 8) * 10:
        top, left, height, width = draw.integers([0, 0, 1, 1], [100, 50, 112, 101]).tolist()
        whole = Picture(file.getvalue()).pixels(spare)
        scale = len(whole) / 211
        rows, columns = (
            slice(int(at * scale), math.ceil((at + n) * scale)) for at, n in ((top, height), (left, width))
        )
        assert np.array_equal(Picture(file.getvalue()).crop(top, left, height, width, spare), whole[rows, columns])
