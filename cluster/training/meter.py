"""What is measured between two log lines."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cluster.distributed.context import Context
from data_shards.batches import Batch

DIGEST = 2**32


class Meter:
    """The loss stays on the device."""

    def __init__(self, context: Context, batch_size: int) -> None:
        self.context, self.batch_size = context, batch_size
        self.loss, self.steps, self.samples = torch.zeros((), device=context.device), 0, 0
        self.began, self.data_seconds = time.perf_counter(), 0.0

    def add(self, step: int, batch: Batch, loss: Tensor, data_seconds: float) -> None:
        self.loss += loss
        self.steps += 1
        self.data_seconds += data_seconds
        # A sum, so that it shows which samples came at which step however ranks divide them.
        self.samples += sum(hash((step, index)) % DIGEST for index in batch.indices.tolist())

    def close(self, **fields: Any) -> Callable[[], dict[str, Any]]:
        """Starts the sum over ranks, which all must do at once. The function that it gives waits for the line."""
        context, seconds = self.context, time.perf_counter() - self.began
        host = torch.tensor([self.data_seconds, self.samples % DIGEST], dtype=torch.float64)
        totals = context.to_host(context.sum(torch.cat([self.loss[None], host.to(context.device, non_blocking=True)])))

        def line() -> dict[str, Any]:
            loss, data_seconds, samples = totals()
            return fields | {
                "loss": loss / self.steps,
                "images_per_second": self.steps * self.batch_size / seconds,
                "data_wait": data_seconds / context.world_size / seconds,
                "sample_digest": f"{int(samples) % DIGEST:08x}",
            }

        return line
