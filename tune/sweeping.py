"""A sweep from the side of the process that starts it: check, search, hand back."""

import itertools
import os
import tempfile
from typing import Any

import ray
from ray import tune

from cluster.config import keys
from cluster.config.training import Config
from cluster.distributed.placement import fit_trials
from cluster.distributed.ray.connection import connect
from cluster.errors import RunError
from cluster.report import console
from cluster.runs.folder import RunFolder, choose_folder, training_identity
from cluster.runs.models import starting_weights
from cluster.training.plan import TrainingPlan, model_name, plan_training, with_absolute_paths
from data_shards.manifest import ShardSet
from pacfno.creation import create_model
from pacfno.errors import ModelError
from pacfno.pretrained import Weights
from tune import report, study
from tune.search import Pruner, Search
from tune.space import WEIGHT_KEYS, Space, build_distributions, default_ranges, read_ranges
from tune.trial import Shared, run_trial

HOLDOUT = 0.1

TUNE_SETTINGS = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # a failed trial reports no objective
    "RAY_AIR_NEW_OUTPUT": "0",
}


def sweep(
    recipe: Config, shards: ShardSet, space_file: str | None, trials: int | None, minutes: float | None
) -> RunFolder:
    """Run, or resume, a sweep. With neither `trials` nor `minutes` it would not end."""
    recipe = with_absolute_paths(recipe)
    config = recipe.model_copy(update={"holdout": recipe.holdout or HOLDOUT})
    ranges = read_ranges(space_file) if space_file else default_ranges(config, _is_convertible(config))
    space = Space(build_distributions(ranges, config), keys.values_of(config))
    weights = _fetch_weights(space)
    plan = plan_training(config, shards, weights[tuple(space.base[key] for key in WEIGHT_KEYS)], console.note)
    space = _narrowed(space, plan)
    identity = training_identity(config, shards.identity) | space.describe() | {"command": "sweep"}
    folder = choose_folder(config, "sweeps", model_name(config), identity)
    folder.claim(identity, has_progress=folder.has(study.JOURNAL), defaults=keys.values_of(Config()))

    def show(outcome: study.Outcome) -> None:
        report.print_line(report.cells(outcome, space), space, outcome.cause)

    def announce(outcome: study.Outcome) -> None:
        show(outcome)
        report.write_trials(folder, search.study, space)

    search = Search(space, study.Journal(folder), trials, minutes, config.seed, announce)
    if search.has_more:
        os.environ.update(TUNE_SETTINGS)  # before Ray's threads read the environment
        with connect() as capacity:
            placement, at_once = fit_trials(capacity, config.workers, plan.config.batch_size, trials)
            console.note(
                f"Sweeping in {folder.location}: {at_once} at a time, each on {placement.least} × "
                f"{placement.amount:g} {placement.resource}."
            )
            report.print_line(report.header(space), space)
            for outcome in study.outcomes(search.study):
                show(outcome)
            _tune(
                search, Shared(config, shards, folder, weights, plan.resolutions, placement, capacity.private), at_once
            )
    report.hand_back(folder, search.study, space, recipe)
    return folder


def _tune(search: Search, shared: Shared, at_once: int) -> None:
    # A trial's driver only waits. With a CPU of its own it would keep its workers from starting.
    sliver = {f"node:{ray.util.get_node_ip_address()}": 0.001}
    with tempfile.TemporaryDirectory(prefix="pacfno-tune-", ignore_cleanup_errors=True) as scratch:
        tune.Tuner(
            tune.with_resources(tune.with_parameters(run_trial, shared=shared), sliver),
            tune_config=tune.TuneConfig(
                search_alg=search,
                scheduler=Pruner(search.study),
                num_samples=-1,
                max_concurrent_trials=at_once,
                reuse_actors=True,
            ),
            run_config=tune.RunConfig(storage_path=scratch, verbose=0),
        ).fit()


def _is_convertible(config: Config) -> bool:
    """Whether the wavelet, or its absence, is free to vary."""
    if config.model.mode != "low":
        return False
    try:
        create_model(config.model.model_copy(update={"front": "resize", "wavelet": "haar"}), ["any"])
    except ModelError:
        return False
    return True


def _fetch_weights(space: Space) -> dict[tuple[Any, ...], Weights | None]:
    combinations = set(itertools.product(*map(space.choices, WEIGHT_KEYS)))
    configs = {
        values: keys.build(Config, space.base | dict(zip(WEIGHT_KEYS, values, strict=True))) for values in combinations
    }
    return {values: starting_weights(config.model) for values, config in configs.items()}


def _narrowed(space: Space, plan: TrainingPlan) -> Space:
    """Without the keys that do nothing in any trial."""
    varies = set(space.distributions)
    new_head = bool(varies & set(WEIGHT_KEYS)) or plan.new_head
    space = Space(space.distributions, space.base, new_head)
    # Where a deciding key is searched too, suppose the value under which most keys matter.
    hopeful = {"model.front": "pacfno", "stage1.epochs": 1, "stage2.epochs": 1}
    values = space.base | {key: value for key, value in hopeful.items() if key in varies}
    values |= {f"stage{n}.backbone_lr": 1.0 for n in (1, 2) if f"stage{n}.backbone_lr" in varies}
    kept = {key: distribution for key, distribution in space.distributions.items() if space.matters(key, values)}
    if not kept:
        raise RunError(f"no key of the space ({', '.join(varies)}) does anything under this recipe; search others")
    return Space(kept, space.base, new_head)
