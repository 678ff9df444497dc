import itertools
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from tensorboardX.proto import event_pb2

import pacfno
from cluster.config import recipes
from cluster.distributed.context import Context
from cluster.errors import RunError, Stopped
from cluster.runs.results import read_results
from cluster.training import checkpoint as checkpoints
from cluster.training import trainer
from cluster.training.batchnorm import synchronise_norms
from cluster.training.learner import Learner
from cluster.training.schedule import plan_stages
from data_shards import ShardLoader, storage
from pacfno.config import ModelConfig
from pacfno.model import Classifier
from pacfno.pretrained import start_model
from tests.making import tiny_plan, tiny_run
from tests.processes import on_ranks

EVERYTHING = {
    "model.wavelet": "ch2.2",
    "optimizer.ema": 0.9,
    "optimizer.clip": 1.0,
    "optimizer.accumulate": 2,
    "augment.mixup": 0.2,
    "augment.cutmix": 1.0,
    "augment.policy": "trivial",
    "augment.erasing": 0.3,
    "augment.label_smoothing": 0.1,
}


def weights(plan):
    with storage.fetched(plan.folder / "model.safetensors") as file:
        return pacfno.load(file).state_dict()


def steps_saved(plan):
    return list(plan.folder.checkpoints())


def last_checkpoint(plan):
    return checkpoints.load_latest(plan.folder)[0]


def rewind(plan, step):
    """Leave the folder as a run that was killed after its checkpoint at `step` would."""
    plan.folder.remove("model.safetensors", *(name for at, name in plan.folder.checkpoints().items() if at > step))


def plotted_steps(folder):
    (data,), steps = [file.read_bytes() for file in folder.glob("events.out.tfevents.*")], []
    while data:
        length = int.from_bytes(data[:8], "little")
        event, data = event_pb2.Event.FromString(data[12 : 12 + length]), data[16 + length :]
        steps += [event.step for value in event.summary.value if value.tag == "loss"]
    return steps


def test_a_run_learns_and_leaves_its_files(waves, tmp_path):
    plan = tiny_run(waves, tmp_path, **{"stage1.epochs": 10, "stage2.epochs": 10, "validate_every": 4})
    rows = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert [(row["resolution"], row["count"], row["metrics"]["top1"]) for row in rows] == [
        (r, 21, 100) for r in (8, 16, 32, "native")
    ]
    lines = plan.folder.metrics()
    assert [(line["step"], line["stage"]) for line in lines] == [(step, 1 + (step > 60)) for step in range(1, 121)]
    assert [line["step"] for line in lines if "top1" in line] == [24, 48, 60, 72, 96, 120]
    assert lines[-1]["loss"] < lines[0]["loss"] / 3 and plotted_steps(tmp_path) == list(range(1, 121))
    assert recipes.configure(str(tmp_path / "config.yaml"), {"out": str(tmp_path)}) == plan.config
    assert pacfno.load(tmp_path).front.blocks[0].spectral.abs().max() > 1e-3  # it starts at 0


@pytest.mark.parametrize("changes", [EVERYTHING, {"optimizer.name": "sgd", "precision": "fp16", "model.size": 16}])
def test_resuming_at_any_point_gives_the_unbroken_runs_bits(shards, tmp_path, changes):
    plan = tiny_run(shards, tmp_path, **changes, **{"checkpoint.every_steps": 1, "checkpoint.keep": 99})
    unbroken, losses = weights(plan), [line["loss"] for line in plan.folder.metrics()]
    for step in (18, 14, 6, 2):  # the end, within stage 2, the boundary, within stage 1
        rewind(plan, step)
        trainer.train(plan, Context())
        torch.testing.assert_close(weights(plan), unbroken, atol=0, rtol=0)
        assert [line["loss"] for line in plan.folder.metrics()] == losses
    assert plotted_steps(tmp_path) == list(range(1, 19))


@pytest.mark.parametrize("stop_at", range(1, 8))
def test_a_stop_at_any_moment_saves_and_changes_no_bit(shards, tmp_path, stop_at):
    """The flag is asked after each step and before each validation batch."""
    short = {"stage1.epochs": 0.2, "stage2.epochs": 0.4, "batch_size": 11, "optimizer.ema": 0.5, "model.size": 16}
    unbroken, plan = tiny_run(shards, tmp_path / "a", **short), tiny_plan(shards, tmp_path / "b", **short)
    asked, seen = itertools.count(), []
    with pytest.raises(Stopped):
        trainer.train(plan, Context(on_event=seen.append, stop_requested=lambda: next(asked) >= stop_at + 1))
    assert max(steps_saved(plan), default=0) == sum(event["kind"] == "log" for event in seen)
    trainer.train(plan, Context())
    torch.testing.assert_close(weights(plan), weights(unbroken), atol=0, rtol=0)
    assert read_results(plan.folder) == read_results(unbroken.folder)
    assert [(own["loss"], own.get("top1")) for own in plan.folder.metrics()] == [
        (own["loss"], own.get("top1")) for own in unbroken.folder.metrics()
    ]


