"""The stream at ImageNet's size and ten times that: time to a batch, memory, and what each of 256 ranks reads."""

import tempfile
import time
from itertools import islice

import numpy as np
import psutil

from benchmarks.loading import IMAGENET
from benchmarks.photos import photo_shards, repeated
from benchmarks.timing import heading, row
from data_shards import ShardLoader
from data_shards.order import EpochOrder, share
from data_shards.reader import SplitReader

BATCH, RANKS = 256, 256


def seconds_to_batch(location: str, last: bool) -> float:
    began = time.perf_counter()
    loader = ShardLoader(location, "train", BATCH, [224], workers=1)
    batches = loader.epoch(3, start_step=(loader.steps - 1) * last)
    next(batches)
    return time.perf_counter() - began


def private_megabytes(location: str) -> float:
    """The most that one loader process, which has every lane, holds alone, with the slot that it is writing."""
    with ShardLoader(location, "train", BATCH, [224], workers=1) as loader:
        batches = islice(loader.epoch(0), 20)
        return max(psutil.Process(*loader.pool.pids).memory_full_info().uss for _ in batches) / 1e6


def shares_read(reader: SplitReader, batch: int) -> tuple[np.ndarray, float]:
    """Each rank's bytes in an epoch over its fair share, and the mean megabytes of a read."""
    order, ends = EpochOrder(len(reader.index), batch, 0, 0), np.cumsum(reader.index["size"], dtype=np.int64)
    totals, reads = np.zeros(RANKS), 0
    for rank in range(RANKS):
        runs = np.array(list(reader.runs(order.positions(range(order.steps), share(range(batch), rank, RANKS)))))
        first, last = runs[:, 1], runs[:, 1] + runs[:, 2] - 1
        totals[rank], reads = (ends[last] - ends[first] + reader.index["size"][first]).sum(), reads + len(runs)
    return totals / (ends[-1] / RANKS), totals.sum() / reads / 1e6


def main() -> None:
    heading(
        "Samples",
        "First batch",
        "Resuming at the last step",
        "A loader process",
        f"Each of {RANKS} ranks reads, of its share",
        "Mean read",
    )
    with photo_shards() as shards:
        for count in (IMAGENET, 10 * IMAGENET):
            with tempfile.TemporaryDirectory() as folder:
                shares, read = shares_read(SplitReader(repeated(shards, count, folder), "train"), 4 * RANKS)
                times = (f"{seconds_to_batch(folder, last):.1f} s" for last in (False, True))
                row(
                    f"{count / 1e6:.2f} M",
                    *times,
                    f"{private_megabytes(folder):.0f} MB",
                    f"{shares.min():.1%}–{shares.max():.1%}",
                    f"{read:.1f} MB",
                )
