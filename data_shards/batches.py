"""A batch, and its assembly from examples or from other batches."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

Keyed = tuple[dict[Any, Tensor], Any]  # a sample's views by their keys, and its target


@dataclass
class Batch:
    """One rank's samples of one step. Images with boxes differ in shape, so their views and targets are lists."""

    views: dict[Any, Any]  # resolution -> uint8 (B, 3, r, r), channels-last
    targets: Any
    indices: Tensor  # each sample's position in the split

    def only(self, key: Any) -> "Batch":
        return Batch({key: self.views[key]}, self.targets, self.indices)


def stacked(examples: Iterable[Keyed], positions: Sequence[int]) -> Batch:
    """Each view is copied as it comes, so that the decoded images are not all held at once."""
    arrays: dict[Any, np.ndarray] = {}
    targets = []
    for row, (views, target) in enumerate(examples):
        targets.append(target)
        for key, view in views.items():
            pixels = view.movedim(0, -1).numpy()
            if not row:
                arrays[key] = np.empty((len(positions), *pixels.shape), dtype=np.uint8)
            arrays[key][row] = pixels
    tensors = {key: torch.from_numpy(array).movedim(-1, 1) for key, array in arrays.items()}
    return Batch(tensors, torch.tensor(targets), torch.tensor(positions))


def listed(examples: Iterable[Keyed], positions: Sequence[int]) -> Batch:
    views, targets = zip(*examples, strict=True)
    return Batch({key: [own[key] for own in views] for key in views[0]}, list(targets), torch.tensor(positions))


def join(pieces: list[Batch], pin_memory: bool) -> Batch:
    if len(pieces) == 1 and not pin_memory:
        return pieces[0]

    def joined(parts: list[Any]) -> Any:
        if isinstance(parts[0], list):
            return [item for part in parts for item in part]
        layout = torch.channels_last if parts[0].ndim == 4 else torch.contiguous_format
        shape = (sum(map(len, parts)), *parts[0].shape[1:])
        whole = torch.empty(shape, dtype=parts[0].dtype, memory_format=layout, pin_memory=pin_memory)
        return torch.cat(parts, out=whole)

    return Batch(
        {key: joined([piece.views[key] for piece in pieces]) for key in pieces[0].views},
        joined([piece.targets for piece in pieces]),
        joined([piece.indices for piece in pieces]),
    )
