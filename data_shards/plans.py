"""Which samples make up each batch of a stream, and which of them each loader process reads.

A plan is plain data. Every process works out its own rows from it, far enough ahead to keep its reads long.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, tee, zip_longest
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from data_shards.batches import Collation, Example
from data_shards.errors import DataError
from data_shards.images import Picture
from data_shards.kinds import KINDS, Draw
from data_shards.order import LONGEST_BLOCK, EpochOrder, GroupedOrder, share
from data_shards.reader import Sample, SplitReader
from data_shards.views import Augmentation

PLANNED_AT_ONCE = 1 << 16  # samples
BATCHES_AHEAD = 8
SHORTEST_PIECE = 8  # of an evaluation batch, in samples, since each piece is a read of its own

Viewer = Callable[[Picture, int], dict[Any, Tensor]]


class Rows(NamedTuple):
    """One process's consecutive rows of a batch. It may have none."""

    first: int
    batch_size: int
    samples: list[Sample]


class Request(NamedTuple):
    """What to make of a batch's samples. Only training has an epoch."""

    resolutions: tuple[Any, ...]  # numbers and, in evaluation, NativeViews
    epoch: int | None = None


@dataclass(frozen=True)
class Dataset:
    """A split, or the `selection` of its positions, and how its samples are decoded."""

    reader: SplitReader
    selection: np.ndarray | None
    kind: str
    cropped: bool
    resolutions: tuple[Any, ...]
    augmentation: Augmentation
    seed: int
    viewer: Viewer | None = None

    def __len__(self) -> int:
        return len(self.reader.index if self.selection is None else self.selection)

    @property
    def collation(self) -> Collation:
        return KINDS[self.kind].collation

    @property
    def sample_bytes(self) -> int:
        """What an image takes in a batch with every resolution."""
        return sum(self.collation.row_bytes(r, (3, r, r)) for r in self.resolutions)

    def selected(self, numbers: Any) -> np.ndarray:
        return np.asarray(numbers) if self.selection is None else self.selection[numbers]

    def example(self, request: Request, sample: Sample) -> Example:
        draw = None
        if request.epoch is not None:
            seed = self.seed << 96 | request.epoch << 48 | sample.position
            draw = Draw(self.augmentation, seed, max(self.resolutions))
        try:
            if self.viewer:
                return self.viewer(Picture(sample.image), sample.position), sample.label
            views, target = KINDS[self.kind].decode(sample, request.resolutions, draw, self.cropped)
        except DataError as error:
            shard = self.reader.locate(sample.position)
            raise DataError(f"sample {sample.position}, in {shard}, is unusable: {error}") from None
        return dict(zip(request.resolutions, views, strict=True)), target

    def read(self, wanted: Iterable[tuple[int, int, Sequence[int]]]) -> Iterator[Rows]:
        """The rows for each (first row, batch size, positions)."""
        wanted, ahead = tee(wanted)
        positions = (position for *_, own in ahead for position in own)
        windows = (np.array(window)[:, None] for window in iter(lambda: list(islice(positions, 4096)), []))
        samples = self.reader.steps(windows, 1)
        for first, batch_size, own in wanted:
            yield Rows(first, batch_size, [sample for (sample,) in islice(samples, len(own))])


@dataclass(frozen=True)
class TrainingPlan:
    """A rank's `lanes` at the global `steps`. Processes divide the lanes, or take turns at a lane's reads."""

    dataset: Dataset
    batch_size: int
    lanes: range
    steps: range
    groups: np.ndarray | None = None  # of each of the dataset's samples, if a batch is to keep to one

    @property
    def largest_batch(self) -> int:
        return len(self.lanes)

    def batches_ahead(self, processes: int) -> int:
        """How many batches must be under way to keep every process busy."""
        turns = math.ceil(processes / len(self.lanes))
        return BATCHES_AHEAD if turns == 1 else turns * LONGEST_BLOCK

    def rows(self, process: int, processes: int) -> Iterator[Rows]:
        size = len(self.lanes)
        if processes > size:
            return self.dataset.read(self._turns(process % size, range(process % size, processes, size), process))
        own = share(range(size), process, processes)
        steps = self.dataset.reader.steps(self._windows(self.lanes[own.start : own.stop]), len(own))
        return (Rows(own.start, size, samples) for samples in steps)

    def _turns(self, row: int, sharing: range, process: int) -> Iterator[tuple[int, int, Sequence[int]]]:
        runs = (run for window in self._windows(self.lanes[row : row + 1]) for run in self.dataset.reader.runs(window))
        for number, run in enumerate(runs):
            for position in range(run.first, run.first + run.length):
                yield row, len(self.lanes), [position] if sharing[number % len(sharing)] == process else []

    def _windows(self, lanes: range) -> Iterator[np.ndarray]:
        """Positions, (steps, lanes), for some steps of one epoch at a time."""
        dataset, length = self.dataset, max(PLANNED_AT_ONCE // len(lanes), 256)
        per_epoch = len(dataset) // self.batch_size
        for epoch in range(self.steps.start // per_epoch, -(-self.steps.stop // per_epoch)):
            plain = EpochOrder(len(dataset), self.batch_size, dataset.seed, epoch, dataset.reader.split.shuffled)
            order = plain if self.groups is None else GroupedOrder(plain, self.groups, dataset.seed, epoch)
            steps = range(per_epoch)[max(self.steps.start - epoch * per_epoch, 0) : self.steps.stop - epoch * per_epoch]
            for start in range(0, len(steps), length):
                yield dataset.selected(order.positions(steps[start : start + length], lanes))


@dataclass(frozen=True)
class EvaluationPlan:
    """Batches of consecutive samples. Processes divide each large batch, and take turns at small ones."""

    dataset: Dataset
    batches: list[range]

    @property
    def largest_batch(self) -> int:
        return max(map(len, self.batches))

    def batches_ahead(self, processes: int) -> int:
        return max(BATCHES_AHEAD, 2 * processes)

    def rows(self, process: int, processes: int) -> Iterator[Rows]:
        return self.dataset.read(self._pieces(process, processes))

    def _pieces(self, process: int, processes: int) -> Iterator[tuple[int, int, Sequence[int]]]:
        dealt = 0
        for batch in self.batches:
            pieces, piece = min(math.ceil(len(batch) / SHORTEST_PIECE), processes), (process - dealt) % processes
            own = share(batch, piece, pieces)
            yield own.start - batch.start, len(batch), self.dataset.selected(own).tolist() if own else []
            dealt += pieces


Plan = TrainingPlan | EvaluationPlan


def evaluation_batches(samples: range, batch_size: int, processes: int) -> list[range]:
    """`samples` is cut into a part for each process, and the parts give a batch in turn."""
    parts = (share(samples, process, processes) for process in range(processes))
    batches = ([part[start : start + batch_size] for start in range(0, len(part), batch_size)] for part in parts)
    return [batch for turn in zip_longest(*batches) for batch in turn if batch]
