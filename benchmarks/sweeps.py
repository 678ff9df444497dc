"""What a sweep's trial costs beyond its steps: planning, validation, checkpoints and the model file."""

import csv
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.timing import heading, row
from cluster.config import recipes
from cluster.runs.folder import RunFolder
from data_shards.prepare import open_data

TRIALS = 12
# The demo in its default space. Four steps are the fewest that leave room for both rungs.
LENGTHS = {
    "2 steps, 1 validation": "--stage1.epochs 0.03 --stage2.epochs 0.03",
    "4 steps, up to 3 validations": "--stage1.epochs 0 --stage2.epochs 0.14",
}


def ended(folder: Path) -> list[dict[str, str]]:
    file = folder / "trials.csv"
    return list(csv.DictReader(file.read_text().splitlines())) if file.exists() else []


def step_seconds(folder: Path, trial: dict[str, str]) -> float:
    batch_size = recipes.configure("demo", {}).batch_size
    lines = RunFolder(str(folder / "trials" / trial["trial"].zfill(3))).metrics()
    return sum(batch_size / line["images_per_second"] for line in lines)


def cpu_seconds(command: psutil.Process) -> float:
    """Of the command and all of Ray's processes."""
    total = 0.0
    for process in (command, *command.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def measure(length: str) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as name:
        folder, began = Path(name), time.perf_counter()
        options = f"{length} --log_every 1 --trials {TRIALS}".split()
        words = [Path(sys.executable).with_name("pacfno"), "sweep", *options, "--out", name]
        marks: dict[int, tuple[float, float]] = {}  # trials ended -> seconds, and CPU seconds
        with psutil.Popen(words, stdout=subprocess.PIPE, text=True) as command:
            for line in command.stdout:
                if " at a time" in line:
                    at_once = int(line.partition(" at a time")[0].split()[-1])
                elif line.split()[1:2] in (["complete"], ["pruned"]):
                    marks[len(marks) + 1] = time.perf_counter() - began, cpu_seconds(command)
        if command.returncode or len(marks) < TRIALS or at_once > TRIALS / 3:
            raise RuntimeError(f"the sweep failed, or had too many cores for its {TRIALS} trials to reuse a worker")
        whole = time.perf_counter() - began
        # Each worker's first trial starts its processes.
        warm = [(float(own["seconds"]), step_seconds(folder, own)) for own in ended(folder)[at_once:]]
    beyond = [seconds - steps for seconds, steps in warm]
    first, last = at_once, TRIALS - at_once  # between these, every worker is warm and busy
    apart, cpu = ((late - early) / (last - first) for early, late in zip(marks[first], marks[last], strict=True))
    return {
        "From the command to the first trial's end": f"{marks[1][0]:.1f}",
        "A later trial's steps": f"{statistics.mean(steps for _, steps in warm):.2f}",
        "A later trial beyond its steps": f"{statistics.mean(beyond):.2f} ({min(beyond):.2f}–{max(beyond):.2f})",
        f"What one more trial adds to the sweep, {at_once} at a time": f"{apart:.2f}",
        "CPU time of all processes for each trial, with its steps": f"{cpu:.2f}",
        "From the last trial's end to the exit, with the comparison and the report": f"{whole - marks[TRIALS][0]:.1f}",
    }


def main() -> None:
    open_data("demo")
    columns = list(map(measure, LENGTHS.values()))
    heading(f"Seconds, in a sweep of {TRIALS} trials of the demo", *LENGTHS)
    for name in columns[0]:
        row(name, *(column[name] for column in columns))
