"""Training on real Ray, and what happens when parts of it die."""

import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

import pacfno
from cluster.runs.folder import RunFolder
from data_shards import prepare, storage
from tests.making import TINY, options, solids, tiny_run
from tests.processes import BIN, LOOPBACK_RAY, ROOT, Command, ray_head, ray_node, run, wait_until

LONG = TINY | {"stage1.epochs": 15, "stage2.epochs": 45, "checkpoint.every_steps": 20}  # 90 and 270 steps
WORKER = "ray::RayTrainWorker"


def train(data, out, keys=TINY, **changes):
    values = keys | {"recipe": "demo", "data": data, "out": out, "workers": 2} | changes
    return [sys.executable, ROOT / "cluster/train.py", *options(values)]


def step_of(out):
    return max((line["step"] for line in RunFolder(str(out)).metrics()), default=0)


def saved_step(out):
    return max(RunFolder(str(out)).checkpoints(), default=0)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_two_workers_train_on_a_private_cluster_that_listens_on_loopback_only(waves, tmp_path):
    keys = {"stage1.epochs": 12, "stage2.epochs": 12, "loader.processes": 1}
    with Command(*train(waves.location, "runs/a", **keys), cwd=tmp_path) as job:
        job.until(lambda: step_of(tmp_path / "runs/a"), "the first step")
        family = job.descendants()
        own = {job.process.pid, *(process.pid for process in family)}
        listening = {c.laddr.ip for c in psutil.net_connections() if c.pid in own and c.status == "LISTEN"}
        assert job.finish() == 0 and "2 CPU workers" in job.output and "Traceback" not in job.output
    assert listening and listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    rows = json.loads((tmp_path / "runs/a/results.json").read_text())["rows"]
    assert [(row["count"], row["metrics"]["top1"]) for row in rows] == [(21, 100)] * 4
    wait_until(lambda: all(map(is_gone, family)), "Ray's processes to end", 20)


@pytest.mark.slow
def test_a_3d_wavecnet_learns_generated_solids_on_two_workers(tmp_path):
    keys = {"data": solids(tmp_path / "solids", train=64, test=25), "out": tmp_path / "run", "workers": 2}
    keys |= {"batch_size": 16, "stage1.epochs": 4, "stage1.decay_every": 2.5, "stage1.lr": 0.005}
    run(BIN / "pacfno", "train", *options(keys))
    (row,) = json.loads((tmp_path / "run/results.json").read_text())["rows"]
    print(row)
    assert row["count"] == 100 and row["metrics"]["top1"] > 90


@pytest.mark.slow
def test_killing_workers_and_the_driver_changes_no_bit(shards, tmp_path):
    run(*train(shards.location, tmp_path / "unbroken", LONG))
    out = tmp_path / "broken"
    with Command(*train(shards.location, out, LONG)) as job:
        for victim, step, stage in ((0, 30, 1), (1, 110, 2)):
            job.until(lambda step=step: step_of(out) >= step, f"step {step}")
            job.descendants(WORKER)[victim].kill()
            assert RunFolder(str(out)).metrics()[-1]["stage"] == stage
        job.until(lambda: step_of(out) >= 170, "step 170")
        family = job.descendants()
        job.process.kill()
        wait_until(lambda: all(map(is_gone, family)), "the killed driver's processes to end", 400)
        assert job.output.count("Resuming at step") == 2
    with Command(*train(shards.location, out, LONG)) as job:
        job.until(lambda: "Resuming at step" in job.output and step_of(out) >= 250, "step 250")
        os.killpg(job.process.pid, signal.SIGINT)
        assert job.finish(30) == 130 and "Run the same command again" in job.output and "Traceback" not in job.output
    assert "Resuming at step" in run(*train(shards.location, out, LONG))
    ours, theirs = (pacfno.load(folder).state_dict() for folder in (out, tmp_path / "unbroken"))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
    assert [line["step"] for line in RunFolder(str(out)).metrics()] == list(range(1, 361))


@pytest.mark.slow
def test_a_damaged_shard_ends_the_run_in_one_line_without_a_retry(shards, tmp_path):
    copy = Path(shutil.copytree(shards.location, tmp_path / "copy"))
    shard = copy / "train-000000.tar"
    shard.write_bytes(shard.read_bytes()[:-1] + b"x")
    output = run(*train(copy, tmp_path / "run"), status=1)
    assert output.splitlines()[-1].startswith(f"error: the shard {shard} is damaged")
    assert "restarted" not in output and "Traceback" not in output


@pytest.mark.slow
def test_a_run_with_no_retry_left_says_why_in_one_line(shards, tmp_path):
    with Command(*train(shards.location, tmp_path, LONG, retries=0)) as job:
        job.until(lambda: step_of(tmp_path), "the first step")
        job.descendants(WORKER)[0].kill()
        assert job.finish() == 1 and "Traceback" not in job.output
        assert job.output.splitlines()[-1].startswith("error: the workers failed and no retry is left (a worker was")


CRASHING = """
import os, sys
from cluster.distributed.job import Job
from cluster.distributed.launcher import launch

def crash(context):
    context.send("start")
    if context.rank == 1:
        raise TypeError("an actor's scale_factor: Connection reset")
    context.gather(0)

launch(Job(crash, retries=20), 2, "cpu", 2, lambda event: print("event:", event.get("text", "")))
"""
CANNOT_START = """
import os, ray
from cluster.distributed.job import Job
from cluster.distributed.launcher import launch

def broken_node():
    if os.environ.get("MALLOC_TRIM_THRESHOLD_"):  # which only Train's workers have
        raise ImportError("libcuda.so.1 is missing")

ray.init("local", include_dashboard=False, log_to_driver=False, runtime_env={"worker_process_setup_hook": broken_node})
launch(Job(print, retries=20), 1, "cpu", 1, lambda event: print("event:", event.get("text", "")))
"""


