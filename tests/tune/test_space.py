import optuna
import pytest

from cluster.config import keys, recipes
from cluster.errors import RunError
from tests.making import put
from tune.space import Space, build_distributions, default_ranges, read_space

DEMO = recipes.configure("demo", {})


def space_of(ranges, config=DEMO, new_head=True):
    return Space(build_distributions(ranges, config), keys.values_of(config), new_head)


def drawn(space, count=30):
    search = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    return [space.draw(search.ask()) for _ in range(count)]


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
    assert {point["augment.flip"] for point in points} == {True, False}
    robust = recipes.configure("robust", {})
    strengths = [point["degrade.strength"] for point in drawn(space_of(default_ranges(robust, True), robust))]
    assert min(strengths) < 0.5 and max(strengths) > 1.5


def test_keys_that_do_nothing_are_not_sampled():
    finetune = recipes.configure("finetune", {})
    space = space_of(default_ranges(finetune, True) | {"model.front": ["pacfno", "resize"]}, finetune, new_head=False)
    always = {"model.front", "model.wavelet", "stage2.backbone_lr", "augment.flip", "augment.smallest_crop"}
    assert {point["model.front"]: set(point) for point in drawn(space)} == {
        "resize": always,
        "pacfno": always | {"model.stages", "model.branches", "stage2.lr"},
    }


def test_a_space_file(tmp_path):
    lines = ["stage2:", "  lr: {low: 1e-4, high: 1e-2, log: true}", "batch_size: {low: 8, high: 9}"]
    text = "\r\n".join([*lines, "resolutions: [[8], [8, 16]]", "model.wavelet: [none, haar]"])
    points = drawn(space_of(read_space(str(put(tmp_path / "s.yaml", text.encode("utf-8-sig"))))[0]))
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
        ("seed: [1, 2]\ncost: {wieght: 1}", "unknown key wieght under cost"),
        ("seed: [1, 2]\ncost: watts", "measure cannot be 'watts'"),
    ],
)
def test_a_bad_space_is_refused(tmp_path, text, words):
    with pytest.raises(RunError, match=words):
        space_of(read_space(str(put(tmp_path / "s.yaml", text)))[0])
