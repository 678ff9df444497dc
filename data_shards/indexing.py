"""From shards, ours or others', to a finished set: repeats of training images go, and the indexes are written."""

import io
import zlib
from collections.abc import Callable, Sequence
from typing import IO, NamedTuple

import numpy as np

from data_shards import leaks, storage
from data_shards.errors import DataError
from data_shards.manifest import INDEX_ROW, SOURCE_ROW, Shard, Sizes, Sources, Split
from data_shards.sources.source import printable

MOST_REPEATED = 0.5  # of a split; with more, it is a copy of the training split and not one of its own


class Span(NamedTuple):
    """A sample: where it lies in its shard, and what it was made from. It ends where the next begins."""

    start: int
    image_start: int
    image_size: int
    label: int
    name: str
    digest: int
    group: int
    width: int
    height: int


class Part(NamedTuple):
    """The samples of one shard that belong to one split."""

    path: str
    size: int
    rows: np.ndarray  # of INDEX_ROW
    sources: np.ndarray  # of SOURCE_ROW
    names: list[str]

    def only(self, kept: np.ndarray) -> "Part":
        names = [name for name, keep in zip(self.names, kept, strict=True) if keep]
        return self._replace(rows=self.rows[kept], sources=self.sources[kept], names=names)


class Overlap(DataError):
    """A validation split is mostly made of training images."""


def index_shard(path: str, shard: IO[bytes], spans: Sequence[Span]) -> Part:
    """The last sample takes in the tar's end marker, so that every byte is checked."""
    rows, sources = np.empty(len(spans), INDEX_ROW), np.empty(len(spans), SOURCE_ROW)
    for row, span in enumerate(spans):
        shard.seek(span.start)
        records = shard.read(spans[row + 1].start - span.start if row + 1 < len(spans) else -1)
        rows[row] = (span.start, len(records), zlib.crc32(records), span.image_start, span.image_size, span.label)
        sources[row] = (span.digest, span.group, span.width, span.height, 0)
    return Part(path, shard.seek(0, io.SEEK_END), rows, sources, [printable(span.name) for span in spans])


def drop_repeats(splits: dict[str, list[Part]], drop: Callable[[Part, np.ndarray], Part] = Part.only) -> dict[str, str]:
    """Take the images, and groups, of the training split out of the others. Gives each with the one that it repeats."""
    dropped: dict[str, str] = {}
    names = [name for part in splits.get("train", ()) for name in part.names]
    for split, parts in splits.items():
        if split == "train" or not names:
            continue
        training = np.concatenate([part.sources for part in splits["train"]])
        twins = leaks.repeats(np.concatenate([part.sources for part in parts]), training)
        own = [name for part in parts for name in part.names]
        pairs = {own[position]: names[twins[position]] for position in np.flatnonzero(twins >= 0)}
        if (count := int((twins >= 0).sum())) > MOST_REPEATED * len(twins):
            first, grouped = min(pairs), " or share a group with one" * bool(training["group"].any())
            raise Overlap(
                f"{count:,} of the {len(twins):,} {split} images are training images too{grouped}, such as {first} "
                f"and {pairs[first]}, so their score would mean nothing; remove that split, and one is held out"
            )
        masks = np.split(twins < 0, np.cumsum([len(part.rows) for part in parts])[:-1])
        parts[:] = [part if kept.all() else drop(part, kept) for part, kept in zip(parts, masks, strict=True)]
        dropped |= pairs
    return dict(sorted(dropped.items()))


def write_split(folder: str, name: str, parts: Sequence[Part], shuffled: bool = True) -> Split:
    """Write a split's index, and its samples' sources and names."""
    rows, sources = np.concatenate([part.rows for part in parts]), np.concatenate([part.sources for part in parts])
    names = [f"{own}\n".encode() for part in parts for own in part.names]
    sources["name_end"] = np.cumsum([len(own) for own in names])
    storage.write(storage.join(folder, f"{name}.names.txt"), text := b"".join(names))
    return Split(
        shards=tuple(Shard(path=part.path, count=len(part.rows), size=part.size) for part in parts),
        index=f"{name}.index.npy",
        index_crc32=_save(storage.join(folder, f"{name}.index.npy"), rows),
        shuffled=shuffled,
        sources=Sources(
            rows=f"{name}.sources.npy",
            rows_crc32=_save(storage.join(folder, f"{name}.sources.npy"), sources),
            names=f"{name}.names.txt",
            names_crc32=zlib.crc32(text),
            short_side=summary(np.minimum(sources["width"], sources["height"])),
            long_side=summary(np.maximum(sources["width"], sources["height"])),
        ),
    )


def summary(sides: np.ndarray) -> Sizes:
    points = np.percentile(sides, (0, 10, 50, 90, 100), method="nearest")
    return Sizes(**dict(zip(Sizes.model_fields, points.tolist(), strict=True)))


def labels_of(parts: Sequence[Part]) -> np.ndarray:
    return np.concatenate([part.rows["label"] for part in parts])


def looks_shuffled(parts: Sequence[Part]) -> bool:
    labels = labels_of(parts)
    by_chance = np.square(np.unique(labels, return_counts=True)[1] / len(labels)).sum()
    return len(labels) < 2 or bool((labels[1:] == labels[:-1]).mean() < (1 + 3 * by_chance) / 4)


def _save(location: str, rows: np.ndarray) -> int:
    with storage.writing(location) as file:
        np.save(content := io.BytesIO(), rows)
        file.write(content.getbuffer())
    return zlib.crc32(rows.data)
