"""The manual's steps on ray_cluster.yaml as it is, from `ray up` to a model trained on a GPU node that was not there.

Only EC2, the image, CUDA and NCCL are stand-ins; see tests/cluster/aws. PACFNO_RAY_UP_IMAGES names a folder of
images to train on in place of generated ones.
"""

import os
import re
import shutil
import signal
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import boto3
import pytest
import yaml
from huggingface_hub import try_to_load_from_cache

from tests.cluster.aws import cuda
from tests.cluster.aws.account import ISOLATED, aws_account
from tests.making import class_folders, put
from tests.processes import BIN, ROOT, Command, run, wait_until

RAY, DATA = BIN / "ray", "s3://bucket/shards"
GPU_TYPE, FALLBACK_TYPE = "g6.12xlarge", "g5.12xlarge"
SECONDS = 1500  # `ray up` would retry a broken login for longer
ONE_LOADER = f"--data {DATA} --loader.processes 1"  # the stand-in claims 48 cores


@pytest.mark.slow
@pytest.mark.skipif(
    os.geteuid() != 0 or not all(map(shutil.which, ("sshd", "rsync", "unshare", "ip"))),
    reason="needs root, sshd and rsync",
)
def test_jobs_on_a_cold_cluster_run_on_the_gpu_node_that_they_cause_to_be_launched():
    with (
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as base,
        Command(*ISOLATED, sys.executable, "-um", "tests.cluster.test_ray_up", base, cwd=ROOT) as user,
    ):
        assert user.finish(SECONDS + 30) == 0


def scenario(base):
    del os.environ["RAY_ADDRESS"], os.environ["PACFNO_STORAGE"]
    os.environ["RAY_API_SERVER_ADDRESS"] = "http://127.0.0.1:8265"
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(SECONDS)
    with aws_account(base) as aws:
        try:
            for step in (bring_up, train, evaluate, sweep, reclaim, bring_down):
                began = time.monotonic()
                step(aws)
                print(f"==== {step.__name__} took {time.monotonic() - began:.0f} s")
        except BaseException:
            for log in (*base.glob("instances/*/ray/session_2*/logs/monitor.*"), *base.glob("instances/*/*.log")):
                print(f"==== {log}\n{log.read_text()[-3000:]}")
            raise


def bring_up(aws):
    boto3.client("s3").create_bucket(Bucket="bucket")
    boto3.client("cloudformation").create_stack(
        StackName="pacfno",
        TemplateBody=(ROOT / "ray_cluster_iam.yaml").read_text(),
        Parameters=[{"ParameterKey": "Bucket", "ParameterValue": "bucket"}],
        Capabilities=["CAPABILITY_NAMED_IAM"],
    )
    config = yaml.safe_load((ROOT / "ray_cluster.yaml").read_text().replace("YOUR-BUCKET", "bucket"))
    config["provider"]["use_internal_ips"] = True  # only these are on loopback
    run(RAY, "get-auth-token", "--generate")
    run(RAY, "up", "-y", "--no-config-cache", put(aws.base / "cluster.yaml", yaml.dump(config, sort_keys=False)))
    run(RAY, "job", "list", status=1, env={"RAY_AUTH_TOKEN": "0" * 64})
    images = os.environ.get("PACFNO_RAY_UP_IMAGES") or class_folders(aws.base / "images", train=16, val=4)
    run(sys.executable, "-c", "from pacfno.cli import main; main()", "shard", images, DATA)
    assert len(aws.instances()) == 1


def submit(command):
    return Command(RAY, "job", "submit", "--", *command.split())


