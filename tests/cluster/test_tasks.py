"""Distillation, super-resolution, voxels and boxes, each through the one loop and the commands."""

import io
import json
import shutil
from contextlib import redirect_stdout

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from spandrel.architectures.Compact import Compact

import pacfno
from cluster.cli import evaluate, export, inspect, predict, train
from cluster.config import recipes
from cluster.distributed.context import Context
from cluster.errors import RunError
from cluster.tasks import TASKS
from cluster.tasks.average_precision import METRICS, AveragePrecision
from cluster.tasks.classification import Classification
from cluster.tasks.detection import Detection
from cluster.training import trainer
from data_shards import ShardLoader, prepare
from pacfno.config import ModelConfig
from pacfno.creation import create_model
from pacfno.saving import to_bytes
from tests.cluster.test_loop import rewind, weights
from tests.making import COLOURS, TINY, class_folders, put, scenes, solids, tiny_plan, tiny_run
from tests.processes import on_ranks

SOLIDS = {"model.backbone": "resnet16_3d", "model.front": "resize", "model.wavelet": "haar", "stage2.epochs": 0}
BOXES = {
    "model.backbone": "resnet10t",
    "model.front": "resize",
    "model.wavelet": "ch2.2",
    "model.size": 48,
    "resolutions": [],
    "batch_size": 2,
    "stage1.epochs": 0.5,
    "stage2.epochs": 0.5,
}


@pytest.fixture(scope="module")
def earlier(shards, tmp_path_factory):
    return tiny_run(shards, tmp_path_factory.mktemp("earlier"), **{"model.front": "resize"}).folder.location


@pytest.fixture(scope="module")
def coco(tmp_path_factory):
    return scenes(tmp_path_factory.mktemp("coco"), train=4, val=5)


@pytest.fixture(scope="module")
def boxes(coco):
    return prepare.open_data(str(coco))


def rows(folder):
    return json.loads((folder / "results.json").read_text())["rows"]


@pytest.mark.parametrize("name", recipes.SHIPPED)
def test_every_recipe_makes_a_model(name):
    config = recipes.configure(name, {})
    with torch.device("meta"):
        model = create_model(config.model, ["a", "b"])
    assert (config.stage1.epochs or config.stage2.epochs) and model.get_submodule(model.head)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("inception-v3", (2, 1, 1e-3, 1e-6)),
        ("vit-b16", (2, 1, 1e-3, 1e-6)),
        ("convnext-tiny", (4, 2, 2e-4, 2e-6)),
        ("cars", (4, 2, 1e-3, 1e-6)),
        ("pets", (2, 2, 1e-3, 1e-5)),
        *((name, (2, 1, 1e-3, 1e-6)) for name in ("resnet18", "flowers", "aircraft", "food")),
    ],
)
def test_recipes_have_the_papers_tables_9_and_10(name, settings):
    config = recipes.configure(f"pacfno-{name}", {})
    assert (config.model.branches, config.model.stages, config.stage1.lr, config.stage2.lr) == settings


def test_distillation_adds_the_divergence_from_the_original_at_full_size(shards, earlier, tmp_path):
    plan = tiny_plan(shards, tmp_path, **{"model.pretrained": earlier, "model.wavelet": "haar", "distill": 0.5})
    running, teacher = trainer.Trainer(plan, Context()), pacfno.load(earlier)
    model, task = running.learner.model.eval(), running.learner.task
    batch = next(running.batches(plan.stages[1], plan.stages[1].steps))
    assert set(batch.views) == {8, 32}
    logits, wanted = model(batch.views[8] / 255), (teacher(batch.views[32] / 255) / 2).softmax(1)
    divergence = (wanted * (wanted.log() - (logits / 2).log_softmax(1))).sum()
    expected = F.cross_entropy(logits, batch.targets, reduction="sum") + 0.5 * 4 * divergence
    torch.testing.assert_close(task.loss(model, *task.examples(batch, 8, 0)), expected)
    model.backbone.compile(
        backend="eager", dynamic=False
    )  # as on a GPU, the features are then caught inside compiled code
    task.loss(model, *task.examples(batch, 32, 0))
    torch.testing.assert_close(task.loss(model, *task.examples(batch, 8, 0)), expected)


