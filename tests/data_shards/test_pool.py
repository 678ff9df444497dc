"""Loader processes: their life, their failures, and what they hand over."""

import gc
import multiprocessing
import os
import resource
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import psutil
import pytest
import torch

from data_shards import DataError, LoaderPool, ShardLoader, plans, pool, prepare, reader, ring, streams
from data_shards.errors import TransientError
from tests.making import foreign_shards, scenes
from tests.processes import ROOT, Command, wait_until


def plain(batches):
    return [
        (batch.indices.tolist(), batch.targets.tolist(), {r: view.tolist() for r, view in batch.views.items()})
        for batch in batches
    ]


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def needs(step):
    return [4 + step % 5]


@pytest.fixture(scope="module")
def shared():
    with LoaderPool(3) as processes:
        yield processes


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(pool, "TICK_SECONDS", 0.05)
    monkeypatch.setattr(pool, "SILENT_TICKS", 20)


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_every_start_method_gives_the_same_batches(shards, method):
    expected = plain(ShardLoader(shards, "train", 8, [8]).epoch(1, 2, needs))
    with LoaderPool(1, method) as processes:
        os.kill(processes.pids[0], signal.SIGINT if method != "forkserver" else 0)  # while it is still starting
        loader = ShardLoader(shards, "train", 8, [8], workers=processes)
        assert plain(loader.epoch(1, 2, lambda step: needs(step))) == expected


@pytest.mark.parametrize("batch_size", [1, 2, 8])
def test_a_stream_is_the_epochs_joined(shards, shared, batch_size):
    alone = ShardLoader(shards, "train", batch_size, [8], holdout=0.25)
    length = alone.steps
    epochs = [b for e in range(4) for b in plain(alone.epoch(e, needs=lambda step, e=e: needs(e * length + step)))]
    steps = range(length - 1, 3 * length + 2)
    for loader in (alone, ShardLoader(shards, "train", batch_size, [8], workers=shared, holdout=0.25)):
        assert plain(list(loader.stream(steps, needs))) == epochs[steps.start : steps.stop]  # kept, so not overwritten
        assert not list(loader.stream(range(5, 5)))


def test_a_stream_asks_lazily_and_reads_nothing_past_its_end(shards, shared, monkeypatch):
    asked = []
    next(ShardLoader(shards, "train", 8, [8], workers=shared).stream(range(10**9), lambda s: asked.append(s) or [8]))
    assert plans.BATCHES_AHEAD <= len(asked) < 20
    loader, loaded, load = ShardLoader(shards, "train", 8, [8]), [], reader.SplitReader._load
    monkeypatch.setattr(reader.SplitReader, "_load", lambda self, run: loaded.append(run.length) or load(self, run))
    assert len(list(loader.stream(range(4, 8)))) == 4 and sum(loaded) == 32


def test_a_suspended_stream_goes_on_after_others(shards, shared):
    def run(workers):
        training, validation = (ShardLoader(shards, split, 8, [8], workers=workers) for split in ("train", "val"))
        stream = training.stream(range(20))
        seen = plain(islice(stream, 5))
        assert sorted(i for batch in validation.epoch() for i in batch.indices.tolist()) == list(range(21))
        next(validation.epoch())
        seen += plain(training.stream(range(2, 5))) + plain(islice(training.stream(range(9)), 2))
        validation.close()
        return seen + plain(stream)

    pids = shared.pids
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(run, shared).result() == run(0)
    assert shared.pids == pids


def test_evaluation_takes_a_batch_from_each_processs_part_in_turn(shards, shared):
    batches = ShardLoader(shards, "val", 5, [8], workers=shared).epoch()
    assert [(b.indices[0], len(b.indices)) for b in batches] == [(0, 5), (7, 5), (14, 5), (5, 2), (12, 2), (19, 2)]
    (whole,) = ShardLoader(shards, "val", 21, [8]).epoch()
    with ShardLoader(shards, "val", 21, [8], workers=2) as loader:  # each batch is divided between the processes
        assert torch.equal(torch.cat([batch.views[8] for batch in loader.epoch()]), whole.views[8])


