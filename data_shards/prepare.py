"""From what a user names to a shard set: an existing one, or one made from a source."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from data_shards import storage
from data_shards.errors import DataError
from data_shards.manifest import FORMAT, MANIFEST, Kind, ShardSet
from data_shards.sources import demo, foreign, layouts
from data_shards.sources.source import Source, fingerprint

ORIGIN = "origin.txt"  # a digest of the source and the options, by which an attempt is known again
WRITER_VERSION = 1  # raise it when the same source would be written otherwise, so that cached sets are made anew


class _Found(NamedTuple):
    """A source whose layout is known."""

    location: str
    layout: str
    shards: list[str]  # others' WebDataset shards, if that is what it is

    def origin(self, short_side: int | None = None, seed: int = 0, asked_layout: str | None = None) -> str:
        if self.layout == demo.NAME:
            content = demo.VERSION
        else:
            content = foreign.fingerprint(self.shards) if self.shards else fingerprint(Path(self.location))
        return hashlib.sha256(repr((WRITER_VERSION, content, short_side, seed, asked_layout)).encode()).hexdigest()

    def read(self, seed: int) -> Source:
        return demo.read() if self.layout == demo.NAME else layouts.read(Path(self.location), self.layout, seed)


def open_data(data: str, announce: Callable[[str], None] = lambda message: None) -> ShardSet:
    """`data` is a shard set, "demo", or a source, which is sharded into the cache unless it is there."""
    location = _locate(data)
    if location != demo.NAME and _is_shard_set(location):
        return ShardSet(location)
    found = _find(location)
    origin = found.origin()
    name = "".join(c for c in location.rpartition("/")[2] if c.isascii() and (c.isalnum() or c == "-"))[:40]
    out = storage.home("shards", f"{name}-{origin[:12]}")
    if MANIFEST not in storage.sizes(out):
        announce(f"Preparing {data} in {out}, once.")
    return _make(found, out, origin)


def shard(
    source: str,
    out: str,
    short_side: int | None = None,
    seed: int = 0,
    skip_bad: bool = False,
    layout: str | None = None,
) -> ShardSet:
    """Write `source` as a shard set in `out`. Others' WebDataset shards are indexed, not copied."""
    location, out = _locate(source), storage.absolute(out)
    if location != demo.NAME and _is_shard_set(location):
        raise DataError(f"{location} is a shard set already; pass it to --data, or copy the folder")
    if out == location or out.startswith(location + "/"):
        raise DataError(f"{out} lies inside the source, which is never changed; choose a folder outside it")
    found = _find(location, layout)
    if found.shards and short_side:
        raise DataError("WebDataset shards are indexed where they lie, so --short_side cannot shrink them")
    return _make(found, out, found.origin(short_side, seed, layout), short_side, seed, skip_bad)


def _locate(data: str) -> str:
    return data if data == demo.NAME else storage.absolute(data)


def _is_shard_set(location: str) -> bool:
    names = storage.sizes(location)
    if ORIGIN in names and MANIFEST not in names and any(name.endswith(".tar") for name in names):
        raise DataError(f"the shard set in {location} is unfinished; run the same `pacfno shard` command again")
    # A source may hold a manifest.json of its own.
    ours = MANIFEST in names and FORMAT.encode() in storage.read(storage.join(location, MANIFEST))
    return ours or (MANIFEST in names and any(name.endswith(".index.npy") for name in names))


def _find(location: str, layout: str | None = None) -> _Found:
    if location == demo.NAME:
        return _Found(location, demo.NAME, [])
    is_folder = not storage.is_remote(location) and Path(location).is_dir()
    layout = layouts.recognise(Path(location), layout) if is_folder else foreign.LAYOUT
    return _Found(location, layout, foreign.find_shards(location) if layout == foreign.LAYOUT else [])


def _make(
    found: _Found, out: str, origin: str, short_side: int | None = None, seed: int = 0, skip_bad: bool = False
) -> ShardSet:
    # Two runs that start together on the same new data take turns. The system frees the lock of a dead process.
    with FileLock(storage.node_folder("locks") / hashlib.sha256(os.fsencode(out)).hexdigest()[:16]):
        present = {name for name in storage.sizes(out) if not name.startswith(".")}
        same = ORIGIN in present and storage.read(storage.join(out, ORIGIN)).decode() == origin
        if MANIFEST in present and same:
            return ShardSet(out)
        if MANIFEST in present or (present and ORIGIN not in present):
            raise DataError(
                f"{out} holds another shard set or other files, which are never overwritten; choose a new folder"
            )
        # webdataset imports torch, which finding a finished set can do without.
        from data_shards import writer

        source = None if found.shards else found.read(seed)
        if not same:
            writer.discard_attempt(out)
            storage.write(storage.join(out, ORIGIN), origin)
        if source is None:
            return foreign.index_shards(found.shards, out, seed, skip_bad)
        return writer.write_shards(source, out, short_side, seed, skip_bad)


def data_kind(data: str) -> Kind:
    """What `open_data` would give, found without sharding anything."""
    location = _locate(data)
    if location != demo.NAME and _is_shard_set(location):
        return ShardSet(location).kind
    kinds: dict[str, Kind] = {"modelnet": "voxels", "coco": "boxes"}
    return kinds.get(_find(location).layout, "images")
