"""Waiting for workers' resources. A pending placement group is what makes the autoscaler launch nodes."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ray.util import placement_group, placement_group_table, remove_placement_group

from cluster.distributed.placement import Placement
from cluster.distributed.ray import autoscaler
from cluster.errors import Stopped
from cluster.events import OnEvent, notes_to

FIRST_NOTE_SECONDS, NOTE_SECONDS = 10, 60


def wait_for_workers(placement: Placement, on_event: OnEvent, stop: Callable[[], bool]) -> int:
    """How many workers there is room for, once that is at least `placement.least`.

    If there is none at first, a "waiting" event goes out, and a "placed" one ends the wait.
    """
    with _requested(placement, [placement.least]) as (group,):
        next_note = time.monotonic() + FIRST_NOTE_SECONDS
        if not group.wait(1):
            on_event({"kind": "waiting"})
        while not group.wait(1):
            if stop():
                raise Stopped
            if time.monotonic() > next_note:
                notes_to(on_event)(autoscaler.waiting_message(placement))
                next_note = time.monotonic() + NOTE_SECONDS
        on_event({"kind": "placed"})
        with spare_room(placement, placement.least) as count:
            time.sleep(placement.most > placement.least)
            return placement.least + count()


@contextmanager
def spare_room(placement: Placement, workers: int) -> Iterator[Callable[[], int]]:
    """Asks for the rest of an elastic run's workers. Gives a function that counts those that have room."""
    with _requested(placement, [1] * (placement.most - workers)) as groups:
        yield lambda: sum(placement_group_table(group)["state"] == "CREATED" for group in groups)


@contextmanager
def _requested(placement: Placement, sizes: list[int]) -> Iterator[list[Any]]:
    groups = [placement_group([{placement.resource: placement.amount}] * size) for size in sizes]
    try:
        yield groups
    finally:
        for group in groups:
            remove_placement_group(group)
