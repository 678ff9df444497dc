"""A step, a whole run and the loader, beside the bare compiled backbone. Each is a process of `benchmarks.gpu`."""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks.gpu_checks import ON_GPU, create_learner, settings
from benchmarks.handover import milliseconds_a_batch
from benchmarks.loading import IMAGENET
from benchmarks.photos import class_folders, repeated
from benchmarks.steps import BATCH, Step, random_batch
from benchmarks.timing import DEVICE, heading, in_turn, rate, row, speed_ratio
from cluster.config import recipes
from cluster.distributed.context import Context
from cluster.runs.identity import leased
from cluster.training import trainer
from cluster.training.plan import plan_training
from data_shards import ShardLoader
from data_shards.manifest import ShardSet
from data_shards.parallel import usable_cores
from data_shards.prepare import shard

CORES = usable_cores()
BARE, PACFNO, WAVECNETS = "ResNet-18", "PAC-FNO + ResNet-18", ("WaveCNet-18 `haar`", "WaveCNet-18 `ch2.2`")
PACFNO_TARGET, WAVECNET_TARGET, RUN_TARGET = 0.90, 0.75, 0.95
INTERVAL, INTERVALS = (48, 8) if ON_GPU else (4, 4)  # steps between a run's log lines, and lines in a stage


def steps_of(name: str, stage_number: int = 1, every_resolution: bool = False) -> dict[int, Step]:
    """Resolution -> the step that `pacfno train` takes, on a batch that is already on the device."""
    learner, stages = create_learner(name)
    stage = stages[stage_number - 1]
    learner.begin(stage)
    resolutions = stages[-1].resolutions if every_resolution else stage.resolutions
    return {r: partial(learner.step, stage.steps.start, random_batch(learner, r), r) for r in resolutions}


def verdict(ours: list[float], peer: list[float], target: float) -> str:
    ratio = statistics.median(theirs / own for own, theirs in zip(ours, peer, strict=True))
    return f"{target:.2f}×, {'met' if ratio >= target else 'missed'}"


def of_bare(images_per_second: float, folder: str) -> str:
    file = Path(folder, "bare")
    return f"{images_per_second / float(file.read_text()):.2f}×" if file.exists() else ""


def shards_in(folder: str) -> ShardSet:
    """320-px shards of the photos, made by whichever table comes first."""
    out = Path(folder, "shards")
    return (
        ShardSet(out) if out.exists() else shard(class_folders(Path(folder, "photos")), str(out), 320, progress=False)
    )


def step_table(folder: str) -> None:
    (bare,) = steps_of(BARE).values()
    fronts = steps_of(PACFNO, every_resolution=True)
    rivals = [(f"{PACFNO}, {resolution} px", step, PACFNO_TARGET) for resolution, step in fronts.items()]
    rivals += [(name, step, WAVECNET_TARGET) for name in WAVECNETS for step in steps_of(name).values()]
    heading(f"Step of {BATCH}", "img/s", "Of the bare backbone", "Target")
    alone = in_turn({BARE: bare})[BARE]
    Path(folder, "bare").write_text(str(BATCH / statistics.median(alone)))
    row(f"{BARE}, the bare backbone", rate(BATCH, alone), "", "")
    for name, step, target in rivals:
        ours, peer = in_turn({name: step, BARE: bare}).values()
        row(name, rate(BATCH, ours), speed_ratio(ours, peer), verdict(ours, peer, target))


def run_table(folder: str) -> None:
    """The trainer on shards, by the clock, between log lines that wait for neither compilation nor validation."""
    recipe, keys = settings(PACFNO)
    steps, logged = INTERVAL * INTERVALS, list[dict[str, Any]]()
    shards = repeated(shards_in(folder), 4 * steps * BATCH, f"{folder}/long")
    lengths = {f"stage{n}.{key}": value for n in (1, 2) for key, value in (("epochs", 1e-9), ("min_steps", steps))}
    keys |= lengths | {"data": shards.location, "out": f"{folder}/run", "log_every": INTERVAL, "holdout": 1e-3}
    plan = plan_training(recipes.configure(recipe, keys), shards, None, print)
    context = Context(
        device=DEVICE, cores=CORES, on_event=lambda event: logged.append(event | {"at": time.monotonic()})
    )
    with leased(plan.folder, plan.identity, print) as held:
        trainer.train(replace(plan, folder=held), context)
    columns = ("img/s", "Waiting for data", "Of the bare backbone", "Of its step in memory", "Target")
    heading(f"Whole run, {PACFNO}", *columns)
    for stage in plan.stages:
        first, *lines, _ = (line for line in logged if line["kind"] == "log" and line["stage"] == stage.number)
        whole = BATCH * (lines[-1]["step"] - first["step"]) / (lines[-1]["at"] - first["at"])
        times = in_turn({str(r): step for r, step in steps_of(PACFNO, stage.number).items()}, 3)
        in_memory = statistics.fmean(map(statistics.median, times.values()))
        row(
            f"Stage {stage.number}",
            f"{whole:,.1f}",
            f"{statistics.fmean(line['data_wait'] for line in lines):.0%}",
            of_bare(whole, folder),
            f"{whole * in_memory / BATCH:.2f}×",
            verdict([BATCH / whole], [in_memory], RUN_TARGET),
        )


def loader_table(folder: str) -> None:
    shards = repeated(shards_in(folder), IMAGENET, f"{folder}/longer")
    processes = max(Context(device=DEVICE, cores=CORES).loader_processes(None), 1)
    heading(f"Loader to {DEVICE.type}, {processes} processes", "img/s", "Of the bare backbone", "Training thread's CPU")
    with ShardLoader(shards, "train", BATCH, [224], workers=processes, device=DEVICE) as loader:
        spent, _ = milliseconds_a_batch(loader)
        batches = loader.stream(range(loader.steps))
        arrivals = [time.perf_counter() for _ in islice(batches, INTERVAL * INTERVALS)][INTERVAL:]
        batches.close()
    speed = BATCH * (len(arrivals) - 1) / (arrivals[-1] - arrivals[0])
    row("224 px, from 320-px shards", f"{speed:,.1f}", of_bare(speed, folder), f"{spent:.2f} ms a batch")


TABLES: dict[str, Callable[[str], None]] = {
    "the step table": step_table,
    "the whole run": run_table,
    "the loader table": loader_table,
}
