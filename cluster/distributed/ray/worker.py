"""The parts of a launch that run inside Ray's processes: in each worker, and in the controller."""

import pickle
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ray
import ray.train
import torch
import torch.distributed as dist
from ray.data._internal.cluster_autoscaler.default_autoscaling_coordinator import get_or_create_autoscaling_coordinator
from ray.train.torch import TorchConfig, get_device
from ray.train.torch.config import _TorchBackend
from ray.train.v2._internal.execution.callback import ControllerCallback
from ray.util.queue import Queue

from cluster.distributed.context import Context
from cluster.errors import USER_ERRORS, RunError
from data_shards import storage
from data_shards.errors import MissingFile, Unreachable
from pacfno.cli import tune_gc


def work(payload: dict[str, Any]) -> None:
    tune_gc()
    train_context, mailbox = ray.train.get_context(), payload["mailbox"]
    context = Context(
        rank=train_context.get_world_rank(),
        world_size=train_context.get_world_size(),
        device=get_device(),
        cores=_own_cores(),
        deliver=mailbox.put,
        preempted=lambda: ray.train.get_preemption_info() is not None,
    )
    try:
        _check_shared(payload["shared"])
        ray.get(payload["function"])(context)
    except Exception as error:
        if isinstance(error, (torch.OutOfMemoryError, MemoryError)) or "can't allocate memory" in str(error):
            text = "a worker ran out of memory; lower batch_size or, in training, raise optimizer.accumulate"
        elif isinstance(error, USER_ERRORS) and not isinstance(error, Unreachable):
            text = str(error)
        else:
            raise  # worth a retry
        mailbox.put({"kind": "mistake", "text": text})
        time.sleep(60)  # the caller now ends the run; raising first would have Ray Train retry it
        raise


def _own_cores() -> int:
    """A CPU worker's reservation, or a GPU worker's share of its node."""
    if get_device().type != "cuda":
        return torch.get_num_threads()
    here = ray.get_runtime_context().get_node_id()
    node = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == here)
    return max(1, int(node.get("CPU", 1) / node["GPU"]))


def _check_shared(locations: Sequence[str]) -> None:
    for location in locations:
        try:
            storage.stamp(location)
        except MissingFile:
            raise RunError(
                f"the node {ray.util.get_node_ip_address()} cannot see {location.rpartition('/')[0]}; "
                "on several nodes, "
                "put --data, --out and PACFNO_STORAGE on S3 or on a disk that they share"
            ) from None


class Relay(ControllerCallback):
    """Tells the caller of restarts, and hands it the controller, which is how a run is ended early."""

    def __init__(self, mailbox: Queue) -> None:
        self.mailbox = mailbox

    def after_controller_start(self, train_run_context: Any) -> None:
        # Pickled, or the mailbox would import Ray Train to hold it.
        self._post({"kind": "controller", "handle": pickle.dumps(ray.get_runtime_context().current_actor)})

    def after_controller_state_update(self, previous_state: Any, current_state: Any) -> None:
        state = type(current_state).__name__
        if state == "RestartingState":
            error = current_state.training_failed_error
            cause, details = outside_cause(error), str(error).strip()
            text, traceback = (cause, None) if cause else (details.splitlines()[-1], details)
            self._post({"kind": "restart", "text": text, "traceback": traceback})
        if state in ("RestartingState", "ReschedulingState"):
            # Ray Train sizes an elastic run from a count of the nodes that is otherwise up to 20 s old.
            get_or_create_autoscaling_coordinator()._tick.remote()

    def _post(self, event: dict[str, Any]) -> None:
        self.mailbox.actor.put.remote(event)  # without waiting: this runs in the controller's event loop


def outside_cause(error: BaseException) -> str | None:
    """Why the workers failed, if it was not a bug."""
    texts = [str(failure) for failure in getattr(error, "worker_failures", {}).values()]
    for text in texts:
        if f"{Unreachable.__name__}: " in text:
            return text.rpartition(f"{Unreachable.__name__}: ")[2].splitlines()[0]
    lost = ("actor", "Connection reset", "Connection closed")
    # A rank's crash resets its peers' connections too, so every failure has to look like a loss.
    if all(any(word in text for word in lost) for text in texts) and texts:
        return "a worker was killed, perhaps for lack of memory, or its node was lost"
    return None


@dataclass
class FileRendezvous(TorchConfig):
    """For workers on one machine. torch's TCP rendezvous would listen on every address."""

    folder: str = ""

    @property
    def backend_cls(self) -> type[_TorchBackend]:
        return _FileBackend


class _FileBackend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        url, count = f"file://{backend_config.folder}/{uuid.uuid4().hex}", len(worker_group)
        backend = "nccl" if worker_group.get_resources_per_worker().get("GPU") else "gloo"
        ray.get([worker_group.execute_single_async(i, _join, backend, url, i, count) for i in range(count)])


def _join(backend: str, url: str, rank: int, count: int) -> None:
    dist.init_process_group(backend, url, rank=rank, world_size=count)
