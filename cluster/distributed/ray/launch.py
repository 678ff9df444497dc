"""Runs a function on Ray Train workers, and gives its events to the caller as they come.

Ray Train places, watches and restarts the workers. What they save, they write to the run folder
themselves, so no step waits at `ray.train.report`.
"""

import pickle
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from threading import Thread
from typing import Any

import ray
import ray.train
from ray.data._internal.cluster_autoscaler.default_autoscaling_coordinator import get_or_create_autoscaling_coordinator
from ray.train.torch import TorchConfig, TorchTrainer
from ray.train.v2._internal.callbacks import DatasetsCallback
from ray.util.queue import Empty, Queue

from cluster.distributed.context import Context, Event
from cluster.distributed.placement import CPU_ALLOCATOR, Placement
from cluster.distributed.ray import settings
from cluster.distributed.ray.worker import FileRendezvous, Relay, outside_cause, work
from cluster.errors import RunError

PATIENCE_SECONDS = 45  # before the user is told what the run is waiting for
MOST_EQUAL_CRASHES = 3  # with one error at one step; more retries would only spend the cluster's time


def launch(
    function: Callable[[Context], None], placement: Placement, shared: Sequence[str], retries: int, private: bool
) -> Generator[Event, None, None]:
    """Run `function` on every worker. Each must be able to read the files in `shared`.

    Closing the generator ends the workers and frees what they had reserved.
    """
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    mailbox = Queue(actor_options={"num_cpus": 0, "label_selector": here})
    get_or_create_autoscaling_coordinator()  # starts beside the controller, which would otherwise wait for it
    with tempfile.TemporaryDirectory(prefix="pacfno-train-", ignore_cleanup_errors=True) as scratch:
        payload = {"function": ray.put(function), "mailbox": mailbox, "shared": list(shared)}
        backend = FileRendezvous(folder=scratch) if private else TorchConfig()
        fitted = _fit_in_background(_trainer(payload, placement, backend, retries, scratch), mailbox)
        controller, quiet_since, step = None, time.monotonic(), 0
        crashes: Counter[tuple[int, str]] = Counter()
        try:
            while True:
                try:
                    event = mailbox.get(timeout=1)
                except Empty:
                    if not private and time.monotonic() - quiet_since > PATIENCE_SECONDS:
                        quiet_since = float("inf")
                        yield {"kind": "note", "text": _waiting_for(placement)}
                    continue
                if event["kind"] == "controller":
                    controller = pickle.loads(event["handle"])
                elif event["kind"] == "mistake":
                    raise RunError(event["text"])
                elif event["kind"] == "end":
                    if (error := fitted.exception()) and (cause := outside_cause(error)):
                        raise RunError(f"the workers failed and no retry is left ({cause}); the same command resumes")
                    return fitted.result()
                elif event["kind"] == "restart":
                    _count_crash(crashes, step, event)
                    quiet_since = time.monotonic()
                    yield event
                else:
                    step, quiet_since = event.get("step", step), float("inf")
                    yield event
        finally:
            if controller and not fitted.done():
                with suppress(ray.exceptions.RayError):  # the controller ends itself in this call
                    ray.get(controller.abort.remote(), timeout=10)
            mailbox.shutdown(force=True)


def _count_crash(crashes: Counter[tuple[int, str]], step: int, restart: Event) -> None:
    if restart["traceback"]:
        crashes[step, restart["text"]] += 1
        if crashes[step, restart["text"]] == MOST_EQUAL_CRASHES:
            raise RuntimeError(restart["traceback"])


class _Trainer(TorchTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        """Without the one that starts a process for Ray Data, which is not used."""
        return [own for own in super()._create_default_callbacks() if not isinstance(own, DatasetsCallback)]


def _trainer(
    payload: dict[str, Any], placement: Placement, backend: TorchConfig, retries: int, scratch: str
) -> TorchTrainer:
    elastic, on_gpu = placement.least != placement.most, placement.resource == "GPU"
    settings.adjust(elastic)
    threads = {"OMP_NUM_THREADS": str(max(1, int(placement.amount)))}  # `ray up` sets 1 for all
    return _Trainer(
        work,
        train_loop_config=payload,
        torch_config=backend,
        scaling_config=ray.train.ScalingConfig(
            num_workers=(placement.least, placement.most) if elastic else placement.least,
            use_gpu=on_gpu,
            resources_per_worker={placement.resource: placement.amount},
        ),
        run_config=ray.train.RunConfig(
            storage_path=scratch,
            failure_config=ray.train.FailureConfig(max_failures=retries),
            callbacks=[Relay(payload["mailbox"])],
            worker_runtime_env={"env_vars": threads if on_gpu else threads | CPU_ALLOCATOR},
        ),
    )


def _fit_in_background(trainer: TorchTrainer, mailbox: Queue) -> Future[None]:
    """Off the main thread, Ray Train also leaves Ctrl-C to us."""
    fitted: Future[None] = Future()

    def fit() -> None:
        try:
            trainer.fit()
            fitted.set_result(None)
        except Exception as error:
            fitted.set_exception(error)
        with suppress(Exception):  # the caller may have left already
            mailbox.put({"kind": "end"})

    Thread(target=fit, daemon=True).start()
    return fitted


def _waiting_for(placement: Placement) -> str:
    resource = placement.resource
    return (
        f"Waiting for {placement.least} workers with {placement.amount:g} {resource} each. The cluster has "
        f"{ray.cluster_resources().get(resource, 0):g} {resource}s so far, "
        f"{ray.available_resources().get(resource, 0):g} "
        "of them free; `ray status` shows what it is launching."
    )
