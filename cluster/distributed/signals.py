"""SIGTERM and the first Ctrl-C ask the work to save and stop. A second Ctrl-C ends it at once."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cluster.errors import Interrupted, Stopped

GRACE_SECONDS = 22  # Slurm and Kubernetes kill after 30, and Ray takes a few to shut down
SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def graceful_stop(note: Callable[[str], None]) -> Iterator[Callable[[], bool]]:
    """Gives a function that says whether to stop. `Stopped` leaves the block as `Interrupted`."""
    if threading.current_thread() is not threading.main_thread():  # only that thread gets signals
        yield lambda: False
        return
    received: list[int] = []
    left = threading.Event()

    def enforce_deadline() -> None:
        note("Saving and stopping. Press Ctrl-C again to stop at once.")
        if not left.wait(GRACE_SECONDS):
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def handle(number: int, frame: object) -> None:
        received.append(number)
        if len(received) == 1:
            threading.Thread(target=enforce_deadline, daemon=True).start()
        elif number == signal.SIGINT:
            raise Interrupted(received[0])

    previous = {number: signal.signal(number, handle) for number in SIGNALS}
    try:
        yield lambda: bool(received)
    except Stopped:
        raise Interrupted(received[0]) from None
    finally:
        left.set()
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def sigterm_withheld() -> Iterator[None]:
    """Processes that start in the block never get SIGTERM, and a handler that is installed in it is undone.

    Slurm signals every process of a job, which would end a private Ray before its workers have saved.
    """
    handler = signal.getsignal(signal.SIGTERM)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler or signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
