"""`pacfno train` itself: how soon it takes a step, and its rate from then on."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from signal import SIGINT

from benchmarks import steps
from benchmarks.photos import photo_shards
from benchmarks.timing import heading, in_turn, row
from cluster.runs.folder import RunFolder
from data_shards.prepare import open_data

TRAIN = (sys.executable, "-m", "cluster.train", "--log_every", "1")
RESOLUTIONS = (32, 64, 128, 224)
WARM_UP, TIMED = 4, 32  # steps


@contextmanager
def running(*words: str) -> Iterator[Callable[[Callable[[], object]], float]]:
    """Gives a function that waits for a condition, and then tells the seconds since the command began."""
    began = time.perf_counter()

    def when(condition: Callable[[], object]) -> float:
        while not condition():
            if process.poll() is not None:
                raise RuntimeError(f"{words} ended early")
            time.sleep(0.05)
        return time.perf_counter() - began

    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield when
        finally:
            process.send_signal(SIGINT)


def start_up(folder: str) -> dict[str, float]:
    seconds = {}
    for name, workers in (("`pacfno train --workers 1`", "1"), ("`pacfno train`, on 2 workers", "2")):
        with running(*TRAIN, "--workers", workers, "--out", f"{folder}/{workers}") as when:
            seconds[name] = when(RunFolder(f"{folder}/{workers}").metrics)
    with running(sys.executable, "-m", "benchmarks.empty_ray_train", f"{folder}/began") as when:
        return seconds | {"An empty Ray Train script, on 2 workers": when(Path(folder, "began").exists)}


def steady_rate(data: str, folder: str, batch: int) -> float:
    """The ImageNet recipe's stage 2, with a checkpoint among the steps that are timed."""
    keys = "--recipe pacfno-resnet18 --model.pretrained false --stage1.epochs 0 --holdout 0.01"
    more = f"--batch_size {batch} --checkpoint.every_steps {TIMED} --log_every {WARM_UP}"
    with running(*TRAIN, *keys.split(), *more.split(), "--data", data, "--out", folder) as when:
        first, last = (when(lambda n=n: len(RunFolder(folder).metrics()) >= n) for n in (1, 1 + TIMED // WARM_UP))
    return TIMED * batch / (last - first)


def main() -> None:
    open_data("demo")
    with tempfile.TemporaryDirectory() as folder, photo_shards() as shards:
        rounds = [start_up(f"{folder}/{number}") for number in range(3)]
        heading("The demo, from the command to its first logged step", "Seconds")
        for name in rounds[0]:
            times = [own[name] for own in rounds]
            row(name, f"{statistics.median(times):.1f} ({min(times):.1f}–{max(times):.1f})")
        batch = 2 * steps.BATCH
        whole = steady_rate(shards.location, f"{folder}/steady", batch)
    alone = in_turn({str(r): steps.ours(r, batch, stage=2, front="pacfno") for r in RESOLUTIONS}, 2)
    in_memory = batch / statistics.fmean(seconds for own in alone.values() for seconds in own)
    heading("Steady state, PAC-FNO + ResNet-18", "img/s", "Of the same steps on tensors in memory")
    row("`pacfno train`", f"{whole:.1f}", f"{whole / in_memory:.2f}×")
