"""What a sweep's trial costs beyond its steps: planning, three validations, checkpoints and the model file."""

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
# The demo's default space, with the fewest steps that leave room for both rungs.
BRIEF = ("--stage1.epochs", "0", "--stage2.epochs", "0.14", "--log_every", "1")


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


def main() -> None:
    open_data("demo")
    with tempfile.TemporaryDirectory() as name:
        folder, began = Path(name), time.perf_counter()
        words = [Path(sys.executable).with_name("pacfno"), "sweep", *BRIEF, "--trials", str(TRIALS), "--out", name]
        marks: dict[int, tuple[float, float]] = {}  # trials ended -> seconds, and CPU seconds
        with psutil.Popen(words, stdout=subprocess.PIPE, text=True) as command:
            for line in command.stdout:
                if " at a time" in line:
                    at_once = int(line.partition(" at a time")[0].split()[-1])
                elif line.split()[1:2] in (["complete"], ["pruned"]):
                    marks[len(marks) + 1] = time.perf_counter() - began, cpu_seconds(command)
        if command.returncode or len(marks) < TRIALS or at_once > TRIALS / 3:
            raise RuntimeError(f"the sweep failed, or ran too many of its {TRIALS} trials at once to reuse a worker")
        whole = time.perf_counter() - began
        # Each worker's first trial starts its processes.
        warm = [(float(own["seconds"]), step_seconds(folder, own)) for own in ended(folder)[at_once:]]
    overheads = [seconds - steps for seconds, steps in warm]
    first, last = at_once, TRIALS - at_once  # between these, every worker is warm and busy
    cpu = (marks[last][1] - marks[first][1]) / (last - first)
    heading(f"A sweep of the demo, {TRIALS} trials of 4 steps, {at_once} at a time", "Seconds")
    row("From the command to the first trial's end", f"{marks[1][0]:.1f}")
    row("A later trial's steps", f"{statistics.mean(steps for _, steps in warm):.2f}")
    row(
        "A later trial beyond its steps",
        f"{statistics.mean(overheads):.2f} ({min(overheads):.2f}–{max(overheads):.2f})",
    )
    row(
        "CPU time of all processes for each trial, with its steps",
        f"{cpu:.2f}",
    )
    row("From the last trial's end to the exit, with the comparison and the report", f"{whole - marks[TRIALS][0]:.1f}")
