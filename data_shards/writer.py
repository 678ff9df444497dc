"""Writes a source as shards: in parallel, the same bytes for the same seed, and on from where it stopped."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from webdataset import TarWriter

from data_shards import storage, voxels
from data_shards.errors import DataError
from data_shards.images import storable
from data_shards.manifest import (
    FORMAT_VERSION,
    INDEX_ROW,
    Kind,
    Manifest,
    Shard,
    ShardSet,
    Span,
    index_rows,
    write_manifest,
    write_split,
)
from data_shards.parallel import in_parallel
from data_shards.sources.coco import Scene
from data_shards.sources.source import Item, Source, refuse_unusable

MOST_PER_SHARD = 2048  # about 220 MB of ImageNet
RECEIPT = ".receipt"  # beside a finished shard, until the manifest is written
TAR_BLOCK = 512


class _Job(NamedTuple):
    folder: str
    split: str
    name: str
    first_key: int
    items: list[Item]
    kind: Kind
    short_side: int | None
    done: bool


def write_shards(
    source: Source, folder: str, short_side: int | None = None, seed: int = 0, skip_bad: bool = False
) -> ShardSet:
    """Fill `folder`, which is empty or holds an interrupted attempt at the same set."""
    storage.remove_unfinished(folder)
    jobs = list(_plan(source, folder, short_side, seed))
    parts: dict[str, list[tuple[Shard, np.ndarray]]] = {split: [] for split in source.splits}
    bad: dict[str, str] = {}
    for job, (rows, size, skipped) in zip(jobs, in_parallel(_write_shard, jobs, "Sharding"), strict=True):
        parts[job.split].append((Shard(path=job.name, count=len(rows), size=size), rows))
        bad |= skipped
    bad = dict(sorted(bad.items()))
    refuse_unusable(bad, skip_bad)
    splits = {name: write_split(folder, name, shards) for name, shards in parts.items()}
    if empty := [name for name, split in splits.items() if not split.count]:
        raise DataError(f"no sample of the {empty[0]} split is usable")
    manifest = Manifest(
        format_version=1 if source.kind == "images" else FORMAT_VERSION,
        kind=source.kind,
        classes=source.classes,
        splits=splits,
        generated=source.generated,
        cropped=source.cropped,
        short_side=short_side,
        skipped=bad,
    )
    shard_set = write_manifest(folder, manifest)
    for job in jobs:
        storage.remove(storage.join(folder, job.name + RECEIPT))
    return shard_set


def discard_attempt(folder: str) -> None:
    """Delete the files of an unfinished set, and no others."""
    for name in storage.sizes(folder):
        if re.fullmatch(rf".+-\d{{6}}\.tar({RECEIPT})?|.+\.index\.npy", name):
            storage.remove(storage.join(folder, name))


def _plan(source: Source, folder: str, short_side: int | None, seed: int) -> Iterator[_Job]:
    present = storage.sizes(folder)
    for split, items in source.splits.items():
        order = np.random.default_rng(seed).permutation(len(items))
        # Small sets get several shards too, or one core would write them.
        length = min(max(-(-len(items) // 16), 64), MOST_PER_SHARD)
        for number, first in enumerate(range(0, len(items), length)):
            name = f"{split}-{number:06d}.tar"
            chosen = [items[position] for position in order[first : first + length]]
            done = name in present and name + RECEIPT in present
            yield _Job(folder, split, name, first, chosen, source.kind, short_side if split == "train" else None, done)


def _write_shard(job: _Job) -> tuple[np.ndarray, int, dict[str, str]]:
    """Gives the shard's index rows, its size, and its unusable images with the reasons."""
    location = storage.join(job.folder, job.name)
    if job.done:
        receipt = json.loads(storage.read(location + RECEIPT))
        return np.array(list(map(tuple, receipt["rows"])), INDEX_ROW), receipt["size"], receipt["bad"]
    spans, bad = [], {}
    with storage.writing(location) as file:
        with TarWriter(file, user="", group="", encoder=False, compress=False, mtime=0) as tar:
            for key, item in enumerate(job.items, job.first_key):
                try:
                    files = _files(item, job.kind, job.short_side)
                except DataError as error:
                    bad[_printable(item.name)] = _printable(str(error))
                    continue
                # Files are written in the order of their names. A label takes a header and a block.
                start, content = (3 if "cls" in files else 1) * TAR_BLOCK, files.get("jpg") or files["npz"]
                spans.append(Span(tar.tarstream.offset, start, len(content), item.label))
                tar.write({"__key__": f"{key:09d}", **files})
        size, rows = file.tell(), index_rows(file, spans)
    storage.write(location + RECEIPT, json.dumps({"rows": rows.tolist(), "size": size, "bad": bad}))
    return rows, size, bad


def _files(item: Item, kind: Kind, short_side: int | None) -> dict[str, bytes]:
    """A sample's files, by their suffixes."""
    if kind == "voxels":
        return {"cls": b"%d" % item.label, "npz": voxels.encode(voxels.voxelise(item.read(), item.name))}
    image = storable(item.read(), short_side)
    return (
        {"jpg": image, "json": item.annotation}
        if isinstance(item, Scene)
        else {"cls": b"%d" % item.label, "jpg": image}
    )


def _printable(text: str) -> str:
    """File names need not be valid Unicode, but JSON and terminals want that."""
    return text.encode(errors="backslashreplace").decode()
