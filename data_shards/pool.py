"""Loader processes that last for a whole run: starting them, talking to them, and noticing when one fails."""

import gc
import multiprocessing
import os
import pickle
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import resource_tracker, util
from typing import Any, Self
from weakref import WeakSet

from data_shards.errors import DataError, TransientError
from data_shards.parallel import START_METHOD

# Patience is counted in the watchdog's own ticks, so that suspending the whole job, or the laptop, uses none.
TICK_SECONDS = 1.0
SILENT_TICKS = 60  # without a heartbeat, which a thread gives however slow the work is
STARTING_TICKS = 600  # before the first heartbeat; a spawned process first imports the main module
STUCK_TICKS = 3600  # for one reply from a process that is alive, but may be in a deadlock or on a hung mount
IGNORED = (signal.SIGINT, signal.SIGTERM)  # sent to the whole process group, while the trainer still has to save


class LoaderProcessError(TransientError):
    """A loader process died or stopped answering."""


class Channel:
    """Pickled messages over a socket. `lost()` gives the error to raise once the other end has gone."""

    def __init__(self, end: socket.socket, lost: Callable[[], Exception] = EOFError) -> None:
        end.setblocking(True)
        self.socket, self.file, self.lost = end, end.makefile("rb"), lost
        self.waiting, self.ticks_waited = False, 0

    def send(self, message: Any) -> None:
        data = pickle.dumps(message)
        try:
            self.socket.sendall(data)
        except OSError:
            raise self.lost() from None

    def receive(self) -> Any:
        self.waiting, self.ticks_waited = True, 0
        try:
            return pickle.load(self.file)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise self.lost() from None
        finally:
            self.waiting = False

    def hang_up(self, lost: Callable[[], Exception] = EOFError) -> None:
        """Wakes whoever waits at either end. Closing would not, and a forked process may hold a copy."""
        self.lost = lost
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        self.file.close()
        self.socket.close()


class LoaderPool:
    """Processes that read and decode for any number of loaders. With none, each loader works in its own process.

    They start on entering the `with` block, or else on first use, by `start_method`, which on Linux is fork.
    They end on `close()`, when the pool is collected, or with their parent. A closed pool starts anew.
    """

    def __init__(self, processes: int, start_method: str | None = START_METHOD) -> None:
        if processes < 0:
            raise DataError(f"the number of loader processes must be 0 or more, not {processes}")
        self.processes, self.start_method = processes, start_method
        self._workers: list[_Worker] = []
        self._stop: Callable[[], object] = lambda: None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def pids(self) -> list[int]:
        return [worker.process.pid for worker in self._workers]

    def start(self) -> None:
        if self._workers or not self.processes:
            return
        context, stopped = multiprocessing.get_context(self.start_method), threading.Event()
        # Unlike weakref's, this finalizer never runs in a forked child, and at exit it runs before children are joined.
        self._stop = util.Finalize(self, _stop, (self._workers, stopped), exitpriority=10)
        try:
            for number in range(self.processes):
                self._workers.append(_Worker(context, number))
        except BaseException:
            self.close()
            raise
        threading.Thread(target=_watch, args=(self._workers, stopped), name="loader-watchdog", daemon=True).start()

    def connect(self, process: int, serve: Callable[[Channel, int], None], descriptor: int) -> Channel:
        """Have a process run `serve(channel, its copy of the file descriptor)` in a new thread."""
        self.start()
        channel = self._workers[process].connect(descriptor)
        channel.send(serve)
        return channel

    def close(self) -> None:
        self._stop()
        self._workers = []


