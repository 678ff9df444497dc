"""Makes Ray's autoscaler try the next node type when EC2 refuses one.

By itself it asks for the same type for ever. But it reads its configuration anew every few seconds, and among types
that fit equally well takes the one of highest `priority`. The cluster file starts this module on the head.
"""

import argparse
import json
import time
from pathlib import Path

from cluster.distributed.ray.autoscaler import CLUSTER_CONFIG, recent_launches, tail

POLL_SECONDS = 5


def priorities(names: list[str], log: str) -> dict[str, int]:
    """The types in the file's order, but those just refused after the rest, and the latest refusal last."""
    latest = {launch.node_type: launch for launch in recent_launches(log)}
    refused_at = {name: launch.time for name, launch in latest.items() if launch.failure}
    return {name: -rank for rank, name in enumerate(sorted(names, key=lambda name: refused_at.get(name, 0)))}


def reorder(config_file: Path, log: str) -> None:
    before = config_file.read_text()
    config = json.loads(before)
    for name, priority in priorities(list(config["available_node_types"]), log).items():
        config["available_node_types"][name]["priority"] = priority
    if (after := json.dumps(config)) != before:
        unfinished = config_file.with_suffix(".new")  # the autoscaler must never read half a file
        unfinished.touch(mode=0o600)
        unfinished.write_text(after)
        unfinished.replace(config_file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Have the autoscaler try another node type when one is refused.")
    parser.add_argument("log", help="the autoscaler's monitor.log")
    log_file = parser.parse_args().log
    while True:
        reorder(Path(CLUSTER_CONFIG).expanduser(), tail(log_file))
        time.sleep(POLL_SECONDS)
