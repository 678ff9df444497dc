"""Runs a job on Ray Train workers, and gives its events to the caller as they come.

Ray Train places and watches the workers of one attempt. Retrying and resizing are ours, so that each comes after a
checkpoint. Workers write to the run folder themselves, so no step waits at `ray.train.report`.
"""

import pickle
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from functools import partial
from threading import Thread
from typing import Any

import ray
import ray.train
from ray.train.torch import TorchConfig

from cluster.distributed.job import Job
from cluster.distributed.placement import CPU_ALLOCATOR, Placement
from cluster.distributed.ray import private
from cluster.distributed.ray.connection import inherited_env
from cluster.distributed.ray.mailbox import create_mailbox
from cluster.distributed.ray.resources import spare_room, wait_for_workers
from cluster.distributed.ray.worker import FileRendezvous, work
from cluster.distributed.retries import Relaunch, WorkerLost, with_retries
from cluster.errors import Stopped
from cluster.events import Event, OnEvent, notes_to

GROWTH_SECONDS = 30  # between an elastic run's looks for more room; nodes that were launched together join together
TEARDOWN_SECONDS = 4


def run_on_ray(job: Job, placement: Placement, one_machine: bool, on_event: OnEvent, stop: Callable[[], bool]) -> None:
    """An exception from `on_event` ends the workers, and frees what they had reserved."""
    with_retries(partial(_attempt, ray.put(job), placement, one_machine, stop), job.retries, on_event, stop)


def _attempt(job: Any, placement: Placement, one_machine: bool, stop: Callable[[], bool], on_event: OnEvent) -> None:
    workers = wait_for_workers(placement, notes_to(on_event), stop)
    outcomes: dict[str, Event] = {}
    with _started(job, placement, workers, one_machine) as (mailbox, fitted), ExitStack() as requests:
        room, next_look, growing = None, 0.0, False
        for event in _events(mailbox, fitted):
            if event["kind"] in ("failure", "stopped", "finished"):
                outcomes.setdefault(event["kind"], event)
            elif event["kind"] != "tick":
                on_event(event)
            if event["kind"] == "start":  # any sooner, this request could take the workers' own resources
                room = requests.enter_context(spare_room(placement, workers))
                next_look = time.monotonic() + GROWTH_SECONDS
            if room and time.monotonic() > next_look:
                growing, next_look = room() > 0, time.monotonic() + GROWTH_SECONDS
            if stop() and not room:  # there is nothing to save yet
                raise Stopped
            if stop() or growing:
                mailbox.request_stop.remote()
    if "failure" in outcomes:
        raise pickle.loads(outcomes["failure"]["error"])
    if error := fitted.exception():
        raise _classified(error)
    if "stopped" in outcomes:
        reason = "there is room for more workers" if growing else "a node is being taken away"
        raise Stopped if stop() else Relaunch(f"Saved, and restarting, since {reason}.")


def _events(mailbox: Any, fitted: Future[None]) -> Iterator[Event]:
    """The workers' events until they have ended, with a tick at least twice a second."""
    while True:
        ended = fitted.done()
        yield from ray.get(mailbox.take.remote(0.01 if ended else 0.25))
        if ended:
            return
        yield {"kind": "tick"}


def _classified(error: BaseException) -> BaseException:
    """For a failure that no worker reported."""
    if isinstance(error, ray.train.ControllerError):
        if private.is_start_timeout(error.controller_failure):
            return Relaunch("Another job took the workers' resources, so this one waits again.")
        return WorkerLost(" ".join(str(error.controller_failure).strip().splitlines()[-3:]))
    if isinstance(error, (ray.train.TrainingFailedError, ray.exceptions.RayActorError)):
        return WorkerLost("a worker was killed, perhaps for lack of memory, or its node was lost")
    return error


@contextmanager
def _started(job: Any, placement: Placement, workers: int, one_machine: bool) -> Iterator[tuple[Any, Future[None]]]:
    mailbox, on_gpu = create_mailbox(inherited_env()), placement.resource == "GPU"
    private.start_coordinator()
    threads = {"OMP_NUM_THREADS": str(max(1, int(placement.amount)))}  # `ray up` sets 1 for all
    with tempfile.TemporaryDirectory(prefix="pacfno-train-", ignore_cleanup_errors=True) as scratch:
        rendezvous = f"file://{scratch}/rendezvous" if one_machine else None
        trainer = private.Trainer(
            work,
            train_loop_config={"job": job, "mailbox": mailbox, "on_gpu": on_gpu, "rendezvous": rendezvous},
            torch_config=FileRendezvous() if one_machine else TorchConfig(),
            scaling_config=ray.train.ScalingConfig(
                num_workers=workers, use_gpu=on_gpu, resources_per_worker={placement.resource: placement.amount}
            ),
            run_config=ray.train.RunConfig(
                storage_path=scratch,
                failure_config=ray.train.FailureConfig(
                    max_failures=0, controller_failure_limit=0, max_preemption_failures=0
                ),
                worker_runtime_env={"env_vars": inherited_env() | threads | ({} if on_gpu else CPU_ALLOCATOR)},
            ),
        )
        fitted = _in_background(trainer.fit)
        try:
            yield mailbox, fitted
        finally:
            ray.kill(mailbox)  # and so any worker that is left
            wait([fitted], TEARDOWN_SECONDS)


def _in_background(fit: Callable[[], object]) -> Future[None]:
    """Off the main thread, Ray Train leaves Ctrl-C to us. A pool's thread would be waited for at exit."""
    fitted: Future[None] = Future()

    def run() -> None:
        try:
            fit()
            fitted.set_result(None)
        except Exception as error:
            fitted.set_exception(error)

    Thread(target=run, daemon=True).start()
    return fitted
