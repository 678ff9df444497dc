"""The figures of a sweep's report."""

import warnings
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution

from cluster.report.document import Figure, canvas, render, styled
from tune.cost import UNITS, best_trade_offs
from tune.objective import Objective
from tune.pruning import PRUNING_RUNGS
from tune.space import Space
from tune.study import Outcome

MARKS = {"complete": {"color": "C0"}, "pruned": {"color": "C1", "marker": "x"}}


def value_text(value: Any) -> str:
    return "none" if value is None else f"{value:.3g}" if isinstance(value, float) else str(value)


def _scatter(axes: Any, scored: list[Outcome], places: list[Any]) -> None:
    for status, marks in MARKS.items():
        own = [
            (place, outcome.objective)
            for place, outcome in zip(places, scored, strict=True)
            if outcome.status == status
        ]
        axes.scatter([x for x, _ in own], [y for _, y in own], label=status, **marks)


@styled
def history(scored: list[Outcome]) -> Figure:
    figure, (axes,) = canvas(7.5, 3)
    _scatter(axes, scored, [outcome.number for outcome in scored])
    complete = [outcome for outcome in scored if outcome.is_complete]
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
def slices(scored: list[Outcome], space: Space) -> Figure:
    rows = -(-len(space.distributions) // 3)
    figure, panels = canvas(10, 2.6 * rows, rows, 3)
    for axes, (key, distribution) in zip(panels, space.distributions.items(), strict=False):
        tried = [outcome for outcome in scored if key in outcome.values]
        places = [outcome.values[key] for outcome in tried]
        if isinstance(distribution, CategoricalDistribution) or None in places:
            names = list(dict.fromkeys(map(value_text, [*space.choices(key)[1:], *places])))
            axes.set_xticks(range(len(names)), names, rotation=45 * (len(names) > 4))
            places = [names.index(value_text(place)) for place in places]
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
def importances(study: optuna.Study) -> Figure | None:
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


@styled
def trade_offs(scored: list[Outcome], objective: Objective) -> Figure | None:
    if not objective.cost:
        return None
    figure, (axes,) = canvas(7.5, 3.5)
    complete, front = [own for own in scored if own.is_complete], best_trade_offs(scored)
    axes.scatter([own.cost for own in complete], [own.score for own in complete], color="C7", label="complete")
    axes.step([own.cost for own in front], [own.score for own in front], "o-", where="post", label="Pareto front")
    for own in complete:
        name = str(own.number or "recipe")
        axes.annotate(name, (own.cost, own.score), xytext=(4, 4), textcoords="offset points")
    axes.set(xlabel=UNITS[objective.cost.measure], ylabel=objective.score_name)
    axes.margins(0.08)
    axes.legend()
    caption = "No trial is both cheaper and better than one on the line. Cost is for one image at the model's size."
    return render("Best trade-offs", caption, figure)
