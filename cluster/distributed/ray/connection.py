"""Joins the Ray cluster that is running, or starts a private one that stays on loopback."""

import json
import logging
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import ray

from cluster.distributed.discovery import is_connected, running_cluster
from cluster.distributed.placement import Capacity
from cluster.distributed.ray import autoscaler, private
from cluster.distributed.signals import sigterm_withheld
from cluster.errors import RunError
from data_shards.parallel import usable_cores
from pacfno.parts import import_roots

PROJECT = str(Path(__file__).resolve().parents[3])
CLOSED_PORT = "http://127.0.0.1:9"

# A value that the user has set holds.
TRAIN_DEFAULTS_ENV = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_PREEMPTION_POLL_INTERVAL_S": "2",
}
PRIVATE_ENV = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, makes the node's address 127.0.0.1
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # a process that watches for drained nodes
    "RAY_worker_maximum_startup_concurrency": "16",  # on few cores, Ray would warn of its own helper processes
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
# Even with usage statistics off, Ray asks cloud metadata addresses which cloud it is on.
NO_NETWORK_ENV = {
    **dict.fromkeys(("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"), CLOSED_PORT),
    **dict.fromkeys(("no_proxy", "NO_PROXY"), "127.0.0.1,localhost,::1"),
}
# No keys or tokens: Ray's dashboard and logs show a runtime environment.
AWS_SETTINGS = (
    "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_REGION", "AWS_DEFAULT_REGION", "AWS_PROFILE", "AWS_MAX_ATTEMPTS",
    "AWS_REQUEST_CHECKSUM_CALCULATION", "AWS_RESPONSE_CHECKSUM_VALIDATION",
)  # fmt: skip


@contextmanager
def connect() -> Iterator[Capacity]:
    """Variables are set in this process only if Ray has yet to start in it, since Ray's threads read them."""
    if is_connected():
        yield autoscaler.capacity(private=False)
        return
    address = running_cluster()
    with _environment(_train_settings()), _joined(address) if address else _private_cluster():
        yield autoscaler.capacity(private=not address)


def inherited_env() -> dict[str, str]:
    """Ray's processes find a checkout of the project, and the user's parts, and reach storage as this process does."""
    paths = [path for path in dict.fromkeys([PROJECT, *import_roots()]) if "site-packages" not in path]
    settings = {key: os.environ[key] for key in AWS_SETTINGS if key in os.environ}
    return settings | _train_settings() | {"PYTHONPATH": os.pathsep.join([*paths, "${PYTHONPATH}"])}


def _train_settings() -> dict[str, str]:
    return {key: os.environ.get(key, value) for key, value in TRAIN_DEFAULTS_ENV.items()}


@contextmanager
def _joined(address: str) -> Iterator[None]:
    # Ray refuses a variable that the job's own runtime environment also sets.
    job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
    taken = (job.get("runtime_env") or {}).get("env_vars", {})
    try:
        _init(address, {key: value for key, value in inherited_env().items() if key not in taken})
    except ConnectionError as error:
        raise RunError(
            f"cannot join the Ray cluster at {address} ({str(error).splitlines()[0]}); check RAY_ADDRESS"
        ) from None
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _private_cluster() -> Iterator[None]:
    proxies = {key: os.environ.get(key, os.environ.get(key.swapcase(), "")) for key in NO_NETWORK_ENV}
    # Short, because socket paths are; fresh, so that nothing which a killed Ray left behind is in the way.
    with (
        tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True) as folder,
        _environment(PRIVATE_ENV | {"RAY_TMPDIR": folder}),
        private.loopback_address(),
    ):
        started, others = set(), set(psutil.Process().children())
        try:
            with _environment(NO_NETWORK_ENV):
                _init("local", inherited_env() | proxies, num_cpus=usable_cores(), include_dashboard=False)
            started = set(psutil.Process().children()) - others
            yield
        finally:
            _shut_down(started)


def _shut_down(started: set[psutil.Process]) -> None:
    """Ray would end its agents and workers by SIGTERM, which they do not get. Left alone, some linger for minutes."""
    descendants = []
    for process in started:
        with suppress(psutil.NoSuchProcess):
            descendants += process.children(recursive=True)
    private.skip_graceful_shutdown()
    ray.shutdown()
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _init(address: str, variables: dict[str, str], **options: Any) -> None:
    with sigterm_withheld():
        ray.init(
            address, runtime_env={"env_vars": variables}, logging_level=logging.ERROR, log_to_driver=False, **options
        )


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {key: os.environ[key] for key in variables if key in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for key in variables.keys() - before.keys():
            os.environ.pop(key, None)
        os.environ.update(before)
