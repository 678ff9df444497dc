"""Writes a source as shards: in parallel, the same bytes for the same seed, and on from where it stopped."""

import json
import tarfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from webdataset import TarWriter

from data_shards import indexing, leaks, storage, voxels
from data_shards.errors import DataError, TransientError, UnknownWhiteLevel
from data_shards.images import Picture, storable
from data_shards.indexing import Part, Span
from data_shards.manifest import INDEX_ROW, NO_LABEL, SOURCE_ROW, Kind, Manifest, ShardSet, write_manifest
from data_shards.options import Request
from data_shards.parallel import in_parallel
from data_shards.sources.source import Item, Source, printable, refuse_unusable

MOST_PER_SHARD = 2048  # about 220 MB of ImageNet
RECEIPT = ".receipt"  # beside a finished shard, until the manifest is written


class _Job(NamedTuple):
    """Items for one shard or, with `hold_out`, for a training shard and a validation shard."""

    folder: str
    split: str
    number: int
    first_key: int
    items: list[Item]
    kind: Kind
    request: Request
    hold_out: bool
    done: bool = False

    def shard(self, split: str) -> str:
        return f"{split}-{self.number:06d}.tar"

    @property
    def receipt(self) -> str:
        return self.shard(self.split) + RECEIPT


class _Sample(NamedTuple):
    files: dict[str, bytes]  # by their suffixes
    suffix: str  # of the image or the grid
    width: int
    height: int


def write_shards(source: Source, folder: str, request: Request, progress: bool = True) -> ShardSet:
    """Fill `folder`, which is empty or holds an interrupted attempt at the same set."""
    storage.remove_unfinished(folder)
    jobs = list(_plan(source, folder, request))
    splits: dict[str, list[Part]] = {split: [] for split in source.splits}
    bad: dict[str, str] = {}
    for parts, unusable in in_parallel(_write_job, jobs, "Sharding" if progress else None):
        for split, part in parts.items():
            splits.setdefault(split, []).append(part)
        bad |= unusable
    skipped = refuse_unusable(bad, request.skip_bad)
    if source.validation == "held out" and "val" in splits and not splits["train"]:
        del splits["train"]  # the one or two images that there are fell to validation
    if empty := [name for name, parts in splits.items() if not parts]:
        raise DataError(f"no sample of the {empty[0]} split is usable")
    for job in jobs:  # before any shard changes under its receipt
        storage.remove(storage.join(folder, job.receipt))
    dropped = indexing.drop_repeats(splits, partial(_rewrite, folder))
    manifest = Manifest(
        kind=source.kind,
        classes=source.classes,
        splits={
            name: indexing.write_split(folder, name, parts, not source.streamed or indexing.looks_shuffled(parts))
            for name, parts in splits.items()
        },
        generated=source.generated,
        cropped=source.cropped,
        short_side=request.short_side,
        skipped=skipped,
        layout=source.layout,
        labels_from=source.labels_from,
        options=request.options.recorded(),
        validation=source.validation,
        unused=source.unused,
        dropped=dropped,
    )
    return write_manifest(folder, manifest)


def _plan(source: Source, folder: str, request: Request) -> Iterator[_Job]:
    present = storage.sizes(folder)
    for split, items in source.splits.items():
        order = (
            np.arange(len(items)) if source.streamed else np.random.default_rng(request.seed).permutation(len(items))
        )
        for number, (first, end) in enumerate(pairwise(_edges(items, source.streamed))):
            chosen = [items[position] for position in order[first:end]]
            job = _Job(folder, split, number, first, chosen, source.kind, request, source.validation == "held out")
            yield job._replace(done=job.receipt in present)


