"""One stream's shared memory: its plan, and a slot for each batch that is under way.

It is a file without a name, so nothing can be left behind, and on Linux the size of /dev/shm does not limit it.
The file is sparse, with slots far apart: a slot takes only the memory that is written, and needs no size in advance.
"""

import mmap
import os
import pickle
import resource
import tempfile
from itertools import accumulate
from typing import IO, Any

import numpy as np

from data_shards.errors import DataError

SLOTS = 128
FILE_BYTES = 1 << 43  # in equal spans: one for the plan, and one for each slot


def create() -> IO[bytes]:
    """On Linux the file lies in memory, and elsewhere in the page cache."""
    descriptor = os.memfd_create("loader-ring") if hasattr(os, "memfd_create") else None
    file = tempfile.TemporaryFile() if descriptor is None else os.fdopen(descriptor, "r+b")  # noqa: SIM115
    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    file.truncate(FILE_BYTES if limit == resource.RLIM_INFINITY else min(limit, FILE_BYTES))
    return file


def write_plan(file: IO[bytes], plan: Any) -> list[tuple[int, int]]:
    """Gives the byte ranges of its pickle and of its arrays, such as the index, of which all processes map one copy."""
    arrays: list[pickle.PickleBuffer] = []
    pickled, ranges = pickle.dumps(plan, protocol=5, buffer_callback=arrays.append), []
    for data in (memoryview(pickled), *(array.raw() for array in arrays)):
        start = file.seek(file.tell() + -file.tell() % 64)
        _span(file.fileno(), start + len(data))
        ranges.append((start, start + file.write(data)))
    file.flush()
    return ranges


def read_plan(descriptor: int, ranges: list[tuple[int, int]]) -> Any:
    memory = memoryview(mmap.mmap(descriptor, ranges[-1][1], access=mmap.ACCESS_READ))
    pickled, *arrays = (memory[start:stop] for start, stop in ranges)
    return pickle.loads(pickled, buffers=arrays)


def map_rows(
    descriptor: int, slot: int, batch_size: int, rows: range, row_bytes: dict[Any, int]
) -> dict[Any, np.ndarray]:
    """Some rows of each of a slot's blocks, to write to: uint8 (len(rows), row bytes)."""
    flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)  # one call, instead of a fault for every page
    blocks = {}
    for (key, size), offset in zip(row_bytes.items(), _offsets(descriptor, slot, batch_size, row_bytes), strict=True):
        start = offset + rows.start * size
        skipped = start % mmap.ALLOCATIONGRANULARITY
        memory = mmap.mmap(descriptor, skipped + len(rows) * size, flags, offset=start - skipped)
        blocks[key] = np.frombuffer(memory, np.uint8, offset=skipped).reshape(len(rows), size)
    return blocks


def read_blocks(descriptor: int, slot: int, blocks: dict[Any, np.ndarray]) -> None:
    """Copy a slot into `blocks`, each (batch size, row bytes). Other threads run meanwhile."""
    row_bytes = {key: block.shape[1] for key, block in blocks.items()}
    batch_size = max(map(len, blocks.values()), default=0)
    for block, offset in zip(blocks.values(), _offsets(descriptor, slot, batch_size, row_bytes), strict=True):
        for start in range(0, block.size, 1 << 30):  # one read gives at most 2 GB
            os.preadv(descriptor, [block.reshape(-1)[start : start + (1 << 30)].data], offset + start)


def _offsets(descriptor: int, slot: int, batch_size: int, row_bytes: dict[Any, int]) -> list[int]:
    *starts, end = accumulate((batch_size * size for size in row_bytes.values()), initial=0)
    offset = (1 + slot) * _span(descriptor, end)
    return [offset + start for start in starts]


def _span(descriptor: int, needed: int) -> int:
    span = os.fstat(descriptor).st_size // (1 + SLOTS)
    if needed > span:
        raise DataError(
            f"the loader needs {needed:,} bytes of shared memory in one piece, and may have {span:,}; "
            "raise `ulimit -f`, or use a smaller batch size or no loader processes"
        )
    return span
