"""Sharding, checks included: class folders beside decoding them once, and other layouts beside class folders."""

import multiprocessing
import os
import resource
import shutil
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from benchmarks.photos import class_folders
from benchmarks.timing import heading, in_turn, rate, row, speed_ratio
from data_shards import writer  # noqa: F401 (imported now, so that the first timing is like the rest)
from data_shards.parallel import START_METHOD, usable_cores
from data_shards.prepare import shard

COPIES = (1, 19)  # of the photos for training, beside one for validation: ten times as many in all
ROW_GROUP = 100  # as Hugging Face writes images
ROUNDS = 3
PROCESSES = multiprocessing.get_context(START_METHOD)


def decode(file: Path) -> None:
    Image.open(file).load()


def decode_all(files: list[Path]) -> None:
    with ProcessPoolExecutor(usable_cores(), PROCESSES) as pool:
        list(pool.map(decode, files, chunksize=64))


def layouts(root: Path, copies: int) -> dict[str, str]:
    """The same images in each layout."""
    folders = Path(class_folders(root / "folders", copies))
    for file in list(folders.glob("*/*/*[13579].jpg")):  # half of them keeps the whole run short
        file.unlink()
    (root / "table/images").mkdir(parents=True)
    (root / "parquet").mkdir()
    for split in ("train", "val"):
        files = sorted(folders.glob(f"{split}/*/*.jpg"))
        for file in files:
            (root / f"table/images/{split}_{file.name}").hardlink_to(file)
        lines = "".join(f"{split}_{file.stem},{file.parent.name}\n" for file in files)
        (root / f"table/{split}.csv").write_text("id,label\n" + lines)
        write_parquet(files, root / f"parquet/{split}-00000-of-00001.parquet")
    archive = shutil.make_archive(str(root / "photos"), "zip", folders)
    return {"Class folders": str(folders), "Table": f"{root}/table", "Zip": archive, "Parquet": f"{root}/parquet"}


def write_parquet(files: list[Path], path: Path) -> None:
    schema = pa.schema({"image": pa.struct({"bytes": pa.binary(), "path": pa.string()}), "label": pa.string()})
    with pq.ParquetWriter(path, schema) as parquet:
        for first in range(0, len(files), ROW_GROUP):
            rows = [
                {"image": {"bytes": file.read_bytes(), "path": file.name}, "label": file.parent.name}
                for file in files[first : first + ROW_GROUP]
            ]
            parquet.write_table(pa.Table.from_pylist(rows, schema))


def peak_megabytes(source: str, out: str) -> float:
    """The most that this process and its workers hold together, shared pages counted once."""
    work, me, peak = threading.Thread(target=shard, args=(source, out)), psutil.Process(), 0
    work.start()
    while work.is_alive():
        with suppress(psutil.Error):
            peak = max(peak, sum(process.memory_full_info().pss for process in (me, *me.children())))
        work.join(0.1)
    shutil.rmtree(out)
    return peak / 1e6


def cpu_seconds() -> float:
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def shard_once(source: str, out: str, cpu: list[float]) -> None:
    began = cpu_seconds()
    shard(source, out)
    cpu.append(cpu_seconds() - began)
    shutil.rmtree(out)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        with ProcessPoolExecutor(1, PROCESSES) as maker:  # so that this process's memory stays as it is
            small, large = maker.map(layouts, (Path(folder, str(copies)) for copies in COPIES), COPIES)
        os.sync()  # or the sources, just written, are flushed while the shards are
        out, files = f"{folder}/out", list(Path(large["Class folders"]).rglob("*.jpg"))
        peaks = {name: [peak_megabytes(sources[name], out) for sources in (small, large)] for name in large}
        cpu: dict[str, list[float]] = {name: [] for name in large}
        rivals = {name: partial(shard_once, source, out, cpu[name]) for name, source in large.items()}
        times = in_turn(rivals | {"decode": partial(decode_all, files)}, ROUNDS, False)
    heading(
        f"Sharding {len(files):,} original JPEGs",
        "img/s",
        "Of decoding them once with Pillow",
        "Time, of class folders'",
        "CPU time, of class folders'",
        "Peak memory, all processes, at a tenth and at all",
    )
    for name, (tenth, whole) in peaks.items():
        row(
            name,
            rate(len(files), times[name]),
            speed_ratio(times[name], times["decode"]),
            speed_ratio(times["Class folders"], times[name]),
            speed_ratio(cpu["Class folders"], cpu[name]),
            f"{tenth:.0f} MB, {whole:.0f} MB",
        )
