"""Sweeps on real Ray."""

import csv
import io
import sys

import pytest

from cluster.config import recipes
from cluster.runs.folder import RunFolder
from cluster.runs.models import open_model
from cluster.runs.results import read_results
from data_shards import storage
from tests.cluster.test_on_ray import is_gone
from tests.making import TINY, options, put
from tests.processes import ROOT, Command, run, wait_until

pytestmark = pytest.mark.slow


def sweep(shards, out, space, folder, **changes):
    values = TINY | {"recipe": "demo", "data": shards.location, "out": out, "space": put(folder / "space.yaml", space)}
    return [sys.executable, ROOT / "tune/sweep.py", *options(values | changes)]


def trials(out):
    if not RunFolder(str(out)).has("trials.csv"):
        return []
    return list(csv.DictReader(io.StringIO(storage.read(f"{out}/trials.csv").decode())))


def test_a_killed_sweep_resumes_and_ends_with_the_trials_asked_for(shards, tmp_path):
    out = tmp_path / "out"
    command = sweep(shards, out, "stage2.lr: {low: 1e-4, high: 1e-2, log: true}", tmp_path, trials=3)
    with Command(*command) as first:
        kept = first.until(lambda: trials(out), "a trial's end", 300)
        family = first.descendants()
        first.process.kill()
        wait_until(lambda: all(map(is_gone, family)), "the killed sweep's processes to end", 400)
    assert "Traceback" not in run(*command)
    ended = trials(out)
    assert [row["trial"] for row in ended] == ["0", "1", "2"] and all(row in ended for row in kept)
    assert float(ended[0]["stage2.lr"]) == 3e-3 and len({row["stage2.lr"] for row in ended}) == 3
    best = max((row for row in ended if row["status"] == "complete"), key=lambda row: float(row["objective"]))
    recipe = recipes.configure(str(out / "best.yaml"), {})
    assert (recipe.stage2.lr, recipe.holdout, recipe.out) == (float(best["stage2.lr"]), 0, None)
    scored = read_results(RunFolder(str(out / "trials/000")))
    assert (scored["data"]["split"], scored["rows"][0]["count"]) == ("holdout", 6)


def test_pruned_trials_free_their_workers_with_two_each_and_output_on_s3(shards, bucket, tmp_path):
    # There is room for one trial. The recipe's learns, and with these rates no other does.
    space = "stage1.lr: [1.0e-12]\nstage2.lr: [1.0e-12]\nstage2.backbone_lr: [1.0e-12]"
    changes = {"stage1.epochs": 6, "stage2.epochs": 40, "trials": 3, "workers": 2, "log_every": 10}
    output = run(*sweep(shards, f"{bucket}/out", space, tmp_path, **changes))
    assert [row["status"] for row in trials(f"{bucket}/out")] == ["complete", "pruned", "pruned"]
    assert "Traceback" not in output and "bug" not in output and "died" not in output
    assert not RunFolder(f"{bucket}/out/trials/001").has("model.safetensors")
    assert open_model(f"{bucket}/out").classes == shards.classes
    assert b"Search history" in storage.read(f"{bucket}/out/report.html")


def test_failed_trials_have_causes_and_all_failing_is_an_error(shards, tmp_path):
    command = sweep(
        shards, tmp_path / "out", "model.backbone: [inception_v3]", tmp_path, trials=2, **{"stage1.lr": 1e30}
    )
    assert "error: no trial finished" in run(*command, status=1)
    (diverged, unfit) = trials(tmp_path / "out")
    assert diverged["status"] == unfit["status"] == "failed"
    assert "stopped being finite" in diverged["cause"] and "does not run at 32 px" in unfit["cause"]
