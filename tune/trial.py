"""One trial: a Ray Train run of the one loop, which reports to Tune at each rung."""

import math
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from ray import tune

from cluster.config import keys
from cluster.config.training import Config
from cluster.distributed.placement import Placement
from cluster.distributed.ray.attempt import run_on_ray
from cluster.distributed.ray.mailbox import watch_stop_flag
from cluster.errors import Stopped
from cluster.events import Event, ignore
from cluster.runs import results
from cluster.runs.folder import TRIALS, RunFolder
from cluster.runs.identity import claim
from cluster.training.plan import TrainingPlan, check_model, check_options, plan_training
from cluster.training.run import is_finished, training_job
from data_shards.manifest import ShardSet
from pacfno.pretrained import Weights
from tune.space import WEIGHT_KEYS

# A rung counts quarters of the last stage. Trials are compared after one and after two.
PRUNING_RUNGS = (1, 2)
LAST_RUNG = 4

WeightsByKeys = dict[tuple[Any, ...], Weights | None]  # by the values of WEIGHT_KEYS


@dataclass(frozen=True)
class Shared:
    """What all trials have in common, made once."""

    config: Config
    shards: ShardSet
    folder: RunFolder
    weights: WeightsByKeys
    resolutions: tuple[int, ...]  # of the objective, whichever a trial trains at
    placement: Placement
    private: bool
    mailbox: Any  # the sweep's, for notes and the stop flag


def trial_folder(sweep: RunFolder, number: int) -> RunFolder:
    return sweep.subfolder(f"{TRIALS}/{number:03d}")


def run_trial(proposal: dict[str, Any], shared: Shared) -> None:
    """A failure is reported, not raised, so that it has a cause and the sweep goes on."""
    final: dict[str, Any]
    try:
        plan = _plan(proposal, shared)
        if not is_finished(plan, ignore):
            _train(plan, shared)
        final = {"rung": LAST_RUNG, "objective": _objective(results.read_results(plan.folder)["rows"]), "progress": 1.0}
    except Stopped:
        final = {"stopped": True}
    except Exception as error:
        final = {"cause": str(error).strip().partition("\n")[0] or type(error).__name__}
    tune.report(final | {"done": True})


def rungs(plan: TrainingPlan, recipe: Config) -> dict[int, int]:
    """Steps taken -> rung. None comes before stage 2, which is what teaches the low resolutions."""
    last = plan.stages[-1]
    if last.number == 1 and recipe.stage2.epochs:  # its rivals have a stage 2, so it is compared only at the end
        return {}
    steps = {last.steps.start + math.ceil(len(last.steps) * rung / LAST_RUNG): rung for rung in PRUNING_RUNGS}
    return {taken: rung for taken, rung in steps.items() if taken < plan.steps}


def _plan(proposal: dict[str, Any], shared: Shared) -> TrainingPlan:
    values, folder = keys.values_of(shared.config) | proposal["values"], trial_folder(shared.folder, proposal["number"])
    config = keys.build(Config, values | {"out": folder.location})
    weights = shared.weights[tuple(values[key] for key in WEIGHT_KEYS)]
    check_options(config, shared.shards.kind)
    check_model(config, weights)
    plan = plan_training(config, shared.shards, weights, lambda note: None)
    claim(folder, plan.identity)
    validate_at = frozenset([*rungs(plan, shared.config), plan.steps])
    return replace(plan, folder=folder, resolutions=shared.resolutions, validate_at=validate_at)


def _train(plan: TrainingPlan, shared: Shared) -> None:
    at = rungs(plan, shared.config)

    def on_event(event: Event) -> None:
        if event["kind"] == "note":
            shared.mailbox.put.remote(event)
        elif event["kind"] == "validation" and event["step"] in at:
            # With no stage 2, only accuracy at the full size says how training is going.
            rows = _numbered(event["rows"])[0 if plan.stages[-1].number == 2 else -1 :]
            # If the trial is pruned, this raises SystemExit, which frees its workers.
            tune.report(
                {"rung": at[event["step"]], "objective": _objective(rows), "progress": event["step"] / plan.steps}
            )

    run_on_ray(training_job(plan), shared.placement, shared.private, on_event, watch_stop_flag(shared.mailbox))


def _objective(rows: list[results.Row]) -> float:
    return fmean(results.headline(row) for row in _numbered(rows))


def _numbered(rows: list[results.Row]) -> list[results.Row]:
    return [row for row in rows if row["resolution"] != results.NATIVE]