def test_a_teacher_with_more_classes_teaches_under_mixup_and_one_with_others_does_not(earlier, tmp_path, capsys):
    changes = {
        "model.pretrained": earlier,
        "distill": 100,
        "augment.cutmix": 1,
        "optimizer.ema": 0.5,
        "stage1.epochs": 0,
    }
    changes |= {"augment.label_smoothing": 1, "stage2.epochs": 12}  # the labels say nothing, and pull towards 50:50
    fewer = class_folders(tmp_path / "fewer", {name: COLOURS[name] for name in ("blue", "red")}, train=8, val=2)
    fewer, distance = prepare.open_data(str(fewer)), {}
    on_ranks(2, trainer.train, tiny_plan(fewer, tmp_path / "taught", **changes))
    tiny_run(fewer, tmp_path / "untaught", **changes | {"distill": 0})
    (batch,) = ShardLoader(fewer, "val", 4, [32]).epoch()
    wanted = pacfno.load(earlier)(batch.views[32] / 255)[:, [0, 2]].softmax(dim=1)
    for name in ("taught", "untaught"):
        distance[name] = (pacfno.load(tmp_path / name)(batch.views[32] / 255).softmax(dim=1) - wanted).abs().mean()
    assert distance["taught"] < distance["untaught"] / 2, distance
    other = tiny_plan(prepare.open_data("demo"), tmp_path / "other", **changes)
    assert "labels alone" in capsys.readouterr().out and not trainer.Trainer(other, Context()).learner.task.distillation


@pytest.mark.parametrize("task", ["distillation", pytest.param("faster_rcnn", marks=pytest.mark.slow)])
def test_resuming_gives_the_unbroken_runs_bits(shards, boxes, earlier, tmp_path, task):
    distilled = {"model.pretrained": earlier, "distill": 1, "model.wavelet": "haar", "stage1.epochs": 0.4}
    data, changes = (shards, distilled) if task == "distillation" else (boxes, BOXES | {"model.detector": task})
    plan = tiny_run(data, tmp_path, **changes | {"stage2.epochs": 1, "checkpoint.every_steps": 2, "checkpoint.keep": 9})
    unbroken = weights(plan)
    rewind(plan, plan.steps - 1)
    trainer.train(plan, Context())
    torch.testing.assert_close(weights(plan), unbroken, atol=0, rtol=0)


def test_a_new_task_is_one_class_and_one_line(shards, colours, tmp_path, monkeypatch):
    class Contrary(Classification):
        def loss(self, model, targets, *images):
            return super().loss(model, (targets + 1) % 3, *images)

        @staticmethod
        def predictions(model, output, given, top, least_score):
            return [{"next": model.classes[output.argmax()]}]

    monkeypatch.setitem(TASKS, "contrary", Contrary)
    run = pacfno.train("demo", **TINY | {"stage1.epochs": 5, "model.task": "contrary"}, data=shards.location, workers=1)
    assert run.rows[0]["metrics"]["top1"] == 0
    assert pacfno.predict(run, colours / "val/blue/0.jpg")[0]["predictions"] == [{"next": "green"}]


def test_a_concat_run_starts_from_plain_weights_and_from_its_own(shards, earlier, tmp_path):
    changes = {"model.backbone": "resnet18", "stage1.epochs": 0.2, "stage2.epochs": 0}
    source = tiny_run(shards, tmp_path / "plain", **changes)
    for name in ("first", "second"):
        concat = {"model.wavelet": "haar", "model.mode": "concat", "model.pretrained": source.folder.location}
        source = tiny_run(shards, tmp_path / name, **changes, **concat, **{"stage1.backbone_lr": 0})
    plain, wide = (pacfno.load(tmp_path / name).backbone.layer2[0].conv2.weight for name in ("plain", "second"))
    assert torch.equal(wide[:, ::4], plain) and wide.shape[1] == 512


