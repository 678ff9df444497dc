"""A shard set's description: `manifest.json`, and an index of each split's samples."""

import hashlib
import io
import json
import os
import zlib
from collections.abc import Sequence
from typing import IO, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError

from data_shards import storage
from data_shards.errors import DataError, MissingFile

MANIFEST = "manifest.json"
FORMAT = "pacfno-shards"
FORMAT_VERSION = 2  # 2 has `kind`. A set of images is still written as 1, which any release opens.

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


Kind = Literal["images", "voxels", "boxes"]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Shard(Record):
    path: str  # a name in the set's folder, or the full location of a shard that was indexed where it lies
    count: int
    size: int


class Split(Record):
    shards: tuple[Shard, ...]
    index: str
    index_crc32: int
    shuffled: bool = True

    @property
    def count(self) -> int:
        return sum(shard.count for shard in self.shards)


class Manifest(Record):
    format: str = FORMAT
    format_version: int = 1
    kind: Kind = "images"
    classes: tuple[str, ...]
    splits: dict[str, Split]
    generated: bool = False
    cropped: bool = False  # the images are evaluation crops already, as ImageNet-C's are
    short_side: int | None = None
    skipped: dict[str, str] = {}  # source images left out, each with the reason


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
        location = self.locate(split.index)
        damaged = DataError(f"the index {location} is missing or damaged; copy or shard the set again")
        try:
            with storage.fetched(location) as file:
                rows = np.asarray(np.load(file, mmap_mode="r"))
        except (OSError, ValueError, EOFError, MissingFile):
            raise damaged from None
        if rows.dtype != INDEX_ROW or len(rows) != split.count or zlib.crc32(rows.data) != split.index_crc32:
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


class Span(NamedTuple):
    """Where a sample lies in its shard. It ends where the next begins."""

    start: int
    image_start: int
    image_size: int
    label: int


def index_rows(shard: IO[bytes], spans: Sequence[Span]) -> np.ndarray:
    """A shard's INDEX_ROWs. The last sample takes in the tar's end marker, so that every byte is checked."""
    rows = np.empty(len(spans), INDEX_ROW)
    for row, (start, *rest) in enumerate(spans):
        shard.seek(start)
        records = shard.read(spans[row + 1].start - start if row + 1 < len(spans) else -1)
        rows[row] = (start, len(records), zlib.crc32(records), *rest)
    return rows


def write_split(folder: str, name: str, parts: Sequence[tuple[Shard, np.ndarray]], shuffled: bool = True) -> Split:
    """Write a split's index from each shard's rows."""
    rows, file = np.concatenate([rows for _, rows in parts]), io.BytesIO()
    np.save(file, rows)
    index = f"{name}.index.npy"
    storage.write(storage.join(folder, index), file.getvalue())
    shards = tuple(shard for shard, _ in parts)
    return Split(shards=shards, index=index, index_crc32=zlib.crc32(rows.data), shuffled=shuffled)


def write_manifest(folder: str, manifest: Manifest) -> ShardSet:
    """The last step of making a set: a folder without a manifest is not one."""
    storage.write(storage.join(folder, MANIFEST), manifest.model_dump_json(indent=1))
    return ShardSet(folder)


def _read_manifest(location: str) -> Manifest:
    try:
        fields = json.loads(storage.read(location))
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
    except (ValueError, KeyError, TypeError, ValidationError):
        raise DataError(f"{location} is damaged, or is not a pacfno manifest; copy or shard the set again") from None
