"""A shard set's description: `manifest.json`, and an index of each split's samples."""

import hashlib
import json
import os
import zlib
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from data_shards import storage
from data_shards.errors import DataError, MissingFile
from data_shards.order import MOST_HELD_OUT, hold_out, whole_groups

MANIFEST = "manifest.json"
FORMAT = "pacfno-shards"
FORMAT_VERSION = 3
MOST_MANIFEST_BYTES = 64 << 20
MOST_CLASSES = 200_000
MOST_SAMPLES = 1_000_000_000
NO_LABEL = -1

# A sample's range holds its whole tar records, so the checksum covers headers too.
# `image_start` is counted from `start`.
INDEX_ROW = np.dtype(
    [
        ("start", "<u8"),
        ("size", "<u4"),
        ("crc32", "<u4"),
        ("image_start", "<u4"),
        ("image_size", "<u4"),
        ("label", "<i4"),
    ]
)
# What each sample was made from. `group` is 0 for none, and `name_end` is a place in the split's file of names.
SOURCE_ROW = np.dtype([("digest", "<u8"), ("group", "<u8"), ("width", "<u4"), ("height", "<u4"), ("name_end", "<u8")])

Kind = Literal["images", "voxels", "boxes"]
Validation = Literal["given", "test", "held out"]  # what the split "val" was in the source


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Shard(Record):
    path: str  # a name in the set's folder, or the full location of a shard that was indexed where it lies
    count: Annotated[int, Field(ge=0)]
    size: Annotated[int, Field(ge=0, lt=2**63)]


class Sizes(Record):
    """A summary of one side of the source images, in pixels."""

    least: int
    tenth_percentile: int
    median: int
    ninetieth_percentile: int
    most: int


class Sources(Record):
    """A split's files of SOURCE_ROWs and of names."""

    rows: str
    rows_crc32: int
    names: str
    names_crc32: int
    short_side: Sizes
    long_side: Sizes


class Split(Record):
    shards: Annotated[tuple[Shard, ...], Field(fail_fast=True)]
    index: str
    index_crc32: int
    shuffled: bool = True
    sources: Sources | None = None  # since format 3

    @property
    def count(self) -> int:
        return sum(shard.count for shard in self.shards)


class Manifest(Record):
    format: str = FORMAT
    format_version: int = FORMAT_VERSION
    kind: Kind = "images"
    classes: Annotated[tuple[str, ...], Field(fail_fast=True)]  # none in an unlabelled set
    splits: dict[str, Split]
    generated: bool = False
    cropped: bool = False  # the images are evaluation crops already, as ImageNet-C's are
    short_side: int | None = None
    skipped: dict[str, str] = {}  # source images left out, each with the reason
    layout: str | None = None
    labels_from: tuple[str, ...] = ()  # the label files that were read
    options: dict[str, Any] = {}  # the SourceOptions that were set
    validation: Validation = "given"
    unused: tuple[str, ...] = ()  # a line on each part of the source that was not read
    dropped: dict[str, str] = {}  # validation and test images left out, each with the training image that it repeats

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        if len(self.classes) > MOST_CLASSES:
            raise ValueError(f"it has {len(self.classes):,} classes, over the limit of {MOST_CLASSES:,}")
        if not self.splits or not all(0 < split.count <= MOST_SAMPLES for split in self.splits.values()):
            raise ValueError(f"it needs splits of 1 to {MOST_SAMPLES:,} samples")
        return self


class Names(Sequence[str]):
    """Each sample's name in its source. They stay in a mapped file."""

    def __init__(self, text: np.ndarray, ends: np.ndarray) -> None:
        self.text, self.ends = text, ends

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, position: Any) -> Any:
        position = range(len(self))[position]
        start = int(self.ends[position - 1]) if position else 0
        return self.text[start : int(self.ends[position]) - 1].tobytes().decode(errors="replace")


class Places(Sequence[str]):
    """Each sample's shard and its number there, from 1, like "val-000002.tar#17"."""

    def __init__(self, split: Split) -> None:
        self.shards, self.starts = split.shards, [0, *accumulate(shard.count for shard in split.shards)]

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, position: Any) -> Any:
        shard = bisect_right(self.starts, range(len(self))[position]) - 1
        return f"{self.shards[shard].path.rpartition('/')[2]}#{position - self.starts[shard] + 1}"


