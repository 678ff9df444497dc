"""Trackers: a real MLflow server on loopback, and W&B offline."""

import json
import socket
import sys
import threading
from collections import Counter

import pytest

from cluster.cli import train
from cluster.distributed.context import Context
from cluster.errors import Stopped
from cluster.runs.folder import RunFolder
from cluster.training import tracking, trainer
from tests.making import TINY, options, tiny_plan
from tests.processes import Command, answers, free_port, run
from tests.tune.test_sweep import sweep, trials

mlflow = pytest.importorskip("mlflow")
wandb = pytest.importorskip("wandb")

pytestmark = pytest.mark.slow
SHORT = {"stage1.epochs": 0, "stage2.epochs": 1, "curve_points": 1}


@pytest.fixture(scope="module", autouse=True)
def no_telemetry():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("MLFLOW_DISABLE_TELEMETRY", "DO_NOT_TRACK"):
            patch.setenv(name, "true")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        yield


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("mlflow"), free_port()
    words = ["server", "--host", "127.0.0.1", "--port", port, "--workers", 1]
    with Command(
        sys.executable, "-m", "mlflow", *words, "--backend-store-uri", f"sqlite:///{folder}/mlflow.db",
        cwd=folder, env={"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
    ) as command:  # fmt: skip
        command.until(lambda: answers(port) and "startup complete" in command.output, "MLflow's start")
        yield f"http://127.0.0.1:{port}"


@pytest.fixture
def client(server, monkeypatch, request):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", request.node.name)
    own = mlflow.MlflowClient(server)
    own.runs = lambda: own.search_runs([own.get_experiment_by_name(request.node.name).experiment_id])
    return own


def command(shards, out, tracker):
    given = {"recipe": "demo", "data": shards.location, "out": out, "workers": 1, "track": tracker}
    train.main(options(TINY | SHORT | given))
    return RunFolder(str(out))


def history(client, run, key):
    return sorted((metric.step, metric.value) for metric in client.get_metric_history(run.info.run_id, key))


def losses(folder):
    return [(line["step"], line["loss"]) for line in folder.metrics()]


def test_a_resumed_run_continues_its_record_in_mlflow(client, shards, tmp_path):
    plan, events = tiny_plan(shards, tmp_path, track=["mlflow"], **SHORT), []
    with pytest.raises(Stopped), tracking.tracked(plan, events.append) as on_event:
        trainer.train(plan, Context(on_event=on_event, stop_requested=lambda: any(e["kind"] == "log" for e in events)))
    (stopped,) = client.runs()
    assert stopped.info.status == "KILLED" and 0 < len(history(client, stopped, "loss")) < plan.steps

    folder = command(shards, tmp_path, "mlflow")
    (run,) = client.runs()
    assert run.info.run_id == stopped.info.run_id and run.info.status == "FINISHED"
    assert history(client, run, "loss") == losses(folder) and len(losses(folder)) == plan.steps
    assert [step for step, _ in history(client, run, "val_loss/native")] == [0, 3, 6]
    assert run.data.params["model.backbone"] == "test_resnet"
    final = json.loads((tmp_path / "results.json").read_text())["rows"][-1]["metrics"]
    assert run.data.metrics["final/balanced/native"] == final["balanced"]


def test_a_tracker_that_is_down_stops_nothing_and_catches_up_later(
    client, server, shards, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")
    folder = command(shards, tmp_path, "mlflow")
    assert "mlflow lacks some of this run" in capsys.readouterr().out and folder.has("model.safetensors")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server)
    for _ in range(2):
        command(shards, tmp_path, "mlflow")
    (run,) = client.runs()
    assert history(client, run, "loss") == losses(folder) and len(history(client, run, "final/top1/native")) == 1


def test_a_tracker_that_never_answers_is_left_behind(shards, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tracking, "CLOSING_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        before = set(threading.enumerate())
        assert command(shards, tmp_path, "mlflow").has("report.html")
        (feed,) = (own for own in set(threading.enumerate()) - before if own.name.endswith("(_work)"))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/next.db")
    assert "it does not answer" in capsys.readouterr().out
    feed.join(120)
    assert not feed.is_alive() and not (tmp_path / "next.db").exists()


def test_trials_that_start_at_once_are_children_of_one_run(client, shards, tmp_path):
    def trial(plan):
        with tracking.tracked(plan, lambda event: None, group=str(tmp_path / "sweep")):
            pass

    plans = [tiny_plan(shards, tmp_path / f"sweep/trials/00{number}", track=["mlflow"]) for number in range(3)]
    threads = [threading.Thread(target=trial, args=(plan,)) for plan in plans]
    for act in (threading.Thread.start, threading.Thread.join):
        list(map(act, threads))
    runs = {own.info.run_name: own for own in client.runs()}
    assert len(client.runs()) == 4 and set(runs) == {"sweep", "trial-000", "trial-001", "trial-002"}
    parents = Counter(run.data.tags.get("mlflow.parentRunId") for run in runs.values())
    assert parents == {None: 1, runs["sweep"].info.run_id: 3}


def test_the_sweep_command_records_each_trials_settings_and_curves(client, waves, tmp_path):
    space, out = "stage2.lr: {low: 1.0e-3, high: 1.0e-2}", tmp_path / "search"
    run(*sweep(waves.location, out, space, tmp_path, trials=2, track="mlflow", holdout=0.25, **SHORT))
    runs = {own.info.run_name: own for own in client.runs()}
    assert set(runs) == {"search", "trial-000", "trial-001"}
    for number, row in enumerate(trials(out)):
        own = runs[f"trial-00{number}"]
        assert own.data.tags["mlflow.parentRunId"] == runs["search"].info.run_id
        assert float(own.data.params["stage2.lr"]) == pytest.approx(float(row["stage2.lr"]))
        assert history(client, own, "loss") and own.info.status != "RUNNING"
    assert history(client, runs["trial-000"], "loss") == losses(RunFolder(str(out / "trials/000")))


def wandb_records(file):
    """W&B's offline file is a LevelDB log: a 7-byte header, then 32 KiB blocks of fragments with 7-byte headers."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, whole = file.read_bytes(), 7, b""
    while at + 7 <= len(content):
        length, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        whole, at = whole + content[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # whole, or the last fragment
            yield Record.FromString(whole)
            whole = b""
        at += -at % 32768 if -at % 32768 < 7 else 0


def entries(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


@pytest.fixture
def fresh_wandb():
    wandb.teardown()
    yield
    wandb.teardown()


def test_wandb_offline(shards, tmp_path, monkeypatch, fresh_wandb):
    monkeypatch.setenv("WANDB_MODE", "offline")
    folder = command(shards, tmp_path, "wandb")
    (file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    records = list(wandb_records(file))
    logged = [entries(record.history.item) for record in records if record.HasField("history")]
    assert [(line["_step"], line["loss"]) for line in logged[1:]] == losses(folder)
    assert [line["_step"] for line in logged if "val_loss/native" in line] == [0, 3, 6]
    config = {key: value for record in records for key, value in entries(record.config.update).items()}
    summary = {key: value for record in records for key, value in entries(record.summary.update).items()}
    assert config["batch_size"] == 8 and summary["final/top1/native"] == logged[-1]["top1/native"]

    plan = tiny_plan(shards, tmp_path, track=["wandb"], **SHORT)
    monkeypatch.setenv("WANDB_DIR", str(tmp_path / "again"))
    wandb.teardown()
    with tracking.tracked(plan, lambda event: None, group="s3://bucket/search"):
        pass
    (again,) = tmp_path.glob("again/wandb/offline-run-*/*.wandb")
    first, second = (next(r.run for r in wandb_records(own) if r.HasField("run")) for own in (file, again))
    assert (second.run_id, second.project, second.run_group) == (first.run_id, "pacfno", "search")


def test_wandb_without_a_login_asks_for_nothing(shards, tmp_path, monkeypatch, capsys, fresh_wandb):
    for name in ("WANDB_MODE", "WANDB_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{free_port()}")
    assert command(shards, tmp_path, "wandb").has("model.safetensors")
    assert "run `wandb login`" in capsys.readouterr().out
