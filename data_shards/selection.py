"""Some samples of a shard set as a split of their own, and the search for those that a model was trained on."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from data_shards import leaks
from data_shards.images import Picture, storable
from data_shards.manifest import ShardSet
from data_shards.survey import contents

MOST_COMPARED_BYTES = 4 << 30
PNG = b"\x89PNG"


class Selection(ShardSet):
    """One split, `name`, of the samples that `kept` marks in each split of `whole`. Nothing is written."""

    def __init__(self, whole: ShardSet, name: str, kept: Mapping[str, np.ndarray]) -> None:
        self.whole, self.kept = whole, dict(kept)
        self.location, self.classes, self.kind = whole.location, whole.classes, whole.kind
        shards = []
        for own, mask in kept.items():
            listed = whole.split(own).shards
            masks = np.split(mask, np.cumsum([shard.count for shard in listed])[:-1])
            shards += [s.model_copy(update={"count": int(m.sum())}) for s, m in zip(listed, masks, strict=True)]
        changes = {"shards": tuple(shards), "index_crc32": zlib.crc32(self.index(name).data)}
        split = whole.split(next(iter(kept))).model_copy(update=changes)
        self.manifest = whole.manifest.model_copy(update={"splits": {name: split}})

    def index(self, name: str) -> np.ndarray:
        return np.concatenate([self.whole.index(own)[mask] for own, mask in self.kept.items()])

    def sources(self, name: str) -> np.ndarray | None:
        found = [rows[mask] for own, mask in self.kept.items() if (rows := self.whole.sources(own)) is not None]
        return np.concatenate(found) if found else None

    def names(self, name: str) -> Sequence[str] | None:
        found = [names for own in self.kept if (names := self.whole.names(own)) is not None]
        return self._chosen(found) if found else None

    def files(self, name: str) -> Sequence[str]:
        return self._chosen([self.whole.files(own) for own in self.kept])

    def _chosen(self, parts: list[Sequence[str]]) -> Sequence[str]:
        return _Chosen(parts, np.flatnonzero(np.concatenate(list(self.kept.values()))))


class _Chosen(Sequence[str]):
    def __init__(self, parts: list[Sequence[str]], positions: np.ndarray) -> None:
        self.parts, self.positions, self.starts = parts, positions, np.cumsum([0, *map(len, parts)])

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, position: Any) -> Any:
        part = int(np.searchsorted(self.starts, self.positions[position], side="right")) - 1
        return self.parts[part][int(self.positions[position] - self.starts[part])]


def digests(shards: ShardSet, split: str) -> np.ndarray:
    """Of each sample's source file. Formats 1 and 2 have only the stored file, which for a JPEG is the same."""
    if (sources := shards.sources(split)) is not None:
        return sources["digest"]
    return np.fromiter(map(leaks.digest, contents(shards, split, np.arange(shards.split(split).count))), np.uint64)


def among_training(shards: ShardSet, split: str, trained: ShardSet) -> np.ndarray:
    """A mask of the samples that the training split of `trained` has too, whatever the formats."""
    if shards.split(split).sources and trained.split("train").sources:
        return np.isin(digests(shards, split), digests(trained, "train"))
    ours, theirs = shards.index(split), trained.index("train")
    chosen, others = np.arange(len(ours)), np.arange(len(theirs))
    if ours["size"].sum() + theirs["size"].sum() > MOST_COMPARED_BYTES:  # only files of one class and length are read
        keys = _class_and_length(shards, ours), _class_and_length(trained, theirs)
        chosen, others = np.flatnonzero(np.isin(*keys)), np.flatnonzero(np.isin(*reversed(keys)))
    known = set(map(leaks.digest, contents(trained, "train", others)))
    found = np.zeros(len(ours), dtype=bool)
    found[chosen] = [
        leaks.digest(own) in known or leaks.digest(_as_stored_in(trained, own)) in known
        for own in contents(shards, split, chosen)
    ]
    sources = shards.sources(split)  # a JPEG with a colour profile was once stored as it is
    return found if sources is None else found | np.isin(sources["digest"], np.fromiter(known, np.uint64))


def _as_stored_in(trained: ShardSet, content: memoryview) -> bytes | memoryview:
    short_side = trained.manifest.short_side
    if trained.kind == "voxels" or not (short_side or content[: len(PNG)] == PNG):
        return content
    return storable(Picture(content), short_side, lossless=False).data


def _class_and_length(shards: ShardSet, index: np.ndarray) -> np.ndarray:
    classes = np.array([zlib.crc32(name.encode()) for name in shards.classes], np.uint64)
    return classes[index["label"]] << np.uint64(32) | index["image_size"]
