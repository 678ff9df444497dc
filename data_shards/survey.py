"""What a shard set holds, and whether it is whole."""

from typing import NamedTuple

import numpy as np

from data_shards import voxels
from data_shards.errors import DataError
from data_shards.images import Picture
from data_shards.manifest import ShardSet
from data_shards.reader import SplitReader

SIZES_SAMPLED = 200


class Description(NamedTuple):
    by_class: np.ndarray  # counts; an image with boxes goes by its first
    size: int  # bytes
    short_sides: tuple[int, int, int]  # least, most and median, over a sample


def describe(shards: ShardSet, split: str) -> Description:
    shards.check_sizes(split)
    reader = SplitReader(shards, split)
    spread = np.unique(np.linspace(0, len(reader.index) - 1, SIZES_SAMPLED).astype(int))
    pictures = (Picture(sample.image) for (sample,) in reader.steps([spread[:, None]], 1))
    sides = [voxels.SIDE] if shards.kind == "voxels" else sorted(min(own.height, own.width) for own in pictures)
    by_class = np.bincount(reader.index["label"], minlength=len(shards.classes))
    return Description(by_class, int(reader.index["size"].sum()), (sides[0], sides[-1], sides[len(sides) // 2]))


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
