"""What a batch costs the process that receives it, in CPU time. The training thread's target is at most 2 ms."""

import tempfile
import time

import torch

from benchmarks.loading import IMAGENET
from benchmarks.photos import photo_shards, repeated
from benchmarks.timing import DEVICE, heading, row
from data_shards import LoaderPool, ShardLoader

PROCESSES, BATCH_SIZES = 16, (16, 32, 128, 256)
WARM_UP, STEPS = 4, 24


def milliseconds_a_batch(loader: ShardLoader) -> tuple[float, float]:
    """Of the consuming thread, which also frees each batch, and of its whole process."""
    batches = loader.stream(range(loader.steps))
    for _ in range(WARM_UP):
        next(batches)
    thread, process = time.thread_time(), time.process_time()
    for _ in range(STEPS):
        next(batches)
    return (time.thread_time() - thread) * 1e3 / STEPS, (time.process_time() - process) * 1e3 / STEPS


def main() -> None:
    torch.set_num_threads(1)
    heading(f"Hand-over to {DEVICE.type}, {PROCESSES} processes, 224 px", "Training thread's CPU", "Its process's CPU")
    with photo_shards(320) as shards, tempfile.TemporaryDirectory() as folder, LoaderPool(PROCESSES) as pool:
        long = repeated(shards, IMAGENET, folder)
        for size in BATCH_SIZES:
            loader = ShardLoader(long, "train", size, [224], workers=pool, device=DEVICE)
            row(f"A batch of {size}", *(f"{spent:.2f} ms" for spent in milliseconds_a_batch(loader)))
