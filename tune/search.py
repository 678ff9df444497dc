"""Optuna proposes the trials and records them, picking up from the study that an earlier attempt left."""

import time
from collections.abc import Callable
from typing import Any

import optuna
from optuna.trial import TrialState
from ray.tune.schedulers import FIFOScheduler, TrialScheduler
from ray.tune.search import Searcher

from tune import study as studies
from tune.opening import Probe, next_probe
from tune.pruning import LAST_RUNG, should_prune
from tune.space import Space

RANDOM_TRIALS = 5  # before TPE begins to model the results
RECORDED = ("progress", "cause", "score", "accuracy", "cost", "start")


class Stopwatch:
    def __init__(self, seconds: float) -> None:
        self._seconds, self._since, self.running = seconds, time.monotonic(), True

    @property
    def seconds(self) -> float:
        return self._seconds + self.running * (time.monotonic() - self._since)

    def set_running(self, running: bool) -> None:
        self._seconds, self._since, self.running = self.seconds, time.monotonic(), running


class Search(Searcher):
    """Gives Tune `{"number": ..., "values": ...}` for each trial, until `trials` or `minutes` are used up."""

    def __init__(
        self, space: Space, journal: studies.Journal, trials: int | None, minutes: float | None, seed: int
    ) -> None:
        super().__init__()
        self.space, self.journal, self.trials, self.minutes, self.seed = space, journal, trials, minutes, seed
        self.stop: Callable[[], bool] = lambda: False
        self.on_end: Callable[[int], object] = lambda number: None
        self.study = studies.open_study(journal)
        # With the first attempt's seed, a resumed sweep would draw its first trials again.
        seed = (seed + len(self.study.trials)) % 2**32
        self.study.sampler = optuna.samplers.TPESampler(n_startup_trials=RANDOM_TRIALS, seed=seed)
        self.interrupted = [trial.number for trial in self.study.get_trials(states=[TrialState.RUNNING])]
        self.clock = Stopwatch(self.study.user_attrs.get("seconds", 0))
        self.running: dict[str, optuna.Trial] = {}
        self.clocks: dict[str, Stopwatch] = {}
        self.displaced: set[str] = set()  # the trials that have lost their workers, and wait for others

    @property
    def has_more(self) -> bool:
        in_time = self.minutes is None or self.clock.seconds < 60 * self.minutes
        started = len(self.study.get_trials(deepcopy=False))
        return bool(self.interrupted) or not started or (in_time and (self.trials is None or started < self.trials))

    def suggest(self, trial_id: str) -> Any:
        if self.stop() or not self.has_more:
            return Searcher.FINISHED
        # An interrupted trial keeps its number, so it finds its run folder and goes on from its checkpoint.
        trial = studies.reopen(self.study, self.journal, self.interrupted.pop(0)) if self.interrupted else self._ask()
        self.running[trial_id], self.clocks[trial_id] = trial, Stopwatch(trial.user_attrs.get("seconds", 0))
        self._save()
        return {"number": trial.number, "values": trial.user_attrs["values"], "make_room": bool(self.displaced)}

    def _ask(self) -> optuna.Trial:
        if not (probe := self._next_probe()):
            trial = self.study.ask()
            trial.set_user_attr("values", self.space.draw(trial))
            return trial
        # The recipe's own values are tried even where they lie outside the space.
        within = self.space.within(probe.values)
        self.study.enqueue_trial(within, {"values": probe.values, "probe": [probe.move, probe.parent, probe.change]})
        trial = self.study.ask()
        self.space.draw(trial, only=within)
        return trial

    def _next_probe(self) -> Probe | None:
        trials = self.study.get_trials(deepcopy=False)
        if not trials:
            return Probe(-1, 0, {}, self.space.first())
        if not self.space.is_default or any("probe" not in own.user_attrs for own in trials):
            return None
        probes = []
        for own in trials:
            (move, parent, change), complete = own.user_attrs["probe"], own.state == TrialState.COMPLETE
            probes.append(Probe(move, parent, change, own.user_attrs["values"], own.value if complete else None))
        return next_probe(self.space, probes)

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        if "waiting" in result:
            self.clocks[trial_id].set_running(not result["waiting"])
            (self.displaced.add if result.get("displaced") else self.displaced.discard)(trial_id)
        self._record(trial_id, result)
        self._save()

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        if (result or {}).get("stopped") or not (result or error):  # the trial goes on when the sweep does
            return
        result = result or {"cause": "the trial's process died"}
        self._record(trial_id, result)
        trial = self.running.pop(trial_id)
        del self.clocks[trial_id]
        self.displaced.discard(trial_id)
        if "cause" in result:
            self.study.tell(trial, state=TrialState.FAIL)
        elif result["rung"] == LAST_RUNG:
            self.study.tell(trial, result["objective"])
        else:
            self.study.tell(trial, state=TrialState.PRUNED)
        self._save()
        self.on_end(trial.number)

    def _record(self, trial_id: str, result: dict[str, Any]) -> None:
        trial = self.running[trial_id]
        trial.set_user_attr("seconds", self.clocks[trial_id].seconds)
        for key in result.keys() & RECORDED:
            trial.set_user_attr(key, result[key])
        reported = self.study.get_trials(deepcopy=False)[trial.number].intermediate_values
        if "rung" in result and result["rung"] not in reported:
            trial.report(result["objective"], result["rung"])

    def _save(self) -> None:
        # The budget is not charged while every trial waits for nodes.
        self.clock.set_running(not self.clocks or any(clock.running for clock in self.clocks.values()))
        self.study.set_user_attr("seconds", self.clock.seconds)
        self.journal.save()

    def __getstate__(self) -> dict[str, Any]:
        """The journal is the record. Tune pickles this object all the same, and that copy is never read."""
        return {}


class Pruner(FIFOScheduler):
    """Reads the rivals' scores from the study, so it needs no state of its own to resume."""

    def __init__(self, search: Search) -> None:
        super().__init__()
        self.search = search

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        trials = self.search.study.get_trials(deepcopy=False)
        is_behind = "rung" in result and should_prune(trials[trial.config["number"]], result, trials, self.search.space)
        return TrialScheduler.STOP if is_behind else TrialScheduler.CONTINUE
