"""Feeds a run's trackers from the process that started it, which has the user's credentials and outlives the workers.

Each tracker has a thread, so one that is slow or down holds up nothing. It is sent whatever its record lacks.
"""

import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from cluster.config import keys
from cluster.errors import Stopped
from cluster.events import Event, OnEvent, notes_to
from cluster.runs import results
from cluster.runs.folder import MODEL, TRACKING, RunFolder
from cluster.training.loggers import Line, curve_name, validation_curves
from cluster.training.plan import TrainingPlan
from cluster.training.trackers import TRACKERS, Outcome, Record, Tracker
from data_shards import storage

RETRY_SECONDS = 30
CLOSING_SECONDS = 60  # the longest that the end of a run waits for its trackers
STOPPING_SECONDS = 10  # the same, if it was stopped or has failed


@contextmanager
def tracked(plan: TrainingPlan, on_event: OnEvent, group: str | None = None) -> Iterator[OnEvent]:
    """Wraps a launch, and gives what is to receive its events. `group` is the folder of a sweep."""
    if not plan.config.track:
        yield on_event
        return
    record, earlier = _record(plan, group), plan.folder.metrics()
    feeds = [_Feed(name, record, earlier, notes_to(on_event)) for name in dict.fromkeys(plan.config.track)]

    def receive(event: Event) -> None:
        on_event(event)
        for feed in feeds:
            if event["kind"] == "metrics":
                feed.add(event["line"])
            elif event["kind"] == "validation" and event["step"] == 0:  # no line of metrics comes before a step
                feed.add({"step": 0} | validation_curves(event["rows"]))

    outcome: Outcome = "stopped"
    final: dict[str, float] = {}
    try:
        yield receive
        if plan.folder.has(MODEL):
            outcome, final = "finished", _final(plan.folder)
    except Exception as error:
        outcome = "stopped" if isinstance(error, Stopped) else "failed"
        raise
    finally:
        deadline = time.monotonic() + (CLOSING_SECONDS if outcome == "finished" else STOPPING_SECONDS)
        for feed in feeds:
            feed.end(outcome, final)
        for feed in feeds:
            feed.wait(deadline)


def _record(plan: TrainingPlan, group: str | None) -> Record:
    folder = plan.folder
    # A folder that is used afresh, or for another run after a failed start, must not add to an old record.
    if not (folder.has(TRACKING) and (folder.checkpoints() or folder.has(MODEL))):
        folder.write(TRACKING, uuid.uuid4().hex)
    name = folder.location.rpartition("/")[2]
    id = storage.read(folder / TRACKING).decode().strip()
    return Record(id, f"trial-{name}" if group else name, folder.location, keys.values_of(plan.config), group)


def _final(folder: RunFolder) -> dict[str, float]:
    return {
        f"final/{metric}/{curve_name(row)}": value
        for row in results.read_results(folder)["rows"]
        for metric, value in row["metrics"].items()
        if value is not None
    }


class _Feed:
    def __init__(self, name: str, record: Record, earlier: list[Line], note: Callable[[str], None]) -> None:
        self.name, self.record, self.note = name, record, note
        self.lines, self.failure = list(earlier), ""
        self.ending: tuple[Outcome, dict[str, float]] | None = None
        self.changed, self.ended, self.delivered = threading.Event(), threading.Event(), False
        self.given_up = False
        self.thread = threading.Thread(target=self._work, daemon=True)
        self.thread.start()

    def add(self, line: Line) -> None:
        """Steps that are taken again after a crash are recorded once."""
        if not self.lines or line["step"] > self.lines[-1]["step"]:
            self.lines.append(line)
            self.changed.set()

    def end(self, outcome: Outcome, final: dict[str, float]) -> None:
        self.ending = outcome, final
        self.changed.set()
        self.ended.set()

    def wait(self, deadline: float) -> None:
        self.thread.join(max(deadline - time.monotonic(), 0))
        self.given_up = True  # a later try would go wherever the caller's variables point by then
        if not self.delivered:
            cause = self.failure or "it does not answer"
            self.note(f"{self.name} lacks some of this run ({cause}). The same command sends the rest.")

    def _work(self) -> None:
        while not (self.delivered or self.given_up):
            last_try, tracker = self.ended.is_set(), None
            try:
                tracker = TRACKERS[self.name](self.record)
                self._deliver(tracker)
            except Exception as error:  # each client fails in its own ways
                first, self.failure = not self.failure, str(error).strip().partition("\n")[0][:200] or repr(error)
                if tracker:
                    with suppress(Exception):
                        tracker.close("failed")
                if last_try:
                    return
                if first:
                    self.note(
                        f"{self.name} is not recording ({self.failure}). Training goes on, and it is tried again."
                    )
                self.ended.wait(RETRY_SECONDS)

    def _deliver(self, tracker: Tracker) -> None:
        self.note(f"{self.name}: {tracker.address}")
        sent = 0
        while True:
            self.changed.clear()
            ending, lines = self.ending, self.lines[sent:]
            if new := [line for line in lines if line["step"] > tracker.last_step]:
                tracker.log(*new)
            sent += len(lines)
            if ending:
                break
            self.changed.wait()
        outcome, final = ending
        if final:
            tracker.summarise(final)
        tracker.close(outcome)
        self.delivered = True
