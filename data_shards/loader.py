"""Batches from a shard set, for one rank of a training run or an evaluation."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import repeat
from typing import Self

import numpy as np
import torch

from data_shards import streams
from data_shards.errors import DataError
from data_shards.manifest import ShardSet
from data_shards.native import NativeView, Resolution
from data_shards.order import aspect_groups, share
from data_shards.plans import Dataset, EvaluationPlan, Plan, Request, TrainingPlan, Viewer, evaluation_batches
from data_shards.pool import LoaderPool
from data_shards.reader import SplitReader
from data_shards.streams import Batches
from data_shards.views import Augmentation

Needs = Callable[[int], Sequence[int]]


class ShardLoader:
    """Streams a split to one of `world_size` ranks. `batch_size` is global.

    The "train" split comes shuffled and augmented. Which samples make up a step, and each one's crop, depend
    only on the seed, the epoch, the step and the batch size. No sample comes twice in an epoch, and every
    rank takes `steps` steps. Any other split comes centre-cropped, each sample to exactly one rank.

    With `holdout`, that share of each class (at most 50 images) is kept out of "train", and is the split "holdout".
    `workers` is the number of processes that read and decode, or a pool that is shared with other loaders.
    `cache_bytes` limits a node's copy of data on S3. With `device`, views and class labels arrive on it.
    `group_by_aspect` makes each training batch of images of like shape, where the set records their sizes.
    """

    def __init__(
        self,
        shard_set: ShardSet | str | os.PathLike[str],
        split: str,
        batch_size: int,
        resolutions: Sequence[Resolution],
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        workers: int | LoaderPool = 0,
        *,
        augmentation: Augmentation = Augmentation(),  # noqa: B008 (it is frozen)
        holdout: float = 0.0,
        cache_bytes: int = 0,
        device: torch.device | None = None,
        group_by_aspect: bool = False,
    ) -> None:
        shard_set = shard_set if isinstance(shard_set, ShardSet) else ShardSet(shard_set)
        reader = SplitReader(shard_set, "train" if split == "holdout" else split, cache_bytes)
        self.training, self.batch_size, self.resolutions = split == "train", batch_size, tuple(resolutions)
        self.rank, self.world_size, self.device = rank, world_size, device
        self.pool = workers if isinstance(workers, LoaderPool) else LoaderPool(workers)
        self._owns_pool = self.pool is not workers
        selection = None
        if holdout and split in ("train", "holdout"):
            selection = np.flatnonzero(shard_set.held_out("train", holdout) != self.training)
        kind, cropped = shard_set.kind, shard_set.manifest.cropped
        self.dataset = Dataset(reader, selection, kind, cropped, self.resolutions, augmentation, seed)
        self.count = len(self.dataset)
        self.groups = None
        if group_by_aspect and self.training and (sources := shard_set.sources(split)) is not None:
            self.groups = aspect_groups(sources["width"], sources["height"])[self.dataset.selected(range(self.count))]
        self.steps = self.count // max(batch_size, 1)
        if not 0 <= rank < world_size or batch_size < 1 or not self.resolutions:
            raise DataError("a loader needs a rank below world_size, a positive batch_size and a resolution")
        if self.training and any(isinstance(r, NativeView) for r in resolutions):
            raise DataError("training crops have one size a step, so the train split takes numbered resolutions only")
        if self.training and not world_size <= batch_size <= self.count:
            raise DataError(
                f"a batch of {batch_size} must lie between the number of ranks, {world_size}, "
                f"and the size of the split, {self.count}"
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the loader's own processes, as collecting it does. A pool that it was given is left running."""
        if self._owns_pool:
            self.pool.close()

    def epoch(self, epoch: int = 0, start_step: int = 0, needs: Needs | None = None) -> Batches:
        """An epoch's batches from `start_step` on. `needs(step)` narrows the resolutions made for a step."""
        if not self.training:
            # Without processes, the model's threads are idle while a batch is made, so as many decode it.
            return self._evaluation(self.dataset, start_step, torch.get_num_threads())
        first = epoch * self.steps
        steps = range(first + start_step, first + self.steps)
        return self.stream(steps, (lambda step: needs(step - first)) if needs else None)

    def stream(self, steps: range, needs: Needs | None = None) -> Batches:
        """Training batches for steps that count on through the epochs: step s is in epoch `s // self.steps`.

        `needs(step)` is called ahead of the step and maybe in another thread, so it should depend on the step alone.
        """
        if not self.training or steps.step != 1 or steps.start < 0:
            raise DataError("a stream needs the train split, and consecutive steps from 0 or later")
        lanes = share(range(self.batch_size), self.rank, self.world_size)
        requests = (Request(tuple(needs(step)) if needs else self.resolutions, step // self.steps) for step in steps)
        return self._batches(TrainingPlan(self.dataset, self.batch_size, lanes, steps, self.groups), requests, 1)

    def viewed(self, viewer: Viewer) -> Batches:
        """This rank's range of the split, with the views that `viewer(picture, position)` makes of each image.

        Loader processes get the viewer by pickling.
        """
        return self._evaluation(replace(self.dataset, viewer=viewer), 0, 1)

    def _evaluation(self, dataset: Dataset, start_step: int, threads: int) -> Batches:
        own, size = share(range(self.count), self.rank, self.world_size), -(-self.batch_size // self.world_size)
        batches = evaluation_batches(own, size, max(min(self.pool.processes, len(own)), 1))[start_step:]
        return self._batches(EvaluationPlan(dataset, batches), repeat(Request(self.resolutions), len(batches)), threads)

    def _batches(self, plan: Plan, requests: Iterator[Request], threads: int) -> Batches:
        if self.pool.processes:
            return streams.through_pool(plan, requests, self.device, self.pool)
        return streams.in_process(plan, requests, self.device, threads)
