import json
from datetime import datetime, timedelta

import pytest

from cluster.distributed.placement import NodeType, Placement
from cluster.distributed.ray import autoscaler, fallback
from tests.making import put

NO_CAPACITY = "(InsufficientInstanceCapacity): We currently do not have sufficient g6.12xlarge capacity."
NO_QUOTA = "(MaxSpotInstanceCountExceeded): Max spot instance count exceeded"


def log(*lines):
    """Lines of monitor.log, from their ages in seconds and their texts."""
    stamps = [f"{datetime.now() - timedelta(seconds=age):%F %T,%f}"[:-3] for age, _ in lines]
    return "".join(f"{at}\tINFO node_provider.py:500 -- {text}\n" for at, (_, text) in zip(stamps, lines, strict=True))


def refused(age, name, cause=NO_CAPACITY):
    return age, f"Failed to launch 2 nodes of type {name}: Node Launch Exception {cause}"


def launched(age, name):
    return age, f"Launched 1 nodes of type {name}."


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ([refused(9, "gpu")], ["type gpu:", NO_CAPACITY, "another availability zone"]),
        ([refused(9, "a"), refused(1, "g6.spot", NO_QUOTA)], ["type g6.spot:", NO_QUOTA, "Service Quotas"]),
        ([(1, f"Failed to launch 1 node(s) of type gpu. {NO_QUOTA}")], [NO_QUOTA]),  # autoscaler v1
        ([refused(1, "gpu", "(New): Unheard of")], ["Unheard of", "ray monitor"]),
        ([refused(9, "gpu"), launched(1, "other")], ["type other was launched"]),
        ([launched(99, "gpu"), (1, "Ray installation failed on instance i-1: status")], ["set-up", "ray monitor"]),
    ],
)
def test_the_last_launch_is_told_and_a_failures_cure(lines, words):
    message = autoscaler.launch_status(log(*lines))
    assert all(word in message for word in words), message


@pytest.mark.parametrize("lines", [[], [refused(3600, "gpu")]])
def test_an_old_failure_is_not_told(lines):
    assert autoscaler.launch_status(log(*lines)) is None


def test_the_waiting_message_survives_a_ray_that_does_not_answer():
    assert autoscaler.waiting_message(Placement(4, 8, "GPU", 1)).startswith("Waiting for 4 workers with 1 GPU each. ")


def test_node_types_without_resources_count_as_unreadable():
    config = {"max_workers": 3, "available_node_types": {"any": {"resources": {}}}}
    assert autoscaler.node_types(config) is None
    config["available_node_types"]["any"]["resources"] = {"GPU": 1}
    assert autoscaler.node_types(config) == [NodeType({"GPU": 1}, 3)]


@pytest.mark.parametrize(
    ("lines", "order"),
    [
        ([], "abc"),
        ([refused(9, "a")], "bca"),
        ([refused(9, "a"), refused(8, "b"), launched(7, "c")], "cab"),
        ([refused(9, "a"), refused(8, "b"), refused(7, "c"), refused(6, "a")], "bca"),
        ([refused(9, "a"), launched(1, "a")], "abc"),
        ([refused(900, "a"), refused(800, "b"), launched(700, "c")], "abc"),
    ],
)
def test_refused_types_go_last_for_a_while(lines, order, tmp_path):
    kinds = {name: {"max_workers": 4, "priority": 7} for name in "abc"}
    file = put(tmp_path / "config.yaml", json.dumps({"available_node_types": kinds}))
    fallback.reorder(file, log(*lines))
    kinds = json.loads(file.read_text())["available_node_types"]
    assert "".join(sorted(kinds, key=lambda name: -kinds[name].pop("priority"))) == order
    assert kinds == {name: {"max_workers": 4} for name in "abc"}
