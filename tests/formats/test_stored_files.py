"""Files that an earlier release wrote. Never rewrite an archive: a new format version gets one of its own."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch

import pacfno
from cluster.config import recipes
from cluster.errors import RunError
from cluster.runs.folder import RunFolder
from cluster.runs.results import read_results
from cluster.training import checkpoint as checkpoints
from data_shards import ShardLoader, survey
from data_shards.images import Picture
from data_shards.manifest import ShardSet
from pacfno.saving import serialise
from tests.data_shards.test_writer import stored
from tests.making import TINY, put, tiny_run
from tune import study
from tune.config import SweepConfig
from tune.design import Designer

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
    [(serialise({}, {"format_version": "3"}), "format 3.*upgrade"), (b"cut", "damaged|not a whole")],
    ids=["newer", "damaged"],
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


def test_a_sweep_of_0_2_1_is_found_and_goes_on_under_its_own_rules(expected, monkeypatch):
    monkeypatch.setenv("PACFNO_STORAGE", "home")
    shutil.unpack_archive(Path(__file__).with_name("v1-sweep.zip"), "home/sweeps")
    folder = Path("home/sweeps/sweep").rename("home/sweeps/pacfno-test_resnet-0123abcd").resolve()
    recipe = recipes.configure("demo", TINY | {"data": "shards", "batch_size": 4})
    design = Designer(recipe, SweepConfig()).design(ShardSet("shards"), print)
    assert design.choose_folder().location == str(folder) and "augment.flip" not in design.space.distributions
    assert design.objective.describe() == "top-1 at 8, 16, 32 px"
    (first,) = study.outcomes(study.open_study(study.Journal(design.choose_folder())))
    assert (first.status, first.objective, first.values["stage2.lr"]) == ("complete", 100, 3e-3)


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


def assert_predicts(model, records):
    for record, given in zip(records, pacfno.predict(model, [own["image"] for own in records]), strict=True):
        assert given["resolution"] == record["resolution"]
        assert given["predictions"] == [pytest.approx(own, abs=1e-5) for own in record["predictions"]]


def test_a_model_without_a_stored_rule_predicts_as_it_did(expected, tmp_path, monkeypatch):
    assert_predicts("run", unpacked("v1-evaluation.zip", tmp_path, monkeypatch)["predicted"])


def test_an_evaluation_of_format_1_opens_and_goes_on_under_its_own_protocol(expected, tmp_path, monkeypatch):
    pytest.importorskip("imagecorruptions")
    unpacked("v1-evaluation.zip", tmp_path, monkeypatch)
    Path("run/identity.json").unlink()  # or it would be found that these few validation images copy training ones
    stored = json.loads(Path("evaluation/results.json").read_text())["rows"]
    options = {"data": "shards", "out": "evaluation", "severities": 2, "resolutions": [16, 32], "loader.processes": 0}
    with pytest.raises(RunError, match="without JPEG; for --protocol camera, choose another --out"):
        pacfno.evaluate("run", corruptions="fog", protocol="camera", **options)
    result = pacfno.evaluate("run", corruptions=["gaussian_noise", "fog"], **options)
    assert all(new.items() >= old.items() for old, new in zip(stored, result.rows, strict=False))
    assert [row["protocol"] for row in result.rows] == [None] * 2 + ["paper_no_jpeg"] * 4
    assert "without JPEG" in Path(result.report).read_text()
    assert Path("evaluation/predictions.csv").read_text().splitlines()[1].startswith("val-000000.tar#1,run,16,fog,")


def test_files_with_native_rows_and_a_stored_rule_open_whole(expected, tmp_path, monkeypatch):
    stored = unpacked("v3-native.zip", tmp_path, monkeypatch)
    assert_predicts("run", stored["predicted"])
    assert checkpoints.load(stored["checkpoint"]).validations[-1]["rows"] == read_results(RunFolder("run"))["rows"]
    Path("run/identity.json").unlink()  # as above
    lines = Path("evaluation/predictions.csv").read_text()
    result = pacfno.evaluate("run", data="shards", out="evaluation", severities=2, attacks="fgsm")
    assert [row["resolution"] for row in result.rows] == [16, "native", 16, "native", 16]
    assert Path("evaluation/predictions.csv").read_text().startswith(lines)
    put(Path("run/results.json"), '{"format_version": 3}')
    with pytest.raises(RunError, match=r"results format 3.*upgrade"):
        read_results(RunFolder("run"))
