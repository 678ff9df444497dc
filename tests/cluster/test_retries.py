"""Which failures are tried again, and how a run is stopped. Here there is one worker, and no Ray."""

import os
import signal
import threading

import pytest
import torch

import pacfno
from cluster.distributed import retries, signals
from cluster.distributed.job import Job
from cluster.distributed.launcher import launch
from cluster.distributed.retries import WorkerLost
from cluster.errors import Interrupted, RunError
from cluster.runs.folder import RunFolder
from data_shards import prepare
from data_shards.errors import DataError, Unreachable
from tests.faulty_s3 import Proxy
from tests.making import TINY, options, tiny_run
from tests.processes import BIN, Command, run


@pytest.fixture(autouse=True)
def brief_pauses(monkeypatch):
    monkeypatch.setattr(retries, "MAX_PAUSE_SECONDS", 0)


def attempts(error, budget, sends=("start",), succeed_at=99):
    """How many attempts a job gets that sends these events and raises `error`, and how it ends."""
    made = []

    def function(context):
        made.append(context)
        for kind in sends:
            context.send(kind, **({"step": len(made)} if kind == "log" else {}))
        if len(made) < succeed_at:
            raise error

    try:
        launch(Job(function, retries=budget), 1, "cpu", 1, print)
    except Exception as ending:
        return len(made), f"{type(ending).__name__}: {ending}"
    return len(made), None


@pytest.mark.parametrize(
    ("error", "sends", "count", "ending"),
    [
        (DataError("Connection reset"), ["start"], 1, "DataError: Connection reset"),
        (torch.OutOfMemoryError(), ["start"], 1, "RunError: a worker ran out of memory"),
        (Unreachable("down"), ["start"], 6, "RunError: the workers failed and no retry is left (down)"),
        (Unreachable("down"), [], 6, "RunError: the workers failed and no retry is left (down)"),
        (WorkerLost("gone"), ["start"], 6, "RunError: the workers failed and no retry is left (gone)"),
        (WorkerLost("no module"), [], 3, "RunError: the workers failed to start 3 times (no module)"),
        (TypeError("scale_factor"), ["start"], 3, "TypeError: scale_factor"),
        (TypeError("scale_factor"), ["start", "log"], 6, "TypeError: scale_factor"),
    ],
)
def test_failures_are_told_apart_by_their_types(error, sends, count, ending):
    made, ended = attempts(error, 5, sends)
    assert made == count and ended.startswith(ending)


def test_retries_come_back_with_progress():
    assert attempts(WorkerLost(), 1, ["start", "saved"], succeed_at=9) == (9, None)
    assert attempts(WorkerLost(), 0, ["start", "saved"], succeed_at=9)[0] == 1


def test_a_run_outlasts_an_s3_outage_within_its_retries(colours, bucket, s3_server, endpoint, tmp_path, monkeypatch):
    data = prepare.shard(str(colours), f"{bucket}/set")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    keys = TINY | {"data": data.location, "workers": 1, "loader.cache_gb": 0, "stage2.epochs": 0}
    down = iter([True, True])
    with Proxy(s3_server, lambda number: 503 if number % 40 == 1 and next(down, False) else None) as proxy:
        endpoint(proxy.url)
        survivor = pacfno.train("demo", **keys, out=tmp_path / "a", retries=2)
        assert proxy.faults == [503, 503]
        proxy.fault = lambda number: 503
        with pytest.raises(RunError, match=r"no retry is left \(S3 failed on"):
            pacfno.train("demo", **keys, out=tmp_path / "b", retries=4)
    endpoint(s3_server)
    unbroken = tiny_run(data, tmp_path / "c", **keys).folder.location
    torch.testing.assert_close(pacfno.load(survivor).state_dict(), pacfno.load(unbroken).state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("sent", "grace"), [([signal.SIGINT, signal.SIGINT], 99), ([signal.SIGTERM, signal.SIGTERM], 0.2)]
)
def test_work_that_does_not_stop_ends_at_a_second_ctrl_c_or_at_the_deadline(monkeypatch, sent, grace):
    def deaf(context):
        for number in sent:
            assert context.stop_requested() == bool(seen)
            seen.append(number)
            signal.raise_signal(number)
        seen.append("went on")
        threading.Event().wait(60)

    seen, before = [], signal.getsignal(signal.SIGTERM)
    monkeypatch.setattr(signals, "GRACE_SECONDS", grace)
    with pytest.raises(Interrupted) as interrupt:
        launch(Job(deaf), 1, "cpu", 1, print)
    assert interrupt.value.number == sent[0] and ("went on" in seen) == (sent[0] == signal.SIGTERM)
    assert signal.getsignal(signal.SIGTERM) is before


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "number"), [(1, signal.SIGINT), (1, signal.SIGTERM), (2, signal.SIGTERM)])
def test_a_signal_to_every_process_saves_the_step_and_a_second_command_is_kept_out(shards, tmp_path, workers, number):
    keys = TINY | {"recipe": "demo", "data": shards.location, "out": tmp_path, "stage1.epochs": 9999}
    words, folder = [BIN / "pacfno", "train", *options(keys | {"loader.processes": 1})], RunFolder(str(tmp_path))
    with Command(*words, "--workers", workers) as job:
        job.until(folder.metrics, "the first step")
        if number == signal.SIGINT:
            assert "is using" in run(*words, status=1)
        for pid in [job.process.pid, *(own.pid for own in job.descendants() if number == signal.SIGTERM)]:
            os.kill(pid, number)  # as Slurm does
        assert job.finish(30) == 128 + number
        assert job.output.endswith("Run the same command again to resume.\n") and "Traceback" not in job.output
        assert "SIGTERM" not in job.output and "failed" not in job.output
    assert max(folder.checkpoints()) == folder.metrics()[-1]["step"] and not folder.has("lease.json")
