"""Every use of Ray's private parts. In a release that lacks one, a run takes longer, but still ends rightly."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import ray
from ray.train.torch import TorchTrainer

MISSING = (ImportError, AttributeError, TypeError)


class Trainer(TorchTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        """Without the one that starts a process for Ray Data, which is not used."""
        return [own for own in super()._create_default_callbacks() if type(own).__name__ != "DatasetsCallback"]


def start_coordinator() -> None:
    """Start this actor beside the controller, which would otherwise wait for it."""
    with suppress(*MISSING):
        from ray.data._internal.cluster_autoscaler import default_autoscaling_coordinator

        default_autoscaling_coordinator.get_or_create_autoscaling_coordinator()


def is_start_timeout(error: BaseException | None) -> bool:
    """Whether workers did not start because another job took their resources. If unknown, it costs a retry."""
    with suppress(*MISSING):
        from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError

        return isinstance(error, WorkerGroupStartupTimeoutError)
    return False


@contextmanager
def loopback_address() -> Iterator[None]:
    """Ray reads the variable that does this when it is imported, which may have been long before."""
    constants = getattr(getattr(ray, "_private", None), "ray_constants", None)
    previous = getattr(constants, "ENABLE_RAY_CLUSTER", True)
    with suppress(*MISSING):
        constants.ENABLE_RAY_CLUSTER = False  # type: ignore[union-attr]
    try:
        yield
    finally:
        with suppress(*MISSING):
            constants.ENABLE_RAY_CLUSTER = previous  # type: ignore[union-attr]


def skip_graceful_shutdown() -> None:
    """A private Ray's processes get no SIGTERM, so `ray.shutdown` would wait in vain before killing each."""
    with suppress(*MISSING):
        node = ray._private.worker._global_node
        kill = node.kill_all_processes
        node.kill_all_processes = lambda **options: kill(**options | {"allow_graceful": False})