def _edges(items: list[Item], streamed: bool) -> list[int]:
    """Where each shard begins, and the last ends. Small sets get several too, or one core would write them."""
    length = min(max(-(-len(items) // 16), 64), MOST_PER_SHARD)
    edges = [0]
    while (edge := edges[-1] + length) < len(items):
        # Two shards that share a row group would both decode it.
        near = range(edge, min(edge + length, len(items))) if streamed else ()
        edges.append(next((at for at in near if getattr(items[at].content, "row", 0) == 0), edge))
    return [*edges, len(items)]


def _write_job(job: _Job) -> tuple[dict[str, Part], dict[str, str]]:
    """Gives what was written for each split, and the unusable images with the reasons."""
    receipt = storage.join(job.folder, job.receipt)
    if job.done:
        written, bad = json.loads(storage.read(receipt))
        parts = {split: _from_json(*fields) for split, fields in written.items()}
        if storage.sizes(job.folder).keys() >= {part.path for part in parts.values()}:
            return parts, bad
    parts, bad = _write_items(job)
    storage.write(receipt, json.dumps([parts, bad], default=np.ndarray.tolist))
    return parts, bad


def _from_json(path: str, size: int, rows: list[list[int]], sources: list[list[int]], names: list[str]) -> Part:
    return Part(
        path, size, np.array(list(map(tuple, rows)), INDEX_ROW), np.array(list(map(tuple, sources)), SOURCE_ROW), names
    )


def _write_items(job: _Job) -> tuple[dict[str, Part], dict[str, str]]:
    shards: dict[str, _OpenShard] = {}
    bad = {}
    with ExitStack() as files:
        for key, item in enumerate(job.items, job.first_key):
            try:
                content = item.content.read()
                digest, group = leaks.digest(content), leaks.group_digest(item.group)
                split = "val" if job.hold_out and leaks.held_out(digest, group, job.request.seed) else job.split
                sample = _sample(item, content, job, job.request.short_side if split == "train" else None)
            except UnknownWhiteLevel as error:  # it concerns the whole set, so --skip_bad is no cure
                raise UnknownWhiteLevel(f"{printable(item.name)}: {error}") from None
            except TransientError:
                raise
            except DataError as error:
                bad[printable(item.name)] = printable(str(error))
                continue
            if split not in shards:
                shards[split] = _OpenShard(files, job.folder, job.shard(split))
            shards[split].add(key, item, sample, digest, group)
        return {split: shard.finish() for split, shard in shards.items()}, bad


class _OpenShard:
    def __init__(self, files: ExitStack, folder: str, name: str) -> None:
        self.name, self.file = name, files.enter_context(storage.writing(storage.join(folder, name)))
        self.tar = files.enter_context(TarWriter(self.file, user="", group="", encoder=False, compress=False, mtime=0))
        self.spans: list[Span] = []

    def add(self, key: int, item: Item, sample: _Sample, digest: int, group: int) -> None:
        # Files are written in the order of their names. A label takes a header and a block.
        start = (3 if "cls" in sample.files else 1) * tarfile.BLOCKSIZE
        place = (self.tar.tarstream.offset, start, len(sample.files[sample.suffix]))
        self.spans.append(Span(*place, item.label, item.name, digest, group, sample.width, sample.height))
        self.tar.write({"__key__": f"{key:09d}", **sample.files})

    def finish(self) -> Part:
        self.tar.close()
        return indexing.index_shard(self.name, self.file, self.spans)


def _sample(item: Item, content: bytes, job: _Job, short_side: int | None) -> _Sample:
    label = {} if item.label == NO_LABEL else {"cls": b"%d" % item.label}
    if job.kind == "voxels":
        return _Sample(label | {"npz": voxels.encode(voxels.voxelise(content, item.name))}, "npz", *[voxels.SIDE] * 2)
    picture = Picture(content, job.request.options.white_level, strict=True)
    if job.kind == "boxes":
        stated, label = json.loads(item.annotation), {"json": item.annotation}
        if (picture.width, picture.height) != (stated["width"], stated["height"]):
            raise DataError(
                f"upright it is {picture.width}×{picture.height}, but its boxes are for "
                f"{stated['width']}×{stated['height']}"
            )
    # Readers look for the boxes after the image, where "json" would not come after "png".
    image, suffix = storable(picture, short_side, lossless=job.kind == "images")
    return _Sample(label | {suffix: image}, suffix, picture.width, picture.height)


def _rewrite(folder: str, part: Part, kept: np.ndarray) -> Part:
    """Take samples out of the tar itself, since other programs read it without the index."""
    location, part = storage.join(folder, part.path), part.only(kept)
    with storage.fetched(location) as path, path.open("rb") as old, storage.writing(location) as new:
        starts = []
        for start, size in part.rows[["start", "size"]].tolist():
            starts.append(new.tell())
            old.seek(start)
            new.write(old.read(size))
        if not kept[-1]:  # the last sample's range held the end marker
            new.write(bytes(2 * tarfile.BLOCKSIZE))
        part.rows["start"] = starts
        return part._replace(size=new.tell())
