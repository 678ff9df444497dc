"""Sharded copies of sources, under PACFNO_STORAGE. When a source changes they go, unless a run holds them."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from data_shards import storage
from data_shards.errors import DataError, MissingFile
from data_shards.manifest import MANIFEST, ShardSet

ORIGIN = "origin.txt"
HOLD = ".held-"  # starts the name of a file in a copy, which names a file of the run that needs it


class Origin(NamedTuple):
    """Digests by which a set, or an attempt at one, is known again. Formats 1 and 2 have only the first."""

    request: str  # of all that decides the set
    source: str = ""  # of the source's location
    files: str = ""  # of its files' names, sizes and times


def read_origin(folder: str) -> Origin | None:
    with suppress(MissingFile):
        return Origin(*storage.read(storage.join(folder, ORIGIN), 0, 1024).decode(errors="replace").split("\n")[:3])
    return None


def write_origin(folder: str, origin: Origin) -> None:
    storage.write(storage.join(folder, ORIGIN), "\n".join(origin))


def hexdigest(*parts: object) -> str:
    return hashlib.sha256(os.fsencode(repr(parts))).hexdigest()


def folder_for(source: str, request: str) -> str:
    return storage.home("shards", f"{_name(source)}-{request[:12]}")


def of_name(source: str) -> list[str]:
    """The copies of any source with this one's last name."""
    home = storage.home("shards")
    return [storage.join(home, own) for own in storage.folders(home) if own.rpartition("-")[0] == _name(source)]


@contextmanager
def held(shards: ShardSet, holder: str) -> Iterator[None]:
    """Keep a copy until the block has once run to its end, or the file `holder` is deleted."""
    is_copy = shards.location.rpartition("/")[0] == storage.absolute(storage.home("shards"))
    file = storage.join(shards.location, HOLD + hexdigest(holder)[:16])
    with suppress(DataError):  # a cache that cannot be written to is not pruned from here either
        if is_copy:
            storage.write(file, os.fsencode(holder))
    yield
    with suppress(DataError):
        if is_copy:
            storage.remove(file)


def prune(source: str, current: Origin) -> Iterator[str]:
    """Delete the copies of a source's earlier states. Gives a line on each that is kept."""
    for folder in of_name(source):
        origin = read_origin(folder)
        if origin is None or origin.source != current.source or origin.files == current.files:
            continue
        if holder := next(_holders(folder), None):
            yield f"Kept the earlier copy {folder}: give it as --data to finish {holder.rpartition('/')[0]}."
        else:
            _delete(folder)


def _name(source: str) -> str:
    return "".join(c for c in source.rpartition("/")[2] if c.isascii() and (c.isalnum() or c == "-"))[:40]


def _holders(folder: str) -> Iterator[str]:
    for name in storage.sizes(folder):
        if name.startswith(HOLD):
            holder = os.fsdecode(storage.read(storage.join(folder, name)))
            try:
                storage.stamp(holder)
            except MissingFile:
                continue
            except DataError:  # it cannot be looked at from here, and may well be there
                pass
            yield holder


def _delete(folder: str) -> None:
    """The manifest goes first and the origin last, so that an interrupted deletion is finished the next time."""
    for name in sorted(storage.sizes(folder), key=lambda name: (name != MANIFEST, name == ORIGIN)):
        storage.remove(storage.join(folder, name))
    if not storage.is_remote(folder):
        with suppress(OSError):
            Path(folder).rmdir()
