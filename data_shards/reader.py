"""Positions in, checked samples out. Neighbours are read together, and reads run ahead of their use."""

import tarfile
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from data_shards import storage
from data_shards.cache import NodeCache
from data_shards.errors import DataError
from data_shards.manifest import ShardSet

IN_USE_BYTES = 192 << 20  # reads shrink so that one for each lane fits in this
DECODED_BYTES = 300_000  # of which this much, for each lane, is left for its views in two batches
AHEAD_BYTES = 48 << 20
LONGEST_READ_BYTES = 8 << 20
READS_AHEAD = 64


class Sample(NamedTuple):
    position: int
    label: int
    image: memoryview  # or a voxel grid
    rest: memoryview  # its tar records from the image's end on

    @property
    def annotation(self) -> bytes:
        """The file that follows the image."""
        header = -len(self.image) % tarfile.BLOCKSIZE
        start = header + tarfile.BLOCKSIZE
        size = tarfile.TarInfo.frombuf(bytes(self.rest[header:start]), "utf-8", "strict").size
        return bytes(self.rest[start : start + size])


class Run(NamedTuple):
    """Consecutive samples of one shard, which one lane uses at consecutive steps."""

    lane: int
    first: int
    length: int


class SplitReader:
    def __init__(self, shard_set: ShardSet, name: str, cache_bytes: int = 0) -> None:
        self.split, self.index = shard_set.split(name), shard_set.index(name)
        self.locations = [shard_set.locate(shard.path) for shard in self.split.shards]
        self.shard_ends = np.cumsum([shard.count for shard in self.split.shards])
        self.sample_bytes = max(1, sum(shard.size for shard in self.split.shards) // len(self.index))
        self.remote = storage.is_remote(self.locations[0])
        self.cache = NodeCache(shard_set, cache_bytes) if cache_bytes and self.remote else None

    def locate(self, position: int) -> str:
        """The shard that holds a sample."""
        return self.locations[np.searchsorted(self.shard_ends, position, side="right")]

    def steps(self, windows: Iterable[np.ndarray], lanes: int) -> Iterator[list[Sample]]:
        """The samples of each row of each (steps, lanes) array of positions."""
        runs = (run for window in windows for run in self.runs(window))
        loaded = self._read_ahead(runs, max(lanes, READS_AHEAD))
        queues: list[deque[Sample]] = [deque() for _ in range(lanes)]
        empty = lanes
        for lane, samples in loaded:  # runs come in the order in which they fall due
            queues[lane].extend(samples)
            empty -= 1
            while not empty:
                yield [queue.popleft() for queue in queues]
                empty = sum(not queue for queue in queues)

    def runs(self, window: np.ndarray) -> Iterator[Run]:
        """The reads that cover a (steps, lanes) array of positions, in order of their first step."""
        steps, lanes = window.shape
        longest = max(1, min(IN_USE_BYTES // lanes - DECODED_BYTES, LONGEST_READ_BYTES) // self.sample_bytes)
        shards = np.searchsorted(self.shard_ends, window, side="right")
        begins = np.ones(window.shape, dtype=bool)
        begins[1:] = (window[1:] != window[:-1] + 1) | (shards[1:] != shards[:-1])
        numbers = np.arange(steps)[:, None]
        begins = (numbers - np.maximum.accumulate(numbers * begins)) % longest == 0
        # Taken lane by lane, a run ends where the next begins.
        flat = np.flatnonzero(begins.T)
        lengths = np.zeros(steps * lanes, dtype=int)
        lengths[flat] = np.diff(flat, append=steps * lanes)
        lengths = lengths.reshape(lanes, steps).T
        return map(Run, np.nonzero(begins)[1].tolist(), window[begins].tolist(), lengths[begins].tolist())

    def _read_ahead(self, runs: Iterable[Run], ahead: int) -> Iterator[tuple[int, list[Sample]]]:
        pool = ThreadPoolExecutor(READS_AHEAD if self.remote else 4, thread_name_prefix="shard-reader")
        pending: deque[Future[tuple[int, list[Sample]]]] = deque()
        samples_ahead = 0
        try:
            for run in runs:
                pending.append(pool.submit(self._load, run))
                samples_ahead += run.length
                while len(pending) > ahead or samples_ahead * self.sample_bytes > AHEAD_BYTES:
                    lane, samples = pending.popleft().result()
                    samples_ahead -= len(samples)
                    yield lane, samples
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

    def _load(self, run: Run) -> tuple[int, list[Sample]]:
        rows = self.index[run.first : run.first + run.length].tolist()
        location = self.locate(run.first)
        start, size = rows[0][0], rows[-1][0] + rows[-1][1] - rows[0][0]
        if self.cache:
            if samples := _checked(self.cache.read(location, start, size), run.first, rows):
                return run.lane, samples
            self.cache.forget(location, start, size)  # the damage may be the cache's own
        if samples := _checked(storage.read(location, start, size), run.first, rows):
            return run.lane, samples
        raise DataError(
            f"the shard {location} is damaged between bytes {start} and {start + size}; copy or shard the set again"
        )


def _checked(data: bytes, first: int, rows: list[tuple[int, ...]]) -> list[Sample] | None:
    view, samples = memoryview(data), []
    for position, (start, size, crc32, image_start, image_size, label) in enumerate(rows, first):
        records = view[start - rows[0][0] :][:size]
        if len(records) != size or zlib.crc32(records) != crc32:
            return None
        end = image_start + image_size
        samples.append(Sample(position, label, records[image_start:end], records[end:]))
    return samples
