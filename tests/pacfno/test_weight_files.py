"""Weights as other programs save them, as `model.pretrained` and as a MODEL."""

import argparse
import json
import os
import re
import shutil
from collections import OrderedDict, defaultdict
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from torch import nn

import pacfno
from cluster.cli import evaluate, predict, train
from cluster.runs.models import open_model, starting_weights
from pacfno import ModelError, to_wavecnet
from pacfno.config import ModelConfig
from pacfno.pretrained import start_model
from tests.making import COLOURS, TINY, options, picture, put

BACKBONE, CLASSES = "test_resnet", sorted(COLOURS)


def network(name=BACKBONE, classes=3, **options):
    return timm.create_model(name, num_classes=classes, zero_init_last=False, **options).eval()


def under(prefix, tensors):
    return {prefix + key: tensor for key, tensor in tensors.items()}


def renamed(tensors, old, new):
    return {re.sub(old, new, key): tensor for key, tensor in tensors.items()}


def saved(folder, content, **options):
    torch.save(content, folder / "w.pth", **options)
    return str(folder / "w.pth")


def started(file, **changes):
    config = ModelConfig(**{"backbone": BACKBONE, "size": 32, "front": "resize", "pretrained": file} | changes)
    return start_model(config, CLASSES, starting_weights(config))


