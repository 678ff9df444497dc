"""The actor between a job's workers and its caller: events go up, and the stop flag down. It imports no torch."""

import asyncio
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
        self.arrived, self.stop = asyncio.Event(), asyncio.Event()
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

    async def request_stop(self) -> None:
        self.stop.set()

    async def wait_for_stop(self) -> None:
        await self.stop.wait()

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
        self.stop.set()
        with suppress(TimeoutError):
            async with asyncio.timeout(ROLL_CALL_SECONDS):
                for _ in range(roll_call):
                    await self.acknowledged.acquire()
            await self.put({"kind": "failure", "error": error})


def create_mailbox(variables: dict[str, str]) -> Any:
    """On this node, which lives as long as the caller does."""
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    options = {"num_cpus": 0, "max_concurrency": 100_000, "runtime_env": {"env_vars": variables}}
    return ray.remote(_Mailbox).options(label_selector=here, **options).remote()


def watch_stop_flag(mailbox: Any) -> Callable[[], bool]:
    """A function that says whether to stop, with no call to Ray. Killing the mailbox ends this actor."""
    stop, own = threading.Event(), ray.get_runtime_context().current_actor

    def watch() -> None:
        with suppress(ray.exceptions.RayError):
            ray.get(mailbox.wait_for_stop.remote())
            stop.set()
            ray.get(mailbox.acknowledge.remote())
        threading.Timer(EXIT_SECONDS, os._exit, [1]).start()  # Ray itself may be gone
        ray.kill(own)  # unlike an exit, this is not shown to the user as a crash

    threading.Thread(target=watch, daemon=True).start()
    return stop.is_set
