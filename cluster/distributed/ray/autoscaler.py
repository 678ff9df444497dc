"""What Ray's autoscaler may launch, and why it has not, read from its files on the head.

Ray's API tells neither, and `ray status` names a failed launch without its cause.
"""

import logging
import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import ray
import yaml

from cluster.distributed.placement import Capacity, NodeType, Placement

CLUSTER_CONFIG = "~/ray_bootstrap_config.yaml"  # the cluster file, as `ray up` completes it
HEAD_RESOURCE = "node:__internal_head__"
TAIL_BYTES = 2**20
READ_SECONDS = 120
RECENT_SECONDS = 300  # for so long a failed launch is reported, and its node type is put last

LOG_LINE = re.compile(r"^(\d{4}-\d\d-\d\d [\d:,]+)\s.*? -- (.*)", re.MULTILINE)
LAUNCH = re.compile(
    r"(?:Launched|Failed to launch) \d+ node\S* of type (?P<type>\S+?)[.:](?: (?:Node Launch Exception )?(?P<why>.+))?$"
)
SETUP_FAILURE = "Ray installation failed on instance"
CURES = {  # by EC2's error codes
    "MaxSpotInstanceCountExceeded|VcpuLimitExceeded|InstanceLimitExceeded": (
        "Raise the account's vCPU quota for this instance family, in AWS Service Quotas"
    ),
    "Insufficient\\w*Capacity|UnfulfillableCapacity|SpotMaxPriceTooLow|Unsupported": (
        "Wait, or choose another availability zone, instance type or on-demand instances in the cluster file"
    ),
    "UnauthorizedOperation|AccessDenied|AuthFailure": "Deploy ray_cluster_iam.yaml again, for the head's rights",
}


@dataclass(frozen=True)
class Launch:
    time: float
    node_type: str
    failure: str | None


def capacity(private: bool) -> Capacity:
    """Call after `ray.init`."""
    nodes = [node["Resources"] for node in _live_nodes()]
    config = None if private else yaml.safe_load(_read_on_head(CLUSTER_CONFIG))
    if not config:
        return Capacity(nodes, private=private)
    return Capacity(nodes, node_types(config), config["max_workers"])


def node_types(config: dict[str, Any]) -> list[NodeType] | None:
    """None if the file leaves a type's resources open, as it may outside AWS."""
    kinds = [
        NodeType(kind.get("resources", {}), kind.get("max_workers", config["max_workers"]))
        for kind in config["available_node_types"].values()
    ]
    return kinds if all(kind.resources for kind in kinds if kind.max_workers) else None


def waiting_message(placement: Placement) -> str:
    """What the run waits for, with the autoscaler's last failure. Never raises: the run may yet start."""
    resource, workers = placement.resource, f"{placement.least} worker{'s' * (placement.least != 1)}"
    message = f"Waiting for {workers} with {placement.amount:g} {resource} each."
    advice = "`ray status` shows what is being launched."
    with suppress(Exception):
        total, free = ray.cluster_resources().get(resource, 0), ray.available_resources().get(resource, 0)
        message += f" The cluster has {total:g} {resource}s so far, {free:g} of them free."
        session = Path(_live_nodes()[0]["RayletSocketName"]).parents[1]
        advice = launch_status(_read_on_head(str(session / "logs/monitor.log"))) or advice
    return f"{message} {advice}"


def launch_status(log: str) -> str | None:
    """How the autoscaler's last launch went, with the cause and the cure if it failed."""
    launches = recent_launches(log)
    if launches and (cause := launches[-1].failure):
        cure = next((cure for codes, cure in CURES.items() if re.search(codes, cause)), "`ray monitor` shows its log")
        return f"The autoscaler could not launch a node of type {launches[-1].node_type}: {cause.rstrip('. ')}. {cure}."
    if any(text.startswith(SETUP_FAILURE) for _, text in _recent_lines(log)):
        return "A new node's set-up commands failed, and are being retried; `ray monitor` shows their output."
    return f"A node of type {launches[-1].node_type} was launched; its set-up takes some minutes." if launches else None


def recent_launches(log: str) -> list[Launch]:
    """Oldest first."""
    matches = [(when, LAUNCH.search(text)) for when, text in _recent_lines(log)]
    return [Launch(when, match["type"], match["why"]) for when, match in matches if match]


def _recent_lines(log: str) -> list[tuple[float, str]]:
    lines = [(datetime.fromisoformat(stamp).timestamp(), text) for stamp, text in LOG_LINE.findall(log)]
    return [(when, text) for when, text in lines if when > time.time() - RECENT_SECONDS]


def own_node_id(address: str) -> str:
    """Joins only for a moment: a node with a driver on it is never idle, and so never released."""
    with ray.init(address, logging_level=logging.ERROR, log_to_driver=False):
        return ray.get_runtime_context().get_node_id()


def _live_nodes() -> list[dict[str, Any]]:
    """The head first."""
    alive = [node for node in ray.nodes() if node["Alive"]]
    return sorted(alive, key=lambda node: HEAD_RESOURCE not in node["Resources"])


def tail(path: str) -> str:
    """The end of a file; empty if there is no such file."""
    with suppress(FileNotFoundError, PermissionError), Path(path).expanduser().open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
        return file.read().decode(errors="replace")
    return ""


def _read_on_head(path: str) -> str:
    if _live_nodes()[0]["NodeID"] == ray.get_runtime_context().get_node_id():
        return tail(path)
    return ray.get(ray.remote(num_cpus=0, resources={HEAD_RESOURCE: 0.001})(tail).remote(path), timeout=READ_SECONDS)
