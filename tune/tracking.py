"""Records each trial with the run's trackers, from the process that started the sweep and has the credentials."""

from contextlib import ExitStack, suppress
from dataclasses import replace

from cluster.config import keys
from cluster.config.training import Config
from cluster.errors import RunError
from cluster.events import Event, OnEvent, ignore
from cluster.runs.folder import RunFolder
from cluster.training.plan import TrainingPlan
from cluster.training.tracking import tracked
from tune.study import Outcome
from tune.trial import trial_folder


class TrialTrackers:
    def __init__(self, plan: TrainingPlan, sweep: RunFolder, on_event: OnEvent) -> None:
        self.plan, self.sweep, self.on_event = plan, sweep, on_event
        self.running: dict[int, tuple[ExitStack, OnEvent]] = {}

    def receive(self, event: Event) -> None:
        """A trial's events, of which the first is its `config`."""
        number = event["trial"]
        if event["kind"] == "config":
            plan = replace(
                self.plan, config=keys.build(Config, event["values"]), folder=trial_folder(self.sweep, number)
            )
            stack = ExitStack()
            self.running[number] = stack, stack.enter_context(tracked(plan, self._notes, self.sweep.location))
        elif number in self.running:  # a pruned trial takes another step or two
            self.running[number][1](event)

    def end(self, outcome: Outcome) -> None:
        stack, _ = self.running.pop(outcome.number, (ExitStack(), ignore))
        with suppress(RunError), stack:
            if outcome.cause:
                raise RunError(outcome.cause)  # which marks the record as failed

    def close(self) -> None:
        while self.running:
            self.running.popitem()[1][0].close()

    def _notes(self, event: Event) -> None:
        if event["kind"] == "note":
            self.on_event(event)
