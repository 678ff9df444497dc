"""One worker's place in a run: its device, its peers, and its line to the process that started it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from cluster.config.training import Precision

# Plain data with a "kind". Context 0 sends them; `cluster.report.console` shows them.
Event = dict[str, Any]

CPU = torch.device("cpu")
MOST_LOADER_PROCESSES = 16


@dataclass(frozen=True)
class Context:
    """By default, the only worker, in this process."""

    rank: int = 0
    world_size: int = 1
    device: torch.device = CPU
    cores: int = 1
    deliver: Callable[[Event], None] = lambda event: None
    preempted: Callable[[], bool] = lambda: False  # every rank must ask at once

    @property
    def compile_backend(self) -> str | None:
        """Compiling pays only on a GPU."""
        return "inductor" if self.device.type == "cuda" else None

    def send(self, kind: str, **fields: Any) -> None:
        if self.rank == 0:
            self.deliver({"kind": kind, **fields})

    def sum(self, values: Tensor) -> Tensor:
        """The sum over ranks, on this rank's device."""
        values = values.to(self.device, copy=True)
        if self.world_size > 1:
            dist.all_reduce(values)
        return values

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def broadcast_buffers(self, model: nn.Module) -> None:
        """Take rank 0's running statistics. Between such calls each rank keeps its own, to save traffic."""
        if self.world_size > 1:
            for buffer in model.buffers():
                dist.broadcast(buffer, 0)

    def loader_processes(self, asked: int | None) -> int:
        if asked is not None:
            return asked
        return min(max(self.cores - 1, 1), MOST_LOADER_PROCESSES) if self.device.type == "cuda" else 0

    def dtype(self, precision: Precision) -> torch.dtype:
        """`auto` is the fastest type that the hardware computes natively."""
        if precision != "auto":
            return {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}[precision]
        if self.device.type == "cuda":
            return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
        return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32

    def autocast(self, precision: Precision) -> AbstractContextManager[Any]:
        dtype = self.dtype(precision)
        return torch.autocast(self.device.type, dtype if dtype != torch.float32 else None, dtype != torch.float32)

    def images(self, view: Any) -> Any:
        """A batch's uint8 view, or list of them, as floats in [0, 1] on the device."""
        if isinstance(view, list):
            return [self.images(own) for own in view]
        return view.to(self.device, non_blocking=True).float().div_(255)
