"""Validation curves, `keep_best`, early stopping, going on from a finished run, and unbalanced classes."""

import json
import shlex
import shutil

import numpy as np
import pytest
import torch

import pacfno
from cluster.cli import train
from cluster.config.training import Config
from cluster.distributed.context import Context
from cluster.errors import Stopped
from cluster.runs.folder import RunFolder
from cluster.tasks.label_loss import LabelLoss
from cluster.training import report, trainer
from data_shards import prepare
from data_shards.order import hold_out
from tests.making import COLOURS, TINY, options, picture, put, tiny_plan, tiny_run
from tests.processes import on_ranks

SHORT = {"stage1.epochs": 0, "stage2.epochs": 2, "model.front": "resize", "resolutions": [16]}
# The rate is far too high, so that the last step is not the best.
ERRATIC = SHORT | {"stage2.epochs": 4, "stage2.lr": 0.3, "stage2.backbone_lr": 0.3, "stage2.warmup": 1}


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    monkeypatch.setattr(report, "write_report", lambda *_: "")


def command(data, out, **changes):
    given = {"recipe": "demo", "data": getattr(data, "location", data), "workers": 1} | ({"out": out} if out else {})
    train.main(options(TINY | SHORT | given | changes))
    return out and results(out)


def results(folder):
    return json.loads((folder / "results.json").read_text())


def same_weights(one, other):
    torch.testing.assert_close(pacfno.load(one).state_dict(), pacfno.load(other).state_dict(), rtol=0, atol=0)


def test_brief_validations_add_to_the_curves_and_change_nothing(waves, tmp_path):
    plain = command(waves, tmp_path / "plain", **{"model.front": "pacfno"})
    curved = command(waves, tmp_path / "curved", curve_points=3, **{"model.front": "pacfno"})
    assert [(own["step"], len(own["rows"])) for own in curved["validations"]] == [
        (0, 3),
        (3, 1),
        (6, 1),
        (9, 1),
        (12, 3),
    ]
    lines = [line for line in RunFolder(str(tmp_path / "curved")).metrics() if "val_loss" in line]
    assert [line["val_loss"]["native"] for line in lines] == [
        own["rows"][-1]["metrics"]["loss"] for own in curved["validations"][1:]
    ]
    assert curved["rows"] == plain["rows"]
    same_weights(tmp_path / "plain", tmp_path / "curved")


def test_keep_best_chooses_on_training_images_that_it_never_trains_on(waves, tmp_path, monkeypatch):
    seen, step = set(), trainer.Learner.step
    monkeypatch.setattr(trainer.Learner, "step", lambda *a: seen.update(a[2].indices.tolist()) or step(*a))
    found = command(waves, tmp_path, **ERRATIC, keep_best="true")
    held = np.flatnonzero(hold_out(waves.index("train")["label"], 0.1))
    assert seen == set(range(48)) - set(held) and len(held) == 6
    scores, best = found["held_out_scores"], found["best_step"]
    assert scores[str(best)] == max(scores.values()) and len(scores) == 11 and best < 20
    at_best = next(own["rows"][-1] for own in found["validations"] if own["step"] == best)
    assert found["rows"][-1]["metrics"]["loss"] == pytest.approx(at_best["metrics"]["loss"], rel=1e-4)
    assert found["data"]["split"] == "val" and found["rows"][-1]["count"] == 21


