"""Whether a Ray cluster is there to be joined, found without importing Ray."""

import os
import socket
import sys
from pathlib import Path

from cluster.errors import RunError


def is_connected() -> bool:
    """Whether this process has called `ray.init`, as a notebook may have."""
    ray = sys.modules.get("ray")
    return bool(ray and ray.is_initialized())


def running_cluster() -> str | None:
    """RAY_ADDRESS, which a job has, or the address that `ray start` left here if something answers at it."""
    if address := os.environ.get("RAY_ADDRESS"):
        if address.startswith(("http", "ray://")):
            raise RunError(
                f"RAY_ADDRESS is {address}, a cluster's outer address; use `ray job submit`, or unset it to run here"
            )
        return None if address == "local" else address
    temporary = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
    try:
        address = Path(temporary, "ray/ray_current_cluster").read_text().strip()
        host, _, port = address.rpartition(":")
        socket.create_connection((host, int(port)), timeout=2).close()
    except (OSError, ValueError):
        return None
    return address
