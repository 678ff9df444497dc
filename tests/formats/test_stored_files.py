"""Files that an earlier release wrote. Never rewrite an archive: a new format version gets one of its own."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import pacfno
from cluster import checkpoints
from cluster.errors import RunError
from data_shards import ShardLoader, survey
from data_shards.manifest import ShardSet
from pacfno.saving import serialise
from tests.making import put, tiny_run

PROBE = torch.linspace(0, 1, 192).view(1, 3, 8, 8)


@pytest.fixture(params=sorted(Path(__file__).parent.glob("v*.zip")), ids=lambda archive: archive.stem)
def expected(request, tmp_path, monkeypatch):
    shutil.unpack_archive(request.param, tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def test_shards_open_whole(expected):
    assert survey.verify(ShardSet("shards")) == 15
    assert next(ShardLoader("shards", "val", 3, [8]).epoch(0)).targets.tolist() == expected["labels"]


def test_a_model_gives_the_same_logits(expected):
    assert pacfno.load("run")(PROBE)[0].tolist() == pytest.approx(expected["logits"], abs=1e-4)


def test_a_checkpoint_resumes_to_the_same_model_on_the_same_samples(expected):
    Path("run/model.safetensors").unlink()
    job = tiny_run(ShardSet("shards"), "run", **expected["keys"])
    assert [line["sample_digest"] for line in job.folder.metrics()] == expected["digests"]
    assert pacfno.load("run")(PROBE)[0].tolist() == pytest.approx(expected["logits"], abs=1e-2)


@pytest.mark.parametrize(
    ("content", "words"), [(serialise({}, {"format_version": "2"}), "format 2.*upgrade"), (b"cut", "damaged")]
)
def test_a_newer_or_damaged_checkpoint_is_refused(tmp_path, content, words):
    with pytest.raises(RunError, match=words):
        checkpoints.load(str(put(tmp_path / "step-000000001.safetensors", content)))
