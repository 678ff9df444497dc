"""Which trials are proposed and pruned. The tests take Tune's part, and say how each trial went."""

import math
from dataclasses import replace
from types import SimpleNamespace

import optuna
import pytest

from cluster.runs.folder import RunFolder
from tests.making import tiny_plan
from tests.tune.test_space import DEMO, space_of
from tune import study
from tune.cost import best_trade_offs
from tune.search import Pruner, Search
from tune.space import default_ranges
from tune.trial import rungs

DEFAULT = replace(space_of(default_ranges(DEMO, True)), is_default=True)


def searching(folder, space, trials=12, minutes=None):
    return Search(space, study.Journal(RunFolder(str(folder))), trials, minutes, 0)


def decision(search, proposal, **result):
    return Pruner(search).on_trial_result(None, SimpleNamespace(config=proposal), {"rung": 1, **result})


def test_the_first_trial_is_the_recipe_even_outside_the_space(tmp_path):
    search = searching(tmp_path, space_of({"model.branches": [1, 4], "stage1.lr": {"low": 1e-3, "high": 1}}))
    assert search.suggest("a")["values"] == {"model.branches": 2, "stage1.lr": 3e-3}
    assert search.suggest("b")["values"]["model.branches"] in (1, 4)


@pytest.mark.parametrize(("at_once", "off_by"), [(1, 10), (2, 10), (2, 0.1)])
def test_the_opening_adds_up_the_changes_that_help(tmp_path, at_once, off_by):
    def quality(values):
        rate = -abs(math.log10(values["stage2.lr"] / (3e-3 * off_by)))
        return rate - values["augment.flip"] / 4 - bool(values["model.wavelet"]) + values["augment.smallest_crop"]

    search, running = searching(tmp_path, DEFAULT), []
    for number in range(8 + at_once):
        if len(running) == at_once:
            ended = running.pop(0)
            search.on_trial_complete(str(ended["number"]), {"rung": 4, "objective": quality(ended["values"])})
        running.append(search.suggest(str(number)))
    best = search.study.best_params
    assert (best["stage2.lr"], best["stage2.backbone_lr"]) == pytest.approx((3e-3 * off_by, 1e-3 * off_by))
    assert (best["augment.flip"], best["model.wavelet"]) == (False, None)
    assert any(own.values["model.wavelet"] for own in study.outcomes(search.study))


def test_a_resumed_search_goes_on_with_its_unfinished_trials_and_its_rungs(tmp_path):
    space = space_of({"stage2.lr": {"low": 1e-4, "high": 1e-2}})
    first = searching(tmp_path, space, trials=4)
    proposals = [first.suggest(name) for name in "abc"]
    first.on_trial_result("a", {"rung": 1, "objective": 80.0})
    first.on_trial_complete("a", {"rung": 4, "objective": 90.0})
    first.on_trial_complete("c", {"cause": "diverged"})
    second = searching(tmp_path, space, trials=4)
    assert second.suggest("x") == proposals[1]
    fresh = second.suggest("y")
    assert fresh["number"] == 3 and fresh["values"] not in [own["values"] for own in proposals]
    assert second.suggest("z") == "FINISHED"
    ended = [(own.status, own.objective, own.cause) for own in study.outcomes(second.study)]
    assert ended == [("complete", 90, ""), ("failed", None, "diverged")]
    assert [decision(second, fresh, objective=score) for score in (50, 85)] == ["STOP", "CONTINUE"]
    stock = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(str(tmp_path / "study.log")))
    assert optuna.load_study(study_name="sweep", storage=stock).best_value == 90


def test_a_trial_is_pruned_only_against_its_like(tmp_path):
    search = searching(tmp_path, space_of({"model.wavelet": ["haar", "db2"]}))
    recipe, first, second = map(search.suggest, "abc")
    search.on_trial_result("a", {"rung": 1, "objective": 90.0})
    assert decision(search, first, objective=10) == "CONTINUE"
    search.on_trial_result("b", {"rung": 1, "objective": 10.0, "cost": 4.0})
    decisions = [decision(search, second, objective=score, cost=cost) for score, cost in ((11, 4), (9, 4), (9, 1))]
    assert decisions == ["CONTINUE", "STOP", "CONTINUE"]
    assert decision(search, recipe, objective=0) == "CONTINUE"


def test_the_minutes_run_unless_every_trial_waits_for_nodes(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr("tune.search.time", clock)
    search = searching(tmp_path, space_of({"seed": [1, 2]}), trials=None, minutes=1)
    assert not any(search.suggest(name)["make_room"] for name in "ab")
    for clock.now, name, waiting in ((10, "a", True), (30, "b", True), (1000, "a", False)):
        search.on_trial_result(name, {"waiting": waiting, "displaced": waiting})
    clock.now = 1020
    search.on_trial_complete("a", {"rung": 4, "objective": 1.0})
    assert study.outcomes(search.study)[0].seconds == 30 and search.suggest("c")["make_room"]
    clock.now = 1031
    assert search.suggest("d") == "FINISHED"


def test_the_front_has_the_trials_that_none_beats_on_both_counts():
    points = [("complete", 2, 80), ("complete", 1, 70), ("complete", 3, 79), ("pruned", 1, 99), ("complete", 2, 75)]
    ended = [study.Outcome(n, state, 0, {}, 1, 1, "", score, 0, cost) for n, (state, cost, score) in enumerate(points)]
    assert [own.number for own in best_trade_offs(ended)] == [1, 0]


def test_rungs_lie_in_stage_2(shards, tmp_path):
    plan = tiny_plan(shards, tmp_path, **{"stage1.epochs": 10})
    assert rungs(plan, plan.config) == {63: 1, 66: 2}
    assert not rungs(tiny_plan(shards, tmp_path, **{"stage2.epochs": 0}), plan.config)
