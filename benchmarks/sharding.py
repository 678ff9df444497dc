"""Sharding, checks included, beside decoding the same files once on the same cores."""

import os
import shutil
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
from PIL import Image

from benchmarks.photos import class_folders
from benchmarks.timing import heading, in_turn, rate, row, speed_ratio
from data_shards import writer  # noqa: F401 (imported now, so that the first timing is like the rest)
from data_shards.parallel import usable_cores
from data_shards.prepare import shard


def decode(file: Path) -> None:
    Image.open(file).load()


def decode_all(files: list[Path]) -> None:
    with ProcessPoolExecutor(usable_cores()) as pool:
        list(pool.map(decode, files, chunksize=64))


def peak_megabytes(source: str, out: str) -> float:
    """The most that this process and its workers hold together, shared pages counted once."""
    work, me, peak = threading.Thread(target=shard, args=(source, out)), psutil.Process(), 0
    work.start()
    while work.is_alive():
        with suppress(psutil.Error):
            peak = max(peak, sum(process.memory_full_info().pss for process in (me, *me.children())))
        work.join(0.2)
    return peak / 1e6


def main() -> None:
    heading("Sharding original JPEGs", "img/s", "Of decoding them once with Pillow", "Peak memory, all processes")
    for copies in (3, 39):
        with tempfile.TemporaryDirectory() as folder:
            source = class_folders(Path(folder, "source"), copies)
            files, outs = list(Path(source).rglob("*.jpg")), (f"{folder}/{number}" for number in range(9))
            peak = peak_megabytes(source, next(outs))
            os.sync()  # or the source, just written, is flushed while the shards are
            shutil.rmtree(f"{folder}/0")
            times = in_turn(
                {"ours": lambda s=source, o=outs: shard(s, next(o)), "decode": partial(decode_all, files)}, 3, False
            )
            row(
                f"{len(files):,} images",
                rate(len(files), times["ours"]),
                speed_ratio(*times.values()),
                f"{peak:.0f} MB",
            )
