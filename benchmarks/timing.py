"""Times rivals in turn, so that a drift in the machine's speed falls on all alike."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def in_turn(
    rivals: Mapping[str, Callable[[], object]], rounds: int = 5, warm_up: bool = True
) -> dict[str, list[float]]:
    """Seconds a call, for each rival and round. A quick one is repeated until it has taken a tenth of a second."""
    repeats = {
        name: max(1, int(0.1 / min(_timed(work, 1) for _ in range(2)))) if warm_up else 1
        for name, work in rivals.items()
    }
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


def heading(*names: str) -> None:
    print()
    row(*names)
    row(*["---"] * len(names))


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def _timed(work: Callable[[], object], repeats: int) -> float:
    began = time.perf_counter()
    for _ in range(repeats):
        work()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - began) / repeats
