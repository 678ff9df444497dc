"""Batches from a shard set, for one rank of a training run or an evaluation."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from data_shards import batches
from data_shards.batches import Batch, Keyed
from data_shards.errors import DataError
from data_shards.images import Picture
from data_shards.kinds import EXAMPLES, Draw
from data_shards.manifest import ShardSet
from data_shards.order import EpochOrder, hold_out, share
from data_shards.reader import Sample, SplitReader
from data_shards.views import Augmentation

PLANNED_AT_ONCE = 1 << 16  # samples


Needs = Callable[[int], Sequence[int]]
Viewer = Callable[[Picture, int], dict[Any, Tensor]]
Maker = Callable[[Sample], Keyed]


class ShardLoader:
    """Streams a split to one of `world_size` ranks. `batch_size` is global.

    The "train" split comes shuffled and augmented. Which samples make up a step, and each one's crop, depend
    only on the seed, the epoch, the step and the batch size. No sample comes twice in an epoch, and every
    rank takes `steps` steps. Any other split comes in order, centre-cropped, each sample to exactly one rank.

    With `holdout`, that share of each class (at most 50 images) is kept out of "train", and is the split "holdout".
    `workers` is the number of processes that read and decode; `cache_bytes` limits a node's copy of data on S3.
    """

    def __init__(
        self,
        shard_set: ShardSet | str | os.PathLike[str],
        split: str,
        batch_size: int,
        resolutions: Sequence[int],
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        workers: int = 0,
        *,
        augmentation: Augmentation = Augmentation(),  # noqa: B008 (it is frozen)
        holdout: float = 0.0,
        cache_bytes: int = 0,
        pin_memory: bool = False,
    ) -> None:
        shard_set = shard_set if isinstance(shard_set, ShardSet) else ShardSet(shard_set)
        self.reader = SplitReader(shard_set, "train" if split == "holdout" else split, cache_bytes)
        self.training, self.cropped, self.kind = split == "train", shard_set.manifest.cropped, shard_set.kind
        self.batch_size, self.resolutions, self.seed = batch_size, tuple(resolutions), seed
        self.rank, self.world_size, self.workers = rank, world_size, workers
        self.augmentation, self.pin_memory = augmentation, pin_memory
        self.selection = None
        if holdout and split in ("train", "holdout"):
            self.selection = np.flatnonzero(hold_out(self.reader.index["label"], holdout) != self.training)
        self.count = len(self.reader.index if self.selection is None else self.selection)
        self.steps = self.count // max(batch_size, 1)
        if not 0 <= rank < world_size or batch_size < 1 or not self.resolutions:
            raise DataError("a loader needs a rank below world_size, a positive batch_size and a resolution")
        if self.training and not world_size <= batch_size <= self.count:
            raise DataError(
                f"a batch of {batch_size} must lie between the number of ranks, {world_size}, "
                f"and the size of the split, {self.count}"
            )

    def epoch(self, epoch: int = 0, start_step: int = 0, needs: Needs | None = None) -> Iterator[Batch]:
        """An epoch's batches from `start_step` on. `needs(step)` narrows the resolutions made for a step."""
        if not self.training:
            # Without processes, the model's threads are idle while a batch is made, so as many decode it.
            threads = 1 if self.workers else torch.get_num_threads()
            return islice(self._in_order(partial(self._example, self.resolutions, None), threads), start_step, None)
        order = EpochOrder(self.count, self.batch_size, self.seed, epoch, self.reader.split.shuffled)
        lanes = share(range(self.batch_size), self.rank, self.world_size)
        processes = min(self.workers, len(lanes))
        produce = partial(self._training_pieces, order, epoch, start_step, needs, lanes)
        return self._stream(produce, processes, pieces_per_batch=max(processes, 1))

    def viewed(self, viewer: Viewer) -> Iterator[Batch]:
        """This rank's range of the split, with the views that `viewer(picture, position)` makes of each image."""
        return self._in_order(partial(_viewed, viewer), 1)

    def _in_order(self, make: Maker, threads: int) -> Iterator[Batch]:
        own = share(range(self.count), self.rank, self.world_size)
        return self._stream(partial(self._evaluation_batches, make, own, threads), min(self.workers, len(own)), 1)

    def _training_pieces(
        self, order: EpochOrder, epoch: int, start: int, needs: Needs | None, lanes: range, part: int, parts: int
    ) -> Iterator[Batch]:
        lanes = share(lanes, part, parts)
        windows = (order.positions(steps, lanes) for steps in _windows(range(start, self.steps), len(lanes)))
        for step, samples in enumerate(self.reader.steps(map(self._selected, windows), len(lanes)), start):
            wanted = needs(step) if needs else self.resolutions
            yield self._batch(samples, partial(self._example, wanted, epoch))

    def _evaluation_batches(self, make: Maker, own: range, threads: int, part: int, parts: int) -> Iterator[Batch]:
        windows = (np.array(positions)[:, None] for positions in _windows(share(own, part, parts), 1))
        samples = (sample for (sample,) in self.reader.steps(map(self._selected, windows), 1))
        with ThreadPoolExecutor(threads) as pool:
            while group := list(islice(samples, -(-self.batch_size // self.world_size))):
                yield self._batch(group, make, pool.map if threads > 1 else map)

    def _selected(self, positions: np.ndarray) -> np.ndarray:
        return positions if self.selection is None else self.selection[positions]

    def _example(self, wanted: Sequence[int], epoch: int | None, sample: Sample) -> Keyed:
        draw = None
        if epoch is not None:
            draw = Draw(self.augmentation, self.seed << 96 | epoch << 48 | sample.position, max(self.resolutions))
        views, target = EXAMPLES[self.kind](sample, wanted, draw, self.cropped)
        return dict(zip(wanted, views, strict=True)), target

    def _made(self, make: Maker, sample: Sample) -> Keyed:
        try:
            return make(sample)
        except DataError as error:
            shard = self.reader.locate(sample.position)
            raise DataError(f"sample {sample.position}, in {shard}, is unusable: {error}") from None

    def _batch(self, samples: list[Sample], make: Maker, mapper: Callable[..., Iterator[Keyed]] = map) -> Batch:
        collate = batches.listed if self.kind == "boxes" else batches.stacked
        return collate(mapper(partial(self._made, make), samples), [sample.position for sample in samples])

    def _stream(
        self, produce: Callable[[int, int], Iterator[Batch]], processes: int, pieces_per_batch: int
    ) -> Iterator[Batch]:
        pieces: Iterator[Batch | DataError] = produce(0, 1)
        if processes:
            # A DataLoader takes from its processes in turn. Its own generator leaves the global one untouched.
            loader = DataLoader(_Pieces(produce), batch_size=None, num_workers=processes, generator=torch.Generator())
            pieces = iter(loader)
        while group := [_or_raise(piece) for piece in islice(pieces, pieces_per_batch)]:
            yield batches.join(group, self.pin_memory)


class _Pieces(IterableDataset):
    def __init__(self, produce: Callable[[int, int], Iterator[Batch]]) -> None:
        self.produce = produce

    def __iter__(self) -> Iterator[Batch | DataError]:
        worker = get_worker_info()
        assert worker is not None
        try:
            yield from self.produce(worker.id, worker.num_workers)
        except DataError as error:  # if raised, it would arrive with a traceback pasted into its message
            yield error


def _or_raise(piece: Batch | DataError) -> Batch:
    if isinstance(piece, DataError):
        raise piece
    return piece


def _viewed(viewer: Viewer, sample: Sample) -> Keyed:
    return viewer(Picture(sample.image), sample.position), sample.label


def _windows(steps: range, lanes: int) -> Iterator[range]:
    length = max(PLANNED_AT_ONCE // lanes, 256)
    return (steps[start : start + length] for start in range(0, len(steps), length))
