"""What a sweep hands back: the trials, the best recipe and model, and a report."""

import json
import shlex
import warnings
from collections.abc import Callable
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution

from cluster.config import keys
from cluster.config.training import Config
from cluster.errors import RunError
from cluster.report import tables
from cluster.report.document import Figure, canvas, render, styled, write_page
from cluster.runs import results
from cluster.runs.folder import MODEL, REPORT, RunFolder
from data_shards import storage
from tune.space import Space
from tune.study import Outcome, outcomes
from tune.trial import PRUNING_RUNGS, trial_folder

MARKS = {"complete": {"color": "C0"}, "pruned": {"color": "C1", "marker": "x"}}


def header(space: Space) -> list[str]:
    return ["trial", "status", "objective", *space.distributions]


def cells(outcome: Outcome, space: Space) -> list[str]:
    values = (_text(outcome.values[key]) if key in outcome.values else "–" for key in space.distributions)
    return [
        str(outcome.number),
        outcome.status,
        "–" if outcome.objective is None else f"{outcome.objective:.2f}",
        *values,
    ]


def line(words: list[str], space: Space, cause: str = "") -> str:
    """A line of the table that grows as trials end."""
    return "  ".join([*(word.ljust(max(len(name), 8)) for word, name in zip(words, header(space), strict=True)), cause])


def write_trials(folder: RunFolder, study: optuna.Study, space: Space) -> None:
    rows = [
        {"trial": o.number, "status": o.status, "objective": o.objective}
        | {key: _csv_value(o.values[key]) if key in o.values else "" for key in space.distributions}
        | {"progress": round(o.progress, 3), "seconds": round(o.seconds), "cause": o.cause}
        for o in outcomes(study)
    ]
    folder.write("trials.csv", results.to_csv(rows))


def hand_back(
    folder: RunFolder, study: optuna.Study, space: Space, recipe: Config, note: Callable[[str], None]
) -> Outcome:
    """Gives the best trial."""
    ended = outcomes(study)
    write_trials(folder, study, space)
    for outcome in ended:
        trial = trial_folder(folder, outcome.number)
        trial.remove(*trial.checkpoints().values())
    complete = [outcome for outcome in ended if outcome.status == "complete"]
    if not complete:
        raise RunError(
            f"no trial finished; the first ended with: {ended[0].cause}. {folder / 'trials.csv'} has each cause"
        )
    best = max(complete, key=lambda outcome: outcome.objective or 0)
    folder.write("best.yaml", keys.to_yaml(keys.build(Config, keys.values_of(recipe) | best.values), without={"out"}))
    folder.write(MODEL, storage.read(trial_folder(folder, best.number) / MODEL))
    scored = [outcome for outcome in ended if outcome.status in MARKS]
    summary = _summary(ended, scored, best)
    table = tables.Table(
        "Trials", [*header(space), "cause"], [[*cells(outcome, space), outcome.cause] for outcome in ended]
    )
    write_page(folder, "Sweep", summary, [_history(scored), _slices(scored, space), _importances(study), table])
    note(summary)
    note(f"Train it with: pacfno train --recipe {shlex.quote(folder / 'best.yaml')}")
    note(f"Report: {folder / REPORT}")
    return best


def _summary(ended: list[Outcome], scored: list[Outcome], best: Outcome) -> str:
    winner = f"number {best.number}" if best.number else "the recipe as it is"
    first = (
        f"; the recipe's own values give {ended[0].objective:.2f}"
        if best.number and ended[0].status == "complete"
        else ""
    )
    saved = 1 - sum(outcome.progress for outcome in scored) / len(scored)
    return (
        f"Of {len(ended)} trials the best is {winner}, at {best.objective:.2f}{first}. "
        "The objective is mean top-1 (%), or AP, over the numbered resolutions, on held-out training images. "
        f"Pruning saved {saved:.0%} of the steps."
    )


def _text(value: Any) -> str:
    return "none" if value is None else f"{value:.3g}" if isinstance(value, float) else str(value)


def _csv_value(value: Any) -> Any:
    return "none" if value is None else json.dumps(value) if isinstance(value, list) else value


def _scatter(axes: Any, scored: list[Outcome], places: list[Any]) -> None:
    for status, marks in MARKS.items():
        own = [
            (place, outcome.objective)
            for place, outcome in zip(places, scored, strict=True)
            if outcome.status == status
        ]
        axes.scatter([x for x, _ in own], [y for _, y in own], label=status, **marks)


@styled
def _history(scored: list[Outcome]) -> Figure:
    figure, (axes,) = canvas(7.5, 3)
    _scatter(axes, scored, [outcome.number for outcome in scored])
    complete = [outcome for outcome in scored if outcome.status == "complete"]
    bests = [max(earlier.objective or 0 for earlier in complete[: n + 1]) for n in range(len(complete))]
    axes.step(
        [*(outcome.number for outcome in complete), scored[-1].number],
        [*bests, bests[-1]],
        where="post",
        label="best so far",
    )
    axes.set(xlabel="trial", ylabel="objective")
    axes.locator_params(axis="x", integer=True)
    axes.legend()
    return render(
        "Search history", "A pruned trial is shown at its last score, which came earlier in training.", figure
    )


@styled
def _slices(scored: list[Outcome], space: Space) -> Figure:
    rows = -(-len(space.distributions) // 3)
    figure, panels = canvas(10, 2.6 * rows, rows, 3)
    for axes, (key, distribution) in zip(panels, space.distributions.items(), strict=False):
        tried = [outcome for outcome in scored if key in outcome.values]
        places = [outcome.values[key] for outcome in tried]
        if isinstance(distribution, CategoricalDistribution) or None in places:
            names = list(dict.fromkeys(map(_text, [*space.choices(key)[1:], *places])))
            axes.set_xticks(range(len(names)), names, rotation=45 * (len(names) > 4))
            places = [names.index(_text(place)) for place in places]
        elif getattr(distribution, "log", False) and places:
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:.0e}")
            axes.tick_params(axis="x", which="minor", labelbottom=False)
        _scatter(axes, tried, places)
        axes.set(xlabel=key, ylabel="objective")
    for axes in panels[len(space.distributions) :]:
        axes.set_visible(False)
    return render(
        "Each parameter against the objective", "Dots are complete trials, and crosses are pruned ones.", figure
    )


@styled
def _importances(study: optuna.Study) -> Figure | None:
    # Optuna weighs complete trials only, and few are. At the first rung every trial has a score.
    early, rung = optuna.create_study(direction="maximize"), PRUNING_RUNGS[0]
    for trial in study.trials:
        if (score := trial.intermediate_values.get(rung, trial.value)) is not None and trial.params:
            early.add_trial(
                optuna.trial.create_trial(params=trial.params, distributions=trial.distributions, value=score)
            )
    if len(early.trials) < 2:
        return None
    with warnings.catch_warnings(action="ignore"):
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.3)
        shares = optuna.importance.get_param_importances(early, evaluator=evaluator)
    figure, (axes,) = canvas(6, 0.8 + 0.3 * len(shares))
    axes.barh(list(shares)[::-1], list(shares.values())[::-1])
    caption = (
        f"Optuna's PED-ANOVA, on the scores of {len(early.trials)} trials at the first rung. With few "
        "trials it is rough."
    )
    return render("Importances", caption, figure)
