"""Sweeps on real Ray."""

import csv
import io
import math
import sys
import time

import numpy as np
import pytest
from PIL import Image, ImageDraw

from cluster.config import recipes
from cluster.distributed.ray.resources import FIRST_NOTE_SECONDS
from cluster.runs.folder import RunFolder
from cluster.runs.models import open_model
from cluster.runs.results import read_results
from data_shards import storage
from tests.cluster.test_on_ray import WORKER, is_gone, saved_step
from tests.making import TINY, options, put
from tests.processes import ROOT, Command, ray_head, ray_node, run, wait_until
from tune import study

pytestmark = pytest.mark.slow


def sweep(data, out, space, folder, **changes):
    values = TINY | {"recipe": "demo", "data": data, "out": out}
    values |= {"space": put(folder / "space.yaml", space)} if space else {}
    return [sys.executable, ROOT / "tune/sweep.py", *options(values | changes)]


def trials(out):
    if not RunFolder(str(out)).has("trials.csv"):
        return []
    return list(csv.DictReader(io.StringIO(storage.read(f"{out}/trials.csv").decode())))


def arrows(root, **counts):
    """Triangles that point left or right, so that a flip turns one class into the other."""
    random = np.random.default_rng(0)
    for split, count in counts.items():
        for name, side in (("left", -1), ("right", 1)):
            for number in range(count):
                image = Image.fromarray(random.integers(0, 60, (48, 48, 3), np.uint8))
                (x, y), reach = random.uniform(21, 27, 2), random.uniform(12, 17)
                corners = [(x + side * reach, y), (x - side * reach, y - reach), (x - side * reach, y + reach)]
                ImageDraw.Draw(image).polygon(corners, tuple(random.integers(150, 256, 3).tolist()))
                image.save(put(root / split / name / f"{number}.png", b""))
    return root


def test_a_killed_sweep_resumes_and_turns_flipping_off_for_left_and_right(tmp_path):
    out, data = tmp_path / "out", arrows(tmp_path / "arrows", train=60, val=30)
    command = sweep(data, out, None, tmp_path, trials=3, **{"stage1.epochs": 3})
    with Command(*command) as first:
        kept = first.until(lambda: trials(out), "a trial's end", 300)
        family = first.descendants()
        first.process.kill()
        wait_until(lambda: all(map(is_gone, family)), "the killed sweep's processes to end", 400)
    output, ended = run(*command), trials(out)
    assert [row["trial"] for row in ended] == ["0", "1", "2"] and all(row in ended for row in kept)
    assert (float(ended[0]["stage2.lr"]), ended[0]["augment.flip"]) == (3e-3, "True")
    best = max((row for row in ended if row["status"] == "complete"), key=lambda row: float(row["objective"]))
    recipe = recipes.configure(str(out / "best.yaml"), {})
    assert (recipe.stage2.lr, recipe.holdout, recipe.out) == (float(best["stage2.lr"]), 0, None)
    assert not recipe.augment.flip and "is beyond chance" in output and "Traceback" not in output
    scored = read_results(RunFolder(str(out / "trials/000")))
    assert (scored["data"]["split"], scored["rows"][0]["count"]) == ("holdout", 36)


def test_a_trial_that_loses_its_node_resumes_and_its_wait_is_not_charged(shards, tmp_path):
    out, space = tmp_path / "out", "model.branches: [1]\ncost: {measure: parameters, weight: 2}"
    changes = {"stage2.epochs": 30, "checkpoint.every_steps": 10, "trials": 2, "holdout": 0.1}
    with ray_head(cpus=0) as cluster:
        joining = (f"--address={cluster['RAY_ADDRESS']}", "--num-cpus=1")
        with (
            ray_node(3, *joining, env=cluster) as node,
            Command(*sweep(shards.location, out, space, tmp_path, **changes), env=cluster) as job,
        ):
            job.until(lambda: "Sweeping in" in job.output, "the sweep's start")
            began = time.monotonic()
            job.until(lambda: saved_step(out / "trials/000"), "a checkpoint")
            node.kill_all()
            job.until(lambda: "Waiting for 1 worker" in job.output, "the wait")
            with ray_node(3, *joining, env=cluster):
                job.until(lambda: len(trials(out)) == 2, "both trials' ends")
                elapsed = time.monotonic() - began
                assert job.finish() == 0
    recipe, cheaper = trials(out)
    assert recipe["status"] == cheaper["status"] == "complete"
    assert [line["step"] for line in RunFolder(str(out / "trials/000")).metrics()] == list(range(1, 156))
    charged = study.open_study(study.Journal(RunFolder(str(out)))).user_attrs["seconds"]
    assert charged < elapsed - FIRST_NOTE_SECONDS / 2
    price = 2 * math.log2(float(cheaper["cost"]) / float(recipe["cost"]))
    assert price < 0 and float(cheaper["objective"]) == pytest.approx(float(cheaper["score"]) - price)
    assert cheaper["pareto"] == "True" and "Best trade-offs" in (out / "report.html").read_text()


def test_pruned_trials_hand_on_their_two_workers_with_output_on_s3(shards, bucket, tmp_path):
    # There is room for one trial. The recipe's learns, and with these rates no other does.
    space = "stage1.lr: [1.0e-12]\nstage2.lr: [1.0e-12]\nstage2.backbone_lr: [1.0e-12]"
    changes = {"stage1.epochs": 6, "stage2.epochs": 40, "trials": 3, "workers": 2, "log_every": 10}
    with Command(*sweep(shards.location, f"{bucket}/out", space, tmp_path, holdout=0.1, **changes)) as job:
        job.until(lambda: saved_step(f"{bucket}/out/trials/000"), "the first trial")
        workers = job.descendants(WORKER)
        job.until(lambda: len(trials(f"{bucket}/out")) > 1, "a pruned trial")
        job.until(lambda: RunFolder(f"{bucket}/out/trials/002").has("config.yaml"), "the last trial")
        assert len(workers) == 2 and set(job.descendants(WORKER)) <= set(workers)
        assert job.finish() == 0
        output = job.output
    assert [row["status"] for row in trials(f"{bucket}/out")] == ["complete", "pruned", "pruned"]
    assert "Traceback" not in output and "bug" not in output and "died" not in output
    assert not RunFolder(f"{bucket}/out/trials/001").has("model.safetensors")
    assert open_model(f"{bucket}/out").classes == shards.classes
    assert b"Search history" in storage.read(f"{bucket}/out/report.html")


def test_failed_trials_have_causes_and_all_failing_is_an_error(shards, tmp_path):
    changes = {"trials": 2, "holdout": 0.1, "stage1.lr": 1e30}
    command = sweep(shards.location, tmp_path / "out", "model.backbone: [inception_v3]", tmp_path, **changes)
    assert "error: no trial finished" in run(*command, status=1)
    (diverged, unfit) = trials(tmp_path / "out")
    assert diverged["status"] == unfit["status"] == "failed"
    assert "stopped being finite" in diverged["cause"] and "does not run at 32 px" in unfit["cause"]