def test_a_small_batch_uses_every_process_and_splits_no_read(tmp_path):
    foreign_shards(tmp_path, (3,), split="val")
    shards = prepare.open_data(str(foreign_shards(tmp_path, (600,), lambda n: hash((n, 1)) % 9)))
    plan = plans.TrainingPlan(ShardLoader(shards, "train", 2, [4]).dataset, 2, range(2), range(300))
    loaded, load = [], plan.dataset.reader._load
    plan.dataset.reader._load = lambda run: loaded.append(run) or load(run)
    list(plan.rows(0, 1))
    alone = len(loaded)
    counts = [sum(len(rows.samples) for rows in plan.rows(process, 6)) for process in range(6)]
    assert sum(counts) == 600 and min(counts) > 70 and len(loaded) <= 2 * alone < 200


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_shared_memory_is_bounded_and_not_in_dev_shm(shards, shared, monkeypatch):
    files, create, before = [], ring.create, set(Path("/dev/shm").iterdir())
    monkeypatch.setattr(ring, "create", lambda: files.append(create()) or files[-1])
    monkeypatch.setattr(streams, "RING_BYTES", 1 << 20)
    loader = ShardLoader(shards, "train", 8, [8, 100], workers=shared)
    for _ in loader.stream(range(30), lambda step: [100 if step else 8]):
        status = os.fstat(files[0].fileno())
        assert status.st_blocks * 512 < 1.05 * (1 << 20) and status.st_dev != Path("/dev/shm").stat().st_dev
    assert status.st_blocks * 512 > 900_000 and files[0].closed
    ours = {Path(m.path) for pid in shared.pids for m in psutil.Process(pid).memory_maps()}
    assert not ours & (set(Path("/dev/shm").iterdir()) - before)


