"""One trial: a Ray Train run of the one loop, which reports to Tune at each rung."""

import math
from contextlib import closing
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from ray import tune

from cluster.config import keys
from cluster.config.training import Config
from cluster.distributed.placement import Placement
from cluster.errors import USER_ERRORS
from cluster.runs import results
from cluster.runs.folder import MODEL, RunFolder
from cluster.training.plan import TrainingPlan, claim_folder, plan_training
from cluster.training.run import launch_training
from data_shards.manifest import ShardSet
from pacfno.pretrained import Weights
from tune.space import WEIGHT_KEYS

# A rung counts quarters of the last stage. Trials are compared after one and after two.
PRUNING_RUNGS = (1, 2)
LAST_RUNG = 4


@dataclass(frozen=True)
class Shared:
    """What all trials have in common, made once."""

    config: Config
    shards: ShardSet
    folder: RunFolder
    weights: dict[tuple[Any, ...], Weights | None]  # by the values of WEIGHT_KEYS
    resolutions: tuple[int, ...]  # of the objective, whichever a trial trains at
    placement: Placement
    private: bool


def trial_folder(sweep: RunFolder, number: int) -> RunFolder:
    return RunFolder(sweep / f"trials/{number:03d}")


def run_trial(proposal: dict[str, Any], shared: Shared) -> None:
    """A failure is reported, not raised, so that it has a cause and the sweep goes on."""
    final: dict[str, Any]
    try:
        plan = _plan(proposal, shared)
        if not plan.folder.has(MODEL):
            _train(plan, shared)
        final = {"rung": LAST_RUNG, "objective": _objective(results.read_results(plan.folder)["rows"]), "progress": 1.0}
    except Exception as error:
        lines = str(error).strip().splitlines() or [type(error).__name__]
        final = {"cause": lines[0 if isinstance(error, USER_ERRORS) else -1]}
    tune.report(final | {"done": True})


def rungs(plan: TrainingPlan, recipe: Config) -> dict[int, int]:
    """Steps taken -> rung. None comes before stage 2, which is what teaches the low resolutions."""
    last = plan.stages[-1]
    if last.number == 1 and recipe.stage2.epochs:  # its rivals have a stage 2, so it is compared only at the end
        return {}
    steps = {last.steps.start + math.ceil(len(last.steps) * rung / LAST_RUNG): rung for rung in PRUNING_RUNGS}
    return {taken: rung for taken, rung in steps.items() if taken < plan.steps}


def _plan(proposal: dict[str, Any], shared: Shared) -> TrainingPlan:
    values = keys.values_of(shared.config) | proposal["values"]
    config = keys.build(Config, values | {"out": trial_folder(shared.folder, proposal["number"]).location})
    plan = plan_training(
        config, shared.shards, shared.weights[tuple(values[key] for key in WEIGHT_KEYS)], lambda note: None
    )
    claim_folder(plan.folder, config, shared.shards)
    return replace(
        plan, resolutions=shared.resolutions, validate_at=frozenset([*rungs(plan, shared.config), plan.steps])
    )


def _train(plan: TrainingPlan, shared: Shared) -> None:
    at = rungs(plan, shared.config)
    # If the trial is pruned, `report` raises SystemExit, and closing the events frees its workers.
    with closing(launch_training(plan, shared.placement, shared.private)) as events:
        for event in events:
            if event["kind"] == "validation" and event["step"] in at:
                # With no stage 2, only accuracy at the full size says how training is going.
                rows = event["rows"] if plan.stages[-1].number == 2 else event["rows"][-1:]
                tune.report(
                    {"rung": at[event["step"]], "objective": _objective(rows), "progress": event["step"] / plan.steps}
                )


def _objective(rows: list[results.Row]) -> float:
    return fmean(results.headline(row) for row in rows)
