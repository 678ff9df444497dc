"""Runs jobs on Ray Train workers, and gives their events to the caller as they come.

Ray Train places and watches one set of workers. Retrying and resizing are ours, so that each comes after a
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
from cluster.distributed.ray.rendezvous import FileRendezvous
from cluster.distributed.ray.resources import spare_room, wait_for_workers
from cluster.distributed.ray.worker import work
from cluster.distributed.retries import Relaunch, WorkerLost, with_retries
from cluster.errors import Stopped
from cluster.events import Event, OnEvent

GROWTH_SECONDS = 30  # between an elastic run's looks for more room; nodes that were launched together join together
TEARDOWN_SECONDS = 4


class WorkerGroup:
    """Runs jobs one after another. The workers stay up between them, and are replaced only if they fail or must go."""

    _mailbox: Any
    _fitted: Future[None]

    def __init__(self, placement: Placement, one_machine: bool) -> None:
        self.placement, self.one_machine = placement, one_machine
        self._running = ExitStack()
        self._workers = self._jobs = 0

    def run(self, job: Job, on_event: OnEvent, stop: Callable[[], bool]) -> None:
        """An exception from `on_event` ends the workers, and frees what they had reserved."""
        with_retries(partial(self._attempt, ray.put(job), stop), job.retries, on_event, stop)

    def close(self) -> None:
        """Free the workers. A later job starts new ones."""
        self._workers = 0
        self._running.close()

    def _attempt(self, job: Any, stop: Callable[[], bool], on_event: OnEvent) -> None:
        if not self._workers or self._fitted.done():
            self.close()
            workers = wait_for_workers(self.placement, on_event, stop)
            self._mailbox, self._fitted = self._running.enter_context(
                _started(self.placement, workers, self.one_machine)
            )
            self._workers, self._jobs = workers, 0
        self._jobs += 1
        self._mailbox.submit.remote([job])  # in a list, or Ray would fetch the job for the mailbox
        try:
            outcomes, growing = self._follow(stop, on_event)
        except BaseException:
            ray.kill(self._mailbox)  # and so the workers, which are busy
            self.close()
            raise
        if "failure" in outcomes:
            if outcomes["failure"]["fatal"]:
                self.close()
            raise pickle.loads(outcomes["failure"]["error"])
        if self._fitted.done() and (error := self._fitted.exception()):
            raise _classified(error)
        if "stopped" in outcomes:
            if stop():
                raise Stopped
            self.close()
            reason = "there is room for more workers" if growing else "a node is being taken away"
            raise Relaunch(f"Saved, and restarting, since {reason}.")

    def _follow(self, stop: Callable[[], bool], on_event: OnEvent) -> tuple[dict[str, Event], bool]:
        """Pass on a job's events until every rank has ended it. Gives the outcomes, and whether the group may grow."""
        outcomes: dict[str, Event] = {}
        room, next_look, growing, busy = None, 0.0, False, self._workers
        with ExitStack() as requests:
            for event in _events(self._mailbox, self._fitted):
                if event["kind"] in ("failure", "stopped", "finished"):
                    outcomes.setdefault(event["kind"], event)
                    if not (busy := busy - 1):
                        break
                elif event["kind"] != "tick":
                    on_event(event)
                if event["kind"] == "start":  # any sooner, this request could take the workers' own resources
                    room = requests.enter_context(spare_room(self.placement, self._workers))
                    next_look = time.monotonic() + GROWTH_SECONDS
                if room and time.monotonic() > next_look:
                    growing, next_look = room() > 0, time.monotonic() + GROWTH_SECONDS
                if stop() and not room:  # there is nothing to save yet
                    raise Stopped
                if stop() or growing:
                    self._mailbox.request_stop.remote(self._jobs)
        return outcomes, growing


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
def _started(placement: Placement, workers: int, one_machine: bool) -> Iterator[tuple[Any, Future[None]]]:
    mailbox, on_gpu = create_mailbox(inherited_env()), placement.resource == "GPU"
    private.start_coordinator()
    threads = {"OMP_NUM_THREADS": str(max(1, int(placement.amount)))}  # `ray up` sets 1 for all
    with tempfile.TemporaryDirectory(prefix="pacfno-train-", ignore_cleanup_errors=True) as scratch:
        backend = "nccl" if on_gpu else "gloo"
        rendezvous = (backend, f"file://{scratch}/rendezvous") if one_machine else None
        trainer = private.Trainer(
            work,
            train_loop_config={"mailbox": mailbox, "on_gpu": on_gpu, "rendezvous": rendezvous},
            torch_config=(FileRendezvous if one_machine else TorchConfig)(backend),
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
            mailbox.submit.remote(None)
            wait([fitted], TEARDOWN_SECONDS)
            ray.kill(mailbox)  # and so any worker that is left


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
