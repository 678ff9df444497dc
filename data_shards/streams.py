"""A plan becomes batches, in this process or through a pool.

With a pool, a background thread asks every process for its rows of each batch, several batches ahead. They write
them into one slot of the ring. The thread copies the finished batch out, frees the slot and starts the transfer to
the device, so the consumer only takes it from a queue. Each stream has its own ring, channels and threads, so one
can be left suspended while another runs.
"""

import pickle
import threading
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from multiprocessing import util
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_shards import ring
from data_shards.batches import Batch, Piece, collate, pack
from data_shards.device import Sent, Transfer
from data_shards.errors import DataError
from data_shards.plans import Plan, Request, Rows
from data_shards.pool import Channel, LoaderPool

RING_BYTES = 512 << 20  # or two batches, if that is more
READY_BATCHES = 2  # copied out of the ring, and waiting for the consumer

Batches = Generator[Batch, None, None]

_decoding = threading.Lock()  # augmentations and corruptions seed global generators, so a process's streams take turns


def in_process(plan: Plan, requests: Iterator[Request], device: torch.device | None, threads: int) -> Batches:
    transfer, blocks = Transfer(device), dict[Any, Tensor]()

    def allocate(batch_size: int, row_bytes: dict[Any, int]) -> dict[Any, np.ndarray]:
        blocks.update(transfer.blocks(batch_size, row_bytes))
        return _arrays(blocks)

    with ThreadPoolExecutor(threads) as pool:
        for request, rows in zip(requests, plan.rows(0, 1), strict=True):
            blocks.clear()
            piece = _decode(plan, request, rows, partial(allocate, rows.batch_size), pool.map if threads > 1 else map)
            yield transfer.receive(transfer.send(collate(blocks, [piece], plan.dataset.collation)))


def through_pool(plan: Plan, requests: Iterator[Request], device: torch.device | None, pool: LoaderPool) -> Batches:
    pool.start()  # first, so that forked processes do not inherit this stream's ring
    transfer = Transfer(device)
    with ExitStack() as stack:
        file = stack.enter_context(ring.create())
        ranges, channels = ring.write_plan(file, plan), []
        for process in range(pool.processes):
            channels.append(pool.connect(process, partial(_serve, ranges, process, pool.processes), file.fileno()))
            stack.callback(channels[-1].close)
        prefetcher = _Prefetcher(_gather(plan, requests, channels, file.fileno(), transfer), channels)
        # Also at exit, where a thread that is still inside torch would abort the process.
        stack.callback(util.Finalize(None, prefetcher.stop, exitpriority=20))
        while sent := prefetcher.take():
            yield transfer.receive(sent)


class _Prefetcher:
    """Runs `source` in a thread, READY_BATCHES ahead of `take`."""

    def __init__(self, source: Iterator[Sent], channels: list[Channel]) -> None:
        self.channels, self.stopped = channels, False
        self.ready: SimpleQueue[Sent | BaseException | None] = SimpleQueue()
        self.room = threading.Semaphore(READY_BATCHES)
        self.thread = threading.Thread(target=self._run, args=(source,), name="loader-prefetch", daemon=True)
        self.thread.start()

    def take(self) -> Sent | None:
        item = self.ready.get()
        self.room.release()
        if isinstance(item, BaseException):
            try:
                raise item
            finally:
                del item  # a cycle through the traceback would keep the loader's processes alive
        return item

    def stop(self) -> None:
        self.stopped = True
        self.room.release()
        for channel in self.channels:
            channel.hang_up()
        if self.thread is not threading.current_thread():  # the garbage collector may close a stream from any thread
            self.thread.join()

    def _run(self, source: Iterator[Sent]) -> None:
        try:
            while self.room.acquire() and not self.stopped and (sent := next(source, None)):
                self.ready.put(sent)
            self.ready.put(None)
        except BaseException as error:
            if not self.stopped:
                self.ready.put(error)


def _gather(
    plan: Plan, requests: Iterator[Request], channels: list[Channel], descriptor: int, transfer: Transfer
) -> Iterator[Sent]:
    transfer.enter_thread()
    under_way: deque[int] = deque()
    # Held until the consumer has moved on, so that this thread pays the milliseconds of unmapping a large batch.
    recent: deque[dict[Any, Tensor]] = deque(maxlen=READY_BATCHES + 2)

    def ask(slot: int) -> None:
        if request := next(requests, None):
            under_way.append(slot)
            for channel in channels:
                channel.send((slot, *request))

    ask(0)
    ask(1)
    sized = False
    while under_way:
        slot = under_way.popleft()
        pieces = [piece for channel in channels if (piece := _reply(channel))]
        batch_size = sum(len(piece.positions) for piece in pieces)
        blocks = transfer.blocks(batch_size, pieces[0].row_bytes)
        recent.append(blocks)
        ring.read_blocks(descriptor, slot, _arrays(blocks))
        ask(slot)
        if not sized:  # the first batch shows how many more fit
            sized = True
            for slot in range(2, _slot_count(plan, len(channels), pieces[0])):
                ask(slot)
        yield transfer.send(collate(blocks, pieces, plan.dataset.collation))


def _slot_count(plan: Plan, processes: int, first: Piece) -> int:
    # The first batch may lack the larger resolutions, while a viewer's views are known only from a batch.
    batch_bytes = plan.largest_batch * max(sum(first.row_bytes.values()), plan.dataset.sample_bytes)
    return max(2, min(plan.batches_ahead(processes), ring.SLOTS, RING_BYTES // batch_bytes))


def _reply(channel: Channel) -> Piece | None:
    reply = channel.receive()
    if isinstance(reply, Exception):
        try:
            raise reply
        finally:
            del reply
    return reply


def _serve(ranges: list[tuple[int, int]], process: int, processes: int, channel: Channel, descriptor: int) -> None:
    """A loader process's side of a stream. It ends when the channel is hung up."""
    torch.set_num_threads(1)
    try:
        for piece in _pieces(ranges, process, processes, channel, descriptor):
            channel.send(piece)
    except Exception as error:
        channel.send(_portable(error, process))
        while True:  # hanging up now would look like a crash to a parent that is still asking for later batches
            channel.receive()


def _pieces(
    ranges: list[tuple[int, int]], process: int, processes: int, channel: Channel, descriptor: int
) -> Iterator[Piece | None]:
    plan: Plan = ring.read_plan(descriptor, ranges)
    for rows in plan.rows(process, processes):
        slot, *request = channel.receive()
        own = range(rows.first, rows.first + len(rows.samples))
        allocate = partial(ring.map_rows, descriptor, slot, rows.batch_size, own)
        with _decoding:
            piece = _decode(plan, Request(*request), rows, allocate, map) if own else None
        yield piece


def _decode(
    plan: Plan, request: Request, rows: Rows, allocate: Callable[..., Any], mapper: Callable[..., Any]
) -> Piece:
    examples = mapper(partial(plan.dataset.example, request), rows.samples)
    return pack(examples, rows.first, [sample.position for sample in rows.samples], plan.dataset.collation, allocate)


def _portable(error: Exception, process: int) -> Exception:
    """The error as the parent should raise it. Pickling drops a traceback, so a bug's goes along as a note."""
    if isinstance(error, DataError):
        return error
    note = f"In loader process {process}:\n{''.join(traceback.format_exception(error))}"
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(repr(error))
    error.add_note(note)
    return error


def _arrays(blocks: dict[Any, Tensor]) -> dict[Any, np.ndarray]:
    return {key: block.numpy() for key, block in blocks.items()}
