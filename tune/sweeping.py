"""A sweep from the side of the process that starts it: check, search, compare, hand back."""

import math
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any, NamedTuple

import ray

from cluster.config.training import Config
from cluster.distributed.launcher import local_placement
from cluster.distributed.placement import fit_trials
from cluster.distributed.ray.connection import connect, inherited_env
from cluster.distributed.ray.mailbox import create_mailbox, on_this_node
from cluster.distributed.signals import graceful_stop
from cluster.errors import USER_ERRORS, RunError, Stopped
from cluster.events import Event, OnEvent, ignore, notes_to
from cluster.runs.folder import IDENTITY, REPORT, RunFolder
from cluster.runs.identity import began_on, leased
from cluster.training.data import open_training_data
from cluster.training.plan import check_options, with_absolute_paths
from data_shards import copies
from data_shards.manifest import ShardSet
from data_shards.prepare import data_kind
from tune import report, study
from tune.comparison import Comparison, compare
from tune.config import SweepConfig
from tune.design import Design, Designer
from tune.search import Search
from tune.study import Outcome
from tune.tracking import TrialTrackers
from tune.trial import Shared
from tune.tuner import TUNE_ENV, SweepActor

REPEAT_SECONDS = 50


class Ending(NamedTuple):
    folder: RunFolder
    best: Outcome
    trials: list[Outcome]
    comparison: Comparison | None


def sweep(recipe: Config, options: SweepConfig, on_event: OnEvent) -> Ending:
    """Run, or resume, a sweep."""
    recipe, note = with_absolute_paths(recipe), notes_to(on_event)
    check_options(recipe, data_kind(recipe.data))
    local_placement(recipe.workers, recipe.device, recipe.batch_size)
    designer = Designer(recipe, options)

    def was_used(shards: ShardSet) -> bool:
        with suppress(RunError):  # no sweep began on shards that none can be planned on
            return began_on(designer.design(shards, notes_to(ignore)).choose_folder(), shards)
        return False

    shards = open_training_data(recipe, note, progress=on_event is not ignore, was_used=was_used)
    design = designer.design(shards, note)
    with leased(design.choose_folder(), design.identity, note) as folder, copies.held(shards, folder / IDENTITY):
        search = Search(design.space, study.Journal(folder), options.max_trials, options.minutes, recipe.seed)
        if search.has_more:
            folder.remove(REPORT)  # it would lack the trials to come
            _search(search, design, folder, note)
        stored = study.open_study(study.Journal(folder))
        ended = study.outcomes(stored)
        best = report.hand_back(folder, ended, design, recipe)
        comparison = compare(design, folder, best.number, on_event) if best.number and ended[0].is_complete else None
        report.write_report(folder, stored, design, best, comparison, on_event)
        return Ending(folder, best, ended, comparison)


def _search(search: Search, design: Design, folder: RunFolder, note: Callable[[str], None]) -> None:
    config, shown = design.plan.config, dict[str, float]()

    def on_event(event: Event) -> None:
        if event["kind"] == "ended":
            ended = study.outcomes(study.open_study(study.Journal(folder)))
            report.write_trials(folder, ended, design)
            outcome = next(own for own in ended if own.number == event["number"])
            note(report.line(design, outcome))
            trackers.end(outcome)
        elif "trial" in event:
            trackers.receive(event)
        elif time.monotonic() - shown.get(event["text"], -math.inf) > REPEAT_SECONDS:
            shown[event["text"]] = time.monotonic()  # all trials wait for the same nodes, and say so alike
            note(event["text"])

    trackers = TrialTrackers(design.plan, folder, on_event)
    with graceful_stop(note) as stop, closing(trackers), connect() as capacity:
        placement, at_once = fit_trials(capacity, config.workers, config.batch_size, search.trials, config.device)
        note(
            f"Sweeping in {folder.location}: {at_once} at a time, each on {placement.least} × "
            f"{placement.amount:g} {placement.resource}."
        )
        note(report.objective_sentence(design))
        for outcome in (None, *study.outcomes(search.study)):
            note(report.line(design, outcome))
        create_search = partial(Search, search.space, search.journal, search.trials, search.minutes, search.seed)
        _tune(create_search, Shared(design, folder, placement, capacity.private), at_once, on_event, stop)
        if stop():
            raise Stopped


def _tune(
    create_search: Callable[[], Search], shared: Shared, at_once: int, on_event: OnEvent, stop: Callable[[], bool]
) -> None:
    """Passes the trials' events up and the stop flag down, until Tune has ended."""
    mailbox = create_mailbox(inherited_env())
    actor: Any = on_this_node(SweepActor, inherited_env() | TUNE_ENV)
    try:
        fitted, ended = actor.run.remote(create_search, [ray.put(shared)], mailbox, at_once), False
        while not ended:
            ended = bool(ray.wait([fitted], timeout=0)[0])
            for event in ray.get(mailbox.take.remote(0.01 if ended else 0.25)):
                on_event(event)
            if stop():
                mailbox.request_stop.remote()
        ray.get(fitted)
    except ray.exceptions.RayTaskError as error:
        raise error.cause if isinstance(error.cause, USER_ERRORS) else error from None
    except ray.exceptions.RayActorError:
        raise RunError("the sweep's process was killed, perhaps for lack of memory; the same command resumes") from None
    finally:
        ray.kill(mailbox)
        ray.kill(actor)
