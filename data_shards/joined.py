"""A shard set whose training split also has the images of an unlabelled set. Nothing is written."""

import zlib
from collections.abc import Sequence

import numpy as np

from data_shards.manifest import NO_LABEL, ShardSet
from data_shards.selection import Selection, digests


class Joined(ShardSet):
    """The labelled samples keep their positions. An extra image that any split of `labelled` has is left out."""

    def __init__(self, labelled: ShardSet, extra: ShardSet) -> None:
        self.labelled, self.location = labelled, labelled.location
        self.classes, self.kind = labelled.classes, labelled.kind
        known = np.concatenate([digests(labelled, split) for split in labelled.manifest.splits])
        new = {split: ~np.isin(digests(extra, split), known) for split in extra.manifest.splits}
        self.extra = Selection(extra, "train", new)
        self.added, self.repeats = self.extra.split("train").count, sum(int((~own).sum()) for own in new.values())
        self._parts = [part for part in (labelled, self.extra) if "train" in part.manifest.splits]
        shards = tuple(
            shard.model_copy(update={"path": part.locate(shard.path)})
            for part in self._parts
            for shard in part.split("train").shards
        )
        changes = {"shards": shards, "index_crc32": zlib.crc32(self.index("train").data)}
        train = self._parts[0].split("train").model_copy(update=changes)
        self.manifest = labelled.manifest.model_copy(update={"splits": labelled.manifest.splits | {"train": train}})

    def index(self, name: str) -> np.ndarray:
        if name != "train":
            return self.labelled.index(name)
        rows = np.concatenate([part.index(name) for part in self._parts])
        rows["label"][len(rows) - self.added :] = NO_LABEL
        return rows

    def sources(self, name: str) -> np.ndarray | None:
        found = [part.sources(name) for part in (self._parts if name == "train" else [self.labelled])]
        known = [rows for rows in found if rows is not None]
        return np.concatenate(known) if len(known) == len(found) else None

    def names(self, name: str) -> Sequence[str] | None:
        """Of the labelled samples, since only they are ever scored."""
        return self.labelled.names(name)
