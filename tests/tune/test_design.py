"""What ranks the trials, what wavelet trials start from, and the closing comparison. None of it needs Ray."""

import shutil
from dataclasses import replace

import pytest
import torch

import pacfno
from cluster.config import keys, recipes
from cluster.distributed.context import Context
from cluster.errors import RunError
from cluster.events import ignore
from cluster.runs.folder import RunFolder
from cluster.runs.results import read_results
from data_shards import prepare
from tests.making import TINY, class_folders, tiny_run
from tune import comparison, recovery
from tune.config import SweepConfig
from tune.design import Designer
from tune.trial import trial_folder

BRIEF = {"stage1.epochs": 0, "stage2.epochs": 0.25}


@pytest.fixture(scope="module")
def plenty(tmp_path_factory):
    source = class_folders(tmp_path_factory.mktemp("plenty"), train=40, val=22)
    return prepare.shard(str(source), str(tmp_path_factory.mktemp("plenty-shards")))


@pytest.fixture(scope="module")
def earlier_run(plenty, tmp_path_factory):
    return tiny_run(plenty, tmp_path_factory.mktemp("run"), **BRIEF).folder.location


def designed(shards, changes={}, **options):  # noqa: B006
    config = recipes.configure("demo", TINY | {"data": shards.location} | changes)
    return Designer(config, SweepConfig(**options)).design(shards, print)


def test_the_objective_is_what_the_recipe_trains_for(plenty):
    rows = [
        {"resolution": resolution, "corruption": corruption, "metrics": {"top1": 100, "brier": brier + more}}
        for corruption, more in ((None, 0), ("degraded", 10))
        for resolution, brier in ((8, 30), (16, 20), (32, 10), ("native", 1))
    ]
    usual = designed(plenty).objective
    assert usual.result(rows) == {"objective": 75, "score": 75, "accuracy": 100}
    small = designed(plenty, {"model.size": 64, "native_sizes": True, "degrade.probability": 0.5}).objective
    assert small.result(rows)["objective"] == 94 and small.views == "at native size, clean and degraded"
    assert replace(usual, metric="top1").result(rows)["objective"] == 100


def test_few_images_are_held_out_more_and_too_few_are_refused(plenty, shards, tmp_path, capsys):
    assert designed(plenty).ranking == (0.3, 36)
    source = class_folders(tmp_path / "mostly-val", train=4, val=20)
    assert designed(prepare.shard(str(source), str(tmp_path / "shards"))).ranking == (0, 30)
    with pytest.raises(RunError, match=r"chance would decide on the 15 held-out .* give --rank_on holdout"):
        designed(shards)
    assert designed(shards, rank_on="holdout").ranking.images == 15 and "chance" in capsys.readouterr().out


def test_images_that_the_starting_weights_saw_rank_nothing(plenty, earlier_run, tmp_path):
    design = designed(plenty, {"model.pretrained": earlier_run})
    ranking, judging = (
        set(own(plenty).files("val")) for own in (design.ranking.for_trials, design.ranking.for_comparison)
    )
    assert design.ranking == (0, 33) and len(judging) == 33 and ranking | judging == set(plenty.files("val"))
    apart = tiny_run(plenty, tmp_path, holdout=0.3, **BRIEF).folder.location
    assert designed(plenty, {"model.pretrained": apart}).ranking == (0.3, 36)


def test_a_backbone_is_recovered_once_and_comes_closer_to_the_original(plenty, earlier_run, tmp_path):
    design = designed(plenty, {"model.pretrained": earlier_run, "stage2.epochs": 4})
    sweep, jobs = RunFolder(str(tmp_path)), []

    def launch(job):
        jobs.append(job)
        job.function(Context())

    def start(**values):
        values = keys.values_of(design.config) | {"model.wavelet": "haar"} | values
        return recovery.recovered(design, values, sweep, launch, lambda: False, str(tmp_path))

    name = start()
    assert start(**{"stage2.lr": 1.0, "model.branches": 4}) == name and len(jobs) == 1
    losses = [line["loss"] for line in sweep.subfolder(name.rpartition("/")[0]).metrics()]
    assert sum(losses[-4:]) < sum(losses[:4])
    recovered, original = pacfno.load(sweep / name), pacfno.load(earlier_run)
    assert recovered.config.wavelet == "haar" and recovered.classes == original.classes
    assert not torch.equal(*(next(own.backbone.parameters()) for own in (recovered, original)))
    for part in ("front", original.head):
        torch.testing.assert_close(*(own.get_submodule(part).state_dict() for own in (recovered, original)))


def test_the_best_is_compared_with_the_recipe_once_and_chance_is_named(plenty, earlier_run, tmp_path):
    design, sweep = designed(plenty), RunFolder(str(tmp_path))
    for number in (0, 1):
        shutil.copytree(earlier_run, trial_folder(sweep, number).location)
    better = tiny_run(plenty, trial_folder(sweep, 2).location, **{"stage2.epochs": 1})
    same = comparison.compare(design, sweep, 1, ignore)
    assert same["difference"] == 0 and "within chance" in comparison.verdict(same, design.objective)
    shutil.rmtree(trial_folder(sweep, 1).location)
    assert comparison.compare(design, sweep, 1, ignore) == same
    gain = comparison.compare(design, sweep, 2, ignore)
    own_scores = [row["metrics"]["top1"] for row in read_results(better.folder)["rows"][:3]]
    assert [row["best"] for row in gain["rows"]] == own_scores and gain["count"] == 66
    assert 0 < gain["low"] < gain["difference"] == pytest.approx(sum(own_scores) / 3 - same["recipe"])
    assert "beyond chance. The sweep has now tried 2 winners" in comparison.verdict(gain, design.objective)
