"""How many workers a run gets, and what each reserves, from what the cluster has."""

from dataclasses import dataclass, field

from cluster.errors import RunError

Resources = dict[str, float]

# Without these, each large tensor of a CPU step is mapped, faulted in and unmapped anew.
CPU_ALLOCATOR = {
    "THP_MEM_ALLOC_ENABLE": "1",
    "MALLOC_MMAP_THRESHOLD_": str(2**32),
    "MALLOC_TRIM_THRESHOLD_": str(2**33),
    # Cached scraps from aligning a tensor keep freed blocks from merging, which bloats the heap.
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0",
}


@dataclass(frozen=True)
class Capacity:
    nodes: list[Resources]
    at_most: Resources = field(default_factory=dict)  # with every node that the autoscaler may launch
    private: bool = False  # started on this machine for this command

    def present(self, resource: str) -> float:
        return sum(node.get(resource, 0) for node in self.nodes)

    def possible(self, resource: str) -> float:
        return max(self.present(resource), self.at_most.get(resource, 0))

    def fitting(self, resource: str, amount: float) -> int:
        return sum(int(node.get(resource, 0) / amount) for node in self.nodes)


@dataclass(frozen=True)
class Placement:
    least: int
    most: int
    resource: str  # "GPU" or "CPU"
    amount: float  # for each worker


def place(capacity: Capacity, workers: int | tuple[int, int] | None, limit: int, copies: int = 1) -> Placement:
    """`limit` is the most workers that the work divides among. `copies` runs are to share the CPUs."""
    resource = "GPU" if capacity.possible("GPU") else "CPU"
    if workers is None:
        # Without GPUs: one a node, and two on a single machine, so that a trial there tries DDP too.
        cpu_default = max(sum("CPU" in node for node in capacity.nodes), min(2, capacity.present("CPU")))
        workers = min(limit, max(1, int(capacity.present("GPU") if resource == "GPU" else cpu_default)))
    least, most = workers if isinstance(workers, tuple) else (workers, workers)
    most = max(least, min(most, limit))
    amount = 1.0
    if resource == "CPU":
        largest = int(max((node.get("CPU", 0) for node in capacity.nodes), default=0))
        amount = next((n for n in range(largest, 1, -1) if capacity.fitting("CPU", n) >= most * copies), 1)
        if capacity.private and least > capacity.present("CPU"):
            amount = 0.5  # lets a laptop try more workers than it has cores
    if least * amount > capacity.possible(resource):
        raise RunError(
            f"{least} workers need {least * amount:g} {resource}s, and "
            f"{'this machine' if capacity.private else 'the cluster'} has {'at most ' * bool(capacity.at_most)}"
            f"{capacity.possible(resource):g}; lower --workers"
        )
    return Placement(least, most, resource, amount)