def test_super_resolution_is_frozen_and_stored_in_the_model(shards, earlier, tmp_path):
    networks = {scale: Compact(num_feat=4, num_conv=1, upscale=scale) for scale in (2, 4)}
    files = [str(tmp_path / f"x{scale}.pth") for scale in networks]
    for file, network in zip(files, networks.values(), strict=True):
        torch.save({"params": network.state_dict()}, file)
    data = ["--data", shards.location, "--resolutions", "8", "--attacks", "fgsm"]
    evaluate.main([earlier, *data, "--sr", *files, "--out", str(tmp_path / "measured")])
    assert [row["count"] for row in rows(tmp_path / "measured")] == [21, 21]
    changes = {"model.pretrained": earlier, "model.front": "sr", "model.sr": files, "optimizer.ema": 0.5}
    tiny_run(shards, tmp_path / "run", **changes)
    with pytest.raises(pacfno.ModelError, match="second network of scale 2"):
        tiny_plan(
            shards,
            tmp_path / "twice",
            **changes | {"model.sr": [files[0], shutil.copy(files[0], str(tmp_path / "copy.pth"))]},
        )
    for file in tmp_path.glob("*.pth"):
        file.write_text("gone")
    with pytest.raises(pacfno.ModelError, match=r"spandrel cannot load .*x2\.pth"):
        tiny_plan(shards, tmp_path / "damaged", **changes)
    model, x = pacfno.load(tmp_path / "run"), torch.rand(2, 3, 8, 8)
    torch.testing.assert_close(model(x), model(networks[4](x).clamp(0, 1)), atol=1e-4, rtol=1e-4)
    assert str(tmp_path).encode() not in (tmp_path / "run/model.safetensors").read_bytes()


def test_a_3d_wavecnet_goes_through_every_command(tmp_path, capsys):
    root, run = solids(tmp_path / "solids", train=2, test=1), tmp_path / "run"
    tiny_run(prepare.open_data(str(root)), run, **SOLIDS, **{"optimizer.accumulate": 2})
    evaluate.main([str(run), "--data", str(root), "--out", str(tmp_path / "measured")])
    assert [(row["resolution"], row["count"]) for row in rows(run)] == [(32, 4)]
    assert rows(tmp_path / "measured")[0]["metrics"] == rows(run)[0]["metrics"]
    inspect.main([str(root)])
    export.main([str(run), str(tmp_path / "m.onnx")])
    assert "(batch, 1, 32, 32, 32)" in capsys.readouterr().out
    predict.main([str(run), str(root / "box"), "--json"])
    assert [len(answer["predictions"]) for answer in json.loads(capsys.readouterr().out)] == [3] * 3


@pytest.mark.parametrize("batch_size", [2, 3])
def test_a_pass_of_one_sample_trains_though_its_last_maps_have_one_value(shards, tmp_path, batch_size):
    keys = {"model.backbone": "resnet10t", "model.size": 32, "batch_size": batch_size, "optimizer.accumulate": 2}
    plan = tiny_run(shards, tmp_path, **keys, **{"stage1.epochs": 0.2, "stage2.epochs": 0})
    network = pacfno.load(tmp_path).backbone
    assert network.bn1.num_batches_tracked == 2 * plan.steps
    assert network.layer4[0].bn2.num_batches_tracked == (batch_size - 2) * plan.steps


@pytest.mark.parametrize("detector", ["faster_rcnn", "retinanet"])
def test_a_detector_takes_steps_on_two_ranks_and_goes_through_the_commands(coco, boxes, tmp_path, capsys, detector):
    run = tmp_path / "run"
    plan = tiny_plan(boxes, run, **BOXES, **{"model.detector": detector})
    on_ranks(2, trainer.train, plan)
    assert [line["stage"] for line in plan.folder.metrics()] == [1, 2] and "ap" in plan.folder.metrics()[-1]
    (row,) = rows(run)
    assert row["count"] == 5 and set(METRICS) <= set(row["metrics"])
    train.main(["--recipe", str(run / "config.yaml"), "--out", str(run)])
    evaluate.main([str(run), "--data", str(coco), "--out", str(tmp_path / "measured")])
    assert "AP50" in capsys.readouterr().out and "Detections" in (run / "report.html").read_text()
    eager = pacfno.load(run)  # after two steps it finds nothing, so make it answer everywhere
    for key, parameter in eager.named_parameters():
        if key.endswith(("cls_score.bias", "cls_logits.bias")):
            parameter.data[1:] = 50
    put(run / "model.safetensors", to_bytes(eager))
    same_name = [str(coco / split / "1.jpg") for split in ("train2017", "val2017")]
    predict.main([str(run), *same_name, "--least_score", "0", "--draw", str(tmp_path / "drawn"), "--json"])
    answers = json.loads(capsys.readouterr().out)
    assert [Image.open(answer["drawn"]).size for answer in answers] == [(480, 320)] * 2
    assert answers[0]["drawn"] != answers[1]["drawn"]
    edges = torch.tensor([found["box"] for found in answers[0]["predictions"]]).view(-1, 2)
    assert edges.amax(dim=0).tolist() == pytest.approx([120, 80], abs=2)


