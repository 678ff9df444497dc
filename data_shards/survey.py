"""What a shard set holds, and whether it is whole."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from data_shards import voxels
from data_shards.errors import DataError
from data_shards.images import Picture
from data_shards.indexing import summary
from data_shards.manifest import ShardSet, Sizes
from data_shards.reader import SplitReader

SIZES_SAMPLED = 200
MOST_MEASURED_BYTES = 1 << 30


class Description(NamedTuple):
    by_class: np.ndarray  # counts; an image with boxes goes by its first
    size: int  # bytes
    short_sides: Sizes


def describe(shards: ShardSet, split: str) -> Description:
    shards.check_sizes(split)
    index = shards.index(split)
    by_class = np.bincount(index["label"], minlength=len(shards.classes)) if shards.classes else np.zeros(0, int)
    return Description(by_class, int(index["size"].sum()), short_sides(shards, split))


def short_sides(shards: ShardSet, split: str) -> Sizes:
    """Of the source images. Formats 1 and 2 do not record them, so there they are from a sample of the stored ones."""
    if sources := shards.split(split).sources:
        return sources.short_side
    spread = np.unique(np.linspace(0, shards.split(split).count - 1, SIZES_SAMPLED).astype(int))
    return summary(np.array([voxels.SIDE]) if shards.kind == "voxels" else _stored_sides(shards, split, spread))


def source_sides(shards: ShardSet, split: str) -> np.ndarray | None:
    """The short side of every image. In formats 1 and 2 they are those of the stored ones, if the split is small."""
    if shards.kind == "voxels":
        return None
    if (rows := shards.sources(split)) is not None:
        return np.minimum(rows["width"], rows["height"])
    sizes = shards.index(split)["size"]
    return _stored_sides(shards, split, np.arange(len(sizes))) if sizes.sum() <= MOST_MEASURED_BYTES else None


def _stored_sides(shards: ShardSet, split: str, positions: np.ndarray) -> np.ndarray:
    return np.array([min(own.height, own.width) for own in map(Picture, contents(shards, split, positions))])


def contents(shards: ShardSet, split: str, positions: np.ndarray) -> Iterator[memoryview]:
    """The stored files of these samples."""
    windows = [positions[:, None]] if len(positions) else []
    return (sample.image for (sample,) in SplitReader(shards, split).steps(windows, 1))


def verify(shards: ShardSet) -> int:
    """Check every sample, and give their number. The error names every damaged shard."""
    count, damaged = 0, []
    for split in shards.manifest.splits:
        reader = SplitReader(shards, split)
        for shard, end in zip(reader.split.shards, reader.shard_ends, strict=True):
            try:
                count += (
                    sum(1 for _ in reader.steps([np.arange(end - shard.count, end)[:, None]], 1)) if shard.count else 0
                )
            except DataError as error:
                damaged.append(str(error))
    if damaged:
        raise DataError("\n  ".join(damaged))
    return count
