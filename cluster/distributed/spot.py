"""Passes EC2's two-minute notice of a spot reclaim on to Ray, so that a run saves before it loses the node.

The cluster file starts `python -m cluster.distributed.spot HEAD:PORT` on each worker node.
"""

import argparse
import logging
import os
import subprocess
import sys
import time
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

METADATA_ENDPOINT = "http://169.254.169.254"
POLL_SECONDS = 5
DEADLINE_SECONDS = 90  # of the notice's 120, less the time to see it and to reach Ray

log = logging.getLogger(__name__)


def watch(address: str) -> None:
    """Return once this node is being drained from the Ray cluster at `address`."""
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
        log.info("Not watching for spot notices, since AWS_EC2_METADATA_DISABLED is set")
        return
    endpoint = os.environ.get("AWS_EC2_METADATA_SERVICE_ENDPOINT") or METADATA_ENDPOINT
    log.info("Watching %s for spot notices", endpoint)
    while True:
        try:
            if notice := read_notice(endpoint):
                log.info("EC2 is reclaiming this node: %s", notice)
                return drain(address, notice)
        except (OSError, HTTPException, subprocess.SubprocessError) as error:
            log.warning("Trying again after: %s", error)
        time.sleep(POLL_SECONDS)


def read_notice(endpoint: str) -> str | None:
    """IMDSv2: a token first. A fresh one each time cannot have expired."""
    base = f"{endpoint.rstrip('/')}/latest"
    token = _fetch(Request(f"{base}/api/token", headers={"X-aws-ec2-metadata-token-ttl-seconds": "60"}, method="PUT"))
    try:
        return _fetch(Request(f"{base}/meta-data/spot/instance-action", headers={"X-aws-ec2-metadata-token": token}))
    except HTTPError as error:
        if error.code == HTTPStatus.NOT_FOUND:
            return None
        raise


def _fetch(request: Request) -> str:
    with build_opener(ProxyHandler({})).open(request, timeout=2) as response:  # a proxy would answer for its own host
        return response.read().decode()


def drain(address: str, notice: str) -> None:
    from cluster.distributed.ray.autoscaler import own_node_id

    options = {
        "address": address,
        "node-id": own_node_id(address),  # the command's own default fails outside a Ray driver
        "reason": "DRAIN_NODE_REASON_PREEMPTION",
        "reason-message": f"EC2 spot notice {notice}",
        "deadline-remaining-seconds": DEADLINE_SECONDS,
    }
    command = [str(Path(sys.executable).with_name("ray")), "drain-node", *(f"--{k}={v}" for k, v in options.items())]
    subprocess.run(command, check=True, timeout=30)
    log.info("Ray is draining this node")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Drain this Ray node when EC2 announces that it reclaims it.")
    parser.add_argument("address", help="the Ray head, as HOST:PORT")
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    watch(parser.parse_args().address)
