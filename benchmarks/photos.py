"""JPEGs for the benchmarks: ImageNet's from PACFNO_TEST_DATA if that is set, or else generated ones of their size."""

import io
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from data_shards.indexing import Part, write_split
from data_shards.manifest import Manifest, ShardSet, write_manifest
from data_shards.prepare import shard

COUNT = 400


@cache
def photos() -> list[bytes]:
    if folder := os.environ.get("PACFNO_TEST_DATA"):
        return [file.read_bytes() for file in sorted(Path(folder, "imagenet-val").rglob("*.JPEG"))]
    random, made = np.random.default_rng(0), []
    for _ in range(COUNT):
        smooth = Image.fromarray(random.integers(256, size=(30, 40, 3), dtype=np.uint8)).resize((500, 375))
        pixels = (np.array(smooth) + random.normal(0, 8, (375, 500, 1))).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=94)
        made.append(file.getvalue())
    return made


def distinct(number: int, split: str) -> bytes:
    """One of the photos, with a comment of its own, so that it is not taken for a repeat."""
    photo, comment = photos()[number % len(photos())], f"{split} {number}".encode()
    return photo[:2] + b"\xff\xfe" + (len(comment) + 2).to_bytes(2) + comment + photo[2:]


def class_folders(root: Path, copies: int = 1) -> str:
    """The photos `copies` times as the training split, and once as the validation split."""
    for split, count in (("val", 1), ("train", copies)):
        for number in range(count * len(photos())):
            file = root / split / f"class{number % 10}" / f"{number}.jpg"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(distinct(number, split))
    return str(root)


@contextmanager
def photo_shards(short_side: int | None = None, out: str | None = None) -> Iterator[ShardSet]:
    with tempfile.TemporaryDirectory() as folder:
        yield shard(class_folders(Path(folder, "source")), out or f"{folder}/shards", short_side)


def repeated(shards: ShardSet, count: int, folder: str) -> ShardSet:
    """A set of at least `count` training samples, whose manifest lists the same few shards again and again."""
    split, index, sources = shards.split("train"), shards.index("train"), shards.sources("train")
    ends = np.cumsum([own.count for own in split.shards])[:-1]
    parts = [
        Part(shards.locate(own.path), own.size, rows, origins, [""] * len(rows))
        for own, rows, origins in zip(split.shards, np.split(index, ends), np.split(sources, ends), strict=True)
    ]
    long = write_split(folder, "train", parts * -(-count // split.count))
    return write_manifest(folder, Manifest(classes=shards.classes, splits={"train": long}))
