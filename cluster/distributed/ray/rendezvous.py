"""Ray Train's backend for workers on one machine. It imports no torch, so neither does Ray's controller."""

from dataclasses import dataclass

from ray.train.backend import Backend, BackendConfig


@dataclass
class FileRendezvous(BackendConfig):
    """The workers meet through a file, by themselves. torch's TCP rendezvous would listen on every address."""

    backend: str

    @property
    def backend_cls(self) -> type[Backend]:
        return _NoSetUp


class _NoSetUp(Backend):
    share_cuda_visible_devices = True
