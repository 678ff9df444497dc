import re
from importlib import import_module

import pytest

import pacfno
from cluster.cli import train
from cluster.cli.parser import Parser
from cluster.config import recipes
from cluster.config.training import Config
from cluster.distributed.discovery import running_cluster
from cluster.distributed.ray import connection
from cluster.errors import RunError
from pacfno import COMMANDS
from tests.making import put


def configured(line, recipe="demo"):
    return recipes.configure(recipe, Parser("train", "", Config).parse(line.split())[1])


def test_values_as_people_type_them():
    config = configured(
        "--out 2024 --workers [1, 4] --resolutions 32 64 --stage1.lr=1e-2 --model.wavelet null "
        "--sync_batchnorm --compile False"
    )
    assert (config.out, config.workers, config.resolutions, config.stage1.lr) == ("2024", (1, 4), (32, 64), 0.01)
    assert (config.model.wavelet, config.sync_batchnorm, config.compile) == (None, True, False)
    config = configured("--workers 2 --resolutions 16 --model.pretrained runs/a")
    assert (config.workers, config.resolutions, config.model.pretrained) == (2, (16,), "runs/a")
    assert configured("--resolutions [] --model.pretrained false").resolutions == ()


@pytest.mark.parametrize("name", recipes.SHIPPED)
def test_every_recipe_trains_for_some_epochs(name):
    config = recipes.configure(name, {})
    assert config.stage1.epochs + config.stage2.epochs > 0


def test_the_default_recipe_suits_the_data(colours):
    assert not recipes.configure(None, {}).model.pretrained
    assert recipes.configure(None, {"data": str(colours)}).model.pretrained


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_builds_on_others_however_it_was_saved(tmp_path, encoding):
    put(tmp_path / "a.yaml", "base: finetune\nseed: 4\n")
    text = "# größer\r\n\r\nbase: a.yaml\r\nstage2:\r\n  lr: 3e-4\r\nmodel.wavelet: haar\r\n"
    config = configured("--batch_size 7", str(put(tmp_path / "b.yaml", text.encode(encoding))))
    assert (config.seed, config.stage2.lr, config.stage2.epochs, config.model.wavelet, config.batch_size) == (
        4,
        3e-4,
        4,
        "haar",
        7,
    )


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("model:\n  brnches: 3", r"unknown key model\.brnches in \S+r\.yaml \(did you mean model\.branches"),
        ("stage1: {lr: 1}\nstage1: {epochs: 2}", "line 2 .* stage1 is given twice"),
        ("model:\n\tsize: 3", "line 2 .* not valid YAML"),
        ("# é".encode("cp1252"), "not UTF-8"),
        ("", "key: value"),
        ("base: r.yaml", "its own base"),
        ("stage1:\n  lr: 0,001", "stage1.lr cannot be '0,001'"),
    ],
)
def test_a_recipes_mistakes_are_named(tmp_path, content, words):
    with pytest.raises(RunError, match=words):
        recipes.configure(str(put(tmp_path / "r.yaml", content)), {})


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--model.brnches 2", "did you mean --model.branches"),
        ("--model.wavelet ch9.9", "unknown wavelet 'ch9.9'"),
        ("--model.backbone resnet81", "unknown backbone 'resnet81'"),
        ("--model.backbone test_vit --model.wavelet haar", "cannot make a WaveCNet"),
        ("--model.backbone inception_v3", "does not run at 64 px"),
        ("--model.pretrained /absent/run", "no model at /absent/run"),
        ("--model.backbone resnet34.tv_in1k --model.pretrained true", "cannot fetch the published weights"),
        ("--recipe fintune", "unknown recipe 'fintune' (did you mean finetune"),
        ("--data /absent", "/absent does not exist"),
        ("--data gs://bucket/set", "give a local path or an s3:// URL"),
        ("--batch_size 2 --workers 3", "a batch of 2 is too small for 3 workers"),
        ("--batch_size many", "batch_size cannot be 'many'"),
        ("--stage1.lr nan", "stage1.lr cannot be"),
        ("--workers [4,2]", "the least number of workers comes first"),
        ("--stage1.epochs 0 --stage2.epochs 0", "nothing to train"),
        ("--model.front resize --stage2.backbone_lr 0", "nothing would learn in stage 2"),
        ("--stage2.decay_at 2 3", "stage2.decay_at does nothing while stage2.decay is cosine; remove it, or give --st"),
        ("--stage1.decay step --stage1.decay_at 2 --stage1.decay_every 3", "stage1.decay_every does nothing"),
        ("--device gpu", "--device gpu needs a GPU"),
        ("--out /proc/run", "cannot write /proc/run"),
    ],
)
def test_a_mistake_is_one_line_before_ray_starts(shards, monkeypatch, line, words):
    monkeypatch.setattr(connection, "connect", lambda: pytest.fail("Ray was started"))
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(SystemExit, match=re.escape(words)) as exit:
        train.main(["--recipe", "demo", "--data", shards.location, *line.split()])
    assert exit.value.code.startswith("error: ") and "\n" not in exit.value.code


@pytest.mark.parametrize("command", ["train", "sweep"])
@pytest.mark.parametrize(
    "mistake", [{"model.backbone": "resnet81"}, {"model.backbone": "inception_v3"}, {"model.detector": "retinanet"}]
)
def test_a_mistake_is_found_before_any_data_is_sharded(colours, tmp_path, monkeypatch, command, mistake):
    monkeypatch.setenv("PACFNO_STORAGE", str(tmp_path))
    with pytest.raises((RunError, pacfno.ModelError)):
        getattr(pacfno, command)("demo", data=colours, **mistake | {"model.front": "resize"})
    assert not list(tmp_path.iterdir())


def test_an_option_may_switch_off_a_recipes_step_decay(tmp_path):
    assert configured("--stage2.decay cosine", "wavecnet-retinanet").stage2.decay_at == ()
    with pytest.raises(RunError, match="decay_at does nothing"):
        configured("", str(put(tmp_path / "r.yaml", "base: finetune\nstage2: {decay_at: [2]}")))


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        import_module(COMMANDS[command].module).main(["--help"])
    text = capsys.readouterr().out
    assert text.startswith(f"usage: pacfno {command}") and f"example:\n  pacfno {command} " in text
    options = re.split(r"\n  (?=--)", text)[1:]
    assert not any(re.match(r"\S+ X\b", own) for own in options)
    assert [own.split()[0] for own in options if "default" not in own and not re.match("--(json|layout)", own)] == []


def test_an_address_that_a_killed_ray_left_is_not_joined(tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS")
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    put(tmp_path / "ray/ray_current_cluster", "127.0.0.1:9")
    assert running_cluster() is None
