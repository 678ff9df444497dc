"""What workers are asked to do."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from cluster.distributed.context import Context


class Job(NamedTuple):
    function: Callable[[Context], None]  # runs on every rank, and goes on from whatever an earlier attempt saved
    shared: Sequence[str] = ()  # files that every node must be able to read
    retries: int = 3
