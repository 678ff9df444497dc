"""One worker's place in a run: its device, its peers, and its line to the process that started it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from cluster.config.training import Precision
from cluster.errors import Stopped
from cluster.events import OnEvent, ignore

CPU = torch.device("cpu")
MAX_LOADER_PROCESSES = 16


@dataclass(frozen=True)
class Context:
    """By default, the only worker, in this process."""

    rank: int = 0
    world_size: int = 1
    device: torch.device = CPU
    cores: int = 1
    on_event: OnEvent = ignore
    stop_requested: Callable[[], bool] = lambda: False  # ranks may learn of it at different times

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def compile_backend(self) -> str | None:
        """Compiling pays only on a GPU."""
        return "inductor" if self.on_gpu else None

    def send(self, kind: str, **fields: Any) -> None:
        if self.rank == 0:
            self.on_event({"kind": kind, **fields})

    def send_start(self, precision: Precision, **fields: Any) -> None:
        """Tell the caller which devices the run has."""
        self.send(
            "start",
            workers=self.world_size,
            gpu=torch.cuda.get_device_name(self.device) if self.on_gpu else None,
            precision=str(self.dtype(precision)).removeprefix("torch."),
            **fields,
        )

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
            dist.all_gather_object(values, value, self._host_group)
        return values

    def any(self, flags: Callable[[], list[bool]]) -> Callable[[], list[bool]]:
        """Starts asking whether any rank has each flag set. The function that it gives waits for the answer."""
        if self.world_size == 1:
            return flags
        votes = torch.tensor(flags(), dtype=torch.int32)
        pending = dist.all_reduce(votes, group=self._host_group, async_op=True)

        def wait() -> list[bool]:
            pending.wait()
            return list(map(bool, votes.tolist()))

        return wait

    @cached_property
    def _host_group(self) -> Any:
        """Agreeing through NCCL would make the host wait for the device."""
        return dist.new_group(backend="gloo")

    def until_stopped[Item](self, batches: Iterable[Item]) -> Iterator[Item]:
        """For a pass in which ranks go at their own pace. If any is asked to stop, all raise `Stopped`."""
        yield from takewhile(lambda _: not self.stop_requested(), batches)
        if any(self.gather(self.stop_requested())):
            raise Stopped

    def to_host(self, values: Tensor) -> Callable[[], list[Any]]:
        """Starts a copy. The function that it gives waits for that alone, not for work that was queued later."""
        if not self.on_gpu:
            return values.tolist
        copy, copied = values.to("cpu", non_blocking=True), torch.cuda.Event()
        copied.record()

        def wait() -> list[Any]:
            copied.synchronize()
            return copy.tolist()

        return wait

    def broadcast_buffers(self, model: nn.Module) -> None:
        """Take rank 0's running statistics. Between such calls each rank keeps its own, to save traffic."""
        if self.world_size > 1:
            for buffer in model.buffers():
                dist.broadcast(buffer, 0)

    def loader_processes(self, asked: int | None) -> int:
        if asked is not None:
            return asked
        return min(max(self.cores - 1, 1), MAX_LOADER_PROCESSES) if self.on_gpu else 0

    def dtype(self, precision: Precision) -> torch.dtype:
        """`auto` is the fastest type that the hardware computes natively."""
        if precision != "auto":
            return {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}[precision]
        if self.on_gpu:
            return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
        return torch.bfloat16 if _cpu_has_bfloat16() else torch.float32

    def autocast(self, precision: Precision) -> AbstractContextManager[Any]:
        dtype = self.dtype(precision)
        return torch.autocast(self.device.type, dtype if dtype != torch.float32 else None, dtype != torch.float32)

    def images(self, view: Any) -> Any:
        """A batch's uint8 view, or list of them, as floats in [0, 1] on the device."""
        if isinstance(view, list):
            return [self.images(own) for own in view]
        return view.to(self.device, non_blocking=True).float().div_(255)


@contextmanager
def cudnn_settings(benchmark: bool = False, allow_tf32: bool = False) -> Iterator[None]:
    """By default cuDNN computes float32 convolutions in TF32, with 10 bits of mantissa."""
    cudnn = torch.backends.cudnn
    previous = cudnn.benchmark, cudnn.allow_tf32
    cudnn.benchmark, cudnn.allow_tf32 = benchmark, allow_tf32
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.allow_tf32 = previous


@cache
def _cpu_has_bfloat16() -> bool:
    info = Path("/proc/cpuinfo")
    return info.exists() and "avx512_bf16" in info.read_text()
