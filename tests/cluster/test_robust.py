"""The parts of the robust recipe in the one loop: degradations, teachers, unlabelled images, blending and the size."""

import json
import re
import shutil

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F

import pacfno
from cluster.config import recipes
from cluster.distributed.context import Context
from cluster.errors import RunError
from cluster.tasks.distillation import stage_ends
from cluster.training import trainer
from cluster.training.data import open_training_data
from data_shards import ShardLoader
from pacfno.config import ModelConfig
from pacfno.creation import create_model
from tests.cluster.test_loop import rewind, weights
from tests.making import TINY, class_folders, patterns, picture, planned, put, tiny_plan, tiny_run

ROBUST = {"model.backbone": "test_resnet", "batch_size": 8, "resolutions": [16], "precision": "fp32"}
ROBUST |= {"stage2.epochs": 1, "stage2.min_steps": 0}


@pytest.fixture(scope="module")
def teacher(waves, tmp_path_factory):
    changes = {"model.front": "resize", "stage1.epochs": 12, "stage2.epochs": 0}
    return tiny_run(waves, tmp_path_factory.mktemp("teacher"), **changes).folder.location


def robust_plan(data, out, **changes):
    config = recipes.configure("robust", ROBUST | {"data": str(data), "out": str(out)} | changes)
    return planned(config, open_training_data(config, print))


def first_step(plan):
    running, stage = trainer.Trainer(plan, Context()), plan.stages[-1]
    batch = next(running.batches(stage, stage.steps))
    return running.learner.model.eval(), running.learner.task, batch


def test_a_robust_run_validates_both_ways_and_resumes_to_the_same_bits(waves, teacher, tmp_path):
    changes = {"model.pretrained": teacher, "checkpoint.every_steps": 1, "checkpoint.keep": 9, "blend": 0.5}
    plan = robust_plan(waves.location, tmp_path, **changes)
    trainer.train(plan, Context())
    unbroken, rows = weights(plan), json.loads((tmp_path / "results.json").read_text())["rows"]
    assert [(row["resolution"], row["corruption"]) for row in rows] == [
        (r, own) for own in (None, "degraded") for r in (16, 32, "native")
    ]
    assert rows[1]["metrics"]["ece"] != rows[4]["metrics"]["ece"]
    for step in (plan.steps, 2):
        rewind(plan, step)
        trainer.train(plan, Context())
        torch.testing.assert_close(weights(plan), unbroken, atol=0, rtol=0)


def test_corruptions_of_the_kinds_trained_on_are_marked_in_a_later_runs_tables_too(waves, teacher, tmp_path, capsys):
    changes = {"model.pretrained": teacher, "degrade.haze": None}
    trainer.train(robust_plan(waves.location, tmp_path / "a", **changes), Context())
    tiny_run(waves, tmp_path / "b", **{"model.pretrained": str(tmp_path / "a"), "stage2.epochs": 0})
    corruptions = ["contrast", "fog", "impulse_noise", "mixed"]
    options = {"data": waves.location, "resolutions": 32, "severities": 1, "corruptions": corruptions}
    pacfno.evaluate({"later": tmp_path / "b", "plain": teacher}, **options, verbose=True)
    out = capsys.readouterr().out
    assert re.findall(r"(\w+) +(\w+)†", out) == [("later", "contrast"), ("later", "mixed")] and "† Its training" in out


def test_blending_goes_part_of_the_way_back_but_not_to_a_new_head(waves, shards, teacher, tmp_path):
    ends = {}
    for blend in (0, 0.25):
        plan = robust_plan(waves.location, tmp_path / str(blend), **{"model.pretrained": teacher, "blend": blend})
        trainer.train(plan, Context())
        ends[blend] = weights(plan)["backbone.layer2.0.conv1.weight"]
    start = pacfno.load(teacher).backbone.layer2[0].conv1.weight
    torch.testing.assert_close(ends[0.25] - start, 0.75 * (ends[0] - start), atol=1e-7, rtol=1e-3)
    assert (ends[0] - start).abs().max() > 1e-5
    assert not robust_plan(
        shards.location, tmp_path / "new", **{"model.pretrained": teacher, "blend": 0.5}
    ).config.blend


