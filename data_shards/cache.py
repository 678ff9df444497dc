"""A node's copy of shards that lie on S3, filled chunk by chunk as they are read.

Every epoch reads in a new order, so evicting a chunk for another gains nothing. The cache therefore
keeps a fixed part of the set, the first that fits the limit, and processes need not coordinate.
"""

import os
import shutil
import threading
from contextlib import suppress
from pathlib import Path

from data_shards import storage
from data_shards.errors import DataError, MissingFile
from data_shards.manifest import ShardSet

CHUNK_BYTES = 2 << 20

_fetching = [threading.Lock() for _ in range(257)]  # so that a process's threads fetch a chunk once


def _renew_locks() -> None:
    """A lock that another thread held during a fork would never be released in the child."""
    _fetching[:] = [threading.Lock() for _ in _fetching]


os.register_at_fork(after_in_child=_renew_locks)


class NodeCache:
    def __init__(self, shard_set: ShardSet, limit_bytes: int) -> None:
        root = storage.node_folder("shard-chunks")
        self.folder = root / shard_set.identity
        self.shards: dict[str, tuple[int, int]] = {}  # location -> (number, bytes kept)
        room = limit_bytes
        splits = shard_set.manifest.splits.values()
        for path, size in {shard.path: shard.size for split in splits for shard in split.shards}.items():
            kept = size if size <= room else room - room % CHUNK_BYTES
            self.shards[shard_set.locate(path)] = (len(self.shards), kept)
            room -= kept
        self._make_room(root, room)

    def read(self, location: str, start: int, size: int) -> bytes:
        if start + size > self.shards[location][1]:
            return storage.read(location, start, size)
        return b"".join(self._part(location, chunk, start, start + size) for chunk in _chunks(start, size))

    def forget(self, location: str, start: int, size: int) -> None:
        for chunk in _chunks(start, size):
            storage.remove(self._file(location, chunk))

    def _file(self, location: str, chunk: int) -> str:
        return str(self.folder / f"{self.shards[location][0]}-{chunk}")

    def _part(self, location: str, chunk: int, start: int, stop: int) -> bytes:
        file, offset = self._file(location, chunk), chunk * CHUNK_BYTES
        start, stop = max(start - offset, 0), min(stop - offset, CHUNK_BYTES)
        with _fetching[hash(file) % len(_fetching)]:
            try:
                return storage.read(file, start, stop - start)
            except MissingFile:
                data = storage.read(location, offset, CHUNK_BYTES)
                with suppress(DataError):  # a full disk makes the cache useless, but need not end a run
                    storage.write(file, data)
                return data[start:stop]

    def _make_room(self, root: Path, room: int) -> None:
        """Keep the most recently used other sets that fit in `room`, and this set's chunks within its part."""
        self.folder.mkdir(parents=True, exist_ok=True)
        self.folder.touch()
        kept = dict(self.shards.values())
        with suppress(FileNotFoundError):  # the node's other ranks are doing the same
            for file in self.folder.glob("[0-9]*-*"):
                number, chunk = map(int, file.name.split("-"))
                if chunk * CHUNK_BYTES >= kept.get(number, 0):
                    file.unlink(missing_ok=True)
            for other in sorted(root.iterdir(), key=lambda folder: -folder.stat().st_mtime):
                if other != self.folder:
                    room -= sum(file.stat().st_size for file in other.iterdir())
                    if room < 0:
                        shutil.rmtree(other, ignore_errors=True)


def _chunks(start: int, size: int) -> range:
    return range(start // CHUNK_BYTES, (start + size - 1) // CHUNK_BYTES + 1)
