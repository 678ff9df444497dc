"""What per-image results cost, the raw ONNX file beside `predict`, and each generated corruption.

All is timed by CPU time, on one thread.
"""

import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image

import pacfno
from benchmarks.photos import photos
from benchmarks.timing import heading, row
from cluster.distributed.context import Context
from cluster.runs.folder import RunFolder
from cluster.runs.predictions import PredictionLog, Spool
from cluster.runs.recording import Recorder
from cluster.runs.results import make_row
from cluster.tasks.accuracy import Accuracy
from cluster.tasks.classification import native_view
from data_shards import corruptions
from data_shards.batches import Batch
from data_shards.fast_corruptions import FAST
from data_shards.images import Picture
from data_shards.manifest import SOURCE_ROW, Names
from data_shards.parallel import START_METHOD
from data_shards.sources.imagenet_c import CORRUPTIONS, SEVERITIES
from data_shards.views import as_tensor, centre_view
from pacfno.config import ModelConfig
from pacfno.export import export_raw
from pacfno.model import Classifier
from pacfno.preprocessing import Preprocessing

CLASSES = tuple(f"n{number:08d}" for number in range(1000))
FILES = 120


def cpu_seconds(work: Callable[[], object], rounds: int = 1) -> float:
    def once() -> float:
        began = time.process_time()
        work()
        return time.process_time() - began

    return statistics.median(once() for _ in range(rounds))


class Listing:
    """The names and sizes of a split that is too large to make, held as a shard set holds them."""

    kind = "images"

    def __init__(self, count: int) -> None:
        text = "".join(f"val/ILSVRC2012_val_{number:08d}.JPEG\n" for number in range(count)).encode()
        self.rows = np.zeros(count, SOURCE_ROW)
        self.rows["name_end"] = np.arange(1, count + 1) * (len(text) // count)
        self.rows["width"] = self.rows["height"] = np.arange(count) % 500 + 20
        self.names = Names(np.frombuffer(text, np.uint8), self.rows["name_end"])

    def files(self, split: str) -> Names:
        return self.names

    def sources(self, split: str) -> np.ndarray:
        return self.rows


def keep_results(listing: Listing, rows: int, batch_size: int, folder: str) -> None:
    """All that an evaluation does with a model's logits: scoring, analysis and predictions.csv."""
    logits, count = torch.randn(batch_size, len(CLASSES)), len(listing.rows)
    with Spool() as spool, closing(PredictionLog(CLASSES)) as log:
        scorers, recorder = [Accuracy(Context(), spool) for _ in range(rows)], Recorder(log, CLASSES)
        for first in range(0, count, batch_size):
            positions = torch.arange(first, min(first + batch_size, count))
            for scorer in scorers:
                scorer.add(logits[: len(positions)], Batch({}, positions % len(CLASSES), positions))
        for number, scorer in enumerate(scorers):
            score = scorer.score()
            recorder.add(make_row("model", number, score), score.outcomes, listing, "val", analysed=not number)
        log.publish(RunFolder(folder))


@torch.no_grad()
def per_image_results(folder: str) -> None:
    model, images = Classifier(ModelConfig(front="resize"), CLASSES).eval(), torch.rand(8, 3, 224, 224)
    model(images)
    forward = cpu_seconds(partial(model, images), 5) / len(images)
    heading("Scoring and keeping per-image results, 1,000 classes", "µs a view", "Of ResNet-18's forward pass")
    for batch_size in (8, 128):
        seconds = cpu_seconds(partial(keep_results, Listing(20_000), 2, batch_size, folder)) / 40_000
        row(f"Batch {batch_size}", f"{seconds * 1e6:.1f}", f"{seconds / forward:.2%}")


def added_memory(count: int, rows: int, folder: str) -> int:
    """The most bytes by which this process grows."""
    listing, process, sizes = Listing(count), psutil.Process(), []
    keep_results(Listing(1000), rows, 128, folder)  # libraries load on first use
    before = process.memory_info().rss
    with ThreadPoolExecutor(1) as pool:
        work = pool.submit(keep_results, listing, rows, 128, folder)
        while not wait([work], 0.005).done:
            sizes.append(process.memory_info().rss)
        work.result()
    return max(max(sizes) - before, 0)


def memory(folder: str) -> None:
    heading("Images × rows", "Added memory (MB)", "predictions.csv (MB)")
    for count, rows in ((50_000, 2), (500_000, 2)):
        with multiprocessing.get_context(START_METHOD).Pool(1) as pool:  # so that neither uses what the other has freed
            added = pool.apply(added_memory, (count, rows, folder))
        row(f"{count:,} × {rows}", f"{added / 1e6:.0f}", f"{Path(folder, 'predictions.csv').stat().st_size / 1e6:.0f}")


def small_files(folder: str) -> list[Path]:
    """Traffic signs from PACFNO_TEST_DATA, or else photos reduced to their sizes."""
    if data := os.environ.get("PACFNO_TEST_DATA"):
        return sorted(Path(data, "gtsrb/Test").glob("*.png"))[:FILES]
    files = [Path(folder, f"{number}.png") for number in range(FILES)]
    for number, (file, photo) in enumerate(zip(files, photos(), strict=False)):
        Image.fromarray(Picture(photo).pixels()).resize((26 + number % 50, 25 + number % 50)).save(file)
    return files


def raw_file(folder: str) -> None:
    import onnxruntime

    model, files = Classifier(ModelConfig(), CLASSES[:4]).eval(), small_files(folder)
    model.preprocessing = Preprocessing(small="crop")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(export_raw(model, native_view(model).of)[0], options)

    def run_onnx(files: list[Path]) -> None:
        for file in files:
            session.run(None, {"images": np.array(Image.open(file).convert("RGB"))[None]})

    heading("PAC-FNO + ResNet-18 at 224 px, from small files", "Images/s")
    for name, work in {
        "`predict`": partial(pacfno.predict, model),
        "The raw ONNX file, one at a time": run_onnx,
    }.items():
        work(files[:8])
        row(name, f"{len(files) / cpu_seconds(partial(work, files)):.1f}")


def generated_corruptions() -> None:
    crop = centre_view(as_tensor(Picture(photos()[0]).pixels()), corruptions.CROP).permute(1, 2, 0).contiguous().numpy()

    def milliseconds(corrupt: Callable[[int], object]) -> float:
        corrupt(1)  # the library compiles one of them
        return 1e3 * statistics.fmean(cpu_seconds(partial(corrupt, own), 3) for own in SEVERITIES)

    heading("Corruption at 224 px, mean of the severities", "ms", "The library's own")
    times = {}
    for name in CORRUPTIONS:
        ours = milliseconds(partial(corruptions.corrupted, crop, name, seed=0, position=0))
        times[name] = ours, milliseconds(partial(corruptions.library()[name], Image.fromarray(crop)))
        if name in FAST:
            row(name, *(f"{own:.1f}" for own in times[name]))
    row(f"The mean of all {len(times)}", *(f"{mean:.1f}" for mean in np.mean(list(times.values()), axis=0)))


def main() -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        memory(folder)
        per_image_results(folder)
        raw_file(folder)
    generated_corruptions()
