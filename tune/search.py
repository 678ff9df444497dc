"""Optuna proposes and ASHA prunes, both picking up from the study that an earlier attempt left."""

import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import optuna
from optuna.trial import TrialState
from ray.tune.schedulers import ASHAScheduler, TrialScheduler
from ray.tune.search import Searcher

from tune import study as studies
from tune.space import Space
from tune.trial import LAST_RUNG

RANDOM_TRIALS = 5  # before TPE begins to model the results


class Search(Searcher):
    """Gives Tune `{"number": ..., "values": ...}` for each trial, until `trials` or `minutes` are used up."""

    def __init__(
        self,
        space: Space,
        journal: studies.Journal,
        trials: int | None,
        minutes: float | None,
        seed: int,
        announce: Callable[[studies.Outcome], None],
    ) -> None:
        super().__init__("objective", "max")
        self.space, self.journal, self.announce = space, journal, announce
        self.trials, self.minutes = trials, minutes
        self.stop: Callable[[], bool] = lambda: False
        self.study = studies.open_study(journal)
        # With the first attempt's seed, a resumed sweep would draw its first trials again.
        seed = (seed + len(self.study.trials)) % 2**32
        self.study.sampler = optuna.samplers.TPESampler(n_startup_trials=RANDOM_TRIALS, seed=seed)
        self.interrupted = [trial.number for trial in self.study.get_trials(states=[TrialState.RUNNING])]
        self.began = time.monotonic() - self.study.user_attrs.get("seconds", 0)
        self.running: dict[str, optuna.Trial] = {}
        self.clocks: dict[str, float] = {}

    @property
    def has_more(self) -> bool:
        in_time = self.minutes is None or time.monotonic() - self.began < 60 * self.minutes
        started = len(self.study.get_trials(deepcopy=False))
        return bool(self.interrupted) or not started or (in_time and (self.trials is None or started < self.trials))

    def suggest(self, trial_id: str) -> Any:
        if self.stop() or not self.has_more:
            return Searcher.FINISHED
        if not self.study.get_trials(deepcopy=False):
            self.study.enqueue_trial(self.space.within(self.space.first()))
        # An interrupted trial keeps its number, so it finds its run folder and goes on from its checkpoint.
        trial = (
            studies.reopen(self.study, self.journal, self.interrupted.pop(0)) if self.interrupted else self.study.ask()
        )
        self._define(trial)
        self.running[trial_id] = trial
        self.clocks[trial_id] = time.monotonic() - trial.user_attrs.get("seconds", 0)
        self._save()
        return {"number": trial.number, "values": trial.user_attrs["values"]}

    def _define(self, trial: optuna.Trial) -> None:
        if "values" in trial.user_attrs:
            return
        # The recipe's own values are tried even where they lie outside the space.
        first = self.space.first() if trial.number == 0 else None
        drawn = self.space.draw(trial, only=None if first is None else self.space.within(first))
        trial.set_user_attr("values", drawn if first is None else first)

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        self._record(trial_id, result)
        self._save()

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        if (result or {}).get("stopped") or not (result or error):  # the trial goes on when the sweep does
            return
        trial, result = self.running[trial_id], result or {"cause": "the trial's process died"}
        self._record(trial_id, result)
        if "cause" in result:
            self.study.tell(trial, state=TrialState.FAIL)
        elif result["rung"] == LAST_RUNG:
            self.study.tell(trial, result["objective"])
        else:
            self.study.tell(trial, state=TrialState.PRUNED)
        self._save()
        self.announce(next(outcome for outcome in studies.outcomes(self.study) if outcome.number == trial.number))

    def _record(self, trial_id: str, result: dict[str, Any]) -> None:
        trial = self.running[trial_id]
        trial.set_user_attr("seconds", time.monotonic() - self.clocks[trial_id])
        for key in {"progress", "cause"} & set(result):
            trial.set_user_attr(key, result[key])
        if (
            "objective" in result
            and result["rung"] not in self.study.get_trials(deepcopy=False)[trial.number].intermediate_values
        ):
            trial.report(result["objective"], result["rung"])

    def _save(self) -> None:
        self.study.set_user_attr("seconds", time.monotonic() - self.began)
        self.journal.save()

    def __getstate__(self) -> dict[str, Any]:
        """The journal is the record. Tune pickles this object all the same, and that copy is never read."""
        return {}


class Pruner(ASHAScheduler):
    """Halves the trials at each rung. Rungs count a run's own progress, so a restart does not shift them."""

    def __init__(self, study: optuna.Study) -> None:
        super().__init__("rung", "objective", "max", max_t=LAST_RUNG, grace_period=1, reduction_factor=2)
        for earlier in study.trials:
            stand_in = SimpleNamespace(trial_id=f"earlier-{earlier.number}", config={"number": earlier.number})
            self.on_trial_add(None, stand_in)
            for rung, objective in sorted(earlier.intermediate_values.items()):
                self.on_trial_result(None, stand_in, {"rung": rung, "objective": objective})

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        decision = super().on_trial_result(tune_controller, trial, result)
        # The recipe's own trial always finishes: it is what the others are measured against.
        return TrialScheduler.CONTINUE if trial.config["number"] == 0 else decision