def test_a_detector_starts_from_a_classification_run(shards, boxes, tmp_path):
    own = {key: BOXES[key] for key in ("model.backbone", "model.wavelet")}
    source = tiny_run(shards, tmp_path / "source", **own, **{"stage2.epochs": 0}).folder.location
    plan = tiny_plan(boxes, tmp_path / "run", **BOXES, **{"model.detector": "retinanet", "model.pretrained": source})
    start, classifier = trainer.Trainer(plan, Context()).start, pacfno.load(source).backbone.state_dict()
    assert start.new_head and not start.stale_statistics
    assert all(torch.equal(tensor, classifier[key]) for key, tensor in start.model.backbone.state_dict().items())


@pytest.mark.parametrize("detector", ["faster_rcnn", "retinanet"])
def test_boxes_stay_in_float32_under_autocast(detector):
    config = ModelConfig(backbone="resnet10t", front="resize", size=32, detector=detector)
    model, seen = create_model(config, "ab").eval(), []
    anchors = model.detection.get_submodule("rpn." * (detector == "faster_rcnn") + "anchor_generator")
    anchors.register_forward_hook(lambda _, __, output: seen.extend(output))
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        (found,) = model([torch.rand(3, 32, 32)])
    assert {tensor.dtype for tensor in (found["boxes"], *seen)} == {torch.float32}


def scored(shards, shift, context):
    """Answers with the training targets, moved to the right by a share of their width."""
    scorer = AveragePrecision(context)
    for batch in ShardLoader(shards, "val", 3, [50], rank=context.rank, world_size=context.world_size).epoch():
        _, objects = Detection(None, None, None, context).examples(batch, 50, 0)
        for own in objects:
            own["boxes"][:, ::2] += shift * (own["boxes"][:, 2:3] - own["boxes"][:, :1])
            own["scores"] = torch.ones(len(own["labels"]))
        scorer.add(objects, batch)
    return scorer.score()[:2]


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_ground_truth_scores_100_on_any_number_of_ranks(boxes, ranks):
    for count, metrics in on_ranks(ranks, scored, boxes, 0):
        assert count == 5
        assert metrics == pytest.approx(dict.fromkeys(METRICS, 100) | {"ap_medium": None, "ap_large": None})


def test_average_precision_is_that_of_pycocotools_on_the_original_files(real_data):
    with redirect_stdout(io.StringIO()):
        truth = COCO(real_data / "coco/annotations/instances_val2017.json")
        found = [
            {
                "image_id": own["image_id"],
                "category_id": own["category_id"],
                "bbox": [x + 0.13 * w, y, w, h],
                "score": 1,
            }
            for own in truth.anns.values()
            for x, y, w, h in [own["bbox"]]
            if not own["iscrowd"]
        ]
        reference = COCOeval(truth, truth.loadRes(found), "bbox")
        reference.evaluate(), reference.accumulate(), reference.summarize()
    shards = prepare.open_data(str(real_data / "coco"))
    ((count, metrics), _) = on_ranks(2, scored, shards, 0.13)
    assert count == 24 and list(metrics.values()) == pytest.approx(100 * reference.stats[:6], abs=0.1)


@pytest.mark.parametrize(
    ("data", "changes", "words"),
    [
        ("boxes", {}, "is a model for images, and .* holds boxes; .* wavecnet-faster-rcnn"),
        ("shards", SOLIDS, "is a model for voxels, and .* holds images; .* robust"),
        ("shards", {"model.backbone": "vgg9_3d"}, "^the pacfno front .* cannot come before vgg9_3d"),
        ("boxes", BOXES | {"model.detector": "retinanet", "augment.mixup": 1}, "augment.mixup is for image class"),
        ("boxes", BOXES | {"model.detector": "retinanet", "model.backbone": "test_vit"}, "needs a ResNet"),
        ("shards", {"model.task": "detection"}, "no task 'detection' for images"),
        ("shards", {"model.front": "sr"}, "go together"),
        ("shards", {"model.mode": "concat"}, "needs a wavelet"),
    ],
)
def test_parts_that_do_not_fit_are_refused_before_anything_is_written(request, tmp_path, data, changes, words):
    with pytest.raises((RunError, pacfno.ModelError), match=words):
        tiny_plan(request.getfixturevalue(data), tmp_path / "run", **changes)
    assert not (tmp_path / "run").exists()


def test_the_default_recipe_goes_by_the_data(coco):
    config = recipes.configure(None, {"data": str(coco), "model.detector": "retinanet"})
    assert (config.model.detector, config.stage2.decay_at) == ("retinanet", (8, 11))