def test_early_stopping_gives_the_same_model_however_often_it_is_interrupted(waves, tmp_path, capsys):
    found = command(waves, tmp_path / "whole", **ERRATIC, patience=2)
    steps = list(map(int, found["held_out_scores"]))
    assert steps[-3] == found["best_step"] and steps[-1] < 20 and found["images_seen"] == 8 * steps[-1]
    assert f"Stopping early, at step {steps[-1]}" in capsys.readouterr().out
    assert (tmp_path / "whole/predictions.csv").exists()

    plan, stops = tiny_plan(waves, tmp_path / "broken", **ERRATIC, patience=2), 0
    while not plan.folder.has("model.safetensors"):
        kinds = []  # each attempt is stopped in its third pass over held-out or validation images
        try:
            context = Context(
                on_event=lambda e, k=kinds: k.append(e["kind"]),
                stop_requested=lambda k=kinds: k.count("validating") > 2,
            )
            trainer.train(plan, context)
        except Stopped:
            stops += 1
    plan.folder.remove("model.safetensors")
    trainer.train(plan, Context())  # from the last checkpoint, with no step left
    assert stops > 1 and results(tmp_path / "broken")["held_out_scores"] == found["held_out_scores"]
    same_weights(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.slow
def test_ranks_stop_early_together(waves, tmp_path):
    plan = tiny_plan(waves, tmp_path, **ERRATIC, patience=1)
    on_ranks(2, trainer.train, plan)
    assert results(tmp_path)["validations"][-1]["step"] < plan.steps


def test_more_epochs_of_a_finished_run_give_the_command_that_goes_on(shards, tmp_path):
    first = command(shards, tmp_path / "a run")
    with pytest.raises(SystemExit, match="is finished, with fewer epochs") as refusal:
        command(shards, tmp_path / "a run", **{"stage2.epochs": 3})
    program, name, *words = shlex.split(str(refusal.value).partition("run: ")[2])
    train.main(words)
    more = results(tmp_path / "a run-continued")
    assert (program, name, more["images_seen"]) == ("pacfno", "train", 48)
    assert more["validations"][0]["rows"][0]["metrics"] == pytest.approx(first["rows"][0]["metrics"])
    with pytest.raises(SystemExit, match="holds another run"):
        command(shards, tmp_path / "a run", **{"stage2.epochs": 3, "seed": 1})


def test_a_new_run_mentions_the_shorter_one(shards, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PACFNO_STORAGE", str(tmp_path))
    command(shards, None, **{"stage2.epochs": 0.25})
    (shorter,) = (tmp_path / "runs").iterdir()
    command(shards, None, **{"stage2.epochs": 0.75})
    assert f"--model.pretrained {shorter} --stage1.epochs 0 --stage2.epochs 0.5" in capsys.readouterr().out


def test_adjusted_logits_are_best_when_they_leave_out_the_classes_frequencies():
    """Where the images say nothing, cross-entropy is least at the frequencies, and the adjusted loss at even odds."""
    loss, logits = LabelLoss(Config(), torch.device("cpu")), torch.zeros(3, requires_grad=True)
    loss.adjust_logits(np.array([20, 5, 1]))
    loss(logits.expand(26, 3), torch.tensor([0] * 20 + [1] * 5 + [2])).backward()
    torch.testing.assert_close(logits.grad, torch.zeros(3), atol=1e-5, rtol=0)


def test_unbalanced_classes_are_named_and_adjusted_for(colours, shards, tmp_path, capsys):
    root = shutil.copytree(colours, tmp_path / "photos")
    for number in range(16, 96):
        put(root / f"train/red/{number}.jpg", picture(COLOURS["red"], number))
    skewed, first_step = prepare.open_data(str(root)), {"stage2.epochs": 0.01, "zero_head": "true"}
    command(skewed, tmp_path / "plain", **first_step)
    assert "red has 96 training samples, and blue has 16. To make rare" in capsys.readouterr().out
    command(skewed, tmp_path / "auto", balance="auto", **first_step)
    assert "logit adjustment" in capsys.readouterr().out
    plain, adjusted = (RunFolder(str(tmp_path / name)).metrics()[0] for name in ("plain", "auto"))
    assert plain["sample_digest"] == adjusted["sample_digest"] and abs(plain["loss"] - adjusted["loss"]) > 0.05
    assert tiny_run(shards, tmp_path / "even", **SHORT | first_step, balance="auto").config.balance is False
