"""Work on many shards, spread over this machine's cores, with a progress bar."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor

# Python's own default runs the caller's script again in each process, and spends seconds there importing torch.
START_METHOD = "fork" if sys.platform == "linux" else None


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_parallel[Job, Result](
    work: Callable[[Job], Result], jobs: Sequence[Job], description: str | None
) -> Iterator[Result]:
    """`work(job)` for each job, in order. Without a description there is no bar."""
    # One process more than cores, since each spends some of its time waiting for the disk or for S3.
    processes = max(1, min(usable_cores() + 1, len(jobs)))
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context(START_METHOD), _end_with_parent)
    try:
        results = pool.map(work, jobs)  # before the bar, so that no process is forked while its thread runs
        yield from _with_bar(results, len(jobs), description) if description and sys.stderr.isatty() else results
    finally:
        pool.shutdown(cancel_futures=True)


def _with_bar[Result](results: Iterator[Result], count: int, description: str) -> Iterator[Result]:
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as progress:
        yield from progress.track(results, total=count, description=description)


def _end_with_parent() -> None:
    def wait() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends a worker without a traceback
    threading.Thread(target=wait, daemon=True).start()
