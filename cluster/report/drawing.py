"""Boxes drawn on an image."""

import zlib
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from cluster.report.lettering import Key, font

MIN_SIDE = 480  # a smaller image is enlarged, so that names can be read


def with_boxes(view: Tensor, boxes: Tensor, names: Sequence[str], key: Key, notes: Sequence[str] = ()) -> Image.Image:
    """`view` is uint8 (3, h, w), and `boxes` (N, 4) are in its pixels. A name has the same colour everywhere."""
    image = Image.fromarray(view.permute(1, 2, 0).numpy())
    scale = max(1, MIN_SIDE / max(image.size))
    image = image.resize((round(image.width * scale), round(image.height * scale)))
    pen, unit = ImageDraw.Draw(image), max(2, max(image.size) // 300)
    letters = ImageFont.truetype(str(font().fname), 6 * unit)
    for number, (box, name) in enumerate(zip((boxes * scale).tolist(), names, strict=True)):
        colour, text = (
            f"hsl({zlib.crc32(name.encode()) % 360}, 90%, 65%)",
            " ".join([key.label(name), *notes[number : number + 1]]),
        )
        pen.rectangle(box, outline=colour, width=unit)
        corner = (box[0] + unit, box[1] + unit)
        pen.rectangle(pen.textbbox(corner, text, letters), fill=colour)
        pen.text(corner, text, fill="black", font=letters)
    return image