def test_the_teacher_sees_the_clean_crop_at_its_own_size_and_its_classes_are_matched_by_name(teacher, tmp_path):
    data = patterns(tmp_path / "data", train=4, val=1)
    for split in ("train", "val"):
        shutil.rmtree(data / split / "both")
    changes = {"teacher": teacher, "model.backbone": "test_convnext", "model.size": 64, "degrade.probability": 1}
    changes |= {"model.pretrained": False, "distill": 0.5}
    model, task, batch = first_step(robust_plan(data, tmp_path / "run", **changes))
    targets, images, clean = task.examples(batch, 16, 0)
    assert torch.equal(clean, batch.views[64] / 255) and images.shape[-1] == 16
    logits, wanted = model(images), (pacfno.load(teacher)(clean)[:, [0, 2]] / 2).softmax(1)
    divergence = (wanted * (wanted.log() - (logits / 2).log_softmax(1))).sum()
    expected = F.cross_entropy(logits, targets, reduction="sum") + 0.5 * 4 * divergence
    torch.testing.assert_close(task.loss(model, targets, images, clean), expected)


def test_unlabelled_images_alone_teach_a_new_model_and_none_of_the_validation_is_among_them(teacher, tmp_path, capsys):
    source = patterns(tmp_path / "all", train=20, val=8)
    shutil.copytree(source / "val", tmp_path / "labelled" / "val")
    options = TINY | {"stage1.epochs": 12, "stage2.epochs": 0, "model.front": "resize", "workers": 1, "seed": 1}
    options |= {"data": tmp_path / "labelled", "unlabelled": source, "teacher": teacher, "distill": 1}
    options |= {"balance": "auto"}
    run = pacfno.train("demo", **options, out=tmp_path / "run", verbose=True)
    assert "Left out 24 of the unlabelled images" in capsys.readouterr().out
    assert run.results["images_seen"] == 12 * 56 and run.rows[-1]["metrics"]["top1"] > 80
    with pytest.raises(RunError, match=r"holds another run \(data was"):
        put(source / "more.jpg", picture())
        pacfno.train("demo", **options, out=tmp_path / "run")


def test_unlabelled_images_join_the_labelled_ones_and_are_never_held_out(colours, shards, teacher, tmp_path):
    extra = class_folders(tmp_path / "extra", {"grey": (128, 128, 128)}, train=16)
    config = recipes.configure("robust", {"data": str(colours), "unlabelled": str(extra)})
    joined = open_training_data(config, print)
    seen = [label for batch in ShardLoader(joined, "train", 4, [8], holdout=0.25).epoch() for label in batch.targets]
    assert np.bincount(np.add(seen, 1)).tolist() == [16, 12, 12, 12]
    held = [next(ShardLoader(own, "holdout", 99, [8], holdout=0.25).epoch()) for own in (joined, shards)]
    assert torch.equal(held[0].views[8], held[1].views[8])


def test_a_teacher_is_known_by_its_content_and_refused_if_it_cannot_teach(waves, shards, teacher, tmp_path):
    moved = str(shutil.copytree(teacher, tmp_path / "moved"))
    first, second = (tiny_plan(waves, tmp_path / "a", teacher=own, distill=1) for own in (teacher, moved))
    assert first.identity == second.identity != tiny_plan(waves, tmp_path / "b", distill=1).identity
    assert np.isin(waves.sources("train")["digest"], first.inherited).all()
    with pytest.raises(RunError, match="does not know 3 of the data's classes, such as blue"):
        tiny_plan(shards, tmp_path / "c", teacher=teacher, distill=1)
    with pytest.raises(RunError, match="does nothing while distill is 0"):
        tiny_plan(waves, tmp_path / "c", teacher=teacher)
    with pytest.raises(RunError, match="unlabelled images would teach nothing"):
        tiny_plan(shards, tmp_path / "c", unlabelled=str(tmp_path), distill=1)


