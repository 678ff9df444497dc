"""A user's own backbone, front, loss and transform, as the manual writes them."""

import json
import re
import shlex
import sys
from importlib import import_module

import pytest
import torch

import pacfno
from cluster.cli import export, predict, train
from data_shards import ShardLoader
from data_shards.views import Augmentation
from pacfno import COMMANDS, ModelError, parts
from tests.making import TINY, options, put, tiny_run
from tests.processes import BIN, ROOT, ray_head, run

PAGE = (ROOT / "docs/python.md").read_text()
SHORT = options(TINY | {"stage1.epochs": 0, "stage2.epochs": 1, "resolutions": [16]})
MORE = """
import random, numpy, timm, torch

def nothing(logits, targets): return 0 * logits.sum()
def detached(logits, targets): return logits.detach().sum()
def scaled(image): return image / 255
def headless(num_classes): return torch.nn.Flatten()
def needs_width(num_classes, width): ...
class Smoothed(torch.nn.CrossEntropyLoss):
    def __init__(self): super().__init__(label_smoothing=0.2)

shifted = lambda image: image + random.randrange(99) + numpy.random.randint(99) + torch.randint(99, ()).item()

def published(num_classes, pretrained):
    return timm.create_model("test_resnet", num_classes=num_classes)  # a stand-in for a download with a new head
"""


def forget():
    """As in a new process."""
    parts._imported.clear()
    parts._made.cache_clear()
    sys.modules.pop("my_parts", None)


@pytest.fixture
def project(colours, tmp_path, monkeypatch):
    """A working folder with the page's files."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    for name, content in re.findall(r"```\w+\n# (\S+)\n(.*?)```", PAGE, re.DOTALL):
        put(tmp_path / name, content + MORE * name.endswith(".py"))
    (tmp_path / "photos").symlink_to(colours)
    yield tmp_path
    forget()


def test_the_manuals_example_trains_and_opens_only_when_trusted(project, capsys):
    (first, *trains), (second, *evaluates) = map(shlex.split, re.findall(r"^pacfno (.*)", PAGE, re.MULTILINE))
    import_module(COMMANDS[first].module).main([*trains, *SHORT, "--workers", "1"])
    assert isinstance(pacfno.load("runs/mine").front[0], torch.nn.Upsample)

    forget()
    for opener in (
        lambda: predict.main(["runs/mine", "photos"]),
        lambda: export.main(["runs/mine", "m.onnx"]),
        lambda: train.main(["--model.pretrained", "runs/mine"]),
        lambda: import_module(COMMANDS[second].module).main(evaluates[:-1]),
    ):
        with pytest.raises(SystemExit, match=r"my_parts:network and my_parts:front.*--trust_code"):
            opener()
    with pytest.raises(ModelError, match="would run that code"):
        pacfno.load("runs/mine")
    assert "my_parts" not in sys.modules

    import_module(COMMANDS[second].module).main([*evaluates, "--resolutions", "32", "--out", "scores"])
    trained, scored = (json.loads((project / own / "results.json").read_text()) for own in ("runs/mine", "scores"))
    assert scored["rows"][0]["metrics"]["loss"] == pytest.approx(trained["rows"][1]["metrics"]["loss"], rel=1e-3)
    forget()
    assert "predictions" in pacfno.predict("runs/mine", "photos/val/red/0.jpg", trust_code=True)[0]


def test_the_loss_is_the_users(project, shards):
    def first_loss(name, **changes):
        plan = tiny_run(shards, project / name, **{"stage1.epochs": 0.1, "stage2.epochs": 0} | changes)
        return plan.folder.metrics()[0]["loss"]

    assert first_loss("none", loss="my_parts:nothing") == 0
    smoothed = first_loss("ours", **{"augment.label_smoothing": 0.2})
    assert first_loss("theirs", loss="my_parts:Smoothed") == pytest.approx(smoothed)


def test_a_transform_is_random_by_sample_alone_in_any_process(project, shards):
    def views(transform, workers):
        with ShardLoader(
            shards, "train", 8, [16], workers=workers, augmentation=Augmentation(transform=transform)
        ) as own:
            return torch.cat([batch.views[16].clone() for batch in own.epoch()])

    plain, here, apart = views(None, 0), *(views(parts.NamedPart("my_parts:shifted"), workers) for workers in (0, 2))
    assert torch.equal(here, apart) and len((here - plain)[:, 0, 0, 0].unique()) > 24


def test_published_weights_with_new_layers_name_the_same_run(project, shards):
    changes = {
        "model.backbone": "my_parts:published",
        "model.pretrained": True,
        "stage1.epochs": 0.1,
        "stage2.epochs": 0,
    }
    first, second = (tiny_run(shards, project / name, **changes) for name in "ab")
    assert first.identity == second.identity and first.new_head


@pytest.mark.parametrize(
    ("words", "cure"),
    [
        ("--loss my_prats:focal", "no module my_prats; install it, or put it in the working folder"),
        ("--loss focal", "module:name"),
        ("--model.front my_parts:back", "has no attribute 'back'"),
        ("--model.front my_parts:focal", "cannot be called with the size alone"),
        ("--model.front my_parts:tilt", "is a module already"),
        ("--loss my_parts:detached", "with a gradient"),
        ("--loss my_parts:tilt", "should take logits and targets"),
        ("--augment.transform my_parts:scaled", "uint8 tensor.*not torch.float32"),
        ("--model.backbone my_parts:headless", "no linear layer with num_classes outputs"),
        ("--model.backbone my_parts:needs_width", "cannot be called with num_classes alone"),
        ("--model.backbone my_parts:network --model.pretrained true", "no argument `pretrained`"),
    ],
)
def test_a_part_that_does_not_fit_is_refused_before_training(project, shards, words, cure):
    with pytest.raises(SystemExit, match=cure):
        train.main(["--recipe", "demo", "--data", shards.location, "--out", "run", *words.split()])
    assert not (project / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("as_job", [False, True])
def test_ray_workers_have_the_parts(project, shards, tmp_path_factory, as_job):
    (project / "photos").unlink()
    out, env = tmp_path_factory.mktemp("run"), {"PYTHONPATH": str(ROOT)}
    words = [BIN / "pacfno", "train", "--recipe", "mine.yaml", "--data", shards.location, "--out", out, *SHORT]
    if as_job:
        with ray_head(2, dashboard=True) as cluster:
            job = [BIN / "ray", "job", "submit", "--working-dir", ".", "--"]
            output = run(*job, *words, "--workers", 2, cwd=project, env=cluster | env)
    else:
        output = run(*words, "--workers", 2, cwd=project, env=env)
    assert "on 2 CPU workers" in output and pacfno.load(out, trust_code=True).config.front == "my_parts:front"
