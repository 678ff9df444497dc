"""What runs in each Ray Train worker."""

import gc
import pickle
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import ray
import ray.train
import torch
import torch.distributed as dist
from ray.train.torch import get_device

from cluster.distributed.context import CPU, Context
from cluster.distributed.job import Job
from cluster.distributed.process import tune_gc
from cluster.distributed.ray.mailbox import watch_stop_flag
from cluster.distributed.retries import WorkerCrash, memory_errors
from cluster.errors import USER_ERRORS, RunError, Stopped
from cluster.events import Event
from data_shards import storage
from data_shards.errors import MissingFile

PREEMPTION_POLL_SECONDS = 1


def work(payload: dict[str, Any]) -> None:
    """Take jobs from the mailbox until it has no more. After a failure the ranks are out of step, so it ends them."""
    tune_gc()
    mailbox, world_size = payload["mailbox"], ray.train.get_context().get_world_size()
    is_stopped, number = watch_stop_flag(mailbox), 1
    try:
        context = _join(payload, lambda: is_stopped(number))
        while job := ray.get(mailbox.wait_for_job.remote(number)):
            if number > 1:
                gc.collect()  # the last job's model is held by its own hooks
            outcome = _run(ray.get(job[0]), context)
            ray.get(mailbox.put.remote(outcome))  # by now this rank's earlier events have arrived too
            number += 1
    except Exception as error:
        roll_call = 0 if isinstance(error, USER_ERRORS) else world_size
        ray.get(mailbox.fail.remote(pickle.dumps(_portable(error)), roll_call))
        raise


def _run(job: Job, context: Context) -> Event:
    try:
        with memory_errors():
            _check_shared(job.shared)
            job.function(context)
    except Stopped:
        return {"kind": "stopped"}
    except USER_ERRORS as error:
        if context.world_size > 1:
            raise
        return {"kind": "failure", "error": pickle.dumps(error), "fatal": False}
    return {"kind": "finished"}


def _join(payload: dict[str, Any], stop: Callable[[], bool]) -> Context:
    own, mailbox = ray.train.get_context(), payload["mailbox"]
    rank, world_size = own.get_world_rank(), own.get_world_size()
    device = get_device() if payload["on_gpu"] else CPU
    if payload["on_gpu"] and device.type != "cuda":
        raise RunError(
            f"the node {ray.util.get_node_ip_address()} has a GPU, but torch {torch.__version__} cannot use it; "
            "install NVIDIA's driver and a CUDA build of torch, or give --device cpu"
        )
    if payload["rendezvous"]:
        if payload["on_gpu"]:
            torch.cuda.set_device(device)
        backend, file = payload["rendezvous"]
        dist.init_process_group(backend, file, rank=rank, world_size=world_size)
    else:
        threading.Thread(target=_stop_on_preemption, args=(mailbox,), daemon=True).start()
    return Context(rank, world_size, device, _own_cores(payload["on_gpu"]), mailbox.put.remote, stop)


def _stop_on_preemption(mailbox: Any) -> None:
    """Ray's answer comes through a barrier of all workers, which the training thread must not wait at."""
    while ray.train.get_preemption_info() is None:
        time.sleep(PREEMPTION_POLL_SECONDS)
    mailbox.request_stop.remote()


def _portable(error: Exception) -> Exception:
    """Any other exception may fail to be pickled, and would lose its traceback."""
    if isinstance(error, USER_ERRORS):
        return error
    crash = WorkerCrash(f"{type(error).__name__}: {error}")
    crash.add_note("".join(traceback.format_exception(error)))
    return crash


def _own_cores(on_gpu: bool) -> int:
    """A CPU worker's reservation, or a GPU worker's share of its node."""
    if not on_gpu:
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
                f"the node {ray.util.get_node_ip_address()} cannot see {location.rpartition('/')[0]}; on several "
                "nodes, put --data, --out and PACFNO_STORAGE on S3 or on a disk that they share"
            ) from None