@pytest.mark.slow
def test_a_crash_that_repeats_itself_keeps_its_traceback_and_does_not_use_up_the_retries():
    output = run(sys.executable, "-c", CRASHING, status=1)
    assert output.count("restarted: TypeError: an actor's") == 2 and "in crash" in output and "lost" not in output


@pytest.mark.slow
def test_workers_that_cannot_start_show_their_error_and_stop_at_the_third_try():
    output = run(sys.executable, "-c", CANNOT_START, status=1, env=LOOPBACK_RAY)
    assert output.count("being restarted") == 2
    assert "failed to start 3 times" in output and "libcuda.so.1" in output.splitlines()[-1]


def test_workers_get_the_aws_settings_but_no_secret(monkeypatch):
    from cluster.distributed.ray.connection import inherited_env

    settings = {"AWS_REGION": "eu-west-1", "AWS_PROFILE": "lab", "AWS_REQUEST_CHECKSUM_CALCULATION": "when_required"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    assert inherited_env().items() >= settings.items() and not any("KEY" in name for name in inherited_env())


@pytest.mark.slow
def test_evaluation_on_three_workers_counts_exactly(shards, tmp_path):
    model = tiny_run(shards, tmp_path / "run").folder.location
    for workers in (1, 3):
        run(
            BIN / "pacfno",
            "evaluate",
            model,
            *options({"data": shards.location, "out": tmp_path / str(workers), "workers": workers}),
        )
    alone, shared = (json.loads((tmp_path / name / "results.json").read_text())["rows"] for name in "13")
    assert alone == shared and {row["count"] for row in shared} == {21}


@pytest.mark.slow
def test_two_nodes_on_s3_go_on_without_one_and_see_the_same_samples(colours, bucket, tmp_path):
    data, out = prepare.shard(str(colours), f"{bucket}/set"), f"{bucket}/run"
    keys = LONG | {"checkpoint.every_steps": 60, "log_every": 2, "loader.cache_gb": 0.1}
    with (
        ray_head(cpus=1) as cluster,
        ray_node(3, f"--address={cluster['RAY_ADDRESS']}", "--num-cpus=1", env=cluster) as node,
    ):
        refusal = run(*train(data.location, out, keys, workers=3), status=1, env=cluster)
        assert "3 workers need 3 CPUs, and the cluster has 2" in refusal
        with Command(*train(data.location, out, keys, workers="[1,2]"), env=cluster) as job:
            job.until(lambda: saved_step(out) >= 90, "stage 2")
            node.kill_all()
            lost = time.monotonic()
            job.until(lambda: "on 1 CPU worker" in job.output, "training on the node that is left")
            print(f"training again {time.monotonic() - lost:.1f} s after the node was lost")
            assert job.finish() == 0 and "Training on 2 CPU workers" in job.output and "Resuming at step" in job.output
    unbroken = tiny_run(data, tmp_path, **keys).folder.metrics()
    assert [(line["step"], line["sample_digest"]) for line in RunFolder(out).metrics()] == [
        (line["step"], line["sample_digest"]) for line in unbroken
    ]
    assert {"model.safetensors", "report.html"} <= set(storage.sizes(out))


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("unshare"), reason="needs a mount namespace")
def test_a_folder_that_one_node_cannot_see_is_refused(shards, tmp_path):
    (own_disk := tmp_path / "own disk").mkdir()
    hidden = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', own_disk]
    with (
        ray_head(cpus=1) as cluster,
        ray_node(3, f"--address={cluster['RAY_ADDRESS']}", "--num-cpus=1", prefix=hidden, env=cluster),
    ):
        assert f"127.0.0.3 cannot see {own_disk}/run" in run(
            *train(shards.location, own_disk / "run"), status=1, env=cluster
        )


@pytest.mark.slow
def test_a_job_with_a_working_dir_is_small_and_its_results_outlive_it(shards, tmp_path):
    litter = shutil.ignore_patterns(".venv", ".git", "__pycache__", ".*_cache")
    checkout = Path(shutil.copytree(ROOT, tmp_path / "checkout", ignore=litter))
    shutil.copytree(shards.location, checkout / "my shards")
    with ray_head(cpus=2, dashboard=True) as cluster:
        submit = [
            BIN / "ray",
            "job",
            "submit",
            "--address",
            cluster["RAY_API_SERVER_ADDRESS"],
            "--working-dir",
            ".",
            "--",
        ]
        job = [
            *submit,
            sys.executable,
            "cluster/train.py",
            *options(TINY | {"recipe": "demo", "data": shards.location}),
        ]
        where = {"cwd": checkout, "env": LOOPBACK_RAY | {"RAY_ADDRESS": cluster["RAY_API_SERVER_ADDRESS"]}}
        assert "which Ray deletes" in run(*job, "--out", "runs/a", status=1, **where)
        with Command(*job, **where) as submitted:
            submitted.until(lambda: "Training on" in submitted.output, "training")
            uploaded = [file.name for file in Path(cluster["RAY_TMPDIR"]).glob("ray/session_2*/runtime_resources/**/*")]
            assert submitted.finish() == 0
            model = submitted.output.partition("Model:")[2].split()[0]
    assert "train.py" in uploaded and "train-000000.tar" not in uploaded
    assert model.startswith(os.environ["PACFNO_STORAGE"]) and pacfno.load(model).classes == shards.classes
