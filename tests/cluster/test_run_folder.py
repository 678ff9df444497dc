"""A run never shows a stale result, and never loses or overwrites anything."""

import os
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

import pacfno
from cluster.errors import RunError
from cluster.runs.folder import RunFolder
from tests.making import TINY, options, put
from tests.processes import BIN, run

SHORT = TINY | {"stage1.epochs": 0.5, "stage2.epochs": 0.5, "workers": 1, "model.size": 16}


@pytest.fixture
def train(shards, monkeypatch):
    def brief_report(plan, results, model):  # drawing would take most of these tests' time
        plan.folder.write("report.html", f"report {next(numbers)}")
        return "Findings."

    numbers = iter(range(99))
    monkeypatch.setattr("cluster.training.report.write_report", brief_report)
    return lambda **changes: pacfno.train("demo", verbose=True, **SHORT | {"data": shards.location} | changes)


def backbone_weights(file, seed):
    import timm

    torch.manual_seed(seed)
    save_file(timm.create_model("test_resnet").state_dict(), file)
    return file


def zero_second_half(file):
    content = Path(file).read_bytes()
    Path(file).write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


def test_weights_are_known_by_their_content_and_not_their_path(train, tmp_path):
    file = backbone_weights(tmp_path / "a.safetensors", 0)
    first = train(**{"model.pretrained": file})
    assert train(**{"model.pretrained": shutil.copy(file, tmp_path / "moved.safetensors")}).folder == first.folder
    backbone_weights(file, 1)
    with pytest.raises(RunError, match=r"the content of model\.pretrained or model\.sr has changed"):
        train(out=first, **{"model.pretrained": file})
    assert train(**{"model.pretrained": file}).folder != first.folder


def test_a_sweep_knows_its_weights_by_their_content(shards, tmp_path, monkeypatch):
    def one_trial_began(search, *_):
        search.suggest("a")
        raise KeyboardInterrupt

    monkeypatch.setattr("tune.sweeping._search", one_trial_began)
    files = [str(backbone_weights(tmp_path / f"{seed}.safetensors", seed)) for seed in (0, 1)]
    space = put(tmp_path / "space.yaml", yaml.safe_dump({"model.pretrained": files}))
    values = SHORT | {"data": shards.location, "out": tmp_path / "out", "space": space, "holdout": 0.1}
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            pacfno.sweep("demo", **values)
    backbone_weights(files[1], 2)
    with pytest.raises(RunError, match="has changed"):
        pacfno.sweep("demo", **values)


def test_files_that_the_run_did_not_write_are_kept(train, tmp_path):
    theirs = ["events.out.tfevents.1700000000.laptop", "notes.txt", "checkpoints/best.pt", "checkpoints/a.unfinished"]
    for name in theirs:
        put(tmp_path / name, "theirs")
    for _ in range(2):
        train(out=tmp_path)
        (tmp_path / "model.safetensors").unlink()
    assert [(tmp_path / name).read_text() for name in theirs] == ["theirs"] * 4
    assert len(list(tmp_path.glob("events.out.tfevents.*"))) == 2


@pytest.mark.parametrize("name", ["report.html", "identity.json", "checkpoints/step-000000003.safetensors"])
def test_a_folder_with_a_file_that_would_be_overwritten_is_refused_untouched(train, tmp_path, name):
    file = put(tmp_path / name, "theirs")
    with pytest.raises(RunError, match="that this run would overwrite"):
        train(out=tmp_path)
    assert [own for own in tmp_path.rglob("*") if own.is_file()] == [file] and file.read_text() == "theirs"


@pytest.mark.parametrize(("damaged", "step"), [(0, None), (1, 3), (2, 0)])
def test_a_damaged_model_or_checkpoint_is_named_and_made_again(train, tmp_path, capsys, damaged, step):
    model = Path(train(out=tmp_path), "model.safetensors")
    whole = {key: tensor.clone() for key, tensor in load_file(model).items()}
    for name in [model.name, *list(RunFolder(str(tmp_path)).checkpoints().values())[::-1][:damaged]]:
        zero_second_half(tmp_path / name)
    with pytest.raises(pacfno.ModelError, match="damaged"):
        pacfno.load(tmp_path)
    train(out=tmp_path)
    output = capsys.readouterr().out
    assert "model.safetensors is damaged" in output
    assert (f"6.safetensors is damaged, so the run goes on from step {step}" in output) == bool(damaged)
    torch.testing.assert_close(load_file(model), whole, atol=0, rtol=0)


def test_the_report_and_the_configuration_are_those_of_the_model(train, tmp_path):
    report, config = Path(train(out=tmp_path).report), (tmp_path / "config.yaml").read_text()
    train(out=tmp_path, precision="bf16", log_every=7)
    assert (report.read_text(), (tmp_path / "config.yaml").read_text()) == ("report 0", config)
    (tmp_path / "model.safetensors").unlink()
    train(out=tmp_path)
    assert report.read_text() == "report 1"


FULL_DISK = """
mount -t tmpfs -o size=$1 none "$0" || exit 9
"${@:2}"; echo "status $?"
mount -o remount,size=100m "$0" && "${@:2}"
"""


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("unshare"), reason="needs a mount namespace")
@pytest.mark.parametrize("size", ["40k", "8m"])  # full in the metrics, and in the second checkpoint
def test_a_full_disk_ends_the_run_with_the_cause_and_it_resumes(shards, tmp_path, size):
    keys = SHORT | {"recipe": "demo", "data": shards.location, "out": tmp_path / "run", "stage2.epochs": 4}
    keys |= {"stage1.epochs": 8, "batch_size": 2 if size == "40k" else 8}
    output = run("unshare", "--mount", "bash", "-c", FULL_DISK, tmp_path, size, BIN / "pacfno", "train", *options(keys))
    failed, _, resumed = output.partition("status 1\n")
    assert "error: cannot write" in failed and "No space left on device" in failed and "Traceback" not in output
    assert "Model:" in resumed and ("Resuming at step" in resumed) == (size == "8m")
