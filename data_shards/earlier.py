"""Sets in formats 1 and 2, which runs of earlier releases trained on: how they were named, split and stored."""

import hashlib
import os

import numpy as np

from data_shards import copies, storage, voxels
from data_shards.images import SUFFIXES
from data_shards.manifest import MANIFEST, ShardSet
from data_shards.options import Request
from data_shards.order import hold_out
from data_shards.sources import foreign
from data_shards.sources.source import folder_of, suffix
from data_shards.sources.tree import Listing

WRITER_VERSION = 1
READ_SUFFIXES = SUFFIXES | voxels.SUFFIXES | {".txt", ".csv", ".mat", ".tar", ".gz"}
SHARD_FOLDERS = ("", "train/", "training/", "val/", "valid/", "validation/", "test/", "testing/")


def origins(listing: Listing, request: Request) -> list[str]:
    """What they had for the origin of this source as it is now: as a folder, or as others' shards."""
    files = hashlib.sha256()
    for path, (file, stamp) in listing.entries.items():
        if suffix(path) in READ_SUFFIXES or path.rpartition("/")[2].startswith("instances_"):
            files.update(os.fsencode("\0".join([file.location, *stamp.split("-", 1), ""])))
    places = {path: "" if listing.is_pattern else folder_of(path) for path in listing.entries if path.endswith(".tar")}
    paths = sorted(
        (path for path in places if places[path] in SHARD_FOLDERS), key=lambda path: SHARD_FOLDERS.index(places[path])
    )
    shards = [(file.location, stamp) for file, stamp in map(listing.entries.__getitem__, paths)]
    if shards and (names := foreign.class_list(shards[0][0])):
        shards.append((names, storage.stamp(names)))
    return [
        copies.hexdigest(WRITER_VERSION, content, request.short_side, request.seed, request.layout)
        for content in (files.hexdigest(), repr(shards))
    ]


def cached_copy(listing: Listing) -> ShardSet | None:
    """Their copy of a source that has not changed since."""
    old = {
        origin.request: own
        for own in copies.of_name(listing.location)
        if (origin := copies.read_origin(own)) and not origin.source
    }
    found = [old[origin] for origin in origins(listing, Request()) if origin in old] if old else []
    return ShardSet(found[0]) if found and MANIFEST in storage.sizes(found[0]) else None


def held_out(labels: np.ndarray, names: list[str]) -> np.ndarray:
    """A mask of the images that they held out of class folders: a seeded fifth of each class, by the files' order."""
    listed = np.array(sorted(range(len(names)), key=lambda at: names[at].split("/")))
    order, mask = listed[np.random.default_rng(0).permutation(len(labels))], np.empty(len(labels), dtype=bool)
    mask[order] = hold_out(labels[order], 0.2)
    return mask