LAYOUTS = {
    "lightning": lambda own, other: {
        "state_dict": under("model.", own) | {"criterion.weight": torch.ones(3)},
        "hyper_parameters": {"root": Path("/data")},
        "callbacks": {"ModelCheckpoint": {"best_model_score": torch.tensor(0.3)}},
    },
    "tutorial": lambda own, other: {"model_state_dict": own, "optimizer_state_dict": {"state": {0: other}}},
    "numpy": lambda own, other: {
        "state_dict": under("module.", own),
        "best": np.float64(70.1),
        "losses": np.arange(3.0),
        "history": defaultdict(list, loss=[np.float32(1)]),
        "args": argparse.Namespace(lr=0.1),
    },
    "timm's EMA": lambda own, other: {"state_dict": other, "state_dict_ema": own},
    "AveragedModel": lambda own, other: {"model": other, "model_ema": under("module.", own) | {"n": torch.tensor(4)}},
    "EMA beside": lambda own, other: {"state_dict": under("net.", other) | under("ema.ema_model.", own)},
    "a teacher beside": lambda own, other: under("teacher.", other) | under("net.", own),
    "compiled": lambda own, other: under("module._orig_mod.", own),
    "a loss beside": lambda own, other: own | {"loss_fn.weight": torch.ones(3), "step": torch.tensor(1)},
    "dropout in the head": lambda own, other: renamed(own, r"^fc\.", "fc.1."),
    "the head outside": lambda own, other: renamed(under("encoder.", own), r"^encoder\.fc\.", "classifier.2."),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_network_that_was_saved(tmp_path, layout):
    own, x = network(), torch.rand(2, 3, 32, 32)
    file = saved(tmp_path, LAYOUTS[layout](own.state_dict(), network().state_dict()))
    model = open_model(f"{file},backbone={BACKBONE},size=32")
    torch.testing.assert_close(model(x), own((x - model.mean) / model.std))
    assert torch.equal(started(file).model.backbone.layer4[0].conv1.weight, own.layer4[0].conv1.weight)


@pytest.mark.parametrize(
    "names", [{"classes": CLASSES[::-1]}, {"class_to_idx": {"blue": 2, "green": 1, "red": 0}}], ids=["list", "mapping"]
)
def test_a_head_whose_classes_are_named_carries_over(tmp_path, names):
    own = network()
    start = started(saved(tmp_path, {"model": own.state_dict()} | names))
    assert torch.equal(start.model.backbone.fc.weight, own.fc.weight.flip(0)) and not start.new_head


def test_a_deeper_head_is_left_behind(tmp_path):
    own = network()
    own.fc = nn.Sequential(nn.Linear(own.num_features, 8), nn.ReLU(), nn.Linear(8, 3))
    file = saved(tmp_path, {"model": own.state_dict(), "classes": CLASSES, "arch": BACKBONE})
    assert started(file).new_head
    with pytest.raises(ModelError, match="no head of one linear layer"):
        open_model(file)


@pytest.mark.parametrize(("name", "after_low_band"), [("resnet18", "conv2"), ("resnet26", "conv3")])
def test_the_wavecnet_authors_layout(tmp_path, name, after_low_band):
    """Their low bands are layers of their own, so the layers after them are numbered one higher."""
    ours, theirs, x = to_wavecnet(network(name), "haar"), network(name), torch.rand(1, 3, 32, 32)
    theirs.load_state_dict(ours.state_dict())
    for block in (theirs.layer2[0], theirs.layer3[0], theirs.layer4[0]):
        setattr(block, after_low_band, nn.Sequential(nn.Identity(), getattr(block, after_low_band)))
        block.downsample = nn.Sequential(nn.Identity(), *block.downsample)
    file = saved(tmp_path, {"state_dict": under("module.", theirs.state_dict())})
    model = pacfno.from_weights(file, name, size=32, wavelet="haar")
    torch.testing.assert_close(model(x), ours((x - model.mean) / model.std), atol=1e-3, rtol=1e-3)
    assert not started(file, backbone=name, wavelet="haar").stale_statistics
    with pytest.raises(ModelError, match="is a WaveCNet; name its wavelet"):
        started(file, backbone=name)


class Trap:
    def __init__(self, folder):
        self.folder = str(folder)

    def __reduce__(self):
        return os.mkdir, (self.folder,)


def weights(**options):
    return network(**options).state_dict()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (lambda _: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer.*git lfs pull"),
        (lambda _: b"<!DOCTYPE html><title>Sign in</title>", "a web page"),
        (lambda _: b"PK\3\4 cut short", "is damaged"),
        (lambda _: {"epoch": 3}, "holds no named tensors"),
        (lambda _: network(), r"pickled timm\S*ResNet.*state_dict"),
        (lambda folder: {"state_dict": weights(), "x": Trap(folder / "ran")}, "mkdir, which could run code"),
        (lambda _: weights(in_chans=1), r"conv1.0.weight is \[\d+, 1, 3, 3\].*images of 1 channels"),
        (lambda _: weights() | {"attention.weight": torch.ones(2)}, r"1 unexpected \(attention.weight\)"),
        (lambda _: weights(name="resnet18"), r"missing \(conv1.0.weight.*set model.backbone to resnet18.tv_in1k$"),
        (lambda _: OrderedDict(fold0=weights(), fold1=weights()), r"twice, as fold0.\* and as fold1.\*"),
    ],
)
def test_a_refusal_names_the_cause(tmp_path, content, words):
    made = content(tmp_path)
    file = str(put(tmp_path / "w.pth", made)) if isinstance(made, bytes) else saved(tmp_path, made)
    with pytest.raises(ModelError, match=words) as error:
        started(file)
    assert "\n" not in str(error.value) and not (tmp_path / "ran").exists()


def test_the_old_format_is_refused_with_a_cure_that_works(tmp_path):
    old = saved(tmp_path, (own := network()).state_dict(), _use_new_zipfile_serialization=False)
    with pytest.raises(ModelError, match=r"before 1\.6") as error:
        started(old)
    exec(str(error.value).partition("convert it: ")[2], {"torch": torch, "FILE": old, "NEW_FILE": tmp_path / "new.pth"})
    assert torch.equal(
        started(str(tmp_path / "new.pth")).model.backbone.layer1[0].conv1.weight, own.layer1[0].conv1.weight
    )


def test_a_common_network_is_recognised_unless_another_has_its_shapes(tmp_path):
    assert open_model(saved(tmp_path, weights(name="resnet18"))).config.backbone == "resnet18.tv_in1k"
    with pytest.raises(ModelError, match=r"fits efficientnet_b0 and tf_efficientnet_b0 alike.*,backbone="):
        open_model(saved(tmp_path, timm.create_model("efficientnet_b0").state_dict()))


