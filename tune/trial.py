"""One trial: a run of the one loop on Ray Train workers, with a result for Tune at each rung."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from cluster.config import keys
from cluster.config.training import Config
from cluster.distributed.job import Job
from cluster.distributed.placement import Placement
from cluster.distributed.ray.group import WorkerGroup
from cluster.errors import Stopped
from cluster.events import Event, OnEvent, ignore
from cluster.runs import results
from cluster.runs.folder import TRIALS, RunFolder
from cluster.runs.identity import claim
from cluster.runs.models import starting_weights
from cluster.training.plan import TrainingPlan, check_model, check_options, plan_training
from cluster.training.run import is_finished, training_job
from tune import cost, recovery
from tune.design import Design
from tune.pruning import LAST_RUNG, PRUNING_RUNGS

Report = Callable[[dict[str, Any]], None]


@dataclass(frozen=True)
class Shared:
    """What all trials have in common, made once."""

    design: Design
    folder: RunFolder
    placement: Placement
    private: bool


def trial_folder(sweep: RunFolder, number: int) -> RunFolder:
    return sweep.subfolder(f"{TRIALS}/{number:03d}")


def rungs(plan: TrainingPlan, recipe: Config) -> dict[int, int]:
    """Steps taken -> rung. None comes before stage 2, which is what teaches the low resolutions."""
    last = plan.stages[-1]
    if last.number == 1 and recipe.stage2.epochs:  # its rivals have a stage 2, so it is compared only at the end
        return {}
    steps = {last.steps.start + math.ceil(len(last.steps) * rung / LAST_RUNG): rung for rung in PRUNING_RUNGS}
    return {taken: rung for taken, rung in steps.items() if taken < plan.steps}


class TrialRunner:
    """`on_event` reaches the process that started the sweep. `scratch` is a folder that all runners see."""

    def __init__(self, shared: Shared, on_event: OnEvent, scratch: str) -> None:
        self.design, self.folder, self.on_event, self.scratch = shared.design, shared.folder, on_event, scratch
        self.group = WorkerGroup(shared.placement, shared.private)

    def run(self, number: int, values: dict[str, Any], report: Report, stop: Callable[[], bool]) -> None:
        """A failure is reported, not raised, so that it has a cause and the sweep goes on."""
        self.report, self.stop, self.has_begun = report, stop, False
        try:
            final = self._train(number, values)
        except Stopped:
            final = {"stopped": True}
        except Exception as error:
            final = {"cause": str(error).strip().partition("\n")[0] or type(error).__name__}
        report(final | {"done": True})

    def _train(self, number: int, values: dict[str, Any]) -> dict[str, Any]:
        objective, (plan, facts) = self.design.objective, self._plan(number, values)
        at, relative_cost = rungs(plan, self.design.config), 1.0
        if objective.cost:
            measured: list[Event] = []
            self._launch(cost.job(plan, self.design.plan, objective.cost.measure), measured.append)
            facts["cost"], relative_cost = measured[-1]["cost"], measured[-1]["relative"]
        # With no stage 2, only accuracy at the full size says how training is going.
        early = objective if plan.stages[-1].number == 2 else replace(objective, resolutions=objective.resolutions[-1:])

        def on_event(event: Event) -> None:
            if plan.config.track and event["kind"] in ("config", "metrics"):
                self.on_event(event | {"trial": number})
            if event["kind"] == "validation" and event["step"] in at:
                place = {"rung": at[event["step"]], "progress": event["step"] / plan.steps}
                self.report(facts | place | early.result(event["rows"], relative_cost))

        on_event({"kind": "config", "values": keys.values_of(plan.config)})
        if not is_finished(plan, ignore):
            self._launch(training_job(plan), on_event)
        rows = results.read_results(plan.folder)["rows"]
        return facts | {"rung": LAST_RUNG, "progress": 1.0} | objective.result(rows, relative_cost)

    def _plan(self, number: int, values: dict[str, Any]) -> tuple[TrainingPlan, dict[str, Any]]:
        """Also gives what the study records of it."""
        design, folder, facts = self.design, trial_folder(self.folder, number), {}
        values = keys.values_of(design.config) | values | {"out": folder.location}
        config, weights = keys.build(Config, values), design.weights_for(values)
        check_options(config, design.plan.shards.kind)
        check_model(config, weights)
        if number and design.recovers and weights and recovery.applies(config.model, weights):
            launch = partial(self._launch, on_event=ignore)
            facts["start"] = recovery.recovered(design, values, self.folder, launch, self.stop, self.scratch)
            config = keys.build(Config, values | {"model.pretrained": self.folder / facts["start"]})
            weights = starting_weights(config.model, config.trust_code)
        plan = plan_training(config, design.plan.shards, weights, lambda note: None)
        claim(folder, plan.identity)
        validate_at = frozenset([*rungs(plan, design.config), plan.steps])
        return replace(design.scored_alike(plan), folder=folder, validate_at=validate_at), facts

    def _launch(self, job: Job, on_event: OnEvent) -> None:
        def relay(event: Event) -> None:
            if event["kind"] == "note":
                self.on_event(event)
            elif event["kind"] == "waiting":
                self.report({"waiting": True, "displaced": self.has_begun})
            elif event["kind"] == "placed":
                self.report({"waiting": False})
            else:
                self.has_begun = True
                on_event(event)

        self.group.run(job, relay, self.stop)