def stopped_by_rank_1(plan, context):
    asked = itertools.count()
    with pytest.raises(Stopped):
        trainer.train(plan, replace(context, stop_requested=lambda: context.rank == 1 and next(asked) > 7))
    return steps_saved(plan)


def test_ranks_stop_together_though_one_alone_is_asked(shards, tmp_path):
    assert on_ranks(2, stopped_by_rank_1, tiny_plan(shards, tmp_path))[0] == [5]


def test_statistics_are_learned_in_stage_2_if_nothing_came_before(shards, tmp_path):
    trained = weights(tiny_run(shards, tmp_path, **{"stage1.epochs": 0}))
    assert trained["backbone.bn1.running_mean"].abs().max() > 0.01


@pytest.mark.parametrize(("backbone_lr", "logged"), [(1e-4, 1e-4), (0, 3e-3 * 0.5 * 4)])
def test_the_logged_rate_is_that_of_most_of_the_learning_weights(shards, tmp_path, backbone_lr, logged):
    rates = {"stage2.backbone_lr": backbone_lr, "optimizer.front_lr_scale": 0.5, "optimizer.spectral_lr_scale": 4}
    plan = tiny_run(shards, tmp_path, **rates, **{"stage1.epochs": 0, "stage2.warmup": 0, "stage2.decay": "step"})
    assert [line["lr"] for line in plan.folder.metrics()] == pytest.approx([logged] * 12)


def test_three_ranks_resume_to_the_bit_and_fewer_see_the_same_samples(shards, tmp_path):
    plan = tiny_plan(shards, tmp_path, **{"checkpoint.every_steps": 4, "checkpoint.keep": 99, "model.size": 48})
    on_ranks(3, trainer.train, plan)
    unbroken, samples = weights(plan), [line["sample_digest"] for line in plan.folder.metrics()]
    rewind(plan, 8)
    on_ranks(3, trainer.train, plan)
    torch.testing.assert_close(weights(plan), unbroken, atol=0, rtol=0)
    rewind(plan, 4)
    trainer.train(plan, Context())
    assert [line["sample_digest"] for line in plan.folder.metrics()] == samples and len(set(samples)) == 18


def test_a_run_on_s3_resumes(shards, bucket):
    plan = tiny_run(shards, f"{bucket}/run")
    unbroken = weights(plan)
    rewind(plan, 6)
    trainer.train(plan, Context())
    torch.testing.assert_close(weights(plan), unbroken, atol=0, rtol=0)
    assert [line["step"] for line in plan.folder.metrics()] == list(range(1, 19))
    assert sum(name.startswith("events.out") for name in storage.sizes(plan.folder.location)) == 1


def gradients(plan, context):
    torch.manual_seed(0)
    model = start_model(plan.config.model, plan.shards.classes, None).model
    learner, stage = Learner(model, False, plan.config, context), plan.stages[-1]
    learner.begin(stage)
    model.eval()
    found = {}
    learner.optimizer.register_step_pre_hook(
        lambda *_: found.update({k: p.grad.tolist() for k, p in model.named_parameters()})
    )
    batch = next(ShardLoader(plan.shards, "train", 8, [16], rank=context.rank, world_size=context.world_size).epoch(0))
    loss = learner.step(stage.steps.start, batch, 16)
    return context.sum(loss).item(), found