class ShardSet:
    """A manifest and the folder, local or on S3, that it describes."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.location = storage.absolute(location)
        self.manifest = _read_manifest(storage.join(self.location, MANIFEST))
        self.classes, self.kind = self.manifest.classes, self.manifest.kind

    @property
    def identity(self) -> str:
        """The same for the same samples, wherever they are kept."""
        splits = {name: (split.count, split.index_crc32) for name, split in self.manifest.splits.items()}
        return hashlib.sha256(json.dumps([self.classes, splits], sort_keys=True).encode()).hexdigest()[:16]

    def split(self, name: str) -> Split:
        if name not in self.manifest.splits:
            raise DataError(f"{self.location} has no {name} split, only {', '.join(self.manifest.splits)}")
        return self.manifest.splits[name]

    def locate(self, path: str) -> str:
        return path if storage.is_remote(path) or path.startswith("/") else storage.join(self.location, path)

    def index(self, name: str) -> np.ndarray:
        """A split's INDEX_ROWs. They are mapped from a file, so all of a node's processes share them."""
        split = self.split(name)
        rows = self._mapped(split.index, split.index_crc32, INDEX_ROW, split.count)
        labels = (0, len(self.classes) - 1) if self.classes else (NO_LABEL, NO_LABEL)
        in_range = labels[0] <= rows["label"].min() and rows["label"].max() <= labels[1]
        end = max(int(rows["start"].max()), int(rows["size"].max()))
        if not in_range or end > max(shard.size for shard in split.shards):
            raise DataError(
                f"{self.locate(split.index)} has labels or sizes that its manifest lacks; shard the set again"
            )
        return rows

    def sources(self, name: str) -> np.ndarray | None:
        """A split's SOURCE_ROWs, in the order of its index. Formats 1 and 2 have none."""
        files, count = self.split(name).sources, self.split(name).count
        return self._mapped(files.rows, files.rows_crc32, SOURCE_ROW, count) if files else None

    def held_out(self, name: str, fraction: float, most_per_class: int = MOST_HELD_OUT) -> np.ndarray:
        """A mask of that share of each class of a split, in whole groups if the set has groups."""
        labels = self.index(name)["label"]
        held = hold_out(labels, fraction, most_per_class)
        sources = self.sources(name) if "group_column" in self.manifest.options else None
        return held if sources is None else whole_groups(held, labels, sources["group"])

    def names(self, name: str) -> Sequence[str] | None:
        """The path in the source of each sample of a split. Formats 1 and 2 have none."""
        files, rows = self.split(name).sources, self.sources(name)
        if files is None or rows is None:
            return None
        return Names(self._mapped(files.names, files.names_crc32, None, int(rows["name_end"][-1])), rows["name_end"])

    def files(self, name: str) -> Sequence[str]:
        """The `names` or, where there are none, the samples' places in their shards."""
        return self.names(name) or Places(self.split(name))

    def _mapped(self, path: str, crc32: int, row: np.dtype | None, count: int) -> np.ndarray:
        """The rows of a .npy file or, without a `row`, any file's bytes."""
        damaged = DataError(f"the index {self.locate(path)} is missing or damaged; copy or shard the set again")
        try:
            with storage.fetched(self.locate(path)) as file:
                rows = np.asarray(np.memmap(file, mode="r") if row is None else np.load(file, mmap_mode="r"))
        except (OSError, ValueError, EOFError, MissingFile):
            raise damaged from None
        if rows.dtype != (np.uint8 if row is None else row) or rows.shape != (count,) or zlib.crc32(rows.data) != crc32:
            raise damaged
        return rows

    def check_sizes(self, name: str) -> None:
        """Find a missing or cut shard by listing, before anything is started."""
        listings: dict[str, dict[str, int]] = {}
        for shard in self.split(name).shards:
            location = self.locate(shard.path)
            folder, _, file = location.rpartition("/")
            if folder not in listings:
                listings[folder] = storage.sizes(folder)
            if (size := listings[folder].get(file)) != shard.size:
                state = "is missing" if size is None else f"is damaged: it has {size} bytes, not {shard.size}"
                raise DataError(f"the shard {location} {state}; copy or shard the set again")


def write_manifest(folder: str, manifest: Manifest) -> ShardSet:
    """The last step of making a set: a folder without a manifest is not one."""
    storage.write(storage.join(folder, MANIFEST), manifest.model_dump_json(indent=1))
    return ShardSet(folder)


def _read_manifest(location: str) -> Manifest:
    try:
        content = storage.read(location, 0, MOST_MANIFEST_BYTES + 1)
        if len(content) > MOST_MANIFEST_BYTES:
            raise DataError(f"{location} is over the limit of {MOST_MANIFEST_BYTES >> 20} MB; shard the set again")
        fields = json.loads(content)
        if fields["format"] == FORMAT and fields["format_version"] > FORMAT_VERSION:
            raise DataError(
                f"{location} has shard format {fields['format_version']}, and this release reads up to "
                f"{FORMAT_VERSION}; upgrade pacfno"
            )
        return Manifest.model_validate(fields)
    except MissingFile:
        raise MissingFile(
            f"there is no shard set at {location.removesuffix(MANIFEST)}; make one with `pacfno shard`"
        ) from None
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        limit = error.errors()[0].get("ctx", {}).get("error") if isinstance(error, ValidationError) else None
        cause = f": {limit}" if limit else ", or is not a pacfno manifest"
        raise DataError(f"{location} is damaged{cause}; copy or shard the set again") from None
