"""Ray Train's settings, which are environment variables. A value that the user has set holds."""

import os

START_TIMEOUT = "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S"
FIXED_START_SECONDS = "60"
ELASTIC_START_SECONDS = "3"  # after losing a node, a run first waits this long for its old size
DEFAULTS = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    START_TIMEOUT: FIXED_START_SECONDS,
}

_ours: set[str] = set()


def preset() -> None:
    """Called before Ray starts: a new variable moves the environment, which crashes a thread that is reading it."""
    for key in DEFAULTS.keys() - os.environ.keys():
        os.environ[key] = DEFAULTS[key]
        _ours.add(key)


def adjust(elastic: bool) -> None:
    preset()  # a sweep's trial has not connected for itself
    if START_TIMEOUT in _ours:
        os.environ[START_TIMEOUT] = ELASTIC_START_SECONDS if elastic else FIXED_START_SECONDS
