"""A sweep from the side of the process that starts it: check, search, hand back."""

import itertools
import math
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import ray
from ray import tune

from cluster.config import keys
from cluster.config.training import Config
from cluster.distributed.launcher import local_placement
from cluster.distributed.placement import fit_trials
from cluster.distributed.ray.connection import connect, inherited_env
from cluster.distributed.ray.mailbox import create_mailbox
from cluster.distributed.signals import graceful_stop
from cluster.errors import RunError, Stopped
from cluster.events import OnEvent, ignore, notes_to
from cluster.runs.folder import IDENTITY, REPORT, RunFolder
from cluster.runs.identity import Identity, began_on, choose_folder, leased, training_identity
from cluster.runs.models import starting_weights
from cluster.training.plan import (
    TrainingPlan,
    check_model,
    check_options,
    model_name,
    plan_training,
    with_absolute_paths,
)
from data_shards import copies
from data_shards.manifest import ShardSet
from data_shards.prepare import data_kind, open_data
from pacfno.creation import create_model
from pacfno.errors import ModelError
from tune import report, study
from tune.config import SweepConfig
from tune.search import Pruner, Search
from tune.space import WEIGHT_KEYS, Space, build_distributions, default_ranges, read_ranges
from tune.study import Outcome
from tune.trial import Shared, WeightsByKeys, run_trial

HOLDOUT = 0.1

REPEAT_SECONDS = 50
TUNE_ENV = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # a failed trial reports no objective
    "RAY_AIR_NEW_OUTPUT": "0",
}


def sweep(recipe: Config, budget: SweepConfig, on_event: OnEvent) -> tuple[RunFolder, Outcome, list[Outcome]]:
    """Run, or resume, a sweep. Gives its folder, its best trial, and all that have ended."""
    recipe, note = with_absolute_paths(recipe), notes_to(on_event)
    config = recipe.model_copy(update={"holdout": recipe.holdout or HOLDOUT})
    check_options(config, data_kind(config.data))
    local_placement(config.workers, config.device, config.batch_size)
    ranges = read_ranges(budget.space) if budget.space else default_ranges(config, _is_convertible(config))
    space = Space(build_distributions(ranges, config), keys.values_of(config))
    weights = _fetch_weights(space)
    own_weights = weights[tuple(space.base[key] for key in WEIGHT_KEYS)]
    check_model(config, own_weights)

    def planned(shards: ShardSet, note: Callable[[str], None]) -> tuple[TrainingPlan, Space, Identity, RunFolder]:
        plan = plan_training(config, shards, own_weights, note)
        narrowed = _narrowed(space, plan)
        identity = training_identity(config, shards, *weights.values(), command="sweep", **narrowed.describe())
        return plan, narrowed, identity, choose_folder(config.out, "sweeps", model_name(config), identity)

    def was_used(shards: ShardSet) -> bool:
        with suppress(RunError):  # no sweep began on shards that none can be planned on
            return began_on(planned(shards, notes_to(ignore))[-1], shards)
        return False

    shards = open_data(config.data, note, config, progress=on_event is not ignore, was_used=was_used)
    plan, space, identity, chosen = planned(shards, note)
    with leased(chosen, identity, note) as folder, copies.held(shards, folder / IDENTITY):

        def announce(outcome: Outcome) -> None:
            note(report.line(report.cells(outcome, space), space, outcome.cause))
            report.write_trials(folder, search.study, space)

        search = Search(space, study.Journal(folder), budget.max_trials, budget.minutes, config.seed, announce)
        if search.has_more:
            folder.remove(REPORT)  # it would lack the trials to come
            _search(search, plan, folder, weights, note)
        return folder, report.hand_back(folder, search.study, space, recipe, note), study.outcomes(search.study)


def _search(
    search: Search, plan: TrainingPlan, folder: RunFolder, weights: WeightsByKeys, note: Callable[[str], None]
) -> None:
    config, space = plan.requested, search.space
    with graceful_stop(note) as stop, connect(TUNE_ENV) as capacity:
        placement, at_once = fit_trials(capacity, config.workers, plan.config.batch_size, search.trials, config.device)
        note(
            f"Sweeping in {folder.location}: {at_once} at a time, each on {placement.least} × "
            f"{placement.amount:g} {placement.resource}."
        )
        note(report.line(report.header(space), space))
        for outcome in study.outcomes(search.study):
            note(report.line(report.cells(outcome, space), space, outcome.cause))
        search.stop = stop
        with _trial_mailbox(stop, note) as mailbox:
            shared = Shared(
                config, plan.shards, folder, weights, plan.resolutions, placement, capacity.private, mailbox
            )
            _tune(search, shared, at_once)
        if stop():
            raise Stopped


@contextmanager
def _trial_mailbox(stop: Callable[[], bool], note: Callable[[str], None]) -> Iterator[Any]:
    """Passes the trials' notes up and the stop flag down, while Tune has the main thread."""
    mailbox, done = create_mailbox(inherited_env()), threading.Event()

    def relay() -> None:
        shown: dict[str, float] = {}  # all trials wait for the same nodes, and say so alike
        while not done.is_set():
            for text in (event["text"] for event in ray.get(mailbox.take.remote(0.25))):
                if time.monotonic() - shown.get(text, -math.inf) > REPEAT_SECONDS:
                    shown[text] = time.monotonic()
                    note(text)
            if stop():
                mailbox.request_stop.remote()

    thread = threading.Thread(target=relay, daemon=True)
    thread.start()
    try:
        yield mailbox
    finally:
        done.set()
        thread.join()
        ray.kill(mailbox)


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


def _fetch_weights(space: Space) -> WeightsByKeys:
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
