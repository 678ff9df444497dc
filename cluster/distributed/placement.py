"""How many workers a run gets, and what each reserves, from what the cluster has."""

import heapq
from dataclasses import dataclass

from cluster.errors import RunError

Resources = dict[str, float]
Workers = int | tuple[int, int] | None

MOST_TRIALS_AT_ONCE = 16  # each has a driver and a controller on this node, together over a gigabyte

# Without these, each large tensor of a CPU step is mapped, faulted in and unmapped anew.
CPU_ALLOCATOR = {
    "THP_MEM_ALLOC_ENABLE": "1",
    "MALLOC_MMAP_THRESHOLD_": str(2**32),
    "MALLOC_TRIM_THRESHOLD_": str(2**33),
    # Cached scraps from aligning a tensor keep freed blocks from merging, which bloats the heap.
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0",
}


@dataclass(frozen=True)
class NodeType:
    """A kind of worker node that the autoscaler may launch."""

    resources: Resources
    max_workers: int


@dataclass(frozen=True)
class Capacity:
    nodes: list[Resources]  # those alive, the head first
    node_types: list[NodeType] | None = None  # None: the cluster is fixed, or scales by rules that we cannot read
    max_workers: int = 0  # worker nodes of all types together
    private: bool = False  # started on this machine for this command

    def fitting(self, resource: str, amount: float = 1) -> int:
        """How many workers the live nodes hold."""
        return sum(int(node.get(resource, 0) / amount) for node in self.nodes)

    def launchable(self, resource: str) -> list[NodeType]:
        """The types worth launching for `resource`: a GPU node is not launched for its CPUs."""
        usable = [kind for kind in self.node_types or [] if min(kind.max_workers, self.max_workers) > 0]
        return [kind for kind in usable if resource == ("GPU" if kind.resources.get("GPU") else "CPU")]

    def possible(self, resource: str, amount: float = 1) -> int:
        """How many workers the cluster holds once the autoscaler has launched all that it may."""
        sizes = [
            int(kind.resources.get(resource, 0) / amount)
            for kind in self.launchable(resource)
            for _ in range(min(kind.max_workers, self.max_workers))
        ]
        on_head = int(self.nodes[0].get(resource, 0) / amount)
        return max(self.fitting(resource, amount), on_head + sum(heapq.nlargest(self.max_workers, sizes)))


@dataclass(frozen=True)
class Placement:
    least: int
    most: int
    resource: str  # "GPU" or "CPU"
    amount: float  # for each worker


def place(capacity: Capacity, workers: Workers, limit: int, copies: int = 1, device: str = "auto") -> Placement:
    """`limit` is the most workers that the work divides among. `copies` runs are to share the CPUs."""
    resource = _resource(capacity, device)
    if workers is None:
        workers = min(limit, _default_workers(capacity, resource))
    least, most = workers if isinstance(workers, tuple) else (workers, workers)
    most = max(least, min(most, limit))
    amount = 1.0 if resource == "GPU" else _cpus_each(capacity, least, most * copies)
    placement = Placement(least, most, resource, amount)
    if not (device == "gpu" and _may_grow_unseen(capacity)):
        _check_room(capacity, placement)
    return placement


def fit_trials(
    capacity: Capacity, workers: Workers, batch_size: int, trials: int | None, device: str = "auto"
) -> tuple[Placement, int]:
    """What a sweep's trial reserves, and how many run at once."""
    most = min(trials or MOST_TRIALS_AT_ONCE, MOST_TRIALS_AT_ONCE)
    placement = place(capacity, workers or 1, batch_size, most, device)
    room = capacity.possible(placement.resource, placement.amount)
    return placement, max(1, min(most, room // placement.most))


def _may_grow_unseen(capacity: Capacity) -> bool:
    return capacity.node_types is None and not capacity.private


def _resource(capacity: Capacity, device: str) -> str:
    if device == "auto":
        return "GPU" if capacity.possible("GPU") else "CPU"
    if device == "gpu" and not capacity.possible("GPU") and not _may_grow_unseen(capacity):
        lack = "this machine has none" if capacity.private else "the cluster has none and may launch none"
        raise RunError(f"--device gpu needs a GPU, and {lack}; use --device cpu")
    return {"cpu": "CPU", "gpu": "GPU"}[device]


def _default_workers(capacity: Capacity, resource: str) -> int:
    if resource == "GPU":
        whole_node = next((int(kind.resources["GPU"]) for kind in capacity.launchable("GPU")), 1)
        return capacity.fitting("GPU") or whole_node
    # One a node, and two on a single machine, so that a trial there tries DDP too.
    return max(1, sum("CPU" in node for node in capacity.nodes), min(2, capacity.fitting("CPU")))


def _cpus_each(capacity: Capacity, least: int, wanted: int) -> float:
    if capacity.private and least > capacity.fitting("CPU"):
        return 0.5  # lets a laptop try more workers than it has cores
    largest = int(max(node.get("CPU", 0) for node in capacity.nodes))
    return next((n for n in range(largest, 1, -1) if capacity.fitting("CPU", n) >= wanted), 1)


def _check_room(capacity: Capacity, placement: Placement) -> None:
    least, resource, amount = placement.least, placement.resource, placement.amount
    if least <= capacity.possible(resource, amount):
        return
    holder, cure = "this machine has" if capacity.private else "the cluster has", "lower --workers"
    if capacity.launchable(resource):
        holder, cure = f"{holder} at most", f"{cure}, or raise max_workers in the cluster file"
    elif _may_grow_unseen(capacity) and resource == "GPU":
        cure += ", or add --device gpu to wait for an autoscaler"
    raise RunError(
        f"{least} workers need {least * amount:g} {resource}s, and {holder} {capacity.possible(resource)}; {cure}"
    )