def test_a_limit_on_file_sizes_is_kept_or_named(shards, shared):
    before, loader = resource.getrlimit(resource.RLIMIT_FSIZE), ShardLoader(shards, "train", 8, [8], workers=shared)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**8, before[1]))
    try:
        assert plain(loader.epoch(0)) == plain(ShardLoader(shards, "train", 8, [8]).epoch(0))
        with pytest.raises(DataError, match="ulimit -f"):
            next(loader.epoch(0, needs=lambda step: [224]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
DEVICES = [
    "cpu",
    "meta",
    pytest.param("cuda", marks=[pytest.mark.cuda, NEEDS_GPU]),
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("pooled", [False, True])
def test_batches_arrive_on_the_device(shards, shared, tmp_path, device, pooled):
    def check(got, expected):
        assert (got.device.type, got.dtype, got.shape) == (device, expected.dtype, expected.shape)
        assert got.stride() == expected.stride()
        assert device == "meta" or torch.equal(got.cpu(), expected)

    def pairs(shard_set):
        moved = ShardLoader(shard_set, "train", 4, [16], workers=shared if pooled else 0, device=torch.device(device))
        return zip(moved.stream(range(14)), ShardLoader(shard_set, "train", 4, [16]).stream(range(14)), strict=True)

    for got, expected in pairs(shards):
        check(got.views[16], expected.views[16])
        check(got.targets, expected.targets)
        assert torch.equal(got.indices, expected.indices)
    for got, expected in pairs(prepare.shard(str(scenes(tmp_path / "a", train=8, val=2)), str(tmp_path / "b"))):
        for row in range(4):
            check(got.views[16][row], expected.views[16][row])
            assert torch.equal(got.targets[row]["boxes"], expected.targets[row]["boxes"])


@pytest.mark.cuda
@NEEDS_GPU
def test_a_freed_batch_is_not_overwritten_while_the_gpu_is_behind(shards, shared):
    sums = []
    for batch in ShardLoader(shards, "train", 8, [64], workers=shared, device=torch.device("cuda")).stream(range(30)):
        torch.cuda._sleep(20_000_000)
        sums.append(batch.views[64].sum())
    assert sums == [batch.views[64].sum().item() for batch in ShardLoader(shards, "train", 8, [64]).stream(range(30))]


@pytest.mark.parametrize(
    ("number", "cause"), [(signal.SIGKILL, "killed by signal 9"), (signal.SIGSTOP, "stopped answ")]
)
@pytest.mark.parametrize("midway", [False, True])
def test_a_lost_process_is_named_and_a_closed_pool_starts_anew(shards, impatient, number, cause, midway):
    with ShardLoader(shards, "train", 8, [8], workers=2) as loader:
        expected, stream = plain(loader.epoch(0)), loader.stream(range(1000))
        list(islice(stream, midway))
        pids = loader.pool.pids
        os.kill(pids[1], number)
        with pytest.raises(TransientError, match=rf"^loader process 1 \(pid {pids[1]}\) [^\n]*{cause}[^\n]*$"):
            list(stream)
        loader.close()
        assert all(map(gone, pids)) and plain(loader.epoch(0)) == expected


def slow_viewer(picture, position):
    time.sleep(2 * (position == 0))
    return {"threads": torch.full((1, 1, 1), torch.get_num_threads(), dtype=torch.uint8)}


def test_slow_work_is_waited_for_and_endless_work_is_not(shards, impatient, monkeypatch):
    with ShardLoader(shards, "val", 21, [8], workers=1) as loader:
        (batch,) = loader.viewed(slow_viewer)
        assert batch.views["threads"].flatten().tolist() == [1] * 21
        monkeypatch.setattr(pool, "STUCK_TICKS", 4)
        with pytest.raises(TransientError, match="stopped answering"):
            list(loader.viewed(slow_viewer))


def buggy_viewer(picture, position):
    return {}["absent"]


def refusing_viewer(picture, position):
    raise DataError("it is upside down")


def test_errors_keep_their_type_and_the_pool_lives_on(shards, shared):
    loader = ShardLoader(shards, "val", 4, [8], workers=shared)
    with pytest.raises(KeyError) as raised:
        list(loader.viewed(buggy_viewer))
    assert "in buggy_viewer" in raised.value.__notes__[0]
    with pytest.raises(DataError, match=r"^sample 0, in \S+, is unusable: it is upside down$"):
        list(loader.viewed(refusing_viewer))
    with pytest.raises(ZeroDivisionError):
        list(ShardLoader(shards, "train", 8, [8], workers=shared).epoch(0, needs=lambda step: [8 // (3 - step)]))
    assert sum(len(batch.indices) for batch in loader.epoch()) == 21


def test_a_loaders_processes_outlast_epochs_and_signals_and_end_with_it(shards):
    threads = set(threading.enumerate())
    loader = ShardLoader(shards, "train", 8, [8], workers=2)
    expected, pids = plain(loader.epoch(0)), loader.pool.pids
    os.kill(pids[0], signal.SIGINT)
    os.kill(pids[1], signal.SIGTERM)
    assert plain(loader.epoch(0)) == expected and loader.pool.pids == pids
    stream = loader.stream(range(100))
    next(stream)
    gc.disable()
    try:
        del loader, stream
        assert all(map(gone, pids))
    finally:
        gc.enable()
    wait_until(lambda: set(threading.enumerate()) <= threads, "the loader's threads to end", 10)


PROGRAM = """
import sys, time, torch
from data_shards import LoaderPool, ShardLoader
torch.set_num_threads(2)
torch.ones(1 << 20).sum()  # OpenMP's threads exist before the fork
pool = LoaderPool(2, sys.argv[2])
stream = ShardLoader(sys.argv[1], "train", 8, [256], workers=pool).stream(range(1000))
next(stream)
print("pids", *pool.pids, flush=True)
time.sleep(float(sys.argv[3]))
"""


@pytest.mark.parametrize(
    ("method", "killed"),
    [
        ("fork", False),
        ("fork", True),
        *(pytest.param(m, True, marks=pytest.mark.slow) for m in ("forkserver", "spawn")),
    ],
)
def test_processes_end_with_their_parent(shards, method, killed):
    with Command(sys.executable, "-c", PROGRAM, shards.location, method, 600 * killed, cwd=ROOT) as program:
        program.until(lambda: "pids" in program.output and program.output.endswith("\n"), "a batch")
        pids = list(map(int, program.output.split("pids")[1].split()))
        if killed:
            program.process.kill()
        assert program.finish(60) == -9 * killed
        wait_until(lambda: all(map(gone, pids)), "the loader processes to end", 20)
        assert "Traceback" not in program.output


def test_a_script_needs_no_main_guard(colours, tmp_path):
    (script := tmp_path / "script.py").write_text(
        "from data_shards import ShardLoader, prepare\n"
        "print('began')\n"
        f"shards = prepare.shard({str(colours)!r}, {str(tmp_path / 'shards')!r})\n"
        "print(sum(len(batch.targets) for batch in ShardLoader(shards, 'train', 8, [8], workers=2).epoch()), 'seen')\n"
    )
    with Command(sys.executable, str(script), cwd=ROOT) as program:
        assert program.finish(60) == 0 and program.output.count("began") == 1 and "48 seen" in program.output
