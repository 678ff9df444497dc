"""PAC-FNO alone, beside its equations written plainly."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from benchmarks.plain import PlainPACFNO
from benchmarks.timing import DEVICE, heading, in_turn, row, speed_ratio
from pacfno import PACFNO

BATCH = 128 if DEVICE.type == "cuda" else 16


def both_ways(layer: Callable[[Tensor], Tensor], x: Tensor) -> Callable[[], object]:
    gradient = torch.randn_like(layer(x))
    return lambda: layer(x).backward(gradient)


def main() -> None:
    heading("PAC-FNO alone, of the plain equations", "Forward and backward", "Inference at batch 1")
    for stages, branches in ((1, 2), (2, 4)):
        for resolution in (32, 128, 224):
            fast, x = (
                PACFNO(224, stages, branches).to(DEVICE),
                torch.randn(BATCH, 3, resolution, resolution, device=DEVICE),
            )
            rivals = {"ours": fast, "plain": PlainPACFNO(fast)}
            training = in_turn({name: both_ways(front, x) for name, front in rivals.items()}, 7)
            with torch.no_grad():
                inference = in_turn({name: partial(front.eval(), x[:1]) for name, front in rivals.items()}, 7)
            row(
                f"({stages}, {branches}), {resolution} px",
                speed_ratio(*training.values()),
                speed_ratio(*inference.values()),
            )
