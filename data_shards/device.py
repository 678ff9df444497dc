"""The copy of a batch to its device. On CUDA it goes from pinned memory, on a stream beside the model's."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from data_shards.batches import Batch


class Sent(NamedTuple):
    batch: Batch
    copied: torch.cuda.Event | None


class Transfer:
    """`blocks` and `send` may be called in any thread, and `receive` in the one that uses the batch."""

    def __init__(self, device: torch.device | None) -> None:
        self.device, self.stream = torch.device(device or "cpu"), None
        if self.device.type == "cuda":
            self.stream = _side_stream(torch.cuda.current_device() if self.device.index is None else self.device.index)
            self.device = self.stream.device

    def enter_thread(self) -> None:
        """A new thread starts on GPU 0, where pinning would make a context for every rank."""
        if self.stream is not None:
            torch.cuda.set_device(self.device)

    def blocks(self, batch_size: int, row_bytes: dict[Any, int]) -> dict[Any, Tensor]:
        """Host memory for a batch. torch reuses a pinned block only once the copies from it have ended."""
        pinned = self.stream is not None
        return {
            key: torch.empty(batch_size, size, dtype=torch.uint8, device="cpu", pin_memory=pinned)
            for key, size in row_bytes.items()
        }

    def send(self, batch: Batch) -> Sent:
        if self.stream is None:
            return Sent(_map(lambda tensor: tensor.to(self.device), batch), None)
        with torch.cuda.stream(self.stream):
            batch = _map(lambda tensor: tensor.pin_memory().to(self.device, non_blocking=True), batch)
        return Sent(batch, self.stream.record_event())

    def receive(self, sent: Sent) -> Batch:
        if sent.copied is not None:
            current = torch.cuda.current_stream(self.device)
            current.wait_event(sent.copied)
            # Or a freed batch's memory would go to the next copy while the model's kernels still read it.
            _map(lambda tensor: tensor.record_stream(current), sent.batch)
        return sent.batch


@cache
def _side_stream(index: int) -> torch.cuda.Stream:
    """One for each GPU, since the allocator keeps each stream's freed memory apart."""
    return torch.cuda.Stream(index)


def _map(function: Callable[[Tensor], Any], batch: Batch) -> Batch:
    """Over what belongs on the device: views and class labels."""
    views = {
        key: list(map(function, view)) if isinstance(view, list) else function(view)
        for key, view in batch.views.items()
    }
    return Batch(views, function(batch.targets) if isinstance(batch.targets, Tensor) else batch.targets, batch.indices)