class _Worker:
    """The parent's side of one process."""

    def __init__(self, context: Any, number: int) -> None:
        self.number, self.heartbeat = number, context.RawValue("b", 0)
        self.patience, self.failure = STARTING_TICKS, ""
        self.channels: WeakSet[Channel] = WeakSet()
        self.lock = threading.RLock()
        self.control, theirs = socket.socketpair()
        arguments = (theirs, self.heartbeat, TICK_SECONDS, dict(os.environ))
        self.process = context.Process(target=_work, args=arguments, name=f"loader-{number}", daemon=True)
        with theirs, _signals_blocked(context.get_start_method()):
            self.process.start()

    def connect(self, descriptor: int) -> Channel:
        ours, theirs = socket.socketpair()
        channel = Channel(ours, self.error)
        with self.lock:
            self.channels.add(channel)
        with theirs, suppress(OSError):  # the channel then finds that nobody is there
            socket.send_fds(self.control, [b"."], [theirs.fileno(), descriptor])
        return channel

    def tick(self) -> None:
        self.patience = SILENT_TICKS if self.heartbeat.value else self.patience - 1
        self.heartbeat.value = 0
        with self.lock:
            for channel in self.channels:
                channel.ticks_waited += channel.waiting
            stuck = any(channel.ticks_waited > STUCK_TICKS for channel in self.channels)
        if self.patience < 0 or stuck:
            self.end("stopped answering; check the machine's memory and disks")

    def end(self, failure: str) -> None:
        with self.lock:
            self.failure = self.failure or failure
            self.process.kill()
            with suppress(OSError):
                self.control.shutdown(socket.SHUT_RDWR)
            for channel in self.channels:
                channel.hang_up(self.error)

    def error(self) -> LoaderProcessError:
        self.process.join(1)  # its sockets close a moment before it has ended
        if not self.failure and (code := self.process.exitcode) is not None:
            killed = f"was killed by signal {-code}; if memory ran out, use fewer loader processes"
            self.failure = killed if code < 0 else f"exited with status {code}; see what it printed above"
        return LoaderProcessError(f"loader process {self.number} (pid {self.process.pid}) {self.failure or 'hung up'}")


def _watch(workers: list[_Worker], stopped: threading.Event) -> None:
    while not stopped.wait(TICK_SECONDS):
        for worker in workers:
            worker.tick()


def _stop(workers: list[_Worker], stopped: threading.Event) -> None:
    stopped.set()
    for worker in workers:
        worker.end("was ended, because its pool was closed")
    for worker in workers:
        worker.process.join(5)
        worker.control.close()


@contextmanager
def _signals_blocked(start_method: str) -> Iterator[None]:
    """A child inherits the mask, which shields it until it can ignore the signals."""
    if start_method == "spawn":
        resource_tracker.ensure_running()  # starting it would lift the mask
    # A fork server would pass the mask on to children that are not ours.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, () if start_method == "forkserver" else IGNORED)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _work(control: socket.socket, heartbeat: Any, seconds: float, environment: dict[str, str]) -> None:
    """A loader process. Its work is done in new threads, since OpenMP hangs in a forked thread that has used it."""
    for number in IGNORED:
        signal.signal(number, signal.SIG_IGN)
    gc.freeze()  # the parent's garbage is not ours to finalize, nor its pages ours to copy
    os.environ.update(environment)  # a fork server's is as old as the server
    threading.Thread(target=_beat, args=(heartbeat, seconds), daemon=True).start()
    control.setblocking(True)
    while descriptors := socket.recv_fds(control, 1, 2)[1]:
        threading.Thread(target=_serve, args=descriptors, daemon=True).start()
    os._exit(0)


def _beat(heartbeat: Any, seconds: float) -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    # The parent's other forks keep its sentinel open, so a direct child also checks that it has not been adopted.
    direct = os.getppid() == parent.pid
    while parent.is_alive() and (not direct or os.getppid() == parent.pid):
        heartbeat.value = 1
        parent.join(seconds / 2)
    os._exit(1)


def _serve(end: int, descriptor: int) -> None:
    channel = Channel(socket.socket(fileno=end))
    try:
        with suppress(EOFError):
            channel.receive()(channel, descriptor)
    finally:
        channel.close()
        os.close(descriptor)
