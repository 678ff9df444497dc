"""Runs a job in this process if it has one worker on this machine, and otherwise on Ray Train."""

from collections.abc import Callable
from contextlib import closing
from functools import partial

import torch

from cluster.config.training import Device, Workers
from cluster.distributed.context import CPU, Context
from cluster.distributed.discovery import is_connected, running_cluster
from cluster.distributed.job import Job
from cluster.distributed.placement import Capacity, Placement, place
from cluster.distributed.retries import memory_errors, with_retries
from cluster.distributed.signals import graceful_stop
from cluster.events import OnEvent, notes_to
from data_shards.parallel import usable_cores


def local_placement(workers: Workers, device: Device, limit: int) -> Placement | None:
    """What this machine would give a job, or None if the job goes to a cluster. Refuses what it cannot give."""
    if is_connected() or running_cluster():
        return None
    machine = {"CPU": float(usable_cores()), "GPU": float(torch.cuda.device_count())}
    return place(Capacity([machine], private=True), workers, limit, device=device)


def launch(job: Job, workers: Workers, device: Device, limit: int, on_event: OnEvent) -> None:
    """`limit` is the most workers that the job divides among."""
    local = local_placement(workers, device, limit)
    with graceful_stop(notes_to(on_event)) as stop:
        if local and local.most == 1:
            return with_retries(partial(_run_here, job, local, stop), job.retries, on_event, stop)
        from cluster.distributed.ray.connection import connect
        from cluster.distributed.ray.group import WorkerGroup

        with connect() as capacity:
            placement = place(capacity, workers, limit, device=device)
            with closing(WorkerGroup(placement, capacity.private)) as group:
                group.run(job, on_event, stop)


def _run_here(job: Job, placement: Placement, stop: Callable[[], bool], on_event: OnEvent) -> None:
    gpus = [torch.cuda.current_device()] if placement.resource == "GPU" else []
    device = torch.device("cuda", *gpus) if gpus else CPU
    # The process may be a notebook's, with random state and a gradient mode of its own.
    with memory_errors(), torch.random.fork_rng(gpus), torch.inference_mode(False), torch.enable_grad():
        job.function(Context(device=device, cores=usable_cores(), on_event=on_event, stop_requested=stop))
