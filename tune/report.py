"""What a sweep hands back: the trials, the best recipe and model, and a report."""

import json
import shlex
from typing import Any

import optuna

from cluster.config import keys
from cluster.config.training import Config
from cluster.errors import RunError
from cluster.events import OnEvent, notes_to
from cluster.report import tables
from cluster.report.document import write_page
from cluster.runs import results
from cluster.runs.folder import MODEL, REPORT, RunFolder
from data_shards import storage
from tune import comparison as comparisons
from tune import figures
from tune.cost import best_trade_offs
from tune.design import Design
from tune.figures import value_text
from tune.study import Outcome, outcomes
from tune.trial import trial_folder


def objective_sentence(design: Design) -> str:
    return f"The objective is {design.objective.describe()}, on {design.ranking.describe()}."


def line(design: Design, outcome: Outcome | None) -> str:
    """A line of the table that grows as trials end; without an `outcome`, its header."""
    header = _header(design)
    words = _cells(design, outcome) if outcome else header
    padded = (word.ljust(max(len(name), 8)) for word, name in zip(words, header, strict=True))
    return "  ".join([*padded, outcome.cause if outcome else ""]).rstrip()


def write_trials(folder: RunFolder, ended: list[Outcome], design: Design) -> None:
    front = best_trade_offs(ended) if design.objective.cost else None
    rows = [
        {"trial": o.number, "status": o.status, "objective": o.objective, "accuracy": o.accuracy}
        | ({} if front is None else {"score": o.score, "cost": o.cost, "pareto": o in front})
        | {key: _csv_value(o.values[key]) if key in o.values else "" for key in design.space.distributions}
        | {"progress": round(o.progress, 3), "seconds": round(o.seconds, 1), "cause": o.cause}
        for o in ended
    ]
    folder.write("trials.csv", results.to_csv(rows))


def hand_back(folder: RunFolder, ended: list[Outcome], design: Design, recipe: Config) -> Outcome:
    """Gives the best trial."""
    write_trials(folder, ended, design)
    for outcome in ended:
        trial = trial_folder(folder, outcome.number)
        trial.remove(*trial.checkpoints().values())
    complete = [outcome for outcome in ended if outcome.is_complete]
    if not complete:
        raise RunError(
            f"no trial finished; the first ended with: {ended[0].cause}. {folder / 'trials.csv'} has each cause"
        )
    best = max(complete, key=lambda outcome: outcome.objective or 0)
    values = keys.values_of(recipe) | best.values | ({"model.pretrained": folder / best.start} if best.start else {})
    folder.write("best.yaml", keys.to_yaml(keys.build(Config, values), without={"out"}))
    folder.write(MODEL, storage.read(trial_folder(folder, best.number) / MODEL))
    return best


def write_report(
    folder: RunFolder,
    study: optuna.Study,
    design: Design,
    best: Outcome,
    comparison: comparisons.Comparison | None,
    on_event: OnEvent,
) -> None:
    ended, objective, note = outcomes(study), design.objective, notes_to(on_event)
    scored = [outcome for outcome in ended if outcome.status in figures.MARKS]
    summary = _summary(design, ended, scored, best)
    verdict = comparisons.verdict(comparison, objective) if comparison else _why_not_compared(ended, best)
    compared = comparisons.table(comparison, objective) if comparison else None
    trials = tables.Table("Trials", [*_header(design), "cause"], [[*_cells(design, own), own.cause] for own in ended])
    charts = figures.history(scored), figures.slices(scored, design.space), figures.importances(study)
    write_page(folder, "Sweep", summary, [compared, figures.trade_offs(scored, objective), *charts, trials], [verdict])
    note(summary)
    if compared:
        on_event({"kind": "table", "table": compared})
    note(verdict)
    note(f"Train it with: pacfno train --recipe {shlex.quote(folder / 'best.yaml')}")
    note(f"Report: {folder / REPORT}")


def _header(design: Design) -> list[str]:
    cost, accuracy = design.objective.cost, design.objective.accuracy_name
    return ["trial", "status", "objective", accuracy, *([cost.measure] if cost else []), *design.space.distributions]


def _cells(design: Design, outcome: Outcome) -> list[str]:
    scores = ("–" if own is None else f"{own:.2f}" for own in (outcome.objective, outcome.accuracy))
    cost = ["–" if outcome.cost is None else value_text(outcome.cost)] if design.objective.cost else []
    values = (value_text(outcome.values[key]) if key in outcome.values else "–" for key in design.space.distributions)
    return [str(outcome.number), outcome.status, *scores, *cost, *values]


def _summary(design: Design, ended: list[Outcome], scored: list[Outcome], best: Outcome) -> str:
    winner = f"number {best.number}" if best.number else "the recipe as it is"
    first = f"; the recipe's own values give {ended[0].objective:.2f}" if best.number and ended[0].is_complete else ""
    saved = 1 - sum(outcome.progress for outcome in scored) / len(scored)
    return (
        f"Of {len(ended)} trials the best is {winner}, at {best.objective:.2f}{first}. "
        f"{objective_sentence(design)} Pruning saved {saved:.0%} of the steps."
    )


def _why_not_compared(ended: list[Outcome], best: Outcome) -> str:
    if not best.number:
        return "No trial beat the recipe, so there is nothing to compare on the validation split."
    if not ended[0].is_complete:
        return "The recipe's own trial failed, so there is nothing to compare the best with."
    return "The data has no validation split on which to check the gain, so it may be chance."


def _csv_value(value: Any) -> Any:
    return "none" if value is None else json.dumps(value) if isinstance(value, list) else value