def test_a_new_head_without_any_label_is_refused(teacher, colours, tmp_path):
    data = class_folders(tmp_path / "data", val=2)
    with pytest.raises(RunError, match="no teacher knows these classes"):
        robust_plan(data, tmp_path / "run", **{"model.pretrained": teacher, "unlabelled": str(colours)})


@pytest.mark.parametrize(
    ("backbone", "ends"),
    [
        ("resnet18", ["layer1", "layer2", "layer3", "layer4"]),
        ("tf_efficientnet_b0", ["blocks.1", "blocks.2", "blocks.4", "bn2"]),
        ("torchvision/vgg11", ["features.4", "features.9", "features.14", "features.19", "features", "avgpool"]),
    ],
)
def test_stages_end_where_the_maps_change_size(backbone, ends):
    with torch.device("meta"):
        model = create_model(ModelConfig(backbone=backbone, front="resize", size=64), "ab").eval()
    assert stage_ends(model) == [f"backbone.{name}" for name in ends]


@pytest.mark.parametrize("by", ["steps", "least squares"])
def test_matching_features_brings_a_converted_backbones_maps_back(waves, teacher, tmp_path, by):
    (batch,), errors = ShardLoader(waves, "val", 99, [32]).epoch(), {}
    changes = {"model.pretrained": teacher, "model.wavelet": "haar", "model.front": "resize", "resolutions": []}
    changes |= {"stage2.epochs": 4, "stage2.backbone_lr": 3e-3, "degrade.probability": 0, "distill": 0}
    if by == "least squares":
        changes |= {"stage2.epochs": 1e-9, "stage2.backbone_lr": 1e-9}

    def maps(folder):
        model = pacfno.load(folder)
        return model.backbone.forward_features(model.normalise(batch.views[32] / 255))

    for weight in (0, 20):
        changes["teacher"] = teacher if weight and by == "steps" else None  # a named teacher starts no refit
        trainer.train(
            robust_plan(waves.location, tmp_path / str(weight), **changes, distill_features=weight), Context()
        )
        errors[weight] = F.mse_loss(maps(tmp_path / str(weight)), maps(teacher))
    assert errors[20] < 0.8 * errors[0], errors


@pytest.mark.parametrize(("side", "size"), [(20, 96), (60, 128), (120, 160)])
def test_small_images_get_a_smaller_model_unless_a_size_is_given(tmp_path, side, size):
    for number in range(24):
        path = tmp_path / "data" / ("val" if number < 4 else "train") / "ab"[number % 2] / f"{number}.jpg"
        put(path, picture(seed=number, size=(side, side)))
    for given, expected in ((None, size), (64, 64)):
        plan = robust_plan(tmp_path / "data", tmp_path / str(given), **{"model.pretrained": False, "model.size": given})
        assert plan.resolutions[-1] == trainer.Trainer(plan, Context()).learner.model.size == expected


@pytest.mark.parametrize(("backbone", "size"), [("test_resnet", 96), ("test_vit", 160)])
def test_weights_that_are_for_one_size_keep_it(shards, tmp_path, backbone, size):
    torch.save(timm.create_model(backbone).state_dict(), tmp_path / "weights.pth")
    changes = {"model.backbone": backbone, "model.pretrained": str(tmp_path / "weights.pth")}
    model, task, batch = first_step(robust_plan(shards.location, tmp_path / "run", **changes))
    loss = task.loss(model, *task.examples(batch, 16, 0))
    assert model.size == size and loss > 8 * np.log(3) + 0.01  # a head of zeros, and features that differ
