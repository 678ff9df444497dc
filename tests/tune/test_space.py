import optuna
import pytest

from cluster.config import keys, recipes
from cluster.errors import RunError
from cluster.runs.folder import RunFolder
from tests.making import put, tiny_plan
from tune import study
from tune.search import Pruner, Search
from tune.space import Space, build_distributions, default_ranges, read_ranges
from tune.trial import rungs

DEMO = recipes.configure("demo", {})


def space_of(ranges, config=DEMO, new_head=True):
    return Space(build_distributions(ranges, config), keys.values_of(config), new_head)


def drawn(space, count=30):
    search = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    return [space.draw(search.ask()) for _ in range(count)]


def searching(folder, space, trials=9, minutes=None):
    return Search(space, study.Journal(RunFolder(str(folder))), trials, minutes, 0, lambda outcome: None)


def test_the_default_space():
    points = drawn(space_of(default_ranges(DEMO, convertible=True)), 100)
    assert {point["model.stages"] for point in points} == {point["model.branches"] for point in points} == {1, 2, 4}
    assert {point["model.wavelet"] for point in points} == {
        None,
        "haar",
        "ch2.2",
        "ch3.3",
        "ch4.4",
        "ch5.5",
        "db2",
        "db3",
        "db4",
    }
    for key in ("stage1.lr", "stage2.lr", "stage2.backbone_lr"):
        assert 35 < sum(point[key] < keys.values_of(DEMO)[key] for point in points) < 65


def test_keys_that_do_nothing_are_not_sampled():
    finetune = recipes.configure("finetune", {})
    space = space_of(default_ranges(finetune, True) | {"model.front": ["pacfno", "resize"]}, finetune, new_head=False)
    always = {"model.front", "model.wavelet", "stage2.backbone_lr"}
    assert {point["model.front"]: set(point) for point in drawn(space)} == {
        "resize": always,
        "pacfno": always | {"model.stages", "model.branches", "stage2.lr"},
    }


def test_a_space_file(tmp_path):
    lines = ["stage2:", "  lr: {low: 1e-4, high: 1e-2, log: true}", "batch_size: {low: 8, high: 9}"]
    text = "\r\n".join([*lines, "resolutions: [[8], [8, 16]]", "model.wavelet: [none, haar]"])
    points = drawn(space_of(read_ranges(str(put(tmp_path / "s.yaml", text.encode("utf-8-sig"))))))
    assert all(1e-4 <= point["stage2.lr"] <= 1e-2 for point in points)
    assert {(point["batch_size"], tuple(point["resolutions"]), point["model.wavelet"]) for point in points} == {
        (b, r, w) for b in (8, 9) for r in ((8,), (8, 16)) for w in (None, "haar")
    }


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("model.brnches: [1, 2]", "unknown key model.brnches"),
        ("stage1.lr: {low: 0.1, high: 0.01}", "range of stage1.lr is empty"),
        ("stage2.backbone_lr: {low: 0, high: 1, log: true}", "above 0 on a log scale"),
        ("model.stages: []", "no values for model.stages"),
        ("stage1.lr: {min: 1, max: 2}", "no values for stage1.lr"),
        ("model.wavelet: [haar, db0]", "unknown wavelet 'db0'"),
        ("data: [a, b]", "data cannot be searched"),
    ],
)
def test_a_bad_space_is_refused(tmp_path, text, words):
    with pytest.raises(RunError, match=words):
        space_of(read_ranges(str(put(tmp_path / "s.yaml", text))))


def test_the_first_trial_is_the_recipe_even_outside_the_space(tmp_path):
    search = searching(tmp_path, space_of({"model.branches": [1, 4], "stage1.lr": {"low": 1e-3, "high": 1}}))
    assert search.suggest("a") == {"number": 0, "values": {"model.branches": 2, "stage1.lr": 3e-3}}
    assert search.suggest("b")["values"]["model.branches"] in (1, 4)


def test_a_resumed_search_goes_on_with_its_unfinished_trials_and_its_rungs(tmp_path):
    space = space_of(default_ranges(DEMO, True))
    first = searching(tmp_path, space, trials=4)
    proposals = [first.suggest(name) for name in "abc"]
    first.on_trial_result("a", {"rung": 1, "objective": 80.0})
    first.on_trial_complete("a", {"rung": 4, "objective": 90.0})
    first.on_trial_complete("c", {"cause": "diverged"})
    second = searching(tmp_path, space, trials=4)
    assert second.suggest("x") == proposals[1]
    fresh = second.suggest("y")
    assert (
        fresh["number"] == 3
        and fresh["values"] not in [p["values"] for p in proposals]
        and second.suggest("z") == "FINISHED"
    )
    assert [(o.status, o.objective, o.cause) for o in study.outcomes(second.study)] == [
        ("complete", 90, ""),
        ("failed", None, "diverged"),
    ]
    pruner, trial = Pruner(second.study), type("Trial", (), {"trial_id": "y", "config": fresh})
    pruner.on_trial_add(None, trial)
    assert pruner.on_trial_result(None, trial, {"rung": 1, "objective": 50.0}) == "STOP"
    stock = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(str(tmp_path / "study.log")))
    assert optuna.load_study(study_name="sweep", storage=stock).best_value == 90


def test_no_trial_starts_once_the_time_is_used(tmp_path):
    search = searching(tmp_path, space_of({"seed": [1, 2]}), trials=None, minutes=1e-9)
    assert search.suggest("a")["number"] == 0 and search.suggest("b") == "FINISHED"


def test_rungs_lie_in_stage_2(shards, tmp_path):
    plan = tiny_plan(shards, tmp_path, **{"stage1.epochs": 10})
    assert rungs(plan, plan.config) == {63: 1, 66: 2}
    assert not rungs(tiny_plan(shards, tmp_path, **{"stage2.epochs": 0}), plan.config)
