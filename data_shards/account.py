"""What was understood of a data set, in the lines that a command prints before it starts work."""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from data_shards.manifest import Manifest, ShardSet
from data_shards.sources.source import Source, counted, printable, some

MOST_LINES = 12  # of one kind; the manifest has them all


def of_reading(data: str, read: Source | Manifest) -> list[str]:
    """The part that is known before any image is opened."""
    layout = f"layout {read.layout}" if read.layout else "a shard set"
    layout += f", labels from {some(read.labels_from)}" * bool(read.labels_from)
    classes = f"{counted(len(read.classes), 'class')}: {some(read.classes, 8)}" if read.classes else "no labels"
    return [f"{printable(data)}: {layout}; {classes}", *_listed("Not used", read.unused)]


def of_samples(shards: ShardSet) -> list[str]:
    manifest = shards.manifest
    repeats = [f"{name}, which repeats the training image {twin}" for name, twin in manifest.dropped.items()]
    if "group_column" in manifest.options:
        repeats = [f"{name}, of one group with the training image {twin}" for name, twin in manifest.dropped.items()]
    return [
        *(_split(shards, name) for name in islice(manifest.splits, MOST_LINES)),
        *[f"  and {len(manifest.splits) - MOST_LINES} more splits"] * (len(manifest.splits) > MOST_LINES),
        *_listed("Left out", [*repeats, *(f"{name}: {reason}" for name, reason in manifest.skipped.items())]),
        *_gaps(shards),
    ]


def _split(shards: ShardSet, name: str) -> str:
    manifest, split = shards.manifest, shards.split(name)
    noun = "mesh" if shards.kind == "voxels" else "generated image" if manifest.generated else "image"
    line = f"  {name}: {counted(split.count, noun)}"
    if name == "val" and manifest.validation != "given":
        line += " (the test split)" if manifest.validation == "test" else " (held out)"
    if split.sources and shards.kind != "voxels":
        side = split.sources.short_side
        line += (
            f", short side {side.least}"
            + f" to {side.most} px, median {side.median}" * (side.least < side.most)
            + " px"
        )
    return line + f", stored at up to {manifest.short_side} px" * bool(manifest.short_side and name == "train")


def _gaps(shards: ShardSet) -> list[str]:
    """Holding out goes by each image alone, so a small class may fall on one side."""
    if shards.manifest.validation != "held out":
        return []
    if len(shards.manifest.splits) < 2:
        return ["  There are too few images, or groups, for both training and validation to get some."]
    if shards.kind == "boxes":
        return []
    train, val = (np.unique(shards.index(name)["label"]) for name in ("train", "val"))
    gaps = {"training": np.setdiff1d(val, train), "validation": np.setdiff1d(train, val)}
    return [
        f"  No sample fell to {side} in {counted(len(labels), 'small class')}: "
        + some(shards.classes[own] for own in labels)
        for side, labels in gaps.items()
        if len(labels)
    ]


def _listed(heading: str, lines: Sequence[str]) -> list[str]:
    more = [f"{len(lines) - MOST_LINES:,} more, which manifest.json lists"] * (len(lines) > MOST_LINES)
    return [f"  {heading}: {printable(line)}" for line in (*lines[:MOST_LINES], *more)]
