"""The actor between workers and their caller: events go up, and jobs and the stop flag down. It imports no torch."""

import asyncio
import math
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray

from cluster.events import Event

ROLL_CALL_SECONDS = 4
EXIT_SECONDS = 2


class _Mailbox:
    def __init__(self) -> None:
        self.events: list[Event] = []
        self.job, self.jobs = None, 0  # the latest, and its number
        self.stop_through = 0.0  # the jobs up to this number are to stop
        self.arrived, self.changed = asyncio.Event(), asyncio.Condition()
        self.acknowledged = asyncio.Semaphore(0)
        self.failed = False

    async def put(self, event: Event) -> None:
        self.events.append(event)
        self.arrived.set()

    async def take(self, timeout: float) -> list[Event]:
        with suppress(TimeoutError):
            await asyncio.wait_for(self.arrived.wait(), timeout)
        events, self.events = self.events, []
        self.arrived.clear()
        return events

    async def submit(self, job: Any) -> None:
        """None ends the workers."""
        async with self.changed:
            self.job, self.jobs = job, self.jobs + 1
            self.changed.notify_all()

    async def wait_for_job(self, number: int) -> Any:
        async with self.changed:
            await self.changed.wait_for(lambda: self.jobs >= number)
        return self.job

    async def request_stop(self, job: float = math.inf) -> None:
        """By default, of every job to come too."""
        async with self.changed:
            self.stop_through = max(self.stop_through, job)
            self.changed.notify_all()

    async def wait_for_stop(self, beyond: float) -> float:
        async with self.changed:
            await self.changed.wait_for(lambda: self.stop_through > beyond)
        return self.stop_through

    async def acknowledge(self) -> None:
        """Never returns, so that the caller learns of this actor's end."""
        self.acknowledged.release()
        await asyncio.Event().wait()

    async def fail(self, error: bytes, roll_call: int) -> None:
        """Pass on the first failure, unless fewer than `roll_call` workers are alive.

        When a worker dies, its peers' collectives raise errors that look like any other bug.
        """
        if self.failed:
            return await asyncio.sleep(ROLL_CALL_SECONDS)
        self.failed = True
        await self.request_stop()
        with suppress(TimeoutError):
            async with asyncio.timeout(ROLL_CALL_SECONDS):
                for _ in range(roll_call):
                    await self.acknowledged.acquire()
            await self.put({"kind": "failure", "error": error, "fatal": True})


def create_mailbox(variables: dict[str, str]) -> Any:
    return on_this_node(_Mailbox, variables, max_concurrency=100_000)


def on_this_node(actor: type, variables: dict[str, str], **options: Any) -> Any:
    """Starts an actor that reserves nothing. This node lives as long as the caller does."""
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    options |= {"num_cpus": 0, "label_selector": here, "runtime_env": {"env_vars": variables}}
    return ray.remote(actor).options(**options).remote()


def watch_stop_flag(mailbox: Any) -> Callable[..., bool]:
    """A function that says whether a job is to stop, with no call to Ray. Killing the mailbox ends this actor."""
    stop_through, own = 0.0, ray.get_runtime_context().current_actor

    def watch() -> None:
        nonlocal stop_through
        with suppress(ray.exceptions.RayError):
            while stop_through < math.inf:
                stop_through = ray.get(mailbox.wait_for_stop.remote(stop_through))
            ray.get(mailbox.acknowledge.remote())
        threading.Timer(EXIT_SECONDS, os._exit, [1]).start()  # Ray itself may be gone
        ray.kill(own)  # unlike an exit, this is not shown to the user as a crash

    threading.Thread(target=watch, daemon=True).start()
    return lambda job=1: job <= stop_through
