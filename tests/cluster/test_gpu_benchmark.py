"""`python -m benchmarks gpu`, as it runs on a CPU."""

import os
import subprocess
import sys
import time

import psutil
import pytest

from benchmarks import gpu, gpu_checks
from cluster.training.learner import Learner
from tests.making import put

ABSENT = ("ray", "moto", "hypothesis", "matplotlib", "optuna", "rich")


@pytest.mark.slow
def test_it_needs_neither_ray_nor_the_development_extras(tmp_path):
    for name in ABSENT:
        put(tmp_path / f"{name}.py", f"raise ModuleNotFoundError('no {name}', name='{name}')")
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    environment.pop("PACFNO_TEST_DATA", None)
    command = [sys.executable, "-m", "benchmarks.gpu", "--minutes", "30"]
    done = subprocess.run(command, cwd=gpu.ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "Skipped for lack of time: nothing." in done.stdout, done.stdout + done.stderr
    rows = [*gpu_checks.MODELS, "tests/cluster/test_gpu_path.py", "Stage 1", "Stage 2", "224 px, from 320-px shards"]
    assert all(f"| {name} |" in done.stdout for name in rows)
    assert all(f"| {target}×, m" in done.stdout for target in ("0.90", "0.75", "0.95"))


@pytest.mark.slow
def test_the_cuda_tests_find_their_fixtures():
    unskipped = ["--setup-plan", "-p", "no:skipping", "-o", "addopts=--import-mode=importlib"]
    for arguments in gpu.cuda_tests().values():
        subprocess.run([sys.executable, *arguments, *unskipped], cwd=gpu.ROOT, check=True)


def test_with_no_time_it_names_all_that_it_skipped(capsys):
    gpu.main(minutes=0)
    skipped = capsys.readouterr().out.partition("Skipped for lack of time: ")[2]
    assert all(name in skipped for name in (*gpu_checks.MODELS, *gpu.cuda_tests(), "the whole run"))


def test_a_job_is_stopped_at_the_deadline_and_a_failure_is_kept():
    jobs, before = gpu.Jobs(), set(psutil.Process().children())
    jobs.run("hangs", ["-c", "import time; time.sleep(600)"], time.monotonic() + 0.3)
    jobs.run("fails", ["-c", "raise SystemExit('the cause')"], time.monotonic() + 60)
    assert (jobs.skipped, jobs.failed) == (["hangs"], {"fails": "the cause\n"})
    assert set(psutil.Process().children()) <= before


@pytest.mark.slow
def test_a_check_fails_on_a_wrong_gradient(monkeypatch):
    begin = Learner.begin

    def miscompiled(learner, stage):
        begin(learner, stage)
        if learner.config.compile and stage.number == 1:
            learner.model.backbone.fc.weight.register_hook(lambda gradient: gradient.roll(1, 0))

    monkeypatch.setattr(Learner, "begin", miscompiled)
    with pytest.raises(SystemExit, match="further from float32's"):
        gpu_checks.check("ResNet-18")
