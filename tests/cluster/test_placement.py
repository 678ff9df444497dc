import pytest

from cluster.distributed.placement import Capacity, NodeType, Placement, fit_trials, place
from cluster.errors import RunError

HEAD, GPU_NODE = {"CPU": 8}, {"CPU": 48, "GPU": 4}
COLD = Capacity([HEAD], [NodeType(HEAD, 0), NodeType(GPU_NODE, 4)], 4)
LAPTOP = Capacity([HEAD], private=True)


@pytest.mark.parametrize(
    ("capacity", "workers", "device", "expected"),
    [
        (Capacity([HEAD, GPU_NODE, GPU_NODE]), None, "auto", (8, 8, "GPU", 1)),
        (COLD, None, "auto", (4, 4, "GPU", 1)),
        (COLD, 16, "auto", (16, 16, "GPU", 1)),
        (COLD, (4, 500), "auto", (4, 64, "GPU", 1)),
        (COLD, None, "cpu", (2, 2, "CPU", 4)),
        (Capacity([HEAD], [NodeType(GPU_NODE, 0)], 4), None, "auto", (2, 2, "CPU", 4)),
        (Capacity([HEAD], [NodeType(GPU_NODE, 4)], 0), None, "auto", (2, 2, "CPU", 4)),
        (Capacity([HEAD], [NodeType(HEAD, 2)], 2), 20, "auto", (20, 20, "CPU", 1)),
        (Capacity([HEAD]), None, "gpu", (1, 1, "GPU", 1)),
        (Capacity([HEAD, GPU_NODE]), 32, "gpu", (32, 32, "GPU", 1)),
        (Capacity([GPU_NODE], private=True), None, "cpu", (2, 2, "CPU", 24)),
        (LAPTOP, None, "auto", (2, 2, "CPU", 4)),
        (Capacity([HEAD, {"CPU": 2}, HEAD]), None, "auto", (3, 3, "CPU", 4)),
        (Capacity([{"CPU": 2}], private=True), 3, "auto", (3, 3, "CPU", 0.5)),
    ],
)
def test_placement(capacity, workers, device, expected):
    assert place(capacity, workers, limit=64, device=device) == Placement(*expected)


def test_a_cold_cluster_gets_no_more_workers_than_the_work_divides_among():
    assert place(COLD, None, limit=3) == Placement(3, 3, "GPU", 1)


@pytest.mark.parametrize(
    ("capacity", "workers", "device", "message"),
    [
        (Capacity([HEAD, GPU_NODE]), 5, "auto", "5 workers need 5 GPUs, and the cluster has 4;.*--device gpu"),
        (COLD, 17, "gpu", "17 workers need 17 GPUs, and the cluster has at most 16;.*max_workers"),
        (COLD, 9, "cpu", "9 workers need 9 CPUs, and the cluster has 8"),
        (Capacity([GPU_NODE], private=True), 5, "gpu", "this machine has 4"),
        (LAPTOP, None, "gpu", "needs a GPU, and this machine has none"),
        (Capacity([HEAD], [NodeType(HEAD, 2)], 2), None, "gpu", "may launch none"),
    ],
)
def test_what_can_never_start_is_refused(capacity, workers, device, message):
    with pytest.raises(RunError, match=message):
        place(capacity, workers, limit=64, device=device)


@pytest.mark.parametrize(("max_workers", "gpus"), [(1, 1 + 8), (3, 1 + 8 + 8 + 4), (99, 1 + 8 + 8 + 4 * 3)])
def test_the_limits_of_each_type_and_of_the_cluster_both_hold(max_workers, gpus):
    capacity = Capacity([{"GPU": 1}], [NodeType(GPU_NODE, 3), NodeType({"GPU": 8}, 2)], max_workers)
    assert capacity.possible("GPU") == gpus


@pytest.mark.parametrize(
    ("capacity", "workers", "expected"),
    [
        (Capacity([{"CPU": 2}]), None, ("CPU", 1, 2)),
        (Capacity([{"CPU": 2}]), 2, ("CPU", 1, 1)),
        (Capacity([{"CPU": 32}]), None, ("CPU", 4, 8)),
        (COLD, None, ("GPU", 1, 8)),
        (COLD, 5, ("GPU", 1, 3)),
    ],
)
def test_a_sweeps_concurrency_follows_from_the_cluster(capacity, workers, expected):
    placement, at_once = fit_trials(capacity, workers, 64, trials=8)
    assert (placement.resource, placement.amount, at_once) == expected
