"""Joins the Ray cluster that is running, or starts a private one that stays on loopback."""

import logging
import os
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray
from ray._private import ray_constants
from ray._private.utils import get_ray_address_file

from cluster.distributed.placement import Capacity
from cluster.distributed.ray import autoscaler, settings
from cluster.errors import RunError
from data_shards.parallel import usable_cores

PROJECT = str(Path(__file__).resolve().parents[3])
CLOSED_PORT = "http://127.0.0.1:9"

PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, makes the node's address 127.0.0.1
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # a process that watches for spot notices
    "RAY_worker_maximum_startup_concurrency": "16",  # on few cores, Ray would warn of its own helper processes
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
# Even with usage statistics off, Ray asks cloud metadata addresses which cloud it is on.
NO_NETWORK_ENV = {
    **dict.fromkeys(("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"), CLOSED_PORT),
    **dict.fromkeys(("no_proxy", "NO_PROXY"), "127.0.0.1,localhost,::1"),
}


@contextmanager
def connect() -> Iterator[Capacity]:
    settings.preset()
    # Workers find the project even where it is only a checkout, and reach storage as this process does.
    paths = [PROJECT] if "site-packages" not in PROJECT else []
    inherited = {"PYTHONPATH": os.pathsep.join([*paths, "${PYTHONPATH}"])}
    inherited |= {key: os.environ[key] for key in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3") if key in os.environ}
    quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    if address := running_cluster():
        try:
            ray.init(address=address, runtime_env=_beside_the_jobs(inherited), **quiet)
        except ConnectionError as error:
            raise RunError(
                f"cannot join the Ray cluster at {address} ({str(error).splitlines()[0]}); check RAY_ADDRESS"
            ) from None
        try:
            yield autoscaler.capacity(private=False)
        finally:
            ray.shutdown()
        return
    inherited |= {key: os.environ.get(key, os.environ.get(key.swapcase(), "")) for key in NO_NETWORK_ENV}
    # Short, because socket paths are; fresh, so that nothing which a killed Ray left behind is in the way.
    with (
        tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True) as folder,
        _environment(PRIVATE | {"RAY_TMPDIR": folder}),
    ):
        ray_constants.ENABLE_RAY_CLUSTER = False  # read from the environment when Ray was imported
        try:
            with _environment(NO_NETWORK_ENV):
                ray.init(
                    "local",
                    num_cpus=usable_cores(),
                    include_dashboard=False,
                    runtime_env={"env_vars": inherited},
                    **quiet,
                )
            yield autoscaler.capacity(private=True)
        finally:
            ray.shutdown()


def running_cluster() -> str | None:
    """RAY_ADDRESS, which a job has, or the address that `ray start` left here if something answers at it."""
    if address := os.environ.get("RAY_ADDRESS"):
        if address.startswith(("http", "ray://")):
            raise RunError(
                f"RAY_ADDRESS is {address}, a cluster's outer address; use `ray job submit`, or unset it to run here"
            )
        return None if address == "local" else address
    try:
        address = Path(get_ray_address_file(None)).read_text().strip()
        host, _, port = address.rpartition(":")
        socket.create_connection((host, int(port)), timeout=2).close()
    except (OSError, ValueError):
        return None
    return address


def _beside_the_jobs(variables: dict[str, str]) -> dict[str, dict[str, str]]:
    """Ray refuses a variable that the job's own runtime environment also sets."""
    job = os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "")
    return {"env_vars": {key: value for key, value in variables.items() if f'"{key}"' not in job}}


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = {key: os.environ[key] for key in variables if key in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for key in variables.keys() - before.keys():
            os.environ.pop(key, None)
        os.environ.update(before)