def train(aws):
    """EC2 has no capacity at first."""
    from cluster.runs.models import open_model

    aws.sold_out = {GPU_TYPE, FALLBACK_TYPE}
    short = " ".join(f"--stage{n}.epochs 0.001 --stage{n}.min_steps 2" for n in (1, 2))
    if not try_to_load_from_cache("timm/resnet18.tv_in1k", "model.safetensors"):
        short += " --model.pretrained false"
    recipe = "--recipe pacfno-wavecnet-resnet18 --batch_size 8 --resolutions 32"
    with submit(f"python cluster/train.py {recipe} {short} {ONE_LOADER}") as job:
        job.until(lambda: "InsufficientInstanceCapacity" in job.output, "the report of the refusal", 300)
        job.until(lambda: FALLBACK_TYPE in aws.refused, "a request for the fallback type")
        aws.sold_out = {FALLBACK_TYPE}
        job.until(lambda: "Training on" in job.output or "set-up commands failed" in job.output, "the workers", 400)
        assert "Training on" in job.output and job.finish(SECONDS) == 0
        output = job.output
    assert aws.refused[0] == GPU_TYPE
    assert f"on 4 GPUs ({cuda.NAME}) in bfloat16, compiled" in output
    check_nodes(aws)
    ranks = gpu_processes(aws)
    assert sorted(re.search(r"joined nccl as rank (\d) of 4", notes)[1] for notes in ranks) == list("0123")
    for notes in ranks:
        assert "pinned" in notes
        assert sum(map(int, re.findall(r"ran graph \d+ with (\d+) conv", notes))) >= 20  # a ResNet-18's
    aws.model = re.search(r"Model: +(s3://bucket/pacfno/runs/\S+)", output)[1]
    model = open_model(aws.model)
    assert (model.config.front, model.config.wavelet) == ("pacfno", "ch2.2")


def check_nodes(aws):
    head, node = aws.disks
    assert aws.disks[node] == GPU_TYPE and aws.instances()[1]["InstanceLifecycle"] == "spot"
    assert {instance["Placement"]["AvailabilityZone"] for instance in aws.instances()} == {"us-east-1a"}
    versions = (node / "pacfno-requirements.txt").read_text()
    assert versions == (head / "pacfno-requirements.txt").read_text()
    assert all(re.search(rf"^{name}==", versions, re.MULTILINE) for name in ("timm", "numpy", "pydantic"))
    (install,) = (node / "pip.log").read_text().splitlines()
    assert f"--no-deps -r {aws.home}/pacfno-requirements.txt" in install
    assert not (node / "pacfno/.venv").exists()


def gpu_processes(aws):
    """What each worker has done with CUDA since the last call. The head has none, so there a worker would fail."""
    _, node = aws.disks
    notes = defaultdict(str)
    for line in (node / "cuda.log").read_text().splitlines():
        process, _, event = line.partition(" ")
        notes[process] += f"{event}\n"
    (node / "cuda.log").unlink()
    return list(notes.values())


def evaluate(aws):
    """Off a cluster, one worker would be the command's own process."""
    with submit(f"pacfno evaluate {aws.model} --resolutions 32 --workers 1 {ONE_LOADER}") as job:
        assert job.finish() == 0 and "Report: s3://bucket/pacfno/" in job.output
    assert sum("pinned" in notes for notes in gpu_processes(aws)) == 1


def sweep(aws):
    tiny = "--model.backbone test_resnet --model.size 32 --resolutions 16 --batch_size 8 --compile false"
    tiny += " --stage1.epochs 0 --stage2.epochs 0.001 --stage2.min_steps 2 --rank_on holdout"
    with submit(f"python tune/sweep.py --recipe demo --trials 1 {tiny} {ONE_LOADER}") as job:
        assert job.finish() == 0 and "1 × 1 GPU" in job.output
    assert sum("pinned" in notes for notes in gpu_processes(aws)) == 1


def reclaim(aws):
    assert aws.metadata.polls
    aws.metadata.reclaiming = True
    _, node = aws.disks
    wait_until(lambda: "Ray is draining this node" in (node / "spot.log").read_text(), "the spot watcher", 60)


def bring_down(aws):
    run(RAY, "down", "-y", aws.base / "cluster.yaml")
    assert [instance["State"]["Name"] for instance in aws.instances()] == ["terminated"] * 2


if __name__ == "__main__":
    scenario(Path(sys.argv[1]))