@pytest.mark.parametrize(("ranks", "passes"), [(2, 1), (3, 1), (3, 2), (1, 3)])
def test_any_division_of_a_batch_gives_the_gradients_of_one_rank(shards, tmp_path, ranks, passes):
    wavelet = {"model.wavelet": "haar"}
    loss, expected = gradients(tiny_plan(shards, tmp_path, **wavelet), Context())
    for own_loss, own in on_ranks(
        ranks, gradients, tiny_plan(shards, tmp_path, **wavelet, **{"optimizer.accumulate": passes})
    ):
        assert own_loss == pytest.approx(loss)
        for key, gradient in expected.items():
            torch.testing.assert_close(torch.tensor(own[key]), torch.tensor(gradient), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("rate", [0, 1e-3])
def test_stage_2_freezes_statistics_and_at_rate_0_the_backbone(shards, tmp_path, rate):
    earlier = tiny_run(shards, tmp_path / "earlier")
    changes = {"model.pretrained": earlier.folder.location, "stage1.epochs": 0, "stage2.backbone_lr": rate}
    plan = tiny_plan(shards, tmp_path / "later", **changes)
    on_ranks(2, trainer.train, plan)
    before, after = weights(earlier), weights(plan)
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    assert "front.blocks.0.spectral" in changed and ("backbone.fc.weight" in changed) == bool(rate)
    assert not any("running" in key for key in changed if key.startswith("backbone"))
    saved = last_checkpoint(plan).state["optimizer"]
    assert any(key.startswith("backbone") for key in saved) == bool(rate)


def test_a_converted_backbone_has_its_statistics_measured_again(shards, tmp_path):
    earlier = tiny_run(shards, tmp_path / "earlier")
    changes = {
        "model.pretrained": earlier.folder.location,
        "model.wavelet": "haar",
        "stage1.epochs": 0,
        "stage2.backbone_lr": 0,
    }
    key = "backbone.layer1.0.bn1.running_var"
    assert not torch.allclose(
        weights(tiny_run(shards, tmp_path / "later", **changes))[key], weights(earlier)[key], rtol=0.2
    )


def test_a_deep_front_is_saved_with_statistics_that_fit_its_weights(shards, tmp_path):
    fast = {"model.stages": 4, "model.branches": 1, "stage2.lr": 0.01, "stage2.decay": "step", "stage1.epochs": 0}
    model = pacfno.load(tiny_run(shards, tmp_path, **fast).folder.location)
    (batch,) = ShardLoader(shards, "train", 48, [16]).epoch(0)
    mean = model.front(model.normalise(batch.views[16] / 255)).mean(dim=(0, 2, 3))
    assert (mean - model.front.norm.bias).abs().max() < 0.3


def test_a_loss_that_is_not_finite_stops_all_ranks_and_is_never_saved(shards, tmp_path):
    plan = tiny_plan(shards, tmp_path, **{"stage2.lr": 1e30, "stage2.backbone_lr": 1e30, "checkpoint.every_steps": 1})
    with pytest.raises(RunError, match=r"stopped being finite.*stage2\.lr"):
        on_ranks(2, trainer.train, plan)
    last = last_checkpoint(plan)
    assert all(tensor.isfinite().all() for tensor in last.state["model"].values())
    assert not plan.folder.has("model.safetensors")


def test_checkpoints_come_by_the_clock_and_at_each_epochs_end(shards, tmp_path):
    timed = tiny_run(shards, tmp_path / "a", **{"checkpoint.every_minutes": 1e-9, "checkpoint.keep": 3, "log_every": 4})
    assert steps_saved(timed) == [16, 17, 18]
    long = tiny_run(
        shards, tmp_path / "c", **{"batch_size": 1, "stage1.epochs": 0, "checkpoint.keep": 9, "model.size": 16}
    )
    assert steps_saved(long) == [48, 96]


def test_the_folder_of_another_run_is_refused_by_key(shards, colours, tmp_path):
    from data_shards.prepare import shard

    out = tmp_path / "run"
    tiny_plan(shards, out, seed=9)  # an attempt that saved nothing does not hold the folder
    tiny_run(shards, out)
    before = (out / "config.yaml").read_text()
    with pytest.raises(RunError, match=r"model\.branches was 2, now 4; stage2\.epochs was 2\.0, now 3\.0"):
        tiny_plan(shards, out, **{"model.branches": 4, "stage2.epochs": 3})
    with pytest.raises(RunError, match="data was"):
        tiny_plan(shard(str(colours), str(tmp_path / "other"), seed=1), out)
    assert (out / "config.yaml").read_text() == before
    moved = type(shards)(shutil.copytree(shards.location, tmp_path / "moved"))
    assert tiny_plan(moved, out, workers=3).folder.has("model.safetensors")


def test_a_small_split_lowers_the_batch_and_still_trains(shards, tmp_path, capsys):
    plan = tiny_plan(shards, tmp_path, **{"batch_size": 256, "stage1.epochs": 0.01, "stage2.min_steps": 7})
    assert (plan.config.batch_size, [len(stage.steps) for stage in plan.stages]) == (48, [1, 7])
    assert "a batch is 48, not 256" in capsys.readouterr().out


def test_schedules():
    (stage,) = plan_stages(recipes.configure("wavecnet-resnet18", {}), 224, steps_per_epoch=10)
    assert [stage.rate_factor(step) for step in (0, 299, 300, 600, 899)] == pytest.approx([1, 1, 0.1, 0.01, 0.01])
    (stage,) = plan_stages(recipes.configure("finetune", {}), 224, steps_per_epoch=25)
    assert [stage.rate_factor(step) for step in (0, 10, 55, 99)] == pytest.approx([1 / 11, 1, 0.5, 0], abs=1e-3)
    assert [stage.resolution(step) for step in range(5)] == [32, 64, 128, 224, 32]


def test_synchronised_norms_keep_a_wavecnets_low_bands():
    model = Classifier(ModelConfig(backbone="efficientnet_b0", size=64, wavelet="haar"), ["a", "b"]).eval()
    shapes, x = [], torch.rand(1, 3, 64, 64)
    model.backbone.conv_head.register_forward_hook(lambda _, __, output: shapes.append(output.shape))
    expected = model(x)
    synchronise_norms(model)
    torch.testing.assert_close(model.eval()(x), expected)
    assert shapes[0] == shapes[1] and isinstance(model.backbone.bn1, torch.nn.SyncBatchNorm)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_a_compiled_run_learns_on_a_gpu(shards, tmp_path, precision):
    plan = tiny_plan(shards, tmp_path, **{"model.wavelet": "ch2.2", "precision": precision, "stage1.epochs": 6})
    trainer.train(plan, Context(device=torch.device("cuda"), cores=3))
    assert json.loads(Path(plan.folder / "results.json").read_text())["rows"][-1]["metrics"]["top1"] == 100
