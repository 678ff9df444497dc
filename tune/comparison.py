"""The end of a sweep: its best trial against the recipe's, on validation images that chose nothing."""

import csv
import io
import json
from collections import defaultdict
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np

from cluster.distributed.context import Context
from cluster.distributed.job import Job
from cluster.distributed.launcher import launch
from cluster.events import Event, OnEvent
from cluster.report import tables
from cluster.runs import results
from cluster.runs.analysis import paired_difference
from cluster.runs.folder import PREDICTIONS, RunFolder
from cluster.runs.models import open_model
from cluster.training.plan import TrainingPlan
from cluster.training.validation import Validation
from data_shards import storage
from data_shards.loader import ShardLoader
from data_shards.pool import LoaderPool
from tune.design import Design
from tune.objective import Objective
from tune.space import Space
from tune.trial import trial_folder

COMPARISON, SCORES = "comparison.json", "validation"

Comparison = dict[str, Any]  # the content of comparison.json


def compare(design: Design, folder: RunFolder, best: int, on_event: OnEvent) -> Comparison | None:
    """None if there is no validation split. A trial is scored once, however often the command is repeated."""
    shards, stored = design.ranking.for_comparison(design.plan.shards), None
    if folder.has(COMPARISON):
        stored = json.loads(storage.read(folder / COMPARISON))
    if shards is None or (stored and stored["trial"] == best):
        return stored
    config = design.plan.config.model_copy(update={"holdout": 0.0})
    plan = replace(design.scored_alike(design.plan), config=config, shards=shards, weights=None, teacher=None)
    trials = [trial_folder(folder, number) for number in (best, 0)]

    def notes_only(event: Event) -> None:
        if event["kind"] == "note":
            on_event(event)

    on_event({"kind": "note", "text": f"Comparing trial {best} with the recipe on the validation split."})
    job = Job(partial(_validate, plan, design.space, trials), retries=config.retries)
    launch(job, config.workers or 1, config.device, config.batch_size, notes_only)
    comparison = {"trial": best, "looks": 1 + (stored["looks"] if stored else 0)} | _compared(design.objective, trials)
    folder.write(COMPARISON, json.dumps(comparison, indent=1))
    return comparison


def verdict(comparison: Comparison, objective: Objective) -> str:
    scores = (
        f"On {comparison['count']:,} validation images that chose nothing, trial {comparison['trial']} has "
        f"{comparison['best']:.1f} {objective.accuracy_name} {objective.views}, "
        f"and the recipe {comparison['recipe']:.1f}."
    )
    if "low" not in comparison:
        return f"{scores} This score has no paired interval, so the difference may be chance."
    gap = "{difference:+.1f} points (paired 95% interval {low:+.1f} to {high:+.1f})".format(**comparison)
    if comparison["low"] > 0:
        meaning = f"The gain of {gap} is beyond chance."
    elif comparison["high"] < 0:
        meaning = f"The recipe is the more accurate: the difference is {gap}."
    else:
        meaning = f"The difference of {gap} is within chance: these images do not show that the sweep helped."
    again = f" The sweep has now tried {comparison['looks']} winners on them, so the interval is too hopeful."
    return f"{scores} {meaning}" + again * (comparison["looks"] > 1)


def table(comparison: Comparison, objective: Objective) -> tables.Table:
    rows = [
        [
            f"{tables.resolution_name(row, long=True)}, {row['corruption'] or 'clean'}",
            *(tables.cell(row[key]) for key in ("recipe", "best", "difference")),
            "{low:+.1f} to {high:+.1f}".format(**row) if "low" in row else "–",
        ]
        for row in comparison["rows"]
    ]
    header = ["", "recipe", f"trial {comparison['trial']}", "difference", "paired 95% interval"]
    return tables.Table(f"Validation {objective.accuracy_name} (%)", header, rows)


def _validate(plan: TrainingPlan, space: Space, trials: list[RunFolder], context: Context) -> None:
    space.import_parts()  # or their models would not be trusted
    context.send_start(plan.config.precision)
    with LoaderPool(context.loader_processes(plan.config.loader.processes)) as pool:
        loader = partial(
            ShardLoader,
            plan.shards,
            rank=context.rank,
            world_size=context.world_size,
            workers=pool,
            device=context.device if context.on_gpu else None,
        )
        for trial in trials:
            model, own = (
                open_model(trial.location, plan.config.trust_code).to(context.device),
                replace(plan, folder=trial.subfolder(SCORES)),
            )
            validation = Validation(own, model, context, loader, "val")
            scored = validation.run(model, final=True)
            if context.rank == 0:
                results.write_results(own.folder, {"data": validation.data, **scored})


def _compared(objective: Objective, trials: list[RunFolder]) -> Comparison:
    """In each of the objective's rows, and in their mean. Only a classifier has hits to pair."""
    folders = [trial.subfolder(SCORES) for trial in trials]
    best, recipe = (objective.rows(results.read_results(own)["rows"]) for own in folders)
    hits = [_hits(own, best) for own in folders if own.has(PREDICTIONS)]

    def between(places: list[int]) -> dict[str, Any]:
        ours, theirs = (fmean(results.headline(rows[place]) for place in places) for rows in (best, recipe))
        paired = paired_difference(*(own[places].mean(axis=0) for own in hits)) if hits else {}
        return {"best": ours, "recipe": theirs, "difference": ours - theirs} | paired

    rows = [{key: row[key] for key in ("resolution", "corruption")} | between([n]) for n, row in enumerate(best)]
    return {"count": best[0]["count"], **between(list(range(len(best)))), "rows": rows}


def _hits(folder: RunFolder, rows: list[results.Row]) -> np.ndarray:
    """(rows, images)."""
    found = defaultdict(list)
    for line in csv.DictReader(io.StringIO(storage.read(folder / PREDICTIONS).decode(), newline="")):
        found[line["resolution"], line["corruption"]].append(line["label"] == line["predicted"])
    return np.array([found[str(row["resolution"]), row["corruption"] or ""] for row in rows])
