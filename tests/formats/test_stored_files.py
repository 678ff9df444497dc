"""Files that an earlier release wrote. Never rewrite an archive: a new format version gets one of its own."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch

import pacfno
from cluster.errors import RunError
from cluster.training import checkpoint as checkpoints
from data_shards import ShardLoader, survey
from data_shards.images import Picture
from data_shards.manifest import ShardSet
from pacfno.saving import serialise
from tests.data_shards.test_writer import stored
from tests.making import TINY, put, tiny_run

PROBE = torch.linspace(0, 1, 192).view(1, 3, 8, 8)


def unpacked(archive, folder, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name(archive), folder)
    monkeypatch.chdir(folder)
    return json.loads(Path("expected.json").read_text())


@pytest.fixture
def expected(tmp_path, monkeypatch):
    return unpacked("v1.zip", tmp_path, monkeypatch)


def answers(model):
    """For a detector, the sums of its pyramid's levels."""
    probe = torch.linspace(0, 1, math.prod(model.input_shape(32))).view(1, *model.input_shape(32))
    if model.config.detector:
        return [level.sum().item() for level in model.detection.backbone(model.backbone_input(probe)).values()]
    return model(probe if model.config.kind == "voxels" else probe[..., ::4, ::4])[0].tolist()


def test_version_2_models_and_shards_open_whole(tmp_path, monkeypatch):
    expected = unpacked("v2.zip", tmp_path, monkeypatch)
    for name, values in expected["models"].items():
        assert answers(pacfno.load(f"{name}.safetensors")) == pytest.approx(values, rel=1e-3, abs=1e-4), name
    grids, scenes = (next(ShardLoader(name, "val", 4, [32]).epoch()) for name in ("voxels", "boxes"))
    assert grids.views[32].bool().sum(dim=(1, 2, 3, 4)).tolist() == expected["cells"]
    assert [target["boxes"].tolist() for target in scenes.targets] == expected["boxes"]
    assert [survey.verify(ShardSet(name)) for name in ("voxels", "boxes")] == [8, 6]


def test_shards_open_whole(expected):
    assert survey.verify(ShardSet("shards")) == 15
    assert next(ShardLoader("shards", "val", 3, [8]).epoch(0)).targets.tolist() == expected["labels"]


def test_a_model_gives_the_same_logits(expected):
    assert pacfno.load("run")(PROBE)[0].tolist() == pytest.approx(expected["logits"], abs=1e-4)


def test_a_checkpoint_resumes_to_the_same_model_on_the_same_samples(expected):
    Path("run/model.safetensors").unlink()
    plan = tiny_run(ShardSet("shards"), "run", **expected["keys"])
    assert [line["sample_digest"] for line in plan.folder.metrics()] == expected["digests"]
    assert pacfno.load("run")(PROBE)[0].tolist() == pytest.approx(expected["logits"], abs=1e-2)


@pytest.mark.parametrize(
    ("content", "words"),
    [(serialise({}, {"format_version": "2"}), "format 2.*upgrade"), (b"cut", "damaged|not a whole")],
)
def test_a_newer_or_damaged_checkpoint_is_refused(tmp_path, content, words):
    with pytest.raises((RunError, pacfno.ModelError), match=words):
        checkpoints.load(str(put(tmp_path / "step-000000001.safetensors", content)))


def test_the_same_command_finds_a_run_under_the_name_that_an_earlier_release_gave_it(expected, monkeypatch):
    monkeypatch.setenv("PACFNO_STORAGE", "home")
    Path("home/runs").mkdir(parents=True)
    folder = Path("run").rename("home/runs/pacfno-ch2.2-test_resnet-0123abcd").resolve()
    identity = folder / "identity.json"  # a command stored the absolute path, which the archive cannot hold
    identity.write_text(identity.read_text().replace("start.safetensors", str(Path("start.safetensors").resolve())))
    (folder / "model.safetensors").unlink()
    assert pacfno.train("demo", **TINY | expected["keys"] | {"data": "shards", "workers": 1}).folder == str(folder)
    assert pacfno.load(folder)(PROBE)[0].tolist() == pytest.approx(expected["logits"], abs=1e-2)


def test_version_3_shards_and_a_models_record_of_them_open_whole(tmp_path, monkeypatch):
    expected, shards = unpacked("v3.zip", tmp_path, monkeypatch), ShardSet("shards")
    assert (shards.identity, survey.verify(shards), list(shards.names("val"))) == (
        expected["identity"],
        30,
        expected["names"],
    )
    assert shards.sources("val")["digest"].tolist() == expected["digests"]
    assert [Picture(image).pixels().sum() for _, image in stored(shards, "val")] == expected["sums"]
    assert next(ShardLoader(shards, "val", 30, [8]).epoch()).targets.tolist() == expected["labels"]
    assert next(ShardLoader("unlabelled", "train", 10, [8]).epoch()).targets.tolist() == [-1] * 10
    model = pacfno.load("model.safetensors")
    assert model.white_level == 4095 and set(model.trained_on) == set(shards.sources("train")["digest"])
