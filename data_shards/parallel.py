"""Work on many shards, spread over this machine's cores, with a progress bar."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress

Job = TypeVar("Job")
Result = TypeVar("Result")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_parallel(work: Callable[[Job], Result], jobs: Sequence[Job], description: str) -> Iterator[Result]:
    """`work(job)` for each job, in order."""
    console = Console(stderr=True)
    # One process more than cores, since each spends some of its time waiting for the disk or for S3.
    pool = ProcessPoolExecutor(max(1, min(usable_cores() + 1, len(jobs))), initializer=_end_with_parent)
    try:
        results = pool.map(work, jobs)  # before the bar, so that no process is forked while its thread runs
        with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
            yield from progress.track(results, total=len(jobs), description=description)
    finally:
        pool.shutdown(cancel_futures=True)


def _end_with_parent() -> None:
    def wait() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends a worker without a traceback
    threading.Thread(target=wait, daemon=True).start()
