"""The generated demo set: four shapes, each filled with upright or level stripes.

The shape survives at any resolution. The stripes are 3 to 10 px apart, so ever fewer of them do.
"""

import io
from typing import NamedTuple

import numpy as np
from PIL import Image

from data_shards.sources.source import Item, Source

NAME = "demo"
VERSION = "demo-1"  # part of the cached set's name: change it with the drawing
SIDE = 80
COUNTS = {"train": 2048, "val": 512}

# Each gives a distance from the centre that is 1 on the outline.
SHAPES = {
    "disc": lambda x, y: np.hypot(x, y),
    "square": lambda x, y: 1.15 * np.maximum(abs(x), abs(y)),
    "triangle": lambda x, y: np.maximum(1.6 * abs(x) - 0.9 * y, 1.5 * y),
    "cross": lambda x, y: np.maximum(3 * np.minimum(abs(x), abs(y)), np.maximum(abs(x), abs(y)) / 1.1),
}
STRIPES = ("upright", "level")


class Drawing(NamedTuple):
    seed: int
    label: int

    def read(self) -> bytes:
        random = np.random.default_rng(self.seed)
        shape, stripes = divmod(self.label, len(STRIPES))
        y, x = np.mgrid[:SIDE, :SIDE] - SIDE / 2 - random.uniform(-6, 6, (2, 1, 1))
        radius = random.uniform(20, 27)
        inside = np.clip((1 - list(SHAPES.values())[shape](x / radius, y / radius)) * radius, 0, 1)
        wave = np.sin(2 * np.pi * ((x, y)[stripes] / random.uniform(3, 10) + random.random()))
        ground, figure = random.uniform(10, 90, 3), random.uniform(130, 210, 3) + 45 * wave[..., None]
        pixels = ground + inside[..., None] * (figure - ground) + random.normal(0, 6, (SIDE, SIDE, 3))
        file = io.BytesIO()
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=90)
        return file.getvalue()


def read() -> Source:
    classes = tuple(f"{shape}, {stripes} stripes" for shape in SHAPES for stripes in STRIPES)
    splits = {
        split: [
            Item(f"{split}/{i}.jpg", i % len(classes), Drawing(number << 32 | i, i % len(classes)))
            for i in range(count)
        ]
        for number, (split, count) in enumerate(COUNTS.items())
    }
    return Source(classes, splits, layout=NAME, generated=True)
