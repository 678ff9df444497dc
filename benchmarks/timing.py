"""Times rivals in turn, so that a drift in the machine's speed falls on all alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from itertools import accumulate

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def in_turn(
    rivals: Mapping[str, Callable[[], object]], rounds: int = 5, warm_up: bool = True
) -> dict[str, list[float]]:
    """Seconds a call, for each rival and round. A quick one is repeated until it has taken a tenth of a second."""
    repeats = {name: _warmed_up(work) if warm_up else 1 for name, work in rivals.items()}
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, work in rivals.items():
            times[name].append(_timed(work, repeats[name]))
    return times


def speed_ratio(ours: list[float], peer: list[float]) -> str:
    """How many times the peer's rate ours is: the median over the rounds, and the range."""
    ratios = [theirs / own for own, theirs in zip(ours, peer, strict=True)]
    return f"{statistics.median(ratios):.2f}× ({min(ratios):.2f}–{max(ratios):.2f})"


def rate(items: int, times: list[float]) -> str:
    return f"{items / statistics.median(times):,.1f}"


def peak_memory(work: Callable[[], object]) -> int:
    """The most bytes that tensors made by `work` take at once."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = (event for event in profile.kineto_results.events() if event.name() == "[memory]")
    changes = sorted(
        (event.start_ns(), event.nbytes()) for event in events if event.device_type().name == DEVICE.type.upper()
    )
    return max(accumulate(change for _, change in changes))


def heading(*names: str) -> None:
    print()
    row(*names)
    row(*["---"] * len(names))


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def _warmed_up(work: Callable[[], object]) -> int:
    """How many calls fill a round. A GPU's second call may still be compiling."""
    seconds = _timed(work, 1)
    return 1 if seconds > 0.5 and DEVICE.type == "cpu" else max(1, int(0.1 / min(_timed(work, 1) for _ in range(2))))


def _timed(work: Callable[[], object], repeats: int) -> float:
    began = time.perf_counter()
    for _ in range(repeats):
        work()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - began) / repeats