def test_a_weights_file_goes_through_the_commands(colours, tmp_path, capsys):
    trained = pacfno.train(
        "demo", data=colours, out=tmp_path / "run", workers=1, batch_size=8, resolutions=[],
        model={"size": 32, "front": "resize"}, stage1={"epochs": 5}, stage2={"epochs": 0},
    )  # fmt: skip
    model = pacfno.load(trained)
    content = {"state_dict": under("net.", model.backbone.state_dict())}
    name = f"{saved(tmp_path, content)},backbone={model.config.backbone},size=32"
    evaluate.main([name, "--data", str(colours), "--resolutions", "32", "--out", str(tmp_path / "scores")])
    (row,) = json.loads((tmp_path / "scores/results.json").read_text())["rows"]
    assert (row["model"], row["metrics"]["top1"]) == ("w.pth", 100) and "names no classes" in capsys.readouterr().out
    red = put(tmp_path / "red.jpg", picture(COLOURS["red"]))
    for classes in (colours / "train", put(tmp_path / "names.txt", "blue\r\ngreen\r\nred\r\n")):
        predict.main([f"{name},classes={classes}", str(red), "--json"])
        assert json.loads(capsys.readouterr().out)[0]["predictions"][0]["class"] == "red"
    with pytest.raises(SystemExit, match="has 3 outputs, and 2 classes are named"):
        predict.main([f"{name},classes={colours}", str(red)])


@pytest.fixture
def on_the_hub(tmp_path, monkeypatch):
    """A repository as the hub's client keeps it once it has been downloaded, with what timm uploads."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    repository, own = tmp_path / "hub/models--someone--colours", network()
    snapshot = repository / "snapshots" / put(repository / "refs/main", "0" * 40).read_text()
    published = own.pretrained_cfg | {"mean": [0.1, 0.2, 0.3], "input_size": [3, 48, 48]}
    config = {"architecture": BACKBONE, "num_classes": 3, "label_names": CLASSES, "pretrained_cfg": published}
    put(snapshot / "config.json", json.dumps(config))
    put(snapshot / "model.safetensors", safetensors.torch.save(own.state_dict()))
    return "hf-hub:someone/colours", own


def test_a_model_on_the_hub_brings_its_classes_size_and_normalisation(on_the_hub):
    (name, own), x = on_the_hub, torch.rand(1, 3, 48, 48)
    model, start = open_model(name), started(name, size=48)
    expected = own((x - torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1)) / model.std)
    torch.testing.assert_close((model(x), start.model.eval()(x)), (expected, expected))
    assert model.classes == tuple(CLASSES) and model.size == 48
    with pytest.raises(ModelError, match="cannot fetch hf-hub:someone/else"):
        open_model("hf-hub:someone/else")


def test_a_run_on_a_backbone_from_the_hub_opens_without_it(on_the_hub, shards, tmp_path, monkeypatch):
    monkeypatch.setattr("cluster.training.report.write_report", lambda *_: "")
    (name, own), run = on_the_hub, tmp_path / "run"
    given = {"model.backbone": name, "model.pretrained": "true", "model.size": "null", "teacher": name, "distill": 1}
    frozen = {"stage1.epochs": 0, "stage2.epochs": 0.2, "stage2.backbone_lr": 0, "workers": 1}
    train.main(options(TINY | given | frozen | {"recipe": "demo", "data": shards.location, "out": run}))
    shutil.rmtree(tmp_path / "hub")
    model = pacfno.load(run)
    assert model.size == 48 and model.mean.flatten().tolist() == pytest.approx([0.1, 0.2, 0.3])
    assert torch.equal(model.backbone.fc.weight, own.fc.weight)
    with pytest.raises(ModelError, match="is a pacfno model"):
        pacfno.from_weights(run)
