import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from cluster.distributed import spot
from tests.cluster.aws.metadata import NOTICE, metadata_service
from tests.making import put
from tests.processes import ROOT, Command, ray_head, ray_node, run


@pytest.fixture
def service(monkeypatch):
    with metadata_service() as server:
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", server.url + "/")
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
        monkeypatch.setattr(spot, "POLL_SECONDS", 0)
        yield server


def test_the_notice_is_read_with_a_token_and_past_any_proxy(service, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:9")
    monkeypatch.setenv("no_proxy", "")
    assert spot.read_notice(service.url) is None
    service.reclaiming = True
    assert spot.read_notice(service.url) == NOTICE


def test_the_watcher_outlasts_failures_of_the_service_and_of_ray(service, monkeypatch):
    drains = []

    def drain(*arguments):
        drains.append(arguments)
        if len(drains) == 1:
            raise subprocess.CalledProcessError(1, "ray")

    monkeypatch.setattr(spot, "drain", drain)
    service.faults, service.reclaiming = [404, 500, 401, 429], True
    spot.watch("head:6379")
    assert service.polls == 6 and drains == [("head:6379", NOTICE)] * 2


def test_disabled_metadata_is_not_asked(service, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "True")
    spot.watch("head:6379")
    assert not service.tokens


OCCUPY = """
import json, time, ray
from ray._private.state import state

ray.init()
task = ray.remote(resources={"spot": 1})(lambda: time.sleep(300)).remote()  # an idle node would leave at once
while ray.available_resources().get("spot"):
    time.sleep(0.1)
print("busy", flush=True)
while not (deadlines := state.get_draining_nodes()):
    time.sleep(0.1)
print(json.dumps({n["NodeManagerAddress"]: deadlines.get(n["NodeID"]) for n in ray.nodes() if n["Alive"]}))
"""
CAPACITY = """
import ray
from cluster.distributed.placement import place
from cluster.distributed.ray import autoscaler

ray.init()
print(ray.util.get_node_ip_address(), place(autoscaler.capacity(private=False), None, 64))
"""


@pytest.fixture(scope="module")
def two_nodes():
    """The head's environment, and the words that run a command on the worker node."""
    if os.geteuid() != 0:
        pytest.skip("needs root")
    # A driver joins through a raylet that it can see, so the worker node gets a PID namespace of its own.
    own_machine = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
    with ray_head(cpus=1) as env, tempfile.TemporaryDirectory() as home:
        flags = f"--address={env['RAY_ADDRESS']}", "--num-cpus=1", '--resources={"spot": 1}'
        with ray_node(3, *flags, prefix=own_machine, env=env) as node:
            init = node.descendants()[0].pid
            token = (Path.home() / ".ray/auth_token").read_text().strip()
            enter = ["nsenter", f"--target={init}", "--pid", "--mount", f"--wd={ROOT}"]
            yield env, [*enter, "env", f"HOME={home}", f"RAY_AUTH_TOKEN={token}"]


@pytest.mark.slow
def test_a_driver_on_a_worker_node_reads_the_heads_node_types(two_nodes, request):
    env, on_worker = two_nodes
    types = {"head": {"resources": {"CPU": 1}, "max_workers": 0}, "gpu": {"resources": {"GPU": 8}}}
    config = json.dumps({"max_workers": 2, "available_node_types": types})
    request.addfinalizer(put(Path.home() / "ray_bootstrap_config.yaml", config).unlink)
    output = run(*on_worker, sys.executable, "-c", CAPACITY, env=env | {"PYTHONPATH": str(ROOT)})
    assert "127.0.0.3 Placement(least=8, most=8, resource='GPU'" in output


@pytest.mark.slow
def test_a_notice_drains_its_own_node_with_90_seconds_left(two_nodes, service):
    env, on_worker = two_nodes
    with (
        Command(sys.executable, "-c", OCCUPY, env=env | {"AWS_EC2_METADATA_DISABLED": "true"}) as job,
        Command(*on_worker, sys.executable, "-m", "cluster.distributed.spot", env["RAY_ADDRESS"], env=env) as watcher,
    ):
        job.until(lambda: "busy" in job.output and service.polls, "the task and a poll")
        assert "reclaiming" not in watcher.output
        service.reclaiming, noticed = True, time.time()
        assert watcher.finish(120) == 0 and job.finish(60) == 0
        deadlines = json.loads(next(line for line in job.output.splitlines() if line.startswith("{")))
    assert deadlines["127.0.0.2"] is None
    assert noticed < deadlines["127.0.0.3"] / 1000 - 90 < time.time()
