import json
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from PIL import Image

import pacfno
from cluster.cli import export, inspect, predict, shard, train
from cluster.distributed.ray import connection
from data_shards import ShardLoader
from data_shards.options import SourceOptions
from data_shards.prepare import open_data
from tests.making import COLOURS, TINY, options, picture, put, tiny_run
from tests.processes import BIN


@pytest.fixture(scope="module")
def run(shards, tmp_path_factory):
    return tiny_run(shards, tmp_path_factory.mktemp("run"), **{"stage1.epochs": 5}).folder.location


def test_a_finished_run_is_reported_and_not_trained(run, shards, monkeypatch, capsys):
    monkeypatch.setattr(connection, "connect", lambda: pytest.fail("Ray was started"))
    train.main(
        options(TINY | {"recipe": "demo", "data": shards.location, "out": run, "stage1.epochs": 5, "workers": 2})
    )
    output, page = capsys.readouterr().out, Path(run, "report.html").read_text()
    assert "nothing to train" in output and "before training" in output and "100.0" in output
    assert (
        all(title in page for title in ("Training", "Spectral response", "Feature maps"))
        and shards.location not in page
    )


def test_awkward_files_train_and_predict_as_the_pictures_that_they_show(real_data, tmp_path, capsys):
    awkward = real_data / "awkward"  # its three folders serve as classes
    tiny_run(open_data(str(awkward), options=SourceOptions(white_level=65535)), tmp_path, **{"stage2.epochs": 0})
    capsys.readouterr()
    predict.main([str(tmp_path), str(awkward), "--json"])
    answers = json.loads(capsys.readouterr().out)
    turned = [answer["predictions"][0]["probability"] for answer in answers if "/exif/" in answer["image"]]
    assert len(answers) > 10 and turned == pytest.approx([turned[0]] * 4, abs=0.02)


@pytest.mark.parametrize(
    ("command", "words", "cure"),
    [
        (train, ["photos"], "did you mean --data photos"),
        (train, ["--lr", "1"], "did you mean --stage1.lr or --stage2.lr"),
        (predict, ["my-run", "a.jpg"], "there is no run folder my-run here"),
    ],
)
def test_a_newcomers_mistake_leads_to_its_cure(command, words, cure):
    with pytest.raises(SystemExit, match=cure):
        command.main(words)


def test_predict_takes_any_size_and_goes_on_after_a_bad_file(run, tmp_path, capsys):
    put(tmp_path / "a [red].png", picture(COLOURS["red"], size=(11, 9), format="PNG"))
    put(tmp_path / "b.jpg", b"not an image")
    wide = Image.new("RGB", (3000, 600), COLOURS["blue"])  # squashed, it would be mostly blue
    wide.paste(COLOURS["green"], (1200, 0, 1800, 600))
    wide.save(tmp_path / "c.jpg")
    with pytest.raises(SystemExit, match=r"(?s)b\.jpg: it is not an image.*absent\.jpg does not exist"):
        predict.main([run, str(tmp_path), str(tmp_path / "absent.jpg"), "--json"])
    answers = [answer for answer in json.loads(capsys.readouterr().out) if "error" not in answer]
    assert [(answer["resolution"], answer["predictions"][0]["class"]) for answer in answers] == [
        (9, "red"),
        (32, "green"),
    ]
    predict.main([run, str(tmp_path / "a [red].png")])
    assert "a [red].png" in capsys.readouterr().out


def test_a_command_ends_with_its_own_message_and_nothing_more(run, tmp_path):
    ended = subprocess.run([BIN / "pacfno", "predict", run, put(tmp_path / "a.jpg", b"cut")], capture_output=True)
    (line,) = ended.stderr.decode().splitlines()
    assert ended.returncode == 1 and line.startswith("error: ") and "a.jpg" in line


def test_predict_sees_what_evaluation_does(run, colours, tmp_path, capsys):
    file = put(tmp_path / "val/red/0.jpg", (colours / "val/red/0.jpg").read_bytes())
    predict.main([run, str(file), "--json"])
    (batch,) = ShardLoader(open_data(str(tmp_path)), "val", 1, [32]).epoch(0)
    expected = pacfno.load(run)(batch.views[32] / 255).softmax(dim=1)[0].sort(descending=True).values
    torch.testing.assert_close(
        torch.tensor([p["probability"] for p in json.loads(capsys.readouterr().out)[0]["predictions"]]), expected
    )


def test_export_writes_only_onnx_files(run, tmp_path):
    onnx = pytest.importorskip("onnx")
    with pytest.raises(SystemExit, match=r"should end in \.onnx"):
        export.main([run, f"{run}/model.safetensors"])
    export.main([run, str(tmp_path / "m.onnx"), "--size", "16"])
    shape = onnx.load(tmp_path / "m.onnx").graph.input[0].type.tensor_type.shape
    assert [dim.dim_param or dim.dim_value for dim in shape.dim] == ["batch", 3, 16, 16]


def test_shard_then_inspect(colours, tmp_path, capsys):
    shard.main(["--skip_bad", str(colours), str(tmp_path / "set"), "--short_side", "30"])
    assert (
        "3 classes: blue, green, red\n  train: 48 images, short side 40 px, stored at up to 30 px"
        in capsys.readouterr().out
    )
    inspect.main(["--verify", str(tmp_path / "set"), "--sheet", str(tmp_path / "sheet.png")])
    words = " ".join(capsys.readouterr().out.split())
    assert "40–40, median 40" in words and "green 16 7" in words and "All 69 samples match" in words
    assert Image.open(tmp_path / "sheet.png").height > 1000


def test_inspect_names_every_damaged_shard(shards, tmp_path):
    copy = Path(shutil.copytree(shards.location, tmp_path / "copy"))
    for file in copy.glob("*.tar"):
        file.write_bytes(file.read_bytes()[:-1] + b"x")
    with pytest.raises(SystemExit, match=r"(?s)train-000000\.tar is damaged.*val-000000\.tar is damaged"):
        inspect.main([str(copy), "--verify"])
