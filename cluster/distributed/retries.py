"""Which failures are tried again, and how often. The same rules hold with Ray and without."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from cluster.errors import USER_ERRORS, RunError, Stopped
from cluster.events import Event, OnEvent, notes_to
from data_shards.errors import TransientError

MAX_REPEATS = 3  # of one crash at one step, or of failing to start; more would only spend the cluster's time
MAX_PAUSE_SECONDS = 60


class Relaunch(Exception):
    """The workers saved and stopped, or never began, for a reason that is no failure."""


class WorkerLost(Exception):
    """A worker's process died, or could not be started."""


class WorkerCrash(Exception):
    """A bug in another process. The message is the exception's own, and a note holds its traceback."""


@contextmanager
def memory_errors() -> Iterator[None]:
    try:
        yield
    except (torch.OutOfMemoryError, MemoryError):
        raise RunError(
            "a worker ran out of memory; lower batch_size or, in training, raise optimizer.accumulate"
        ) from None


def is_final(error: Exception) -> bool:
    """Whether another attempt would only end alike."""
    return isinstance(error, (*USER_ERRORS, Stopped)) and not isinstance(error, TransientError)


def with_retries(attempt: Callable[[OnEvent], None], retries: int, on_event: OnEvent, stop: Callable[[], bool]) -> None:
    """Call `attempt` until it returns. `retries` limits the failures since the work last saved its progress."""
    budget, note = _Budget(retries, on_event), notes_to(on_event)
    while not stop():
        try:
            return attempt(budget.observe)
        except Relaunch as reason:
            note(str(reason))
        except Exception as error:
            if is_final(error):
                raise
            if stop():
                break
            budget.spend(error)
            note(f"The workers failed, and are being restarted: {_summary(error)}")
            if isinstance(error, TransientError):  # an outage must not use up every retry in its first seconds
                _pause(min(2**budget.failures, MAX_PAUSE_SECONDS), stop)
        budget.started = False
    raise Stopped


class _Budget:
    def __init__(self, retries: int, on_event: OnEvent) -> None:
        self.retries, self.on_event = retries, on_event
        self.failures = self.failed_starts = self.step = 0
        self.started = False
        self.crashes: Counter[tuple[int, str]] = Counter()

    def observe(self, event: Event) -> None:
        if event["kind"] == "start":
            self.started, self.failed_starts = True, 0
        elif event["kind"] == "saved":
            self.failures = 0
        self.step = event.get("step", self.step)
        self.on_event(event)

    def spend(self, error: Exception) -> None:
        """Raises if there is to be no further attempt."""
        self.failures += 1
        self.failed_starts += not self.started and not isinstance(error, TransientError)
        exhausted, cannot_start = self.failures > self.retries, self.failed_starts == MAX_REPEATS
        if not isinstance(error, (WorkerLost, TransientError)):
            crash = (self.step, _summary(error))
            self.crashes[crash] += 1
            if exhausted or cannot_start or self.crashes[crash] == MAX_REPEATS:
                raise error
        elif cannot_start:
            raise RunError(f"the workers failed to start {MAX_REPEATS} times ({error}); check the nodes' set-up")
        elif exhausted:
            raise RunError(f"the workers failed and no retry is left ({error}); the same command resumes")


def _summary(error: Exception) -> str:
    named = isinstance(error, (WorkerLost, WorkerCrash, TransientError))
    return (str(error) if named else f"{type(error).__name__}: {error}").partition("\n")[0]


def _pause(seconds: float, stop: Callable[[], bool]) -> None:
    end = time.monotonic() + seconds
    while time.monotonic() < end and not stop():
        time.sleep(0.1)
